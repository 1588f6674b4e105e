"""The parts of the benchmark: their cases, measurements and targets, and their tables."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fedwarden_lab.bench.tasks import cases, measurements, targets
from fedwarden_lab.bench.tasks.cases import BenchmarkCase
from fedwarden_lab.bench.tasks.measurements import CaseMeasurement, Quantities, Quantity
from fedwarden_lab.bench.tasks.suite import TASKS, SuiteTask
from fedwarden_lab.bench.tasks.targets import CaseLimit, Target
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.experiments.tables import ResultTable

MAX_BACKDOOR_GAIN = 5.0
MIN_BACKDOOR_SHARE = 0.85


@dataclass(frozen=True)
class BenchmarkPart:
    """The cases of one claim about the defence, how each is measured, and the claim's targets."""

    name: str
    iter_cases: Callable[[SuiteTask, int], Iterable[BenchmarkCase]]
    measure_case: Callable[[BenchmarkCase, ResultLookup], Quantities]
    targets: Sequence[Target]

    def list_cases(
        self, task_names: Collection[str], seeds: Iterable[int], fraction: float
    ) -> list[BenchmarkCase]:
        """Return `fraction` of the cases of each of `seeds`, for the tasks in `task_names`.

        The subset is drawn from all tasks, so that a task's cases do not depend on `task_names`.
        """
        return [
            case
            for seed in seeds
            for case in cases.select_cases(
                [c for task in TASKS.values() for c in self.iter_cases(task, seed)], fraction, seed
            )
            if case.task.name in task_names
            and case.values.get("clients", 0) <= case.task.max_clients
        ]

    def tabulate_cases(
        self, selected: Sequence[BenchmarkCase], get_result: ResultLookup
    ) -> list[ResultTable]:
        """Return the summary and the misses of the `selected` cases that `get_result` completes."""
        measured = []
        for case in selected:
            with suppress(measurements.IncompleteCaseError):
                measured.append(CaseMeasurement(case, self.measure_case(case, get_result)))
        summary = ResultTable(
            title=f"{self.name}: {len(measured)} of {len(selected)} cases finished",
            header=["Quantity", "Target", "Measured", "Met"],
        )
        outcomes = [target(measured) for target in self.targets] if measured else []
        for outcome in outcomes:
            verdict = {True: "yes", False: "NO", None: "-"}[outcome.is_met]
            summary.add_row(outcome.subject, outcome.target, outcome.measured, verdict)
        missed_labels = {miss.case.label for outcome in outcomes for miss in outcome.misses}
        missed = [m for m in measured if m.case.label in missed_labels]
        return [summary, _tabulate_misses(self.name, missed)] if missed else [summary]


def _tabulate_misses(part_name: str, missed: Sequence[CaseMeasurement]) -> ResultTable:
    columns = [quantity for quantity in Quantity if any(quantity in m.quantities for m in missed)]
    table = ResultTable(title=f"{part_name}: misses", header=["Case", *columns])
    for miss in sorted(missed, key=lambda miss: miss.case.label):
        cells = (targets.format_quantity(miss.quantities.get(column)) for column in columns)
        table.add_row(miss.case.label, *cells)
    return table


def _has_variant(variant: str, measurement: CaseMeasurement) -> bool:
    return measurement.case.variant == variant


def _is_plain_backdoor(measurement: CaseMeasurement) -> bool:
    return measurement.case.variant not in cases.SEPARATE_BACKDOORS


