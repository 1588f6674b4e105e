"""The AADD paper's experiments, compared with its published results."""

from dataclasses import dataclass
from pathlib import Path

from fedwarden_common.errors import validate_choice
from fedwarden_lab.experiments.experiment import create_figure
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.experiments.tables import (
    MISSING,
    ResultTable,
    compute_accuracy_drop,
    format_percent,
)
from fedwarden_lab.papers.aadd_protocol import (
    BASELINE_ACCURACY,
    BLACKLISTED,
    LABEL_ACCURACY,
    PUBLISHED,
)
from fedwarden_lab.simulation.results import ConfusionCounts, SimulationResult
from fedwarden_lab.simulation.scenario import NONE, Scenario

DETECTORS = ("aadd1", "aadd2", "median", "warden")


def select_attacks(names: list[str] | None) -> list[str]:
    """Return `names`, or all attacks, in the paper's order. Raises `ConfigurationError` if
    unknown."""
    selected = {validate_choice("published attack", name, PUBLISHED) for name in names or PUBLISHED}
    return [name for name in PUBLISHED if name in selected]


def select_detectors(names: list[str] | None) -> tuple[str, ...]:
    """Return `names`, or all detectors, in table order. Raises `ConfigurationError` if unknown."""
    selected = {
        validate_choice("detector", name, [*DETECTORS, NONE]) for name in names or DETECTORS
    }
    return tuple(name for name in DETECTORS if name in selected)


def _format_confusion(flags: ConfusionCounts) -> str:
    return f"{flags.tp} / {flags.fn} / {flags.fp} / {flags.tn}"


def _format_accuracy_drop(
    result: SimulationResult | None, baseline: SimulationResult | None
) -> str:
    return f"{compute_accuracy_drop(result, baseline):.1f}" if result and baseline else MISSING


