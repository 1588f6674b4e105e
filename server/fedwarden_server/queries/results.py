"""The typed results of queries. Their JSON form is public, on `--json`, gRPC and `/api`."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, SkipValidation

from fedwarden_common.metrics import Metrics
from fedwarden_common.privacy import PrivacySpend
from fedwarden_common.standing import Standing
from fedwarden_server.storage.rows import EventRow, Level

# The JSON key of each field whose name differs from it.
_JSON_KEYS = {
    "alerts": "concerns",
    "ban_threshold": "ban_at",
    "default_finding": "closeup",
    "findings": "closeups",
    "flagged_count": "flagged",
    "invited_count": "invited",
    "is_connected": "connected",
    "is_enrolled": "joined",
    "is_finished": "finished",
    "is_flagged": "flagged",
    "is_invited": "invited",
    "is_offline": "offline",
    "is_overridden": "by_operator",
    "is_paused": "paused",
    "is_responsive": "responsive",
    "is_running": "running",
    "is_stopped_early": "stopped_early",
    "last_event_id": "last_event",
    "last_completed": "last_done",
    "markers": "marks",
    "matrix": "grid",
    "max_round_count": "most_rounds",
    "override_until": "until",
    "planned_round_count": "rounds",
    "recent_events": "history",
    "recovery_condition": "outlook",
    "reinstated_rounds": "reinstated",
    "retracted_rounds": "retracted",
    "run_history": "course",
    "standing_counts": "standings",
    "unanalysed_count": "unanalysed",
    "update_status": "fate",
    "update_status_counts": "fates",
    "verified_round": "vetted_round",
    "wait_reason": "waiting",
}


class QueryResult(BaseModel):
    """Base class of the results. `model_validate` accepts what `to_json_value` returns."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        validate_by_name=True,
        alias_generator=lambda name: _JSON_KEYS.get(name, name),
    )

    def to_json_value(self) -> dict[str, Any]:
        """Returns the result under its public keys, as a value for `json.dumps`."""
        # A detector's details are passed through, whatever their type.
        return self.model_dump(by_alias=True, warnings=False)


class MatrixCell(NamedTuple):
    """One client in one round. A tuple, because a response holds up to 20,000 of them."""

    client: str
    standing: str | None
    update_status: str
    score: float | None
    threshold: float | None
    flagged: int | None  # 0 or 1, and None if the update has no finding
    outcome: str | None  # "flagged", "clean" or "not analysed"; None without a decided update
    weight: float | None  # as in `ClientRound`


class RoundDurations(QueryResult):
    """Seconds of the whole round, its slowest training and transfer, and its analysis."""

    round: float | None
    training: float | None
    transfer: float | None
    analysis: float | None


class MatrixColumn(QueryResult):
    """One round of the round matrix, with a cell for each selected client."""

    round: int
    seconds: RoundDurations
    cells: list[MatrixCell]


class AlertSummary(QueryResult):
    """An alert that currently applies."""

    event: str
    message: str


class ClientStanding(QueryResult):
    """A client's standing, its cause, and what would change it."""

    name: str
    standing: Standing
    reason: str
    is_enrolled: bool
    is_overridden: bool  # by an operator's ban, vouch or revocation
    override_until: float | None  # Unix time
    recovery_condition: str
    evidence: int | float | None
    ban_threshold: int | float | None
    is_invited: bool = False  # it has never joined, and `standing` is only the default
    ban_round: int | None = None  # with `ban_time` (Unix time), while it is banned or disconnected
    ban_time: float | None = None
    retracted_rounds: list[int] = []
    reinstated_rounds: list[int] = []  # retracted, but back in the model through a rollback

    @property
    def standing_label(self) -> str:
        """The standing, or "invited"."""
        return "invited" if self.is_invited else self.standing


class ClientStatus(ClientStanding):
    """A client's standing, its connection, and its score in the last completed round."""

    is_connected: bool
    score: float | None
    threshold: float | None
    privacy: PrivacySpend | None = None  # self-reported
    is_offline: bool = False  # it has a key, and the run in progress has no connection from it

    @property
    def score_ratio(self) -> float:
        """The score divided by its threshold, or 0 if there is no threshold."""
        return self.score / self.threshold if self.score is not None and self.threshold else 0.0


class CompletedRound(QueryResult):
    """A round whose verified model has been evaluated."""

    round: int
    seconds: RoundDurations
    accuracy: float | None
    loss: float | None
    closed_at: float | None
    update_status_counts: dict[str, int]
    flagged_count: int
    metrics: Metrics
    unanalysed_count: int = 0


class BestRound(QueryResult):
    """The round that `export --best` saves."""

    round: int
    metrics: Metrics


