"""Models for a linear regression. The analysis worker loads this file by its path."""

from torch import nn


def build_model():
    model = nn.Linear(4, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def build_model_without_gradient():
    model = build_model()
    model.register_forward_hook(lambda _, __, outputs: outputs.detach())
    return model
