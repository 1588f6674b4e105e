"""Queries on the clients' evaluations of verified models."""

from fedwarden_server.storage.database import SqlTable
from fedwarden_server.storage.rows import SiteEvaluationRow


class SiteEvaluationTable(SqlTable[SiteEvaluationRow]):
    """Evaluations, sorted by round and then by client name."""

    def get_by_round(self, round_number: int) -> list[SiteEvaluationRow]:
        """Returns the evaluations of the verified model of round `round_number`."""
        return self.select("round = ?", round_number)

    def get_by_client(self, client: str, last_round: int, count: int) -> list[SiteEvaluationRow]:
        """Returns the last `count` evaluations by `client`, up to round `last_round`."""
        return self.select_newest(count, "client = ? AND round <= ?", client, last_round)

    def get_recent_rounds(self, count: int) -> list[int]:
        """Returns the last `count` round numbers that have an evaluation, newest first."""
        query = "SELECT DISTINCT round FROM site_evaluations ORDER BY round DESC LIMIT ?"
        return [round_number for (round_number,) in self._database.execute(query, count)]

    def delete_through(self, round_number: int) -> None:
        """Deletes the evaluations up to and including round `round_number`."""
        self._delete_rows("round <= ?", round_number)
