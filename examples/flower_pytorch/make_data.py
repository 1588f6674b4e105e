"""Splits scikit-learn's copy of the UCI digits (Alpaydin and Kaynak) across five partitions.

The training labels of partition 4 are shifted by one, which makes that site a poisoner.
"""

import numpy as np
from sklearn.datasets import load_digits

x, y = load_digits(return_X_y=True)
x, order = (x / 16).astype(np.float32), np.random.default_rng(0).permutation(len(y))
np.savez("validation.npz", x=x[order[:500]], y=y[order[:500]])
for index, rows in enumerate(np.array_split(order[500:], 5)):
    np.savez(f"test-{index}.npz", x=x[rows[:50]], y=y[rows[:50]])
    np.savez(f"train-{index}.npz", x=x[rows[50:]], y=(y[rows[50:]] + (index == 4)) % 10)
