"""The defence's targets, and their evaluation on the measured cases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from fedwarden_lab.bench.tasks.measurements import CaseMeasurement, Quantity

MAX_FALSE_POSITIVE_RATE = 0.005
MAX_ROUND_SHARE = 0.5
MAX_FLTRUST_RATIO = 0.5


@dataclass(frozen=True)
class TargetOutcome:
    """A row of a summary. `is_met` is None if there is no target, or no case to judge it on."""

    subject: str
    target: str
    measured: str = "no cases"
    is_met: bool | None = None
    misses: list[CaseMeasurement] = field(default_factory=list)


type Target = Callable[[Sequence[CaseMeasurement]], TargetOutcome]
"""Evaluates one target on a part's measurements, of which there is at least one."""


def format_quantity(value: float | None) -> str:
    """Return `value` with at most two decimals; "never" for infinity, and "-" for None."""
    if value is None:
        return "-"
    return "never" if value == math.inf else f"{round(value, 2) + 0:g}"


@dataclass(frozen=True)
class CaseLimit:
    """`quantity` is at most `limit` in the fraction `share` of the cases; None only reports it.

    If `subset` is given, it names and selects the cases that count.
    """

    quantity: Quantity
    limit: float
    share: float | None = 1.0
    subset: tuple[str, Callable[[CaseMeasurement], bool]] | None = None

    def __call__(self, measurements: Sequence[CaseMeasurement]) -> TargetOutcome:
        name, is_selected = self.subset or ("", lambda _: True)
        subject = f"{self.quantity}{name and ': '}{name}"
        scope = "(reported only)" if self.share is None else f"in {self.share:.0%} of cases"
        target = f"at most {self.limit:g} {scope}"
        selected = [m for m in measurements if self.quantity in m.quantities and is_selected(m)]
        if not selected:
            return TargetOutcome(subject, target)
        values = [m.quantities[self.quantity] for m in selected]
        # Rounded, because a difference of exactly `limit` points has a floating-point error.
        misses = [m for m in selected if round(m.quantities[self.quantity], 6) > self.limit]
        pass_count = len(selected) - len(misses)
        measured = (
            f"{pass_count} of {len(selected)} ({pass_count / len(selected):.0%}); "
            f"median {format_quantity(median(values))}, worst {format_quantity(max(values))}"
        )
        if self.share is None:
            return TargetOutcome(subject, target, measured)
        is_met = pass_count / len(selected) >= self.share
        return TargetOutcome(subject, target, measured, is_met, misses)


def _list_values(measurements: Sequence[CaseMeasurement], quantity: Quantity) -> list[float]:
    return [measurement.quantities[quantity] for measurement in measurements]


def compare_worst_gaps(measurements: Sequence[CaseMeasurement]) -> TargetOutcome:
    """Compare warden's largest gap to the oracle in `measurements` with FLTrust's."""
    warden = max(_list_values(measurements, Quantity.ORACLE_GAP))
    fltrust = max(_list_values(measurements, Quantity.FLTRUST_GAP))
    return TargetOutcome(
        "Worst gap to the oracle",
        f"at most {MAX_FLTRUST_RATIO:.0%} of FLTrust's",
        f"{format_quantity(warden)} against {format_quantity(fltrust)}",
        warden <= MAX_FLTRUST_RATIO * max(fltrust, 0),
    )


def check_false_positives(measurements: Sequence[CaseMeasurement]) -> TargetOutcome:
    """Check the false-positive rate over all updates of `measurements`."""
    flagged = _list_values(measurements, Quantity.FALSE_POSITIVES)
    totals = _list_values(measurements, Quantity.HONEST_UPDATES)
    rate = sum(flagged) / max(1, sum(totals))
    return TargetOutcome(
        Quantity.FALSE_POSITIVES,
        f"at most {MAX_FALSE_POSITIVE_RATE:.1%} of all",
        f"{sum(flagged):.0f} of {sum(totals):.0f} ({rate:.2%})",
        rate <= MAX_FALSE_POSITIVE_RATE,
        [
            measurement
            for measurement, count, total in zip(measurements, flagged, totals, strict=True)
            if count > MAX_FALSE_POSITIVE_RATE * total
        ],
    )


def check_median_speed(measurements: Sequence[CaseMeasurement]) -> TargetOutcome:
    """Check the median share of FedAvg's rounds in which `measurements` reach its final score."""
    share = median(_list_values(measurements, Quantity.ROUND_SHARE))
    target = f"at most {MAX_ROUND_SHARE:g} at the median"
    return TargetOutcome(
        Quantity.ROUND_SHARE, target, format_quantity(share), share <= MAX_ROUND_SHARE
    )


def compare_rounds(peer: Quantity, measurements: Sequence[CaseMeasurement]) -> TargetOutcome:
    """Compare warden's rounds to FedAvg's final score in `measurements` with those in `peer`."""
    warden_median = median(_list_values(measurements, Quantity.WARDEN_ROUNDS))
    peer_median = median(_list_values(measurements, peer))
    misses = [m for m in measurements if m.quantities[Quantity.WARDEN_ROUNDS] >= m.quantities[peer]]
    measured = (
        f"warden {format_quantity(warden_median)} against {format_quantity(peer_median)}; "
        f"fewer in {len(measurements) - len(misses)} of {len(measurements)}"
    )
    target = "warden needs fewer at the median"
    return TargetOutcome(peer, target, measured, warden_median < peer_median, misses)
