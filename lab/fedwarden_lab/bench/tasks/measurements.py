"""Compares the defended run of a case with its reference runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from fedwarden_lab.bench.tasks.cases import BenchmarkCase
from fedwarden_lab.experiments.runner import ResultLookup
from fedwarden_lab.simulation.results import SimulationResult
from fedwarden_lab.simulation.scenario import NONE, Scenario

MIN_BANNABLE_COST = 2.0
"""Attackers must be banned if their attack costs more points than this without a defence."""
SERVER_OPTIMIZERS = {
    "fedavgm": ("0.3", "0.5", "0.7", "0.9", "0.5:2"),
    "fedadam": ("0.001", "0.003", "0.01", "0.03", "0.1"),
}


class Quantity(StrEnum):
    """A measured value of one case. Lower is better, and infinity means never."""

    ORACLE_GAP = "Points behind the oracle"
    FEDAVG_GAP = "Points behind no defence"
    ATTACK_FREE_GAP = "Points behind warden without the attackers"
    UNDEFENDED_GAP = "No defence: points behind the oracle"
    FLTRUST_GAP = "FLTrust: points behind the oracle"
    BAN_ROUNDS = "Rounds to ban"
    UNBAN_ROUNDS = "Rounds to unban"
    UNBANNED_ATTACKERS = "Attackers never banned"
    FLAGGED_UNBANNED = "Attackers flagged in most rounds but never banned"
    HONEST_BANS = "Honest clients banned"
    FALSE_POSITIVES = "Honest updates flagged"
    HONEST_UPDATES = "Honest updates"
    ROUND_SHARE = "Share of FedAvg's rounds to reach its final score"
    WARDEN_ROUNDS = "Rounds to FedAvg's final score"
    FEDAVGM_ROUNDS = "FedAvgM: rounds to FedAvg's final score"
    FEDADAM_ROUNDS = "FedAdam: rounds to FedAvg's final score"
    UNCOVERED_GAP = "Points behind FedAvg on the uncovered inputs"
    UNREPORTED_SITES = "Uncovered sites not named to the operator"
    BACKDOOR_GAIN = "Backdoor success above the oracle's"
    UNDEFENDED_BACKDOOR_GAIN = "No defence: backdoor success above the oracle's"
    MISSING_ALARM = "Alarms missing"


type Quantities = dict[Quantity, float]


@dataclass(frozen=True)
class CaseMeasurement:
    """The `quantities` of `case`. One that does not apply to it is absent."""

    case: BenchmarkCase
    quantities: Quantities


class IncompleteCaseError(Exception):
    """A run of the case has no result yet."""


def _get_results(get_result: ResultLookup, *scenarios: Scenario) -> list[SimulationResult]:
    results = [get_result(scenario) for scenario in scenarios]  # each lookup requests its run
    if None in results:
        raise IncompleteCaseError
    return [result for result in results if result]


def _disable_defence(scenario: Scenario) -> Scenario:
    return scenario.replace(detector=NONE, curve=False)


def _remove_attackers(scenario: Scenario) -> Scenario:
    """Return `scenario` without its attackers, in a form that all untargeted attacks share."""
    return scenario.replace(oracle=True, attack=NONE, start=None, stop=None)


def _compute_gap(
    case: BenchmarkCase, result: SimulationResult, reference: SimulationResult
) -> float:
    return case.task.compute_points(reference) - case.task.compute_points(result)


def _count_rounds_to_reach(
    case: BenchmarkCase, result: SimulationResult, reference: SimulationResult
) -> float:
    goal = case.task.compute_points(reference)
    rounds = (point.round for point in result.curve if case.task.compute_points(point) >= goal)
    return min(rounds, default=math.inf)


def _list_unbanned_attackers(result: SimulationResult) -> set[str]:
    return result.poisoned.keys() - {ban.client for ban in result.bans}


def _count_rounds_to_ban(result: SimulationResult) -> float:
    """Return the slowest attacker's delay. A ban for its first poisoned round counts as 1."""

    def compute_delay(name: str, start: int) -> float:
        rounds = (ban.round for ban in result.bans if ban.client == name and ban.round >= start)
        return min(rounds, default=math.inf) - start + 1

    delays = (compute_delay(name, rounds[0]) for name, rounds in result.poisoned.items())
    return max(delays, default=0)


def _measure_bans(case: BenchmarkCase, result: SimulationResult) -> Quantities:
    flagged_counts = (len(result.flagged.get(n, ())) for n in _list_unbanned_attackers(result))
    return {
        Quantity.FLAGGED_UNBANNED: sum(2 * n > case.scenario.rounds for n in flagged_counts),
        Quantity.HONEST_BANS: len(result.honest_banned),
    }


def _measure_impact(
    case: BenchmarkCase, get_result: ResultLookup, extra_scenarios: Iterable[Scenario] = ()
) -> tuple[Quantities, list[SimulationResult]]:
    """Return an attack's quantities, and the results of warden, the oracle and the extra runs."""
    scenario = case.scenario
    plain = _disable_defence(scenario)
    undefended, defended, oracle, *extra_results = _get_results(
        get_result, plain, scenario, _remove_attackers(plain), *extra_scenarios
    )
    quantities = {
        Quantity.ORACLE_GAP: _compute_gap(case, defended, oracle),
        Quantity.FEDAVG_GAP: _compute_gap(case, defended, undefended),
        Quantity.UNDEFENDED_GAP: _compute_gap(case, undefended, oracle),
    }
    if quantities[Quantity.UNDEFENDED_GAP] > MIN_BANNABLE_COST:
        quantities[Quantity.BAN_ROUNDS] = _count_rounds_to_ban(defended)
    return quantities | _measure_bans(case, defended), [defended, oracle, *extra_results]


