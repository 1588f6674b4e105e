"""Writes synthetic standardized blood tests, each with any number of four diagnoses."""

import numpy as np

THRESHOLDS = [0.5, 0.8, 1.2, 1.8]  # which give prevalences from about 30% down to 4%

generator = np.random.default_rng(0)
weights = generator.normal(size=(12, len(THRESHOLDS)))
weights /= np.linalg.norm(weights, axis=0)
for name, count in {"validation": 600, "north": 2000, "south": 1200, "east": 800}.items():
    results = generator.normal(size=(count, len(weights))).astype(np.float32)
    severities = generator.normal(results @ weights, 0.3)
    np.savez(f"{name}.npz", x=results, y=(severities > THRESHOLDS).astype(np.int64))
