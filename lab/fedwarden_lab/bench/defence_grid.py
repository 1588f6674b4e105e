"""The axes of the defence benchmark, and the reference runs for a defended scenario."""

from dataclasses import dataclass, replace
from typing import Any

from fedwarden_common.errors import DataError
from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.data.splits import load_splits
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.experiments.tables import compute_accuracy_drop
from fedwarden_lab.simulation.results import SimulationResult
from fedwarden_lab.simulation.scenario import NONE, Scenario

ATTACKS = (
    *("random-labels", "flip", "flip-to-random", "pixel-noise", "lazy"),
    *("constant-output", "permute-labels", "relabel", "random-weights"),
    *("sign-flip", "gaussian", "alie", "ipm:0.5", "ipm:2", "min-max", "mimic"),
    *("backdoor", "replace", "replay", "adaptive"),
)
NON_IID_SPLIT = "dirichlet:0.5"
SPLITS = ("iid", NON_IID_SPLIT)
MAX_ACCURACY_DROP = {"iid": 1.0, NON_IID_SPLIT: 2.0}
MAX_BACKDOOR_GAIN = 5.0
BASELINE_CELLS = (("iid", 2), (NON_IID_SPLIT, 4))
PAPER_DETECTORS = ("aadd2", "median")

DATA_SETS = ("fashion-mnist", "mnist", "cifar10")
MODELS = ("small-cnn", "small-cnn-bn")
HETEROGENEITIES: dict[str, dict[str, Any]] = {
    "even": {},
    "Dirichlet 0.5": {"split": NON_IID_SPLIT},
    "Dirichlet 0.1": {"split": "dirichlet:0.1"},
    "sizes 1 to 10": {"size_ratio": 10},
    "cameras": {"cameras": True},
    "30% sampled": {"sample": 0.3},
    "skew, sizes and cameras": {"split": NON_IID_SPLIT, "size_ratio": 10, "cameras": True},
}
_ADAM = TrainingSettings(optimizer="adam", learning_rate=0.001)
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "5 clients": {"clients": 5},
    "50 clients": {"clients": 50},
    "Adam": {"training": _ADAM},
    "BatchNorm": {"model": "small-cnn-bn"},
    "Adam and BatchNorm": {"training": _ADAM, "model": "small-cnn-bn"},
}


@dataclass(frozen=True)
class DefenceGrid:
    """The detector under test, and the datasets, models and attacks to test it with."""

    detector: str
    seed: int
    examples: int
    rounds: int
    selected_attacks: tuple[str, ...] = ()
    data_sets: tuple[str, ...] = DATA_SETS
    models: tuple[str, ...] = MODELS
    has_images: bool = True
    has_tokens: bool = False

    def with_custom_workload(self, data: str | None, model: str | None) -> DefenceGrid:
        """Return a grid for the user's `data` and `model`. Raises `DataError` without classes."""
        grid = replace(self, models=(model,)) if model else self
        if not data:
            return grid
        splits = load_splits(data, None, Scenario().validation_size)
        if splits.class_count < 2:
            raise DataError(
                f"The grid measures accuracy, and {data} has no classes. Simulate attacks on it "
                "with `fedwarden simulate`."
            )
        images, tokens = splits.test.are_images, not splits.test.main_input.is_floating_point()
        grid = replace(grid, data_sets=(data,), has_images=images, has_tokens=tokens)
        return grid if model or grid.has_images else replace(grid, models=("mlp",))

    @property
    def attacks(self) -> list[str]:
        """The selected attacks, or all that apply to the data."""
        return list(self.selected_attacks) or [
            attack for attack in ATTACKS if self.has_images or attack != "pixel-noise"
        ]

    @property
    def heterogeneities(self) -> dict[str, dict[str, Any]]:
        """Scenario values for each kind of client heterogeneity that applies to the data."""
        return {
            name: values
            for name, values in HETEROGENEITIES.items()
            if not (self.has_tokens and "cameras" in values)
        }

    @property
    def configurations(self) -> dict[str, dict[str, Any]]:
        """Scenario values for each training configuration that applies to the models."""
        return {
            name: values
            for name, values in CONFIGURATIONS.items()
            if values.get("model", self.models[0]) in self.models
        }

    def create_scenario(self, **values: Any) -> Scenario:
        """Return a scenario with the first dataset and model and ten clients, plus `values`."""
        defaults = {
            "data": self.data_sets[0],
            "model": self.models[0],
            "detector": self.detector,
            "seed": self.seed,
            "rounds": self.rounds,
            "examples": max(8, self.examples * 10 // max(10, values.get("clients", 10))),
        }
        return Scenario.create(**defaults | values)

    def filter_attacks(self, *attacks: str) -> list[str]:
        """Return those of `attacks` that `--attack` selects."""
        return [attack for attack in attacks if attack in (self.selected_attacks or attacks)]


def disable_defence(scenario: Scenario) -> Scenario:
    """Return `scenario` without a detector."""
    return scenario.replace(detector=NONE)


def create_oracle_scenario(scenario: Scenario) -> Scenario:
    """Return `scenario` with FedAvg and no attackers. One such run, which also measures the
    backdoor success rate, is the reference for every attack."""
    attack_values = {"attack": "backdoor", "start": None, "stop": None, "every": 1, "burst": 1}
    return disable_defence(scenario).replace(oracle=True, aggregation="fedavg", **attack_values)


@dataclass(frozen=True)
class AttackImpact:
    """The difference between a run and its oracle, in percentage points."""

    result: SimulationResult
    overall: float
    worst_class: float
    backdoor: float | None

    def is_within(self, points: float) -> bool:
        """Return whether the drop is at most `points`, with no backdoor and no honest ban."""
        bounded = self.overall <= points and (self.backdoor or 0) <= MAX_BACKDOOR_GAIN
        return bounded and not self.result.honest_banned

    @property
    def is_significant(self) -> bool:
        """Whether the attack costs over 1 point overall, or over 5 on a class or a backdoor."""
        return self.overall > 1 or self.worst_class > 5 or (self.backdoor or 0) > 5

    def __str__(self) -> str:
        backdoor = "" if self.backdoor is None else f" (backdoor {self.backdoor:+.1f})"
        return f"{self.overall:.1f}{backdoor}"


def measure_impact(get_result: ResultLookup, scenario: Scenario) -> AttackImpact | None:
    """Return the impact of `scenario`, or None if `get_result` lacks it or its oracle."""
    result, reference = get_result(scenario), get_result(create_oracle_scenario(scenario))
    if not (result and reference):
        return None
    pairs = zip(reference.class_accuracy, result.class_accuracy, strict=True)
    backdoor = None
    if result.backdoor_success is not None:
        backdoor = 100 * (result.backdoor_success - (reference.backdoor_success or 0))
    worst_class = 100 * max((expected or 0) - (actual or 0) for expected, actual in pairs)
    return AttackImpact(result, compute_accuracy_drop(result, reference), worst_class, backdoor)
