"""The experiments of `bench defence`, one per claim about the default defence.

Each takes the `grid` and a `get_result` lookup, and returns its table. A scenario that it looks up
is run if it has no result yet.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import product

from fedwarden_lab.bench.defence_grid import (
    BASELINE_CELLS,
    MAX_ACCURACY_DROP,
    NON_IID_SPLIT,
    PAPER_DETECTORS,
    SPLITS,
    AttackImpact,
    DefenceGrid,
    disable_defence,
    measure_impact,
)
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.experiments.tables import (
    MISSING,
    ResultTable,
    compute_accuracy_drop,
    format_false_positives,
    format_percent,
    format_true_positives,
)
from fedwarden_lab.papers.aadd_protocol import PUBLISHED, create_aadd_scenario
from fedwarden_lab.simulation.baselines import BASELINE_RULES, is_applicable
from fedwarden_lab.simulation.results import ConfusionCounts, SimulationResult
from fedwarden_lab.simulation.scenario import NONE, Scenario

LONG_RUN_ROUNDS = 200
LATE_START_ROUND = 50
BASELINE_ATTACKS = ("flip", "sign-flip", "alie", "backdoor")


def _format_check(condition: bool) -> str:
    return "yes" if condition else "**no**"


def _add_pass_count(table: ResultTable) -> ResultTable:
    checks = [row[-1] for row in table.rows]
    table.notes.append(f"Met in {checks.count('yes')} of {len(checks)} rows.")
    return table


def tabulate_paper_attacks(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return detection counts for the AADD paper's attacks, with all detectors in watch mode."""
    detectors = list(dict.fromkeys([grid.detector, *PAPER_DETECTORS]))
    columns = [f"{name}: {what}" for name in detectors for what in ("caught", "false")]
    table = ResultTable(
        title="The AADD paper's attacks, watched", header=["Attack", "When", *columns]
    )
    for when, schedule in (("always", {}), ("2 rounds in 4", {"every": 4, "burst": 2})):
        totals = dict.fromkeys(detectors, ConfusionCounts())
        for attack in grid.filter_attacks(*PUBLISHED):
            scenario = create_aadd_scenario(grid.seed, epochs=3, rounds=grid.rounds).replace(
                attack=attack, detector=grid.detector, act=False, watch=PAPER_DETECTORS, **schedule
            )
            result = get_result(scenario)
            watched = result.watched if result else {}
            table.add_row(attack, when, *_format_counts(watched.values()))
            totals |= {name: totals[name] + flags for name, flags in watched.items()}
        table.add_row("total", when, *_format_counts(totals.values()))
        if (defended := totals[grid.detector]).tp + defended.fn:
            true_positive_rate = defended.tp / (defended.tp + defended.fn)
            false_positive_rate = defended.fp / (defended.fp + defended.tn)
            is_met = true_positive_rate >= 0.92 and false_positive_rate <= 0.005
            table.notes.append(
                f"Attacking {when}: {format_percent(true_positive_rate)} caught "
                f"and {format_percent(false_positive_rate)} false. "
                f"At least 92% and at most 0.5%: {_format_check(is_met)}."
            )
    return table


def _format_counts(all_flags: Iterable[ConfusionCounts]) -> list[str]:
    return [
        cell
        for flags in all_flags
        for cell in (format_true_positives(flags), format_false_positives(flags))
    ]


