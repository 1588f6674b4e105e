"""From data files and a model to the task that `init` records, and training under it."""

import numpy as np
import pytest
import torch
from torch import nn

from fedwarden_common.data.contract import DataContract, decode_contract
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import ConfigurationError, ModelError
from fedwarden_common.evaluation import evaluate
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks.selection import configure_task, create_task, load_task_class
from fedwarden_common.training import train

CPU = torch.device("cpu")
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(600, 6)).astype(np.float32)
IMAGES = RNG.random((64, 1, 8, 8), np.float32)
TOKENS = (RNG.integers(9, size=(64, 1)) + np.arange(7)) % 9
IS_RARE = FEATURES[:, 0] + RNG.normal(size=600) > 2.2
SKEWED_CLASSES = np.digitize(FEATURES[:, 0], [1.2, 1.8])

USER_CODE = """
import torch
from fedwarden_common.tasks import RegressionTask, Task

def create_sentences():
    return [
        {"input_ids": [1 + i % 2] * (2 + i % 5), "label": i % 2, "text": "dropped"}
        for i in range(300)
    ]

def create_pairs():
    return [((torch.tensor([i / 50]), torch.ones(1)), i / 25 + 0.01) for i in range(50)]

def create_records():
    return [f"{i / 50},{i / 25}" for i in range(50)]

class RecordTask(RegressionTask):
    def collate(self, items):
        rows = torch.tensor([[float(cell) for cell in item.split(",")] for item in items])
        return rows[:, :1], rows[:, 1]

class MeanLossTask(Task):
    def compute_losses(self, outputs, targets):
        return outputs.mean()
"""


class BagOfTokens(nn.EmbeddingBag):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, per_sample_weights=attention_mask.float())


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    return tmp_path / "user.py"


@pytest.fixture
def save_arrays(tmp_path):
    def save(x, y):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        return str(tmp_path / "data.npz")

    return save


def prepare_task(spec, model, task_spec=None, **options):
    task = load_task_class(task_spec)(DataContract()) if task_spec else None
    collate = task and task.custom_collate
    contract = describe(spec, task=task and task.name, collate=collate)
    dataset = load(spec, contract, collate=collate)
    task = task and type(task)(contract)
    task = configure_task(contract, model, to_tensors(dataset), task, **options)
    assert decode_contract(task.contract.model_dump_json()) == task.contract
    return task, load(spec, task.contract, collate=collate)


def train_and_evaluate(model, task, dataset, learning_rate=0.1):
    settings = TrainingSettings(
        epochs=12, optimizer="adam", learning_rate=learning_rate, batch_size=16
    )
    train(model, dataset, settings, seed=0, device=CPU, task=task)
    return evaluate(model, task, dataset, CPU)


@pytest.mark.parametrize(
    ("x", "y", "build_model", "task_name", "primary_metric", "minimum"),
    [
        (
            FEATURES,
            FEATURES[:, :3].argmax(1),
            lambda: nn.Linear(6, 3),
            "classification",
            "accuracy",
            0.9,
        ),
        (
            FEATURES,
            SKEWED_CLASSES,
            lambda: nn.Linear(6, 3),
            "classification",
            "balanced_accuracy",
            0.8,
        ),
        (FEATURES, IS_RARE, lambda: nn.Linear(6, 1), "binary", "auroc", 0.85),
        (FEATURES, IS_RARE.astype("f4"), lambda: nn.Linear(6, 2), "binary", "auroc", 0.85),
        (
            FEATURES,
            (FEATURES[:, :4] > 0).astype(int),
            lambda: nn.Linear(6, 4),
            "multilabel",
            "average_precision",
            0.95,
        ),
        (
            FEATURES,
            (FEATURES[:, :4] > 0).astype("f4"),
            lambda: nn.Linear(6, 4),
            "multilabel",
            "average_precision",
            0.95,
        ),
        (FEATURES, 2 * FEATURES[:, :2], lambda: nn.Linear(6, 2), "regression", "r2", 0.95),
        (
            IMAGES,
            (IMAGES > 0.5).astype("f4"),
            lambda: nn.Conv2d(1, 1, 1),
            "segmentation",
            "dice",
            0.7,
        ),
        (
            IMAGES,
            (IMAGES[:, 0] > 0.5).astype("u1"),
            lambda: nn.Conv2d(1, 2, 1),
            "segmentation",
            "dice",
            0.8,
        ),
        (TOKENS, TOKENS % 2, lambda: nn.Embedding(9, 2), "classification", "accuracy", 0.95),
    ],
)
def test_the_task_is_inferred_and_learned(
    save_arrays, x, y, build_model, task_name, primary_metric, minimum
):
    task, dataset = prepare_task(save_arrays(x, y), model := build_model())
    assert task.contract.task == task_name
    assert task.choose_primary_metric(to_tensors(dataset)[1]) == primary_metric
    assert train_and_evaluate(model, task, dataset)[primary_metric] > minimum