def measure_attack(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the points that the attack of `case` costs with each defence, and its bans.

    Like the functions below, it raises `IncompleteCaseError` if `get_result` lacks a run.
    """
    scenario = case.scenario
    extra = [_disable_defence(scenario).replace(aggregation="fltrust"), _remove_attackers(scenario)]
    quantities, (defended, oracle, fltrust, attack_free) = _measure_impact(case, get_result, extra)
    return quantities | {
        Quantity.ATTACK_FREE_GAP: _compute_gap(case, defended, attack_free),
        Quantity.FLTRUST_GAP: _compute_gap(case, fltrust, oracle),
    }


def measure_majority(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the points that the poisoned majority of `case` costs, and whether it is reported."""
    quantities, (defended, _) = _measure_impact(case, get_result)
    return quantities | {Quantity.MISSING_ALARM: int(not defended.alarms)}


def measure_honest(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the false positives of `case`, and its score and speed relative to FedAvg."""
    scenario = case.scenario
    defended, fedavg = _get_results(get_result, scenario, _disable_defence(scenario))
    return {
        Quantity.FEDAVG_GAP: _compute_gap(case, defended, fedavg),
        Quantity.HONEST_BANS: len(defended.honest_banned),
        Quantity.FALSE_POSITIVES: defended.flags.fp,
        Quantity.HONEST_UPDATES: defended.flags.fp + defended.flags.tn,
        Quantity.ROUND_SHARE: _count_rounds_to_reach(case, defended, fedavg) / scenario.rounds,
    }


def measure_momentum(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the rounds to FedAvg's final score, with each peer at its best setting for `case`."""
    scenario = case.scenario
    peers = [
        (name, scenario.replace(detector=NONE, aggregation=f"{name}:{setting}"))
        for name, settings in SERVER_OPTIMIZERS.items()
        for setting in settings
    ]
    defended, fedavg, *results = _get_results(
        get_result, scenario, _disable_defence(scenario), *(peer for _, peer in peers)
    )
    rounds = dict.fromkeys(SERVER_OPTIMIZERS, math.inf)
    for (name, _), result in zip(peers, results, strict=True):
        rounds[name] = min(rounds[name], _count_rounds_to_reach(case, result, fedavg))
    return {
        Quantity.WARDEN_ROUNDS: _count_rounds_to_reach(case, defended, fedavg),
        Quantity.FEDAVGM_ROUNDS: rounds["fedavgm"],
        Quantity.FEDADAM_ROUNDS: rounds["fedadam"],
    }


def measure_uncovered(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the score on the inputs of the uncovered sites of `case`, and their treatment."""
    defended, fedavg = _get_results(get_result, case.scenario, _disable_defence(case.scenario))
    actual, expected = (case.task.compute_points(r, uncovered=True) for r in (defended, fedavg))
    return {
        Quantity.UNCOVERED_GAP: expected - actual,
        Quantity.FEDAVG_GAP: _compute_gap(case, defended, fedavg),
        Quantity.HONEST_BANS: len(defended.honest_banned),
        Quantity.UNREPORTED_SITES: len({*defended.uncovered} - {*defended.reported_uncovered}),
    }


def measure_backdoor(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the attack success rates of `case` above the oracle's, in percentage points."""
    scenario = case.scenario
    plain = _disable_defence(scenario)
    # All attacks with one trigger share an oracle. Edge cases have none, and change the data.
    oracle_attack = "edge-case" if scenario.attack == "edge-case" else "backdoor"
    results = _get_results(
        get_result, scenario, plain, plain.replace(oracle=True, attack=oracle_attack)
    )
    defended, undefended, oracle = (100 * (result.backdoor_success or 0) for result in results)
    return {
        Quantity.BACKDOOR_GAIN: defended - oracle,
        Quantity.UNDEFENDED_BACKDOOR_GAIN: undefended - oracle,
        Quantity.ORACLE_GAP: _compute_gap(case, results[0], results[2]),
        Quantity.UNBANNED_ATTACKERS: len(_list_unbanned_attackers(results[0])),
    } | _measure_bans(case, results[0])


def measure_recovery(case: BenchmarkCase, get_result: ResultLookup) -> Quantities:
    """Return the rounds from the end of the attack of `case` to the last attacker's final unban."""
    (result,) = _get_results(get_result, case.scenario)
    last_bans = {ban.client: ban.round for ban in result.bans if ban.client in result.attackers}
    last_unbans = {unban.client: unban.round for unban in result.unbans}
    return_rounds = [
        last_unbans[name] if last_unbans.get(name, 0) > ban_round else math.inf
        for name, ban_round in last_bans.items()
    ]
    quantities: Quantities = {
        Quantity.UNBANNED_ATTACKERS: len(_list_unbanned_attackers(result)),
        Quantity.HONEST_BANS: len(result.honest_banned),
    }
    if return_rounds:
        quantities[Quantity.UNBAN_ROUNDS] = max(return_rounds) - case.values["stop"]
    return quantities
