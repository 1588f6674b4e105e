"""Queries on the detectors' findings."""

import json

from fedwarden_server.storage.database import SqlTable
from fedwarden_server.storage.rows import FindingRow

_REPORT_CONDITION = """rowid IN (
    WITH flags AS (
        SELECT rowid AS id, client FROM findings
        WHERE detector = ?1 AND round BETWEEN ?2 AND ?4 AND flagged
    )
    SELECT rowid FROM findings WHERE detector = ?1 AND round BETWEEN ?3 AND ?4
    UNION SELECT min(id) FROM flags GROUP BY client UNION SELECT max(id) FROM flags GROUP BY client
)"""


class FindingTable(SqlTable[FindingRow]):
    """Findings, sorted by round, client and detector."""

    def find_latest(
        self, client: str, detector: str, last_round: int, *, flagged_only: bool = False
    ) -> FindingRow | None:
        """Returns the last finding of `detector` on `client` up to `last_round`, or None."""
        condition = "client = ? AND detector = ? AND round <= ?" + " AND flagged" * flagged_only
        return self._find_last_row(condition, client, detector, last_round)

    def get_all_flagged(self) -> list[FindingRow]:
        """Returns the flagged findings of all rounds and detectors."""
        return self.select("flagged")

    def get_flagged(self, round_number: int, detector: str) -> list[FindingRow]:
        """Returns the findings that `detector` flagged in round `round_number`."""
        return self.select("round = ? AND detector = ? AND flagged", round_number, detector)

    def count_by_round(self, round_number: int, detector: str) -> int:
        """Returns the number of updates that `detector` scored in round `round_number`."""
        query = "SELECT count(*) FROM findings WHERE round = ? AND detector = ?"
        return int(self._database.fetch_scalar(query, round_number, detector))

    def get_for_report(
        self, detector: str, first: int, first_detailed: int, last: int
    ) -> list[FindingRow]:
        """Returns the findings of `detector` that a report shows in detail.

        These are all from round `first_detailed` to `last`, and each client's first and last flag
        from round `first` to `last`.
        """
        return self.select(_REPORT_CONDITION, detector, first, first_detailed, last)

    def get_peer_scores(self, round_number: int, detector: str, client: str) -> list[float]:
        """Returns the unflagged scores of `detector` in a round, except that of `client`."""
        scores = self._database.fetch_scalar(
            "SELECT json_group_array(score) FROM findings "
            "WHERE round = ? AND detector = ? AND +client != ? AND NOT flagged",
            *(round_number, detector, client),
        )
        return list(json.loads(scores))

    def get_class_accuracies(
        self, round_number: int, detector: str, limit: int
    ) -> list[list[float | None]]:
        """Returns the per-class accuracies of at most `limit` unflagged updates of a round."""
        rows = self._database.execute(
            "SELECT json_extract(details, '$.class_accuracy') FROM findings "
            "WHERE round = ? AND detector = ? AND NOT flagged LIMIT ?",
            *(round_number, detector, limit),
        )
        return [json.loads(text) for (text,) in rows if text]

    def delete_through(self, round_number: int) -> None:
        """Deletes the findings up to and including round `round_number`."""
        self._delete_rows("round <= ?", round_number)