@dataclass(frozen=True)
class AaddExperiment:
    """Runs `attacks` on the `clean` scenario, with each of `detectors` in watch mode.

    Unless `acting_epochs` is 0, it also runs each detector as the active one, with that many
    epochs.
    """

    clean: Scenario
    acting_epochs: int
    attacks: list[str]
    detectors: tuple[str, ...] = DETECTORS

    def _get_watch_scenario(self, attack: str) -> Scenario:
        """Return the scenario of the paper's tables II to VI, in which no update is excluded."""
        return self.clean.replace(attack=attack, watch=self.detectors)

    def _get_blacklist_result(self, get_result: ResultLookup) -> SimulationResult | None:
        is_selected = "lazy" in self.attacks
        return (
            get_result(self.clean.replace(attack="lazy", detector="aadd2")) if is_selected else None
        )

    def tabulate(self, get_result: ResultLookup) -> list[ResultTable]:
        """Return the tables for the results that `get_result` provides."""
        tables = [self._tabulate_accuracy(get_result), self._tabulate_labels(get_result)]
        if not self.detectors:
            return tables
        tables.insert(0, self._tabulate_confusion(get_result))
        return (
            [*tables, self._tabulate_active_detectors(get_result)] if self.acting_epochs else tables
        )

    def _tabulate_confusion(self, get_result: ResultLookup) -> ResultTable:
        title = "Client-rounds caught / missed / falsely flagged / rightly passed"
        table = ResultTable(title=title, header=["Attack", "Published", *self.detectors])
        published, totals = ConfusionCounts(), dict.fromkeys(self.detectors, ConfusionCounts())
        for attack in self.attacks:
            paper, result = PUBLISHED[attack], get_result(self._get_watch_scenario(attack))
            found = {name: result.watched[name] for name in self.detectors} if result else {}
            cited = f"{_format_confusion(paper.flags)} ({paper.detector})"
            table.add_row(attack, cited, *map(_format_confusion, found.values()))
            if found:
                published += paper.flags
                totals = {name: totals[name] + found[name] for name in self.detectors}
        table.add_row(
            "total", _format_confusion(published), *map(_format_confusion, totals.values())
        )
        if baseline := get_result(self._get_watch_scenario(NONE)):
            table.add_row(
                "no attack",
                "-",
                *(_format_confusion(baseline.watched[name]) for name in self.detectors),
            )
        if blacklisted := self._get_blacklist_result(get_result):
            measured = (
                _format_confusion(blacklisted.flags) if d == "aadd2" else "-"
                for d in self.detectors
            )
            table.add_row(
                "lazy, blacklisted", f"{_format_confusion(BLACKLISTED.flags)} (aadd2)", *measured
            )
        return table

    def _get_results(self, get_result: ResultLookup) -> dict[str, SimulationResult | None]:
        runs = {attack: get_result(self._get_watch_scenario(attack)) for attack in self.attacks}
        if "lazy" in self.attacks:
            runs["lazy, blacklisted"] = self._get_blacklist_result(get_result)
        return runs

    def _tabulate_accuracy(self, get_result: ResultLookup) -> ResultTable:
        header = ["Run", "Published, points lost", "Ours, points lost", "Our accuracy"]
        table = ResultTable(title="What the attacks cost", header=header)
        baseline = get_result(self._get_watch_scenario(NONE))
        for name, result in {"baseline": baseline, **self._get_results(get_result)}.items():
            published: object = PUBLISHED.get(name, BLACKLISTED).accuracy_drop
            if name == "baseline":
                published = f"0 (accuracy {format_percent(BASELINE_ACCURACY)})"
            accuracy = format_percent(result.accuracy) if result else MISSING
            table.add_row(name, published, _format_accuracy_drop(result, baseline), accuracy)
        return table

    def _tabulate_labels(self, get_result: ResultLookup) -> ResultTable:
        title = "Accuracy by label, in percent (published in brackets)"
        table = ResultTable(title=title, header=["Run", *map(str, range(10))])
        for name, run in {
            "baseline": get_result(self._get_watch_scenario(NONE)),
            **self._get_results(get_result),
        }.items():
            measured = (
                [f"{100 * (accuracy or 0):.0f}" for accuracy in run.class_accuracy] if run else []
            )
            cited = [f" ({accuracy:.0f})" for accuracy in LABEL_ACCURACY.get(name, ())] or [""] * 10
            table.add_row(name, *(own + other for own, other in zip(measured, cited, strict=False)))
        return table

    def _tabulate_active_detectors(self, get_result: ResultLookup) -> ResultTable:
        title = f"Points lost when a detector acts, at {self.acting_epochs} epochs"
        table = ResultTable(title=title, header=["Attack", NONE, *self.detectors])
        training = self.clean.training.model_copy(update={"epochs": self.acting_epochs})
        baseline = get_result(self._get_watch_scenario(NONE).replace(training=training))
        for attack in self.attacks:
            watched = self._get_watch_scenario(attack).replace(training=training)
            acting = [watched.replace(detector=name, watch=()) for name in self.detectors]
            cells = [
                f"{_format_accuracy_drop(run, baseline)} ({_format_bans(run)})" if run else MISSING
                for run in map(get_result, acting)
            ]
            table.add_row(attack, _format_accuracy_drop(get_result(watched), baseline), *cells)
        table.notes.append(
            "In brackets: attackers + honest clients banned. The baseline's accuracy is "
            f"{format_percent(baseline.accuracy) if baseline else MISSING}."
        )
        return table

    def plot(self, get_result: ResultLookup, output_directory: Path) -> None:
        """Plot the flag rates from `get_result` to aadd.png in `output_directory`."""
        if not self.detectors:
            return
        figure = create_figure(11, 3.6)
        runs = {a: run for a in self.attacks if (run := get_result(self._get_watch_scenario(a)))}
        bars = {"published": [PUBLISHED[attack].flags for attack in runs]}
        bars |= {name: [run.watched[name] for run in runs.values()] for name in self.detectors}
        true_axes, false_axes = figure.subplots(1, 2)
        for index, (name, counts) in enumerate(bars.items()):
            positions = [
                position + (index - len(self.detectors) / 2) * 0.17 for position in range(len(runs))
            ]
            found = [100 * flags.tp / max(1, flags.tp + flags.fn) for flags in counts]
            true_axes.bar(positions, found, 0.16, label=name)
            false_axes.bar(
                positions, [100 * flags.fp / (flags.fp + flags.tn) for flags in counts], 0.16
            )
        for axes, kind in ((true_axes, "Poisoned"), (false_axes, "Honest")):
            axes.set_title(f"{kind} client-rounds flagged, %")
            axes.set_xticks(range(len(runs)), labels=list(runs))
        figure.legend(loc="outside upper center", ncols=len(bars))
        figure.savefig(output_directory / "aadd.png")


def _format_bans(result: SimulationResult) -> str:
    honest = len(result.honest_banned)
    return f"{len({ban.client for ban in result.bans}) - honest} + {honest}"
