"""Finds the best round: the one with the best primary metric among those whose model is usable."""

from collections.abc import Iterator

from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import RoundRow


def find_best_round(
    directory: RunDirectory, journal: Journal, *, first: int = 0, last: int | None = None
) -> RoundRow | None:
    """Returns the best round from `first` to `last`, or None. The later round wins a tie.

    Leaves out a round that a rollback undid, whose model holds an update that was retracted
    later, or whose model is no longer on disk.
    """
    ranges = [
        (max(first, start), end if last is None else min(last, end))
        for start, end in _iter_usable_ranges(journal, directory.settings.run.keep_updates, first)
    ]
    for number, digest in journal.rounds.rank_by_metric(directory.primary_metric, ranges):
        if directory.get_model_path(digest).exists():
            return journal.get_round(number)
    return None


def _iter_usable_ranges(
    journal: Journal, retraction_window: int, first: int
) -> Iterator[tuple[int, int]]:
    """Yields the inclusive ranges of the rounds that the latest done round descends from.

    A rollback to a model with retracted updates passes them on to all later models, so the ranges
    end there. That does not apply up to round `first`, which is the caller's baseline.
    """
    for start, last in journal.rounds.get_lineage(journal.rounds.get_latest_done().number):
        # A retraction marks the affected rounds only once its round is verified.
        retracted = journal.participations.get_retracted_later(last - retraction_window, last)
        retracted = [update for update in retracted if update.round >= start]
        yield start, retracted[0].round - 1 if retracted else last
        if last > first and (retracted or journal.get_round(last).holds_retracted_updates):
            return
