from torch import nn


def build() -> nn.Module:
    """Returns a network with a single logit, which is that of the positive class."""
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
