"""What a run learns: batches, per-example loss and metrics. Subclass a task for your own."""

from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.binary import BinaryTask
from fedwarden_common.tasks.causal_lm import CausalLanguageModelTask
from fedwarden_common.tasks.classification import ClassificationTask
from fedwarden_common.tasks.multilabel import MultilabelTask
from fedwarden_common.tasks.regression import RegressionTask
from fedwarden_common.tasks.segmentation import SegmentationTask

__all__ = [
    "BinaryTask",
    "CausalLanguageModelTask",
    "ClassificationTask",
    "MultilabelTask",
    "RegressionTask",
    "SegmentationTask",
    "Task",
]