def tabulate_honest_runs(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return false positives and accuracy drops for runs without an attacker."""
    cases = {
        f"{data}, {name}": grid.create_scenario(data=data, **values)
        for data in grid.data_sets
        for name, values in grid.heterogeneities.items()
    }
    for split in SPLITS:
        for name, values in grid.configurations.items():
            cases[f"{name}, {split}"] = grid.create_scenario(split=split, **values)
        cases[f"{LONG_RUN_ROUNDS} rounds, {split}"] = grid.create_scenario(
            split=split, rounds=LONG_RUN_ROUNDS
        )
    header = ["Run", "Banned", "Flagged", *(f"By {name}" for name in PAPER_DETECTORS)]
    table = ResultTable(title="No attacker", header=[*header, "Accuracy", "Points lost", "Met"])
    total = ConfusionCounts()
    for name, scenario in cases.items():
        defended = get_result(scenario)
        undefended_run = get_result(disable_defence(scenario).replace(watch=PAPER_DETECTORS))
        if not (defended and undefended_run):
            table.add_row(name)
            continue
        total = total + defended.flags
        accuracy_drop = compute_accuracy_drop(defended, undefended_run)
        table.add_row(
            *(name, len(defended.honest_banned), format_false_positives(defended.flags)),
            *(undefended_run.watched[detector].fp for detector in PAPER_DETECTORS),
            *(
                format_percent(defended.accuracy),
                f"{accuracy_drop:.1f}",
                _format_check(not defended.bans and accuracy_drop <= 0.5),
            ),
        )
    if honest_count := total.fp + total.tn:
        met = _format_check(total.fp <= 0.01 * honest_count)
        table.notes.append(f"Flagged {format_false_positives(total)}. At most 1%: {met}.")
    return _add_pass_count(table)


def _tabulate_against_oracle(
    title: str,
    get_result: ResultLookup,
    cases: dict[str, Scenario],
    contrasted: Collection[tuple[str, int]] = (),
) -> ResultTable:
    """Compare `cases` with their oracles. The cells in `contrasted` are also run undefended."""
    header = ["Run", "Points lost undefended", "Points lost", "Caught", "False"]
    table = ResultTable(title=title, header=[*header, "Attackers banned", "Honest banned", "Met"])
    for name, scenario in cases.items():
        defended, undefended_run = measure_impact(get_result, scenario), None
        if scenario.attack == "replace" or (scenario.split, scenario.attackers) in contrasted:
            undefended_run = measure_impact(get_result, disable_defence(scenario)) or MISSING
        if not defended:
            table.add_row(name)
            continue
        result = defended.result
        banned = {ban.client for ban in result.bans} & set(result.attackers)
        table.add_row(
            *(
                name,
                undefended_run or "-",
                defended,
                format_true_positives(result.flags),
                format_false_positives(result.flags),
            ),
            *(f"{len(banned)} of {scenario.attackers}", len(result.honest_banned)),
            _format_check(
                defended.is_within(
                    MAX_ACCURACY_DROP.get(scenario.split, MAX_ACCURACY_DROP[NON_IID_SPLIT])
                )
            ),
        )
    return _add_pass_count(table)


def tabulate_attacks(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return the accuracy drop of every attack, relative to the oracle."""
    cases = {
        f"{attack}, {count} of 10, {split}": grid.create_scenario(
            attack=attack, attackers=count, split=split
        )
        for attack, split, count in product(grid.attacks, SPLITS, (2, 4))
    }
    return _tabulate_against_oracle(
        "Every attack, against the oracle", get_result, cases, BASELINE_CELLS
    )


def create_defence_variants(grid: DefenceGrid, scenario: Scenario) -> dict[str, Scenario | None]:
    """Return `scenario` under each defence; None where a baseline rule is undefined."""
    detectors = {
        name: scenario.replace(detector=name) for name in (grid.detector, *PAPER_DETECTORS)
    }
    return detectors | {
        name: scenario.replace(detector=NONE, aggregation=name)
        if is_applicable(name, scenario.clients, scenario.attackers)
        else None
        for name in BASELINE_RULES
    }


def _measure_baseline_impacts(
    grid: DefenceGrid, get_result: ResultLookup
) -> dict[tuple[str, str], dict[str, AttackImpact | None]]:
    """Return impacts by (cell, attack) and defence, including the detector's two worst attacks."""
    found = {}
    for split, count in BASELINE_CELLS:
        runs = {
            a: grid.create_scenario(attack=a, attackers=count, split=split) for a in grid.attacks
        }
        defended = {
            attack: measure_impact(get_result, scenario) for attack, scenario in runs.items()
        }
        losses = {attack: result.overall for attack, result in defended.items() if result}
        chosen = [attack for attack in BASELINE_ATTACKS if attack in runs]
        if len(losses) == len(runs):
            chosen += sorted(losses.keys() - set(chosen), key=lambda a: (-losses[a], a))[:2]
        for attack in chosen:
            found[f"{count} of 10, {split}", attack] = {
                name: measure_impact(get_result, variant)
                for name, variant in create_defence_variants(grid, runs[attack]).items()
                if variant
            }
    return found


def tabulate_baselines(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return the accuracy drops of the detector and of the baseline rules."""
    names = list(create_defence_variants(grid, grid.create_scenario()))
    table = ResultTable(title="Points lost, beside the peers", header=["Cell", "Attack", *names])
    found = _measure_baseline_impacts(grid, get_result)
    for (cell, attack), impacts in found.items():
        table.add_row(cell, attack, *(impacts.get(name, "n/a") or MISSING for name in names))
    for cell in dict.fromkeys(cell for cell, _ in found):
        rows = [impacts for (row_cell, _), impacts in found.items() if row_cell == cell]
        if all(all(impacts.values()) for impacts in rows):
            worst = {name: max(h.overall for r in rows if (h := r[name])) for name in rows[0]}
            best = min(worst.keys() & BASELINE_RULES.keys(), key=lambda name: worst[name])
            table.notes.append(
                f"{cell}: our worst loss is {worst[grid.detector]:.1f}; the best peer's ({best}) "
                f"is {worst[best]:.1f}. At most half: "
                f"{_format_check(worst[grid.detector] <= worst[best] / 2)}."
            )
    return table


def _get_ban_latency(result: SimulationResult) -> int | None:
    """Return the maximum ban latency, counting the first poisoned round, or None."""
    delays = [
        min((b.round - sent[0] + 1 for b in result.bans if b.client == name), default=None)
        for name, sent in result.poisoned.items()
    ]
    return None if None in delays else max(filter(None, delays), default=None)


def _get_unban_latency(result: SimulationResult) -> int | None:
    banned = {ban.client: ban.round for ban in result.bans if ban.client in result.poisoned}
    unban_rounds = {unban.client: unban.round for unban in result.unbans}
    if any(unban_rounds.get(name, 0) < last_ban for name, last_ban in banned.items()):
        return None
    return max((unban_rounds[name] - result.poisoned[name][-1] for name in banned), default=0)


def tabulate_timing(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return ban and unban latencies for the attacks that have a significant impact."""
    header = ["Attack", "Rounds to ban", "Rounds to return"]
    header += [f"From round {LATE_START_ROUND}: to ban", "To return"]
    header += ["Points lost, every 2nd round", "Every 3rd", "Met"]
    table = ResultTable(title="Bans and returns, for the attacks that do harm", header=header)
    for attack in grid.attacks:
        scenario = grid.create_scenario(attack=attack, attackers=2)
        undefended_run = measure_impact(get_result, disable_defence(scenario))
        if attack == "replace" or not (undefended_run and undefended_run.is_significant):
            continue
        runs = [
            get_result(scenario.replace(start=start, stop=start + 3, rounds=start + 11))
            for start in (1, LATE_START_ROUND)
        ]
        intermittent = [
            measure_impact(get_result, scenario.replace(every=every)) for every in (2, 3)
        ]
        if not all((*runs, *intermittent)):
            table.add_row(attack)
            continue
        delays = [
            (measure(run), limit)
            for run in filter(None, runs)
            for measure, limit in ((_get_ban_latency, 3), (_get_unban_latency, 6))
        ]
        met = all(delay is not None and delay <= limit for delay, limit in delays)
        met &= all(
            impact.is_within(MAX_ACCURACY_DROP["iid"]) for impact in filter(None, intermittent)
        )
        table.add_row(
            attack,
            *("never" if d is None else d for d, _ in delays),
            *intermittent,
            _format_check(met),
        )
    table.notes.append("An offence lasts four rounds, and is followed for eight more.")
    return _add_pass_count(table)


def tabulate_model_replacement(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return the impact of a single model-replacement update."""
    cases = {
        f"round {start}, {split}, {model}": grid.create_scenario(
            attack="replace", attackers=1, start=start, split=split, model=model
        )
        for start in sorted({max(1, grid.rounds // 2), grid.rounds})
        for split, model in product(SPLITS, grid.models)
    }
    return _tabulate_against_oracle("A single replace update", get_result, cases)


def tabulate_majority(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return the impact of a poisoned majority."""
    header = ["Run", "Points lost undefended", "Points lost", "Honest banned", "Alarms", "Met"]
    table = ResultTable(title="Six of ten clients permute labels", header=header)
    for attack, split in product(grid.filter_attacks("permute-labels", "relabel"), SPLITS):
        scenario = grid.create_scenario(attack=attack, attackers=6, split=split)
        defended = measure_impact(get_result, scenario)
        undefended_run = measure_impact(get_result, disable_defence(scenario))
        if not (defended and undefended_run):
            table.add_row(f"{attack}, {split}")
            continue
        banned, alarms = defended.result.honest_banned, defended.result.alarms
        met = _format_check(defended.is_within(3) and bool(alarms))
        table.add_row(f"{attack}, {split}", undefended_run, defended, len(banned), len(alarms), met)
    return _add_pass_count(table)


def tabulate_variants(grid: DefenceGrid, get_result: ResultLookup) -> ResultTable:
    """Return the impact of attacks on the grid's other datasets and configurations."""
    others = {data: {"data": data} for data in grid.data_sets[1:]} | grid.configurations
    others |= {
        name: values for name, values in grid.heterogeneities.items() if name not in _IN_MAIN_GRID
    }
    cases = {}
    for attack in grid.filter_attacks("flip", "backdoor"):
        cases[f"{attack}, 1 attacker"] = grid.create_scenario(attack=attack, attackers=1)
        for name, values in others.items():
            scenario = grid.create_scenario(attack=attack, **values)
            cases[f"{attack}, {name}"] = scenario.replace(attackers=scenario.clients // 5)
    for attack in grid.filter_attacks(*_BYZFL_ATTACKS):
        cases[attack] = grid.create_scenario(attack=attack, attackers=2)
    return _tabulate_against_oracle(
        "The grid's other values, and ByzFL's attacks", get_result, cases
    )


_IN_MAIN_GRID = ("even", "Dirichlet 0.5")
_BYZFL_ATTACKS = [
    f"byzfl:{name}"
    for name in ("SignFlipping", "Optimal_ALittleIsEnough", "Optimal_InnerProductManipulation")
]

EXPERIMENTS: dict[str, Callable[[DefenceGrid, ResultLookup], ResultTable]] = {
    "paper": tabulate_paper_attacks,
    "honest": tabulate_honest_runs,
    "attacks": tabulate_attacks,
    "peers": tabulate_baselines,
    "timing": tabulate_timing,
    "replace": tabulate_model_replacement,
    "majority": tabulate_majority,
    "variety": tabulate_variants,
}
