"""The result of a run: the coordinator's journal compared with the ground truth."""

from collections import Counter
from collections.abc import Collection

from pydantic import BaseModel

from fedwarden_common.metrics import Metrics
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_server.detection.warden.coverage import format_alarm
from fedwarden_server.storage import rows
from fedwarden_server.storage.journal import Journal


class ConfusionCounts(BaseModel):
    """Counts of client-rounds. Flagging an attacker's honest update is a false positive."""

    tp: int = 0
    fn: int = 0
    fp: int = 0
    tn: int = 0

    def __add__(self, other: ConfusionCounts) -> ConfusionCounts:
        return ConfusionCounts(**{name: count + getattr(other, name) for name, count in self})


class StandingChangeRecord(BaseModel):
    """A ban or unban of one client."""

    client: str
    round: int
    reason: str


class EvaluationMetrics(BaseModel):
    """A model's metrics on the test set; None where not applicable to the model or the attack."""

    metrics: Metrics = {}
    """The task's metrics. One that is undefined on the test data is absent."""
    primary_metric: str | None = None
    """The name of the metric that ranks models, as `init` chooses it."""
    accuracy: float | None = None
    loss: float | None = None
    class_accuracy: list[float | None] = []
    backdoor_success: float | None = None
    """Attack success rate: the fraction of eligible examples that get the backdoor's target."""
    uncovered_metrics: Metrics = {}
    """The task's metrics on test data of the uncovered clients' kind."""
    permuted: int | None = None
    """The number of examples predicted as the label that `permute-labels` assigns."""

    @property
    def score(self) -> float | None:
        """The value of the primary metric."""
        return self.metrics.get(self.primary_metric or "")


class CurvePoint(EvaluationMetrics):
    """The test metrics after one round."""

    round: int


class SimulationResult(EvaluationMetrics):
    """The final model's metrics, and the defence's flags and decisions."""

    attackers: list[str]
    uncovered: list[str] = []
    """The honest clients whose inputs the validation data does not cover."""
    reported_uncovered: list[str] = []
    """The clients that the coordinator named to the operator as not covered."""
    flags: ConfusionCounts
    watched: dict[str, ConfusionCounts]
    """By detector, including the active one."""
    bans: list[StandingChangeRecord]
    unbans: list[StandingChangeRecord]
    alarms: list[str]
    poisoned: dict[str, list[int]]
    """The rounds in which each attacker sent a poisoned update."""
    flagged: dict[str, list[int]]
    refused: int
    """Updates that failed validation. They are excluded from the confusion counts."""
    curve: list[CurvePoint] = []
    """Test metrics of the verified model by round, if `Scenario.curve` is set."""
    seconds: float = 0

    @property
    def honest_banned(self) -> list[str]:
        """The sorted names of the honest clients that were banned."""
        return sorted({ban.client for ban in self.bans} - set(self.attackers))


def read_result(
    journal: Journal,
    scenario: Scenario,
    poisoned: Collection[tuple[int, str]],
    metrics: EvaluationMetrics,
) -> SimulationResult:
    """Return the result of `scenario` from its `journal` and the final model's `metrics`.

    `poisoned` holds the round and the client of each poisoned update.
    """
    accepted = journal.participations.get_by_status(rows.ParticipationStatus.ACCEPTED)
    flagged_keys = {(f.detector, f.round, f.client) for f in journal.findings.get_all_flagged()}

    def count_flags(detector: str) -> ConfusionCounts:
        counts = Counter(
            ((a.trained_on, a.client) in poisoned, (detector, a.round, a.client) in flagged_keys)
            for a in accepted
        )
        return ConfusionCounts(
            tp=counts[True, True],
            fn=counts[True, False],
            fp=counts[False, True],
            tn=counts[False, False],
        )

    def list_changes(*names: str) -> list[StandingChangeRecord]:
        return [
            StandingChangeRecord(
                client=event.client, round=event.round, reason=event.fields["reason"]
            )
            for event in journal.events.get_all_client_events()
            if event.name in names
        ]

    alarms = [event.message for event in journal.events.get_by_name("defence.alarm")]
    watched = {detector: count_flags(detector) for detector in scenario.detectors}
    return SimulationResult(
        **dict(metrics),
        attackers=scenario.attacker_names,
        uncovered=scenario.select_sites(scenario.uncovered),
        reported_uncovered=[n for n in scenario.names if any(format_alarm(n) in a for a in alarms)],
        flags=watched[scenario.detector],
        watched=watched,
        bans=list_changes("client.banned", "client.disconnected"),
        unbans=list_changes("client.unbanned"),
        alarms=alarms,
        poisoned=_group_by_client(poisoned),
        flagged=_group_by_client(
            [(n, client) for by, n, client in flagged_keys if by == scenario.detector]
        ),
        refused=len(journal.participations.get_by_status(rows.ParticipationStatus.REFUSED)),
    )


def _group_by_client(pairs: Collection[tuple[int, str]]) -> dict[str, list[int]]:
    names = sorted({client for _, client in pairs})
    return {
        name: sorted(round_number for round_number, client in pairs if client == name)
        for name in names
    }
