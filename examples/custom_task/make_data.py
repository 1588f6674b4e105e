"""Writes synthetic screening results: eight markers, of which three are raised in the ill."""

import numpy as np

generator = np.random.default_rng(0)
for name, count in {"validation": 600, "north": 1200, "south": 900, "east": 600}.items():
    is_ill = generator.random(count) < 0.15
    markers = generator.normal(size=(count, 8)).astype(np.float32)
    markers[is_ill, :3] += 1.5
    np.savez(f"{name}.npz", x=markers, y=is_ill.astype(np.int64))
