"""Joins for status pages. SQLite builds their JSON, which is fast and releases the GIL."""

import json
from typing import Any, NamedTuple

from fedwarden_common.metrics import Metrics
from fedwarden_server.storage.database import Database, format_placeholders
from fedwarden_server.storage.rows import BAN_EVENTS, RoundPhase
from fedwarden_server.storage.tables.rounds import RoundTable

# Parameter 1 is `RoundTable.get_lineage` as JSON. `l` is NULL for a round that a rollback undid.
_WITH_LINEAGE = """WITH lineage(first, last) AS MATERIALIZED (
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(?1))"""
_JOIN_LINEAGE = "LEFT JOIN lineage l ON r.number BETWEEN l.first AND l.last"

# The displayed status of participation `a` in round `r`. The newest verified model holds exactly
# the used and the reinstated updates: those that a rollback restored from before their retraction.
_UPDATE_STATUS = f"""CASE
    WHEN a.outcome != 'accepted' THEN a.outcome
    WHEN r.phase < {RoundPhase.DECIDED:d} THEN 'pending'
    WHEN a.cleared AND a.retracted_in > l.last THEN 'reinstated'
    WHEN a.retracted_in IS NOT NULL THEN 'retracted'
    WHEN a.cleared AND l.last IS NULL THEN 'undone'
    WHEN a.cleared THEN 'used'
    ELSE 'left out' END"""

# The result of the analysis of `a`, given its finding `f`. NULL if there is nothing to analyse yet.
_OUTCOME = f"""CASE
    WHEN f.flagged THEN 'flagged'
    WHEN NOT f.flagged THEN 'clean'
    WHEN a.outcome = 'accepted' AND r.phase >= {RoundPhase.DECIDED:d} THEN 'not analysed' END"""

# The weight of `a` in its round's verified model, and by sample count. Other rules have none.
_WEIGHT = "CASE WHEN a.cleared AND r.rule = 'fedavg' THEN coalesce(a.fitted_weight, a.weight) END"
_WEIGHTS = f"{_WEIGHT}, CASE WHEN a.cleared AND r.rule = 'fedavg' THEN a.weight END"


def _round_value(expression: str) -> str:
    # `+ 0 *` preserves a NULL, which printf would convert to zero.
    return f"CAST(printf('%.4g', {expression}) AS REAL) + 0 * {expression}"


_ROUND_SUMMARIES = f"""{_WITH_LINEAGE}
    SELECT r.number, r.closed_at - r.opened_at, r.analysis_seconds,
        max(a.train_seconds), max(a.transfer_seconds),
        json_group_array(json_array(a.client, a.standing, {_UPDATE_STATUS},
            {_round_value("f.score")}, {_round_value("f.threshold")}, f.flagged,
            {_OUTCOME}, {_round_value(_WEIGHT)}
        )) FILTER (WHERE a.client IS NOT NULL)
    FROM rounds r {_JOIN_LINEAGE}
    LEFT JOIN answers a ON a.round = r.number
    LEFT JOIN findings f ON f.round = a.round AND f.client = a.client AND f.detector = ?
    WHERE r.number BETWEEN ? AND ? GROUP BY r.number
"""

_CLIENT_ROUNDS = f"""{_WITH_LINEAGE}
    SELECT a.round, a.standing, {_UPDATE_STATUS}, a.retracted_in, f.score, f.threshold, f.flagged,
        {_OUTCOME}, coalesce(f.reason, a.detail, ''), {_WEIGHTS}
    FROM rounds r
    CROSS JOIN answers a ON a.round = r.number AND a.client = ?
    {_JOIN_LINEAGE}
    LEFT JOIN findings f ON f.round = a.round AND f.client = a.client AND f.detector = ?
    WHERE r.number <= ? ORDER BY r.number DESC LIMIT ?
"""

_RETRACTIONS = f"""{_WITH_LINEAGE}
    SELECT a.client, {_UPDATE_STATUS}, a.round
    FROM answers a CROSS JOIN rounds r ON r.number = a.round {_JOIN_LINEAGE}
    WHERE a.retracted_in IS NOT NULL ORDER BY a.client, a.round
"""


