"""The round matrix: the status and score of each client's update in each round."""

from fedwarden_server.queries.results import MatrixCell, MatrixColumn, RoundDurations
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.journal import Journal

MAX_CELL_COUNT = 20_000  # in one response, however long the run
MIN_ROUND_COUNT = 10


def get_displayed_detector(settings: Settings) -> str:
    """Returns the active detector's name or, if that is "none", the first in `defence.watch`."""
    defence = settings.defence
    return defence.watch[0] if defence.detector == "none" and defence.watch else defence.detector


def get_max_round_count(journal: Journal) -> int:
    """Returns how many rounds one response may span, given the number of clients."""
    return max(MIN_ROUND_COUNT, MAX_CELL_COUNT // max(1, journal.count_clients()))


def get_matrix_columns(
    journal: Journal, detector: str, first_round: int, last_round: int
) -> list[MatrixColumn]:
    """Returns the rounds from `first_round` to `last_round`, with the scores of `detector`."""
    return [
        # SQLite has already typed the cells, and validating them would double the query's time.
        MatrixColumn.model_construct(
            round=summary.round,
            seconds=RoundDurations(
                round=summary.round_seconds,
                training=summary.max_train_seconds,
                transfer=summary.max_transfer_seconds,
                analysis=summary.analysis_seconds,
            ),
            cells=list(map(MatrixCell._make, summary.cells)),
        )
        for summary in journal.reports.get_round_summaries(detector, first_round, last_round)
    ]
