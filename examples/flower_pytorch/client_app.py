"""An ordinary Flower `ClientApp`. It imports nothing from Fedwarden."""

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from model import build
from torch.nn.functional import cross_entropy

app = ClientApp()


def load_split(context: Context, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(f"{split}-{context.node_config['partition-id']}.npz") as data:
        return torch.from_numpy(data["x"]), torch.from_numpy(data["y"])


def load_model(message: Message) -> torch.nn.Module:
    model = build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(message: Message, context: Context) -> Message:
    model, (x, y) = load_model(message), load_split(context, "train")
    torch.manual_seed(message.content["config"]["server-round"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        for batch in torch.randperm(len(y)).split(32):
            optimizer.zero_grad()
            (loss := cross_entropy(model(x[batch]), y[batch])).backward()
            optimizer.step()
    metrics = MetricRecord({"train_loss": loss.item(), "num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    x, y = load_split(context, "test")
    accuracy = (load_model(message)(x).argmax(1) == y).float().mean().item()
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