@pytest.mark.parametrize("targets", [TOKENS, (TOKENS + 1) % 9])
def test_a_language_model_is_inferred_from_copied_or_shifted_tokens(save_arrays, targets):
    task, dataset = prepare_task(save_arrays(TOKENS, targets), model := nn.Embedding(9, 9))
    assert task.contract.task == "causal-lm"
    assert train_and_evaluate(model, task, dataset)["perplexity"] < 2
    assert torch.equal(model.weight.argmax(1), (torch.arange(9) + 1) % 9)


def test_class_balancing_is_the_default_and_gives_useful_recall(save_arrays):
    recalls = []
    for balance_classes in (None, False):
        torch.manual_seed(0)
        spec, model = save_arrays(FEATURES, IS_RARE), nn.Linear(6, 2)
        task, dataset = prepare_task(spec, model, balance_classes=balance_classes)
        # At a learning rate of 0.1, the last few batches decide the threshold.
        recalls.append(train_and_evaluate(model, task, dataset, learning_rate=0.01)["recall"])
    assert recalls[0] > 0.75 > 0.45 > recalls[1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("repaid", "default"), "default"), (("yes", "no"), "yes"), (("benign", "tumour"), "tumour")],
)
def test_the_positive_class_is_named_so_or_else_the_rarer(save_arrays, names, expected):
    task, _ = prepare_task(save_arrays(FEATURES, np.array(names)[1 * IS_RARE]), nn.Linear(6, 2))
    assert task.contract.classes[task.contract.positive_class] == expected


@pytest.mark.parametrize("width", [1, 2])
def test_counts_need_the_task_option(save_arrays, width):
    spec = save_arrays(FEATURES, (3 * FEATURES[:, :width] + 12).round().astype(int))
    with pytest.raises(ModelError, match="init --task"):
        prepare_task(spec, nn.Linear(6, width))
    task, dataset = prepare_task(spec, model := nn.Linear(6, width), "regression")
    assert train_and_evaluate(model, task, dataset)["r2"] > 0
    assert task.contract.outputs == width


def test_dict_items_of_unequal_length_are_padded(user_file):
    model = BagOfTokens(3, 2, mode="sum")
    task, dataset = prepare_task(f"{user_file}:create_sentences", model)
    inputs, _ = to_tensors(dataset)
    assert inputs["attention_mask"].sum(1).tolist() == [2 + i % 5 for i in range(300)]
    assert train_and_evaluate(model, task, dataset)["accuracy"] == 1


def test_a_tuple_of_inputs_becomes_the_arguments_of_the_model(user_file):
    task, dataset = prepare_task(f"{user_file}:create_pairs", model := nn.Bilinear(1, 1, 1))
    assert train_and_evaluate(model, task, dataset)["r2"] > 0.5


def test_a_custom_task_collates_and_every_client_needs_it(user_file):
    model, task_spec = nn.Linear(1, 1), f"{user_file}:RecordTask"
    task, dataset = prepare_task(f"{user_file}:create_records", model, task_spec)
    assert train_and_evaluate(model, task, dataset)["r2"] > 0.5
    assert type(create_task(task.contract, task_spec)) is type(task)
    with pytest.raises(ConfigurationError, match="never sends code"):
        create_task(task.contract)
    with pytest.raises(ConfigurationError, match="operator's task"):
        create_task(task.contract, "regression")


def test_a_loss_that_is_not_per_example_is_refused(user_file, save_arrays):
    with pytest.raises(ModelError, match="one loss for each"):
        prepare_task(save_arrays(FEATURES, IS_RARE), nn.Linear(6, 1), f"{user_file}:MeanLossTask")
