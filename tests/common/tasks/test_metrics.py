"""Each task's streamed metrics against a direct computation on all outputs at once."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedwarden_common import evaluation, tasks
from fedwarden_common.data.contract import Column, DataContract
from fedwarden_common.data.dataset import wrap_batch

SEEDS = st.integers(0, 1000)
CPU = torch.device("cpu")


def evaluate_outputs(task_class, outputs, targets, **contract):
    """Evaluates a model that returns its inputs, in batches of 7."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "MAX_BATCH_SIZE", 7)
        task = task_class(DataContract(**contract))
        return evaluation.evaluate(nn.Identity(), task, wrap_batch((outputs, targets)), CPU)


def compute_auroc(is_positive, scores):
    return (scores[is_positive][:, None] > scores[~is_positive]).double().mean().item()


def compute_average_precision(is_positive, scores):
    ranked = is_positive[scores.argsort(descending=True)].double()
    return ((ranked.cumsum(0) / torch.arange(1, len(ranked) + 1))[ranked > 0]).mean().item()


def compute_f1(actual, predicted):
    return (2 * (actual & predicted).sum() / (actual.sum() + predicted.sum())).item()


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([(), (1,), (2,)]), st.sampled_from([0, 1]))
def test_binary_metrics_for_one_logit_or_two(seed, shape, positive_class):
    torch.manual_seed(seed)
    logits, targets = 3 * torch.randn(60), (torch.arange(60) % 5 == 0).long()
    outputs = (
        torch.stack([-logits / 2, logits / 2], 1) if shape == (2,) else logits.view(-1, *shape)
    )
    metrics = evaluate_outputs(tasks.BinaryTask, outputs, targets, positive_class=positive_class)
    actual, scores = targets == positive_class, logits if positive_class else -logits
    expected = {
        "auroc": compute_auroc(actual, scores),
        "average_precision": compute_average_precision(actual, scores),
        "recall": (scores[actual] > 0).double().mean().item(),
        "precision": actual[scores > 0].double().mean().item(),
        "f1": compute_f1(actual, scores > 0),
        "loss": functional.binary_cross_entropy_with_logits(logits, targets.float()).item(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_undefined_metrics_are_left_out():
    metrics = evaluate_outputs(tasks.BinaryTask, -torch.ones(9), torch.zeros(9).long())
    assert metrics["accuracy"] == 1
    assert not metrics.keys() & {"auroc", "average_precision", "recall"}
    assert not evaluate_outputs(tasks.BinaryTask, torch.full([9], torch.nan), torch.zeros(9).long())


@settings(max_examples=5)
@given(SEEDS)
def test_classification_metrics(seed):
    torch.manual_seed(seed)
    logits, targets = torch.randn(50, 3), torch.tensor([0] * 35 + [1] * 10 + [2] * 5)
    metrics, predicted = (
        evaluate_outputs(tasks.ClassificationTask, logits, targets),
        logits.argmax(1),
    )
    by_class = [
        [
            (predicted[targets == c] == c).double().mean().item(),
            compute_f1(targets == c, predicted == c),
            compute_auroc(targets == c, logits.softmax(1)[:, c]),
        ]
        for c in range(3)
    ]
    actual = [metrics[name] for name in ("balanced_accuracy", "f1", "auroc")]
    assert actual == pytest.approx(np.mean(by_class, 0), rel=1e-5)
    assert metrics["accuracy"] == pytest.approx((predicted == targets).double().mean().item())


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool, torch.uint8])
def test_multilabel_metrics_for_any_target_dtype(dtype):
    torch.manual_seed(0)
    logits, actual = torch.randn(40, 3), torch.rand(40, 3) < 0.3
    metrics = evaluate_outputs(tasks.MultilabelTask, logits, actual.to(dtype))
    pairs = list(zip(actual.T, logits.T, strict=True))
    expected = {
        "average_precision": np.mean([compute_average_precision(*pair) for pair in pairs]),
        "auroc": np.mean([compute_auroc(*pair) for pair in pairs]),
        "f1": np.mean([compute_f1(column, scores > 0) for column, scores in pairs]),
        "micro_f1": compute_f1(actual, logits > 0),
        "loss": functional.binary_cross_entropy_with_logits(logits, actual.float()).item(),
    }
    assert metrics == pytest.approx(expected, rel=1e-5)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([(), (3,), (2, 2)]))
def test_regression_metrics_are_in_the_units_of_the_data(seed, shape):
    torch.manual_seed(seed)
    targets = torch.randn(30, *shape) + 10 * torch.randn(shape)
    errors = torch.randn(30, *shape) / 2
    label = Column(name="cost", scale=100)
    metrics = evaluate_outputs(tasks.RegressionTask, targets + errors, targets, label=label)
    mse = errors.square().mean().item()
    expected = {
        "r2": 1 - mse / targets.var(0, correction=0).mean().item(),
        "rmse": 100 * mse**0.5,
        "mae": 100 * errors.abs().mean().item(),
        "loss": mse,
    }
    assert metrics == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_dice_covers_the_foreground_classes_and_skips_ignored_pixels(channel_count):
    torch.manual_seed(0)
    logits = torch.randn(20, channel_count, 3, 3)
    masks = torch.randint(-1, max(2, channel_count), (20, 1, 3, 3))
    predicted = logits.argmax(1, keepdim=True) if channel_count > 1 else (logits > 0).long()
    actual, predicted = masks[masks >= 0], predicted[masks >= 0]
    dice = [compute_f1(actual == c, predicted == c) for c in range(1, max(2, channel_count))]
    metrics = evaluate_outputs(tasks.SegmentationTask, logits, masks)
    assert metrics["dice"] == pytest.approx(np.mean(dice))
    assert metrics["iou"] == pytest.approx(np.mean([value / (2 - value) for value in dice]))


class BigramModel(nn.Embedding):
    largest_output = 0

    def forward(self, input_ids, attention_mask=None):
        self.largest_output = max(self.largest_output, input_ids.numel() * self.embedding_dim)
        return {"logits": super().forward(input_ids)}


@pytest.mark.parametrize("target_form", ["absent", "copy", "shifted"])
def test_perplexity_counts_each_next_token_once_and_streams(target_form, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_OUTPUT_ELEMENTS", 1000)
    torch.manual_seed(0)
    model, tokens = BigramModel(20, 20), torch.randint(20, (30, 12))
    positions = torch.arange(12)
    mask = (positions >= torch.randint(3, (30, 1))) & (positions < torch.randint(6, 13, (30, 1)))
    next_tokens = functional.pad(tokens[:, 1:].masked_fill(~mask[:, 1:], -100), (0, 1), value=-100)
    targets = {"absent": torch.empty(30, 0), "copy": tokens, "shifted": next_tokens}[target_form]
    dataset = wrap_batch(({"input_ids": tokens, "attention_mask": mask.long()}, targets))
    task = tasks.CausalLanguageModelTask(DataContract())
    metrics = evaluation.evaluate(model, task, dataset, CPU)
    counted = mask[:, :-1] & mask[:, 1:]
    loss = functional.cross_entropy(model.weight[tokens[:, :-1][counted]], tokens[:, 1:][counted])
    assert metrics["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert model.largest_output <= 1000
