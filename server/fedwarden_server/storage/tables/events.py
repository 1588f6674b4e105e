"""Queries on the event log."""

from collections.abc import Sequence
from typing import get_args

from fedwarden_server.storage.database import SqlTable, format_placeholders
from fedwarden_server.storage.rows import EventRow, Level

# A `round.missed` event has no client of its own, and lists the absent clients in its fields.
_CLIENT_CONDITION = (
    "(client = ?1 OR name = 'round.missed' AND ?1 IN "
    "(SELECT value FROM json_each(fields, '$.clients')))"
)


class EventTable(SqlTable[EventRow]):
    """Events, sorted by id, which is their commit order."""

    def get_last_id(self) -> int:
        """Returns the id of the last event, or 0 if there is none."""
        return int(self._database.fetch_scalar("SELECT max(id) FROM events") or 0)

    def count_by_name(self, name: str) -> int:
        """Returns the number of events called `name`."""
        return int(self._database.fetch_scalar("SELECT count(*) FROM events WHERE name = ?", name))

    def get_after(self, event_id: int) -> list[EventRow]:
        """Returns the events whose id is greater than `event_id`."""
        return self.select("id > ?", event_id)

    def find_next(self, event_id: int, names: Sequence[str]) -> EventRow | None:
        """Returns the first event after `event_id` that has one of `names`, or None."""
        return self.select_first(
            f"id > ? AND name IN {format_placeholders(names)}", event_id, *names
        )

    def get_by_name(self, *names: str, limit: int | None = None) -> list[EventRow]:
        """Returns the events that have one of `names`, or only the last `limit` of them."""
        return self.select_newest(limit or -1, f"name IN {format_placeholders(names)}", *names)

    def get_all_client_events(self) -> list[EventRow]:
        """Returns every event that refers to a client."""
        return self.select("client IS NOT NULL")

    def get_client_history(self, client: str, limit: int) -> list[EventRow]:
        """Returns the last `limit` events of `client`, without its invitations."""
        return self.select_newest(limit, "client = ? AND name != 'client.invited'", client)

    def get_notable(self, limit: int) -> list[EventRow]:
        """Returns the last `limit` events above debug level, without the round summaries."""
        return self.select_newest(limit, "name != 'round.done' AND level != 'debug'")

    def search(
        self,
        *,
        client: str | None = None,
        round_number: int | None = None,
        after_id: int | None = None,
        min_level: Level = "debug",
        limit: int | None = None,
    ) -> list[EventRow]:
        """Returns the events that match every given filter, or only the last `limit` of them."""
        levels = get_args(Level)
        filters = {
            _CLIENT_CONDITION: client,
            "round = ?": round_number,
            "id > ?": after_id,
            "instr(?, level)": " ".join(levels[levels.index(min_level) :]),
        }
        given = {condition: value for condition, value in filters.items() if value is not None}
        return self.select_newest(limit or -1, " AND ".join(given), *given.values())

    def delete_routine_through(self, round_number: int) -> None:
        """Deletes round and rejection events up to and including round `round_number`."""
        self._delete_rows(
            "round <= ? AND (+name GLOB 'round.*' OR +name = 'update.refused')", round_number
        )
