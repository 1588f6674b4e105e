"""Ends a run whose primary metric has not improved for `evaluation.patience` rounds.

The earliest round at which the run could stop is known in advance, and no round beyond it opens
until an evaluation has shown an improvement. So no round is ever aborted, no client trains in
vain, and the run's length does not depend on how long an evaluation takes.
"""

from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import RoundPhase, RoundRow
from fedwarden_server.storage.tables.notes import Plateau


def get_round_limit(directory: RunDirectory, journal: Journal) -> int:
    """Returns the number of the last round that may open, unless the primary metric improves."""
    settings = directory.settings
    if settings.evaluation.patience is None:
        return settings.run.rounds
    start = _get_plateau(directory, journal)["start"]
    return min(settings.run.rounds, start + settings.evaluation.patience)


def is_run_finished(directory: RunDirectory, journal: Journal) -> bool:
    """Returns whether the latest round is done, and no other may open."""
    latest = journal.get_latest_round()
    return latest.phase is RoundPhase.DONE and latest.number >= get_round_limit(directory, journal)


def is_stopped_early(directory: RunDirectory, journal: Journal) -> bool:
    """Returns whether the run is finished before `run.rounds`."""
    is_short = journal.get_latest_round().number < directory.settings.run.rounds
    return is_short and is_run_finished(directory, journal)


def is_limit_pending(directory: RunDirectory, journal: Journal, round_number: int) -> bool:
    """Returns whether an earlier round's evaluation may yet let a round follow `round_number`.

    The close waits for that, because the next round's cohort depends on when it opens.
    """
    limit = get_round_limit(directory, journal)
    is_at_limit = limit <= round_number < directory.settings.run.rounds
    return is_at_limit and journal.rounds.get_latest_done().number < round_number - 1


def record_progress(directory: RunDirectory, journal: Journal, round_: RoundRow) -> None:
    """Restarts the count if `round_` is an improvement. Call it before `round_` is stored."""
    plateau, spec = _get_plateau(directory, journal), directory.primary_metric
    if (value := round_.metrics.get(spec.name)) is None:
        journal.notes.plateau.set(plateau)
        return
    reference = journal.get_round(plateau["reference"])
    # A score that retracted updates produced is no standard for the models without them.
    best = None if reference.holds_retracted_updates else reference.metrics.get(spec.name)
    min_improvement = directory.settings.evaluation.min_improvement
    if best is None or spec.compute_improvement(best, value) > min_improvement:
        plateau["start"] = plateau["reference"] = round_.number
    journal.notes.plateau.set(plateau)


def record_rollback(directory: RunDirectory, journal: Journal, round_number: int) -> None:
    """Restarts the count at the rollback that ends `round_number`. Call it before that is stored.

    A run that has finished stays finished.
    """
    plateau = _get_plateau(directory, journal)
    plateau["reference"] = round_number
    if not is_run_finished(directory, journal):
        plateau["start"] = round_number
    journal.notes.plateau.set(plateau)


def _get_plateau(directory: RunDirectory, journal: Journal) -> Plateau:
    """Returns the stored count, restarted if `run.rounds` or the primary metric has changed."""
    plateau = journal.notes.plateau.get()
    rounds, metric = directory.settings.run.rounds, directory.primary_metric.name
    if plateau and (plateau["rounds"], plateau["metric"]) == (rounds, metric):
        return plateau
    start = journal.rounds.get_latest_done().number
    reference = plateau["reference"] if plateau and plateau["metric"] == metric else start
    return Plateau(start=start, reference=reference, rounds=rounds, metric=metric)
