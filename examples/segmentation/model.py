from torch import nn


def build() -> nn.Module:
    """Returns a network with three logits for each pixel: background, organ and lesion."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.ReLU(),
        nn.Conv2d(8, 3, 3, padding=1),
    )
