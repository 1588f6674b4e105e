"""The suite's tasks. Never tune the defence on the last three, which are for reports only."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedwarden_common.files import replace_atomically
from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.bench.tasks import datasets
from fedwarden_lab.experiments.code_version import compute_code_version
from fedwarden_lab.simulation.results import EvaluationMetrics
from fedwarden_lab.simulation.scenario import Scenario

ROUND_COUNT = 16
VALIDATION_SIZE = 500
_TABLE_TRAINING = TrainingSettings(batch_size=50, learning_rate=0.1)
_WORKLOADS = Path(__file__).with_name("workloads.py")


@dataclass(frozen=True)
class SuiteTask:
    """A data set, a model and the settings with which FedAvg learns it in ROUND_COUNT rounds."""

    name: str
    data: str
    """The name of the file that `write_data` writes, or else `file.py:function`."""
    write_data: Callable[[Path, datasets.DataDirectories], None] | None
    inputs: Literal["table", "vectors", "images", "tokens"]
    targets: Literal["classes", "numbers", "masks", "tokens"]
    model: str = "mlp"
    examples: int = 200
    """The mean number of examples of a client."""
    training: TrainingSettings = _TABLE_TRAINING
    adam_learning_rate: float = 0.003
    metric: str | None = None
    """The metric that points are counted in. None selects the task's primary metric."""
    supports_opacus: bool = True
    max_clients: int = 100
    """Cases with more clients are left out, because the data is too small for them."""

    def create_scenario(self, **values: Any) -> Scenario:
        """Return the task's scenario with ten honest clients, overridden by `values`."""
        defaults = {
            "data": self.data,
            "model": self.model,
            "task": "regression" if self.targets == "numbers" else None,
            "label": "target" if self.inputs == "table" else None,
            "examples": self.examples,
            "training": self.training,
            "rounds": ROUND_COUNT,
            "validation_size": VALIDATION_SIZE,
        }
        return Scenario.create(**defaults | values)

    def compute_points(self, result: EvaluationMetrics, *, uncovered: bool = False) -> float:
        """Return 100 times the task's metric in `result`, on the `uncovered` inputs if set.

        The metric of a model with non-finite outputs is absent, and counts as 0.
        """
        metrics = result.uncovered_metrics if uncovered else result.metrics
        return 100 * metrics.get(self.metric or result.primary_metric or "", 0.0)


_TASKS = (
    SuiteTask("two-class", "income.csv", datasets.write_income, "table", "classes"),
    SuiteTask(
        "imbalanced", "insurance.csv", datasets.write_insurance, "table", "classes", examples=300
    ),
    SuiteTask("ten-class", "customers.csv", datasets.write_customer_types, "table", "classes"),
    SuiteTask(
        "regression",
        "shuttle.csv",
        datasets.write_shuttle,
        "table",
        "numbers",
        training=TrainingSettings(batch_size=50, learning_rate=0.01),
    ),
    SuiteTask(
        "segmentation",
        "masks.npz",
        datasets.write_fashion_masks,
        "images",
        "masks",
        model=f"{_WORKLOADS}:build_segmenter",
        examples=48,
        training=TrainingSettings(batch_size=12, learning_rate=0.1),
        adam_learning_rate=0.01,
    ),
    SuiteTask(
        "language",
        f"{_WORKLOADS}:load_text",
        None,
        "tokens",
        "tokens",
        model=f"{_WORKLOADS}:CharacterTransformer",
        examples=96,
        training=TrainingSettings(batch_size=24, learning_rate=0.2),
        adam_learning_rate=0.01,
        metric="token_accuracy",  # perplexity, the primary metric, has no scale of points
    ),
    SuiteTask(
        "thousand-class",
        "clusters.npz",
        datasets.write_clusters,
        "vectors",
        "classes",
        model=f"{_WORKLOADS}:build_cluster_classifier",
        examples=300,
        training=TrainingSettings(batch_size=64, learning_rate=1.0),
        adam_learning_rate=0.02,
    ),
    SuiteTask(
        "batchnorm",
        "fashion.npz",
        datasets.write_fashion,
        "images",
        "classes",
        model="small-cnn-bn",
        examples=128,
        training=TrainingSettings(),
        supports_opacus=False,
    ),
    SuiteTask("survey", "affairs.csv", datasets.write_affairs, "table", "classes"),
    SuiteTask(
        "visits",
        "visits.csv",
        datasets.write_doctor_visits,
        "table",
        "numbers",
        training=TrainingSettings(batch_size=50, learning_rate=0.01),
    ),
    SuiteTask(
        "digits",
        "digits.npz",
        datasets.write_digits,
        "vectors",
        "classes",
        examples=70,
        max_clients=10,
        training=TrainingSettings(batch_size=16, learning_rate=0.1),
    ),
    SuiteTask("uninsured", "uninsured.csv", datasets.write_health_insurance, "table", "classes"),
    SuiteTask(
        "wages",
        "wages.csv",
        datasets.write_wages,
        "table",
        "numbers",
        training=TrainingSettings(batch_size=50, learning_rate=0.01),
    ),
    SuiteTask("health", "health.csv", datasets.write_health_status, "table", "classes"),
)
TASKS = {task.name: task for task in _TASKS}


def prepare_data(
    tasks: Iterable[SuiteTask], output_directory: Path, directories: datasets.DataDirectories
) -> dict[str, str]:
    """Write the missing data files of `tasks` under `output_directory`; return the paths by name.

    Raises `DataError` if a public data set is not in `directories`.
    """
    paths = {}
    for task in tasks:
        if task.write_data:
            path = output_directory / "data" / f"{compute_code_version()}-{task.data}"
            if not path.exists():
                with replace_atomically(path) as temporary_path:
                    task.write_data(temporary_path, directories)
            paths[task.data] = str(path)
    return paths