class RoundSummaryRecord(NamedTuple):
    """One round's durations, and a cell for each selected client."""

    round: int
    round_seconds: float | None
    analysis_seconds: float | None
    max_train_seconds: float | None
    max_transfer_seconds: float | None
    cells: list[list[Any]]  # client, standing, status, score, threshold, flagged, outcome, weight


class ClientRoundRecord(NamedTuple):
    """One client's result in one round. The fields are named as in the JSON output."""

    round: int
    standing: str | None
    fate: str
    retracted_in: int | None
    score: float | None
    threshold: float | None
    flagged: int | None
    outcome: str | None
    reason: str
    weight: float | None
    sample_weight: float | None


class ReportQueries:
    """Read-only queries whose results are not table rows. All results are oldest first."""

    def __init__(self, database: Database, rounds: RoundTable) -> None:
        self._database, self._rounds = database, rounds

    def get_round_summaries(self, detector: str, first: int, last: int) -> list[RoundSummaryRecord]:
        """Returns rounds `first` to `last` inclusive, with the scores of `detector`."""
        rows = self._execute_with_lineage(_ROUND_SUMMARIES, detector, first, last)
        return [RoundSummaryRecord._make((*row[:-1], json.loads(row[-1]))) for row in rows]

    def get_client_rounds(
        self, client: str, detector: str, last: int, count: int
    ) -> list[ClientRoundRecord]:
        """Returns the last `count` rounds of `client` up to round `last`, scored by `detector`."""
        rows = self._execute_with_lineage(_CLIENT_ROUNDS, client, detector, last, count)
        return [ClientRoundRecord._make(row) for row in reversed(rows)]

    def get_retractions(self) -> dict[tuple[str, str], list[int]]:
        """Returns the rounds of all updates that were ever retracted, by (client, status)."""
        rounds: dict[tuple[str, str], list[int]] = {}
        for client, status, round_number in self._execute_with_lineage(_RETRACTIONS):
            rounds.setdefault((client, status), []).append(round_number)
        return rounds

    def get_latest_bans(self) -> dict[str, tuple[int | None, float]]:
        """Returns the round number and Unix time of each client's last ban or disconnection."""
        rows = self._database.execute(
            "SELECT client, round, time, max(id) FROM events "
            "WHERE name IN ('client.banned', 'client.disconnected') GROUP BY +client"
        )
        return {client: (round_number, time) for client, round_number, time, _ in rows}

    def get_weights(self, client: str, round_number: int) -> tuple[float | None, float | None]:
        """Returns the weight and the sample weight of an update, or None if it was not used."""
        rows = self._database.execute(
            f"SELECT {_WEIGHTS} FROM rounds r JOIN answers a ON a.round = r.number "
            "WHERE r.number = ? AND a.client = ?",
            *(round_number, client),
        )
        return rows[0] if rows else (None, None)

    def get_metric_history(self) -> list[tuple[int, Metrics]]:
        """Returns (round number, validation metrics) for every done round after round 0."""
        return self._database.execute(
            "SELECT number, metrics FROM rounds WHERE phase = ? AND number > 0 ORDER BY 1",
            RoundPhase.DONE,
        )

    def get_chart_markers(self, limit: int) -> list[tuple[int | None, str, str | None, int | None]]:
        """Returns the last `limit` bans and unbans, and then the last `limit` rollbacks.

        Each is (round number, event name, client, restored round).
        """
        bans = self._database.execute(
            "SELECT round, name, client, NULL FROM events "
            f"WHERE name IN {format_placeholders(BAN_EVENTS)} ORDER BY id DESC LIMIT ?",
            *(*BAN_EVENTS, limit),
        )
        # One rollback ends all rounds in progress at the same instant.
        rollbacks = self._database.execute(
            "SELECT max(number), 'operator.rollback', NULL, restored_from FROM rounds "
            "WHERE restored_from IS NOT NULL GROUP BY closed_at, restored_from "
            "ORDER BY 1 DESC LIMIT ?",
            limit,
        )
        return [*reversed(bans), *reversed(rollbacks)]

    def _execute_with_lineage(self, query: str, *parameters: object) -> list[Any]:
        return self._database.execute(query, json.dumps(self._rounds.get_lineage()), *parameters)
