import numpy as np


def build() -> list[np.ndarray]:
    """Returns the initial `coef_` and `intercept_`, as `get_parameters` would."""
    return [np.zeros((10, 64)), np.zeros(10)]
