"""Queries on the clients' participation in rounds, stored in the SQL table `answers`."""

from fedwarden_server.storage.database import SqlTable
from fedwarden_server.storage.rows import ParticipationRow, ParticipationStatus

_IS_REPORTING = f"outcome = '{ParticipationStatus.ACCEPTED}' AND metrics IS NOT NULL"


class ParticipationTable(SqlTable[ParticipationRow]):
    """Participations, sorted by round and then by client name."""

    def find(self, round_number: int, client: str) -> ParticipationRow | None:
        """Returns the participation of `client` in round `round_number`, or None."""
        return self.select_first("round = ? AND client = ?", round_number, client)

    def find_by_training_round(self, round_number: int, client: str) -> ParticipationRow | None:
        """Returns the upload that `client` trained on the base of round `round_number`, or None."""
        return self.select_first("client = ? AND trained_on = ?", client, round_number)

    def find_last_accepted(self, client: str, after: int, before: int) -> ParticipationRow | None:
        """Returns the last accepted update of `client` strictly between two round numbers."""
        return self._find_last_row(
            "client = ? AND round > ? AND round < ? AND outcome = ?",
            *(client, after, before, ParticipationStatus.ACCEPTED),
        )

    def find_first_retracted(self, retracted_in: int) -> ParticipationRow | None:
        """Returns the oldest approved update that round `retracted_in` retracted, or None."""
        return self.select_first("cleared AND retracted_in = ?", retracted_in)

    def get_by_round(self, round_number: int) -> list[ParticipationRow]:
        """Returns all participations in round `round_number`."""
        return self.select("round = ?", round_number)

    def get_by_status(self, status: ParticipationStatus) -> list[ParticipationRow]:
        """Returns the participations of all rounds that have this `status`."""
        return self.select("outcome = ?", status)

    def get_accepted(self, round_number: int) -> list[ParticipationRow]:
        """Returns the accepted updates of round `round_number`."""
        return self.select("round = ? AND outcome = ?", round_number, ParticipationStatus.ACCEPTED)

    def get_reporting(self, round_number: int) -> list[ParticipationRow]:
        """Returns the accepted updates of round `round_number` that came with metrics."""
        return self.select(f"round = ? AND {_IS_REPORTING}", round_number)

    def get_reporting_by_client(
        self, client: str, last_round: int, count: int
    ) -> list[ParticipationRow]:
        """Returns the last `count` such updates of `client`, up to round `last_round`."""
        condition = f"client = ? AND round <= ? AND {_IS_REPORTING}"
        return self.select_newest(count, condition, client, last_round)

    def get_effective(self, round_number: int) -> list[ParticipationRow]:
        """Returns the approved updates of round `round_number` that are not retracted."""
        return self.select("round = ? AND cleared AND retracted_in IS NULL", round_number)

    def get_retractable(self, client: str, after: int) -> list[ParticipationRow]:
        """Returns the approved, unretracted updates of `client` in rounds later than `after`."""
        return self.select(
            "round > ? AND client = ? AND cleared AND retracted_in IS NULL", after, client
        )

    def get_retracted_later(self, first: int, last: int) -> list[ParticipationRow]:
        """Returns approved updates of rounds `first` to `last` that a later round retracted."""
        return self.select(
            "round BETWEEN ? AND ? AND cleared AND retracted_in > ?", first, last, last
        )

    def delete_through(self, round_number: int) -> None:
        """Deletes the participations up to and including round `round_number`."""
        self._delete_rows("round <= ?", round_number)
