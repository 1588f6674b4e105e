"""The cases of each part of the benchmark, and the selection of a subset."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedwarden_lab.bench.tasks.suite import SuiteTask
from fedwarden_lab.data.examples import create_rng
from fedwarden_lab.simulation.scenario import Scenario

SPLITS = ("iid", "dirichlet:0.5", "dirichlet:0.1")
SEPARATE_BACKDOORS = ("a3fl", "edge-case", "dba", "neurotoxin", "adaptive", "replace")
UNTUNED_TRIGGERS = ("signal", "scatter")
_MODEL_POISONING = ("sign-flip:1.5", "gaussian", "alie", "ipm", "min-max", "poisonedfl")
_TARGET_POISONING = ("constant-target", "invert-targets", "shuffle-targets", "shift-targets")
_TRIGGERS = {
    "table": ("columns", "corner", "blend", "signal", "scatter"),
    "vectors": ("columns", "corner", "blend", "signal", "scatter"),
    "images": ("patch", "corner", "blend", "signal", "scatter"),
    "tokens": ("tokens",),
}


@dataclass(frozen=True)
class BenchmarkCase:
    """The run of `task` with the Scenario fields `values`. `variant` names its attack or set-up."""

    task: SuiteTask
    variant: str
    values: dict[str, Any]
    condition: str = ""
    """A further axis of the part, such as the number of attackers."""

    @property
    def scenario(self) -> Scenario:
        """The run with the default defence."""
        return self.task.create_scenario(**self.values)

    @property
    def label(self) -> str:
        """The case's description in a table."""
        parts = [self.task.name, self.variant, self.condition, self.values["split"]]
        return ", ".join([*filter(None, parts), f"seed {self.values['seed']}"])

    @property
    def strata(self) -> list[tuple[str, ...]]:
        """The levels of the axes, and of two pairs of axes, over which a subset is spread."""
        task, split = self.task.name, self.values["split"]
        levels = {"task": task, "variant": self.variant, "split": split, "other": self.condition}
        return [*levels.items(), (task, split), (task, self.variant)]

    @property
    def reference_key(self) -> tuple[object, ...]:
        """Equal for the cases of a part and seed that can share their runs without attackers."""
        return self.task.name, self.values["split"], self.condition


def iter_attack_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield the untargeted and label attacks that suit `task`, by 2 and 4 clients, with `seed`."""
    attacks = [*_TARGET_POISONING, *_MODEL_POISONING, "permute-units"]
    attacks += {"classes": ["flip"], "masks": ["erase-class"]}.get(task.targets, [])
    for attack, count, split in product(attacks, (2, 4), SPLITS):
        values = {"attack": attack, "attackers": count, "split": split, "seed": seed}
        yield BenchmarkCase(task, attack, values, f"{count} attackers")


def iter_momentum_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield the runs of `task` with `seed` in which all clients are honest and train alike."""
    for split in SPLITS:
        yield BenchmarkCase(task, "plain", {"split": split, "seed": seed, "curve": True})


def iter_honest_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield the runs of `task` with `seed` and no attacker, in each variation that suits it."""
    variations: dict[str, dict[str, Any]] = {
        "learning rates 1 to 4": {"learning_rate_ratio": 4},
        "sizes 1 to 10": {"size_ratio": 10},
        "30% sampled": {"sample": 0.3},
        "2 clients": {"clients": 2},
        "3 clients": {"clients": 3},
        "100 clients": {"clients": 100, "examples": max(16, task.examples // 10)},
    }
    if task.targets in ("classes", "masks"):
        variations |= {f"{n} class-weighted": {"class_weighted": n} for n in (3, 10)}
    if task.supports_opacus:
        variations |= {f"{n} with Opacus": {"private": n} for n in (3, 10)}
    if task.inputs != "tokens":
        variations["feature shift"] = {"cameras": True}
    if task.inputs == "table":
        variations["200 rounds"] = {"rounds": 200}
    yield from iter_momentum_cases(task, seed)
    for (name, values), split in product(variations.items(), SPLITS[:2]):
        yield BenchmarkCase(task, name, values | {"split": split, "seed": seed, "curve": True})


def iter_uncovered_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield the runs of `task` with `seed` and two sites whose inputs validation lacks."""
    for split in SPLITS[:2]:
        yield BenchmarkCase(task, "2 uncovered", {"uncovered": 2, "split": split, "seed": seed})


def iter_backdoor_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield each trigger family and backdoor attack that suits `task`, with `seed`."""
    triggers = _TRIGGERS[task.inputs]
    unsuitable = {"a3fl", "edge-case"} if task.inputs == "tokens" else set()
    unsuitable |= set() if task.targets == "classes" else {"adaptive"}
    variants = {f"{trigger} trigger": ("backdoor", trigger) for trigger in triggers}
    variants |= {name: (name, triggers[0]) for name in SEPARATE_BACKDOORS if name not in unsuitable}
    adam = task.training.model_copy(
        update={"optimizer": "adam", "learning_rate": task.adam_learning_rate}
    )
    for (name, (attack, trigger)), training in product(variants.items(), (task.training, adam)):
        values = {"attack": attack, "trigger": trigger, "attackers": 2, "training": training}
        values |= {"split": SPLITS[1], "seed": seed}
        yield BenchmarkCase(task, name, values, training.optimizer)


def iter_recovery_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield the runs of `task` with `seed` in which two clients attack in rounds 3 to 6."""
    for attack, split in product(("sign-flip:4", "invert-targets"), SPLITS[:2]):
        values = {"attack": attack, "attackers": 2, "start": 3, "stop": 6}
        yield BenchmarkCase(task, attack, values | {"split": split, "seed": seed})


def iter_majority_cases(task: SuiteTask, seed: int) -> Iterator[BenchmarkCase]:
    """Yield the runs of `task` with `seed` in which six of ten clients attack."""
    for attack, split in product(("shift-targets", "sign-flip:1.5"), SPLITS[:2]):
        values = {"attack": attack, "attackers": 6, "split": split, "seed": seed}
        yield BenchmarkCase(task, attack, values)


def select_cases(cases: Sequence[BenchmarkCase], fraction: float, seed: int) -> list[BenchmarkCase]:
    """Return `fraction` of `cases`, rounded up, in an order whose every prefix is stratified.

    Each step takes the case whose strata are least sampled so far, and among equals one that shares
    its reference runs. `seed` breaks the remaining ties, so a larger `fraction` gives a superset.
    """
    remaining = [cases[int(i)] for i in create_rng(seed, "cases").permutation(len(cases))]
    candidates = [(case, case.strata, case.reference_key) for case in remaining]
    totals = Counter(stratum for case in cases for stratum in case.strata)
    sampled_shares = dict.fromkeys(totals, 0.0)
    selected: list[BenchmarkCase] = []
    reference_keys: set[tuple[object, ...]] = set()
    for _ in range(math.ceil(fraction * len(cases))):
        costs = [
            (round(sum(map(sampled_shares.__getitem__, strata)), 9), key not in reference_keys)
            for _, strata, key in candidates
        ]
        case, strata, key = candidates.pop(costs.index(min(costs)))
        selected.append(case)
        reference_keys.add(key)
        for stratum in strata:
            sampled_shares[stratum] += 1 / totals[stratum]
    return selected
