"""Returns a run to an earlier verified model. Finished rounds are never rewritten."""

import time

from fedwarden_server.engine.phases import RoundTrigger, apply_transition, create_round
from fedwarden_server.quality.early_stopping import record_rollback
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import is_intact
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ParticipationStatus, RoundRow

_STATUS_AFTER_ROLLBACK = {
    ParticipationStatus.ASKED: ParticipationStatus.MISSED,
    ParticipationStatus.ACCEPTED: ParticipationStatus.DISCARDED,
}


def roll_back_rounds(directory: RunDirectory, journal: Journal, source: RoundRow) -> list[int]:
    """Ends the unfinished rounds, or else a new one, on the verified model of `source`.

    Runs inside the caller's transaction. Returns the numbers of the rounds that it ended.
    """
    model, now = source.vetted, time.time()
    assert model, "only a verified round can be restored"
    rounds = journal.rounds.get_unfinished() or [
        create_round(journal.get_latest_round().number + 1, model, now)
    ]
    record_rollback(directory, journal, rounds[-1].number)
    for round_ in rounds:
        if round_.number != source.number:
            _discard_updates(journal, round_.number)
        journal.rounds.put(
            apply_transition(
                round_,
                RoundTrigger.ROLL_BACK,
                restored_from=source.number,
                closed_at=now,
                model=model,
                vetted=model,
                checkpoint=model,
                checkpoint_optimizer_state=source.optimizer_state,
                **source.model_dump(include={"clip_bound", "optimizer_state"}),
            ).with_metrics(source.metrics)
        )
    origin = journal.get_origin()
    if not is_intact(directory.get_model_path(origin), origin):
        journal.notes.origin_digest.set(model)  # every later analysis job needs an intact origin
    return [round_.number for round_ in rounds]


def _discard_updates(journal: Journal, round_number: int) -> None:
    for row in journal.participations.get_by_round(round_number):
        status = _STATUS_AFTER_ROLLBACK.get(row.outcome, row.outcome)
        journal.participations.put(row.replace(outcome=status, included=False, cleared=False))