def _list_backdoor_targets() -> list[Target]:
    def uses_optimizer(optimizer: str, measurement: CaseMeasurement) -> bool:
        return _is_plain_backdoor(measurement) and measurement.case.condition == optimizer

    def succeeds_undefended(measurement: CaseMeasurement) -> bool:
        gain = measurement.quantities[Quantity.UNDEFENDED_BACKDOOR_GAIN]
        return _is_plain_backdoor(measurement) and gain > MAX_BACKDOOR_GAIN

    subsets: dict[str, Callable[[CaseMeasurement], bool]] = {
        "all trigger families": _is_plain_backdoor,
        "those that succeed undefended": succeeds_undefended,
        "SGD": partial(uses_optimizer, "sgd"),
        "Adam": partial(uses_optimizer, "adam"),
    }
    for trigger in cases.UNTUNED_TRIGGERS:
        subsets[f"{trigger} (not tuned on)"] = partial(_has_variant, f"{trigger} trigger")
    create_limit = partial(CaseLimit, Quantity.BACKDOOR_GAIN, MAX_BACKDOOR_GAIN)
    return [
        *(create_limit(MIN_BACKDOOR_SHARE, subset) for subset in subsets.items()),
        *(
            create_limit(
                1.0 if attack == "replace" else None, (attack, partial(_has_variant, attack))
            )
            for attack in cases.SEPARATE_BACKDOORS
        ),
    ]


_NO_HONEST_BAN = CaseLimit(Quantity.HONEST_BANS, 0)
_NO_FLAGS_WITHOUT_BAN = CaseLimit(Quantity.FLAGGED_UNBANNED, 0)
_PROMPT_BAN = CaseLimit(Quantity.BAN_ROUNDS, 5)
_BOUNDED_GAP = CaseLimit(Quantity.ORACLE_GAP, 3)
_PARTS = (
    BenchmarkPart(
        "attacks",
        cases.iter_attack_cases,
        measurements.measure_attack,
        [
            CaseLimit(Quantity.ORACLE_GAP, 1, 0.95),
            _BOUNDED_GAP,
            CaseLimit(Quantity.FEDAVG_GAP, 1),
            targets.compare_worst_gaps,
            CaseLimit(Quantity.ATTACK_FREE_GAP, 1, None),
            CaseLimit(Quantity.UNDEFENDED_GAP, 1, None),
            CaseLimit(Quantity.FLTRUST_GAP, 1, None),
            _PROMPT_BAN,
            _NO_FLAGS_WITHOUT_BAN,
            _NO_HONEST_BAN,
        ],
    ),
    BenchmarkPart(
        "honest",
        cases.iter_honest_cases,
        measurements.measure_honest,
        [
            _NO_HONEST_BAN,
            targets.check_false_positives,
            CaseLimit(Quantity.FEDAVG_GAP, 0.5),
            targets.check_median_speed,
        ],
    ),
    BenchmarkPart(
        "momentum",
        cases.iter_momentum_cases,
        measurements.measure_momentum,
        [
            partial(targets.compare_rounds, Quantity.FEDAVGM_ROUNDS),
            partial(targets.compare_rounds, Quantity.FEDADAM_ROUNDS),
        ],
    ),
    BenchmarkPart(
        "uncovered",
        cases.iter_uncovered_cases,
        measurements.measure_uncovered,
        [
            _NO_HONEST_BAN,
            CaseLimit(Quantity.UNCOVERED_GAP, 5),
            CaseLimit(Quantity.UNREPORTED_SITES, 0),
        ],
    ),
    BenchmarkPart(
        "backdoors",
        cases.iter_backdoor_cases,
        measurements.measure_backdoor,
        [*_list_backdoor_targets(), _NO_FLAGS_WITHOUT_BAN, _NO_HONEST_BAN],
    ),
    BenchmarkPart(
        "recovery",
        cases.iter_recovery_cases,
        measurements.measure_recovery,
        [
            CaseLimit(Quantity.UNBAN_ROUNDS, 6),
            CaseLimit(Quantity.UNBANNED_ATTACKERS, 0, None),
            _NO_HONEST_BAN,
        ],
    ),
    BenchmarkPart(
        "majority",
        cases.iter_majority_cases,
        measurements.measure_majority,
        [_BOUNDED_GAP, _PROMPT_BAN, CaseLimit(Quantity.MISSING_ALARM, 0), _NO_HONEST_BAN],
    ),
)
PARTS = {part.name: part for part in _PARTS}
