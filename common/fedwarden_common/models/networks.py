"""The small built-in networks, for one example of `input_shape` and `output_count` logits."""

import math
from collections import OrderedDict

from torch import nn

type Shape = tuple[int, ...]


def build_small_cnn(input_shape: Shape, output_count: int, batch_norm: bool = False) -> nn.Module:
    """Returns two strided convolutions and two dense layers, with BatchNorm if `batch_norm`."""
    channels, height, width = input_shape
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, (in_channels, out_channels, kernel_size) in enumerate(
        [(channels, 16, 5), (16, 32, 3)], 1
    ):
        layers[f"conv{index}"] = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride=2, padding=kernel_size // 2
        )
        if batch_norm:
            layers[f"norm{index}"] = nn.BatchNorm2d(out_channels)
        if index == 2:  # before the ReLU, whose gradient is slow across two memory formats
            layers["flatten"] = nn.Flatten()
        layers[f"relu{index}"] = nn.ReLU(inplace=index == 1)
    layers.update(
        dense=nn.Linear(32 * math.ceil(height / 4) * math.ceil(width / 4), 64),
        relu=nn.ReLU(inplace=True),
        output=nn.Linear(64, output_count),
    )
    return nn.Sequential(layers)


def build_mlp(input_shape: Shape, output_count: int) -> nn.Module:
    """Returns a perceptron with hidden layers of 128 and 64 units."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            dense1=nn.Linear(math.prod(input_shape), 128),
            relu1=nn.ReLU(inplace=True),
            dense2=nn.Linear(128, 64),
            relu2=nn.ReLU(inplace=True),
            output=nn.Linear(64, output_count),
        )
    )


def build_aadd_cnn(input_shape: Shape, output_count: int) -> nn.Module:
    """Returns the network of Valadi's later code, since the paper (Valadi et al.) gives none."""
    in_channels, height, width = input_shape
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block, (out_channels, dropout) in enumerate([(32, 0.3), (64, 0.5), (128, 0.5)], 1):
        for suffix in "ab":
            layers[f"conv{block}{suffix}"] = nn.Conv2d(in_channels, out_channels, 3, padding=1)
            layers[f"relu{block}{suffix}"] = nn.ReLU(inplace=True)
            layers[f"norm{block}{suffix}"] = nn.BatchNorm2d(out_channels)
            in_channels = out_channels
        layers[f"pool{block}"] = nn.MaxPool2d(2)
        layers[f"dropout{block}"] = nn.Dropout(dropout)
    layers.update(
        flatten=nn.Flatten(),
        dense=nn.Linear(128 * (height // 8) * (width // 8), 128),
        relu=nn.ReLU(inplace=True),
        norm=nn.BatchNorm1d(128),
        dropout=nn.Dropout(0.5),
        output=nn.Linear(128, output_count),
    )
    return nn.Sequential(layers)


def build_median_cnn(input_shape: Shape, output_count: int) -> nn.Module:
    """Returns the network in section 4 of Shalom, Leshem and Bajwa."""
    channels, height, width = input_shape
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 32, 3),
            relu1=nn.ReLU(inplace=True),
            conv2=nn.Conv2d(32, 64, 3),
            # Pooling before the ReLU gives the same result for a quarter of its work.
            pool=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            relu2=nn.ReLU(),
            dropout1=nn.Dropout(0.25),
            dense=nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128),
            relu3=nn.ReLU(inplace=True),
            dropout2=nn.Dropout(0.5),
            output=nn.Linear(128, output_count),
        )
    )
