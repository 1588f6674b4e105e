"""Decides which verified models the clients may evaluate during a run."""

from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import RoundRow


def get_offered_rounds(directory: RunDirectory, journal: Journal) -> list[RoundRow]:
    """Returns those of the last two verified rounds that are due for evaluation, oldest first.

    Two, because V(t) may be verified before the slowest client has turned from round t to V(t-1).
    V(t) is offered only as M(t) plus its output bias. If analysis added or removed an update, the
    difference between the two would disclose that update to every client.
    """
    latest = journal.get_latest_verified_round()
    # The round before a rollback has the model that the operator rejected.
    first_number = latest.number - (latest.restored_from is None)
    rounds = journal.rounds.get_range(first_number, latest.number)
    return [
        round_
        for round_ in rounds
        if _is_due(round_.number, directory.settings)
        and round_.checkpoint == round_.model
        and directory.get_model_path(str(round_.model)).exists()
    ]


def was_offered(journal: Journal, settings: Settings, round_number: int, digest: str) -> bool:
    """Returns whether `digest` was offered for round `round_number`, within the model window."""
    round_ = journal.rounds.find(round_number)
    age = journal.get_latest_verified_round().number - round_number
    is_recent = age < settings.run.model_window
    is_offered = round_ and round_.vetted and round_.model == digest
    return bool(is_offered and is_recent and _is_due(round_number, settings))


def _is_due(round_number: int, settings: Settings) -> bool:
    interval = settings.evaluation.site_interval
    # The last round's model is offered only as the final model, so that it is scored once.
    return 0 < round_number < settings.run.rounds and interval > 0 and round_number % interval == 0
