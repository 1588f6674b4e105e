"""ResNet-18 (He et al., 2015), with torchvision's tensor names so that its weights load."""

from torch import Tensor, nn


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut, with stride 2 if the channel counts differ."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample: nn.Module = nn.Identity()
        if stride == 2:
            self.downsample = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=False),
                nn.BatchNorm2d(out_channels),
            )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        output: Tensor = residual + self.downsample(x)
        return output.relu_()


def build_resnet18(input_shape: tuple[int, ...], output_count: int) -> nn.Module:
    """Returns a ResNet-18 for images of `input_shape`, with `output_count` logits."""
    model = nn.Sequential()
    model.add_module("conv1", nn.Conv2d(input_shape[0], 64, 7, stride=2, padding=3, bias=False))
    model.add_module("bn1", nn.BatchNorm2d(64))
    model.add_module("relu", nn.ReLU(inplace=True))
    model.add_module("maxpool", nn.MaxPool2d(3, stride=2, padding=1))
    for index, (in_channels, out_channels) in enumerate(
        [(64, 64), (64, 128), (128, 256), (256, 512)], 1
    ):
        model.add_module(
            f"layer{index}",
            nn.Sequential(
                ResidualBlock(in_channels, out_channels), ResidualBlock(out_channels, out_channels)
            ),
        )
    model.add_module("avgpool", nn.AdaptiveAvgPool2d(1))
    model.add_module("flatten", nn.Flatten())
    model.add_module("fc", nn.Linear(512, output_count))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return model
