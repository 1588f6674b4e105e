"""Runs an operator's query, whether it comes from a command, over gRPC or from the dashboard."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedwarden_server.queries.client_history import get_client_history, get_finding_details
from fedwarden_server.queries.history import get_run_history, get_run_report
from fedwarden_server.queries.results import MatrixColumn, QueryResult
from fedwarden_server.queries.round_matrix import (
    get_displayed_detector,
    get_matrix_columns,
    get_max_round_count,
)
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import EventRow, Level

MAX_ROUND_NUMBER = 2**31
DEFAULT_HISTORY_ROUND_COUNT = 15


class Query(BaseModel):
    """A read-only request. Its fields are those of the gRPC message and of `/api` URLs.

    The result of each topic is: status, `RunStatus`; events, a list of `EventRow`; explain,
    `ClientHistory`; course, `RunHistory`; grid, a list of `MatrixColumn`; closeup,
    `FindingDetails` or None; report, `RunReport`.
    """

    model_config = ConfigDict(defer_build=True)

    topic: Literal["status", "events", "explain", "course", "grid", "closeup", "report"]
    client: str | None = None
    round: int | None = Field(None, ge=0, le=MAX_ROUND_NUMBER)  # None is the latest
    after: int | None = Field(None, ge=0, lt=2**63)  # an event id
    last: int | None = Field(None, ge=1, le=MAX_ROUND_NUMBER)  # a count of rounds or events
    level: Level = "debug"  # the minimum


def execute_query(directory: RunDirectory, journal: Journal, query: Query) -> Any:
    """Returns the result of `query` as a JSON value, read in one transaction.

    Raises `FedwardenError` if `query.client` is unknown or the journal cannot be read.
    """
    with journal.read_transaction():
        if query.topic == "events":
            return [event.model_dump() for event in _search_events(journal, query)]
        result = _get_result(directory, journal, query)
    if isinstance(result, Sequence):
        return [item.to_json_value() for item in result]
    return result.to_json_value() if result else None


def _get_result(
    directory: RunDirectory, journal: Journal, query: Query
) -> QueryResult | Sequence[MatrixColumn] | None:
    last_round = journal.get_latest_round().number if query.round is None else query.round
    detector = get_displayed_detector(directory.settings)
    match query.topic:
        case "status":
            return get_run_status(directory, journal)
        case "explain":
            client = journal.get_client(query.client or "")
            round_count = query.last or DEFAULT_HISTORY_ROUND_COUNT
            return get_client_history(directory, journal, client, last_round, round_count)
        case "course":
            return get_run_history(directory, journal)
        case "report":
            return get_run_report(directory, journal, last_round)
        case "grid":
            round_count = min(query.last or 1, get_max_round_count(journal))
            first_round = max(1, last_round - round_count + 1)
            return get_matrix_columns(journal, detector, first_round, last_round)
        case _:  # closeup
            finding = journal.findings.find_latest(query.client or "", detector, last_round)
            return get_finding_details(journal, [finding])[0] if finding else None


def _search_events(journal: Journal, query: Query) -> list[EventRow]:
    if query.client:
        journal.get_client(query.client)  # raises for an unknown name
    return journal.events.search(
        client=query.client,
        round_number=query.round,
        after_id=query.after,
        min_level=query.level,
        limit=query.last,
    )
