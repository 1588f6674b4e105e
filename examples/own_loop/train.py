"""An ordinary training script. The three marked lines make it a client.

python train.py CLIENT_DIRECTORY SHARD_INDEX
"""

import sys

import torch
from model import build
from torch.utils.data import DataLoader, Subset

from fedwarden_client import connect
from fedwarden_common.data.loading import describe, load

directory, shard_index = sys.argv[1], int(sys.argv[2])
digits = load("mnist-sample", describe("mnist-sample"))  # replace with your own Dataset
dataset = Subset(digits, range(shard_index, len(digits), 2))
loader = DataLoader(dataset, batch_size=32, shuffle=True)
model = build()


def train_one_epoch() -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


with connect(directory) as federation:  # 1
    for round_ in federation.rounds(model):  # 2
        train_one_epoch()
        round_.submit(samples=len(dataset))  # 3
