"""Queries on rounds."""

import json
from collections.abc import Sequence

from fedwarden_common.metrics import MetricSpec
from fedwarden_server.storage.database import SqlTable
from fedwarden_server.storage.rows import RoundPhase, RoundRow

_MAX_ROUND_NUMBER = 2**62  # SQLite cannot bind an integer beyond 64 bits


class RoundTable(SqlTable[RoundRow]):
    """Rounds, sorted by number. Round 0 always exists, and is done."""

    def find(self, round_number: int) -> RoundRow | None:
        """Returns round `round_number`, or None."""
        return self.select_first("number = ?", min(round_number, _MAX_ROUND_NUMBER))

    def get_range(self, first: int, last: int = _MAX_ROUND_NUMBER) -> list[RoundRow]:
        """Returns the rounds from `first` to `last`, both inclusive."""
        return self.select("number BETWEEN ? AND ?", first, last)

    def get_recent(self, count: int) -> list[RoundRow]:
        """Returns the last `count` rounds."""
        return self.select_newest(count)

    def get_recent_done(self, count: int) -> list[RoundRow]:
        """Returns the last `count` rounds in phase DONE."""
        return self.select_newest(count, "phase = ?", RoundPhase.DONE)

    def rank_by_metric(
        self, spec: MetricSpec, ranges: Sequence[tuple[int, int]]
    ) -> list[tuple[int, str]]:
        """Returns (number, verified model) of the rounds in the inclusive `ranges`, best first.

        Leaves out rounds without the metric `spec`, and those that hold retracted updates.
        """
        return self._database.execute(
            "SELECT number, vetted FROM json_each(?) span CROSS JOIN rounds "
            "ON number BETWEEN json_extract(span.value, '$[0]') "
            "AND json_extract(span.value, '$[1]') "
            "CROSS JOIN json_each(metrics) metric WHERE metric.key = ? "
            "AND NOT holds_retracted_updates "
            "ORDER BY metric.value * ?, number DESC",
            *(json.dumps(ranges), spec.name, -1 if spec.higher_is_better else 1),
        )

    def get_rollbacks(self) -> list[RoundRow]:
        """Returns the rounds that a rollback ended."""
        return self.select("restored_from IS NOT NULL")

    def get_lineage(self, last: int = _MAX_ROUND_NUMBER) -> list[tuple[int, int]]:
        """Returns the inclusive ranges of the rounds that round `last` descends from, in order.

        A rollback undid every other round up to `last`. Each range but the last ends on a round
        whose verified model was restored.
        """
        ranges = []
        for rollback in reversed(self.get_rollbacks()):
            # A round that is rolled back to itself keeps its updates, and undoes no earlier round.
            source = rollback.restored_from
            if source is not None and source < rollback.number <= last:
                ranges.append((rollback.number + 1, last))
                last = source
        return [(0, last), *reversed(ranges)]

    def get_latest_done(self) -> RoundRow:
        """Returns the last round in phase DONE."""
        return self.get_recent_done(1)[0]

    def find_latest_rollback(self) -> RoundRow | None:
        """Returns the last round that a rollback ended, or None."""
        return self._find_last_row("restored_from IS NOT NULL")

    def get_unfinished(self) -> list[RoundRow]:
        """Returns the rounds before phase DONE, including the open one."""
        return self.select("phase < ?", RoundPhase.DONE)

    def find_oldest_pending(self) -> RoundRow | None:
        """Returns the first round that is closed but not done, or None."""
        return self.select_first("phase > ? AND phase < ?", RoundPhase.OPEN, RoundPhase.DONE)

    def get_checkpointed(self, first: int) -> list[RoundRow]:
        """Returns the rounds from `first` on that have a checkpoint."""
        return self.select("number >= ? AND checkpoint IS NOT NULL", first)
