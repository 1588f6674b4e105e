"""A client whose `DataLoader` has workers, and which prints each round that it trains."""

import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

from fedwarden_client import connect

if __name__ == "__main__":
    client_directory, start_method = sys.argv[1:]
    model, dataset = torch.nn.Linear(4, 3), TensorDataset(torch.ones(8, 3))
    loader = DataLoader(dataset, batch_size=2, num_workers=2, multiprocessing_context=start_method)
    with connect(client_directory) as federation:
        for round_ in federation.rounds(model):
            for (batch,) in loader:
                model.bias.data += batch.sum(0)
            print(f"trained round {round_.number}", flush=True)
            round_.submit(samples=8)
