"""Writes synthetic 16x16 scans of an organ with a lesion, and their masks of class indices."""

import numpy as np

INTENSITIES = np.array([40, 120, 210])  # of the background, the organ and the lesion

generator = np.random.default_rng(0)
rows, columns = np.indices((16, 16))
for name, count in {"validation": 100, "north": 600, "south": 400, "east": 300}.items():
    row, column = generator.uniform(4, 12, (2, count, 1, 1))
    distances = np.hypot(rows - row, columns - column)
    masks = (distances < 5).astype(np.uint8) + (distances < generator.uniform(0, 3, row.shape))
    scans = generator.normal(INTENSITIES[masks], 20).clip(0, 255).astype(np.uint8)
    np.savez(f"{name}.npz", x=scans, y=masks)
