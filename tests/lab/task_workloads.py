"""A small model and data set for each kind of task, named in scenarios as `file.py:function`."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden_common.tasks import Task

ROW_COUNT = 600
VOCABULARY_SIZE = 12


def create_features():
    return torch.randn(ROW_COUNT, 8, generator=torch.Generator().manual_seed(0))


def build_mlp(output_count):
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, output_count))


def load_binary():
    x = create_features()
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 1.2).long())


def build_binary():
    return build_mlp(1)


def load_multilabel():
    x = create_features()
    return TensorDataset(x, (x[:, :3] > torch.tensor([0, 0.5, 1])).float())


def build_multilabel():
    return build_mlp(3)


def load_regression():
    x = create_features()
    return TensorDataset(x, x[:, :2].sum(1))


build_regression = build_custom = build_binary
load_custom = load_regression


class AbsoluteErrorTask(Task):
    primary_metric = "within_one"

    def compute_losses(self, outputs, targets):
        return (outputs.flatten() - targets.flatten()).abs()

    def compute_metrics(self, outputs, targets):
        return {"within_one": (self.compute_losses(outputs, targets) < 1).float().mean()}


def load_segmentation():
    """A square of class 1 or 2, which is bright in the channel of that index."""
    generator = torch.Generator().manual_seed(0)
    masks = torch.zeros(ROW_COUNT, 8, 8, dtype=torch.int64)
    for index, (top, left) in enumerate(torch.randint(5, (ROW_COUNT, 2), generator=generator)):
        masks[index, top : top + 4, left : left + 4] = 1 + index % 2
    noise = 0.2 * torch.rand(ROW_COUNT, 3, 8, 8, generator=generator)
    return TensorDataset(0.6 * nn.functional.one_hot(masks).movedim(-1, 1) + noise, masks)


def build_segmentation():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))


def load_language():
    """Unlabelled sequences of unequal length that count upwards."""
    return [
        {"input_ids": (index + torch.arange(8 + index % 5)) % VOCABULARY_SIZE}
        for index in range(ROW_COUNT)
    ]


class LanguageModel(nn.Module):
    """Predicts from the last two tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 8)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, VOCABULARY_SIZE))

    def forward(self, input_ids):
        current = self.embedding(input_ids)
        return self.head(torch.cat([current, nn.functional.pad(current, (0, 0, 1, -1))], -1))


build_language = LanguageModel


def load_dict():
    return [({"age": x[:1], "panel": x[1:]}, x[:3].argmax()) for x in create_features()]


class DictModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = build_mlp(3)

    def forward(self, age, panel):
        return self.layers(torch.cat([age, panel], 1))


build_dict = DictModel
