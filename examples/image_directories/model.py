from torch import nn
from torchvision.models import shufflenet_v2_x0_5
from torchvision.transforms import Normalize


def build() -> nn.Module:
    # Images arrive as RGB in [0, 1], so normalisation belongs in the model.
    normalise = Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    return nn.Sequential(normalise, shufflenet_v2_x0_5(num_classes=3))
