"""The tasks' metrics against scikit-learn's, with ties and absent classes."""

from math import nan

import numpy as np
import pytest
import torch
from sklearn import metrics

from fedwarden_common import tasks
from fedwarden_common.data.contract import DataContract

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.parametrize("seed", range(6)),
]


def draw_examples(seed, class_count):
    """Returns rounded logits and targets. Seed 0 has one target class and one predicted class."""
    torch.manual_seed(seed)
    count = 2 + 2 * seed**2
    logits = (seed * torch.randn(count, class_count) / 2).round().double()
    return logits, torch.randint(class_count if seed else 1, (count,))


def assert_metrics_equal(task_class, outputs, targets, expected):
    task = task_class(DataContract())
    actual = task.compute_metrics(*task.summarize_batch(outputs, targets))
    assert actual == pytest.approx(expected, rel=1e-12, nan_ok=True)


def average_columns(score, is_positive, logits):
    columns = zip(is_positive.T, logits.T, strict=True)
    values = [score(y, x) for y, x in columns if y.any() and not y.all()]
    return np.mean(values) if values else nan


def test_binary(seed):
    logits, targets = draw_examples(seed, 2)
    pair = targets, logits.argmax(1)
    ranking = targets[:, None] == 1, logits[:, 1:] - logits[:, :1]
    expected = {
        "auroc": average_columns(metrics.roc_auc_score, *ranking),
        "average_precision": average_columns(metrics.average_precision_score, *ranking),
        "accuracy": metrics.accuracy_score(*pair),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
        "precision": metrics.precision_score(*pair, zero_division=0),
        "recall": metrics.recall_score(*pair, zero_division=nan),
        "f1": metrics.f1_score(*pair, zero_division=nan),
    }
    assert_metrics_equal(tasks.BinaryTask, logits, targets, expected)


def test_classification(seed):
    logits, targets = draw_examples(seed, 5)
    pair = targets, logits.argmax(1)
    ranking = targets[:, None] == torch.arange(5), logits.double().log_softmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(*pair),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
        "f1": metrics.f1_score(*pair, average="macro", zero_division=nan),
        "auroc": average_columns(metrics.roc_auc_score, *ranking),
    }
    assert_metrics_equal(tasks.ClassificationTask, logits, targets, expected)


def test_multilabel(seed):
    logits, targets = draw_examples(seed, 4)
    is_positive = (targets[:, None] > torch.arange(4)).bool()
    expected = {
        "average_precision": average_columns(metrics.average_precision_score, is_positive, logits),
        "auroc": average_columns(metrics.roc_auc_score, is_positive, logits),
        "f1": metrics.f1_score(is_positive, logits > 0, average="macro", zero_division=nan),
        "micro_f1": metrics.f1_score(is_positive, logits > 0, average="micro", zero_division=nan),
    }
    assert_metrics_equal(tasks.MultilabelTask, logits, is_positive, expected)


def test_segmentation(seed):
    logits, targets = draw_examples(seed, 5)
    pair = targets, logits.argmax(1)
    options = {"labels": np.setdiff1d(torch.cat(pair), [0]), "average": "macro"}
    expected = {
        "dice": metrics.f1_score(*pair, **options) if seed else nan,
        "iou": metrics.jaccard_score(*pair, **options) if seed else nan,
        "pixel_accuracy": metrics.accuracy_score(*pair),
    }
    assert_metrics_equal(tasks.SegmentationTask, logits[..., None], targets[:, None], expected)