class SiteMetrics(QueryResult):
    """What one client reported for one round."""

    client: str
    round: int
    samples: int
    metrics: dict[str, float]
    is_pooled: bool  # False while the client is banned or disconnected


class SiteSummary(QueryResult):
    """The reports of all sites for one round, the worst by `ranking_metric` first."""

    round: int
    ranking_metric: str
    higher_is_better: bool
    worst_site: str | None
    pooled: dict[str, float]  # the mean of the sites' values, weighted by their limited counts
    sites: list[SiteMetrics]

    def format_summary(self) -> str:
        """Returns the pooled and the worst value of the ranking metric, as one line."""
        name = self.ranking_metric
        if not self.worst_site:
            return f"round {self.round}: only banned clients reported"
        site_count = sum(site.is_pooled and name in site.metrics for site in self.sites)
        return (
            f"round {self.round}: {name} {self.pooled[name]:.4g} (weighted mean of the values "
            f"that {site_count} site(s) report); worst: {self.worst_site}, "
            f"{self.sites[0].metrics[name]:.4g}"
        )


class RunStatus(QueryResult):
    """The current state of a run and of all its clients."""

    model: str
    round: int
    planned_round_count: int
    is_running: bool
    is_paused: bool
    is_finished: bool
    wait_reason: str
    alerts: list[AlertSummary]
    verified_round: int
    detector: str
    defence: str
    last_event_id: int
    last_completed: CompletedRound
    standing_counts: dict[Standing, int]  # without the invited clients
    clients: list[ClientStatus]
    primary_metric: str
    best: BestRound | None
    final_round: int  # the one that `export` saves by default
    export_advice: str
    is_stopped_early: bool
    site_evaluation: SiteSummary | None = None  # of a verified model, on the sites' held-out data
    site_training: SiteSummary | None = None  # in the last completed round
    invited_count: int = 0
    is_responsive: bool = True  # False if `serve` holds the lock but its heartbeat has stopped

    @property
    def connected_count(self) -> int:
        """The number of clients with an open control stream."""
        return sum(client.is_connected for client in self.clients)


class PeerScores(QueryResult):
    """Statistics of the other clients' unflagged scores in one round."""

    median: float
    highest: float


class ClientRound(QueryResult):
    """One client's update in one round, and the detector's finding on it."""

    round: int
    standing: str | None
    update_status: str
    retracted_in: int | None
    score: float | None
    threshold: float | None
    is_flagged: bool
    reason: str
    peers: PeerScores | None
    weight: float | None  # of the clipped update in its round's verified model, if it is in it
    sample_weight: float | None  # its weight by sample count, from which the fit starts
    outcome: str | None = None  # as in `MatrixCell`


class FindingDetails(QueryResult):
    """The signals and per-class accuracies behind a score, if the detector records them."""

    is_flagged: bool
    threshold: float
    reason: str
    round: int
    client: str
    signals: SkipValidation[dict[str, float] | None]
    class_accuracy: SkipValidation[list[float | None] | None]
    peer_accuracy: list[float | None] | None  # the median for each class
    weight: float | None  # as in `ClientRound`
    sample_weight: float | None


class ClientHistory(ClientStanding):
    """A client's standing with the findings and events that led to it."""

    detector: str
    rounds: list[ClientRound]
    classes: tuple[str, ...] | None
    default_finding: FindingDetails | None  # the last flagged one, or else the last one
    recent_events: list[EventRow]
    evaluations: list[SiteMetrics] = []
    training: list[SiteMetrics] = []


class QualityPoint(NamedTuple):
    """The validation metrics of one round's verified model."""

    round: int
    accuracy: float | None
    loss: float | None


class MetricSeries(QueryResult):
    """One validation metric, with a value for each point of `RunHistory.quality`."""

    name: str
    label: str
    higher_is_better: bool
    is_percentage: bool
    values: list[float | None]


class ChartMarker(NamedTuple):
    """A ban, disconnection, unban or rollback."""

    round: int | None
    event: str
    client: str | None
    restored_from: int | None  # the round that a rollback returned to


class EventSummary(QueryResult):
    """An event without its structured fields."""

    id: int | None
    time: float
    level: Level
    name: str
    round: int | None
    client: str | None
    message: str


class RunHistory(QueryResult):
    """A run's validation metrics and bans from round 1 on, and its latest events."""

    quality: list[QualityPoint]
    metrics: list[MetricSeries]  # the primary metric first
    markers: list[ChartMarker]
    events: list[EventSummary]
    classes: tuple[str, ...] | None
    detector: str
    max_round_count: int  # in one response of the round matrix
    retraction_window: int


class RunReport(QueryResult):
    """Everything that the dashboard would request, for embedding in a report."""

    status: RunStatus
    run_history: RunHistory
    matrix: list[MatrixColumn]
    findings: list[FindingDetails]
    created_at: float  # Unix time
