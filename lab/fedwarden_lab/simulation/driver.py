"""Drives the coordinator's round engine in this process, in the same order as a live run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedwarden_common.standing import Standing
from fedwarden_server.analysis.job_runner import JobRunner
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.storage.rows import ClientRow, ParticipationRow, RoundPhase, RoundRow


class EngineDriver:
    """Registers the clients `names` with `engine`, and runs its jobs synchronously."""

    def __init__(self, engine: RoundEngine, names: Sequence[str]) -> None:
        self.engine, self.journal = engine, engine.journal
        self._job_runner = JobRunner(engine.directory)
        engine.fit_step = self._job_runner.fit_step
        self._names = names
        self._poisoned_note = self.journal.notes.get_note("lab/poisoned", list[tuple[int, str]]())
        registered = self.journal.get_clients_by_name()
        self.journal.clients.put(
            *(ClientRow(name=n, key_id=n) for n in names if n not in registered)
        )

    def iter_rounds(self) -> Iterator[RoundRow]:
        """Yield each open round, with all earlier rounds verified; close it when the caller
        resumes."""
        while True:
            # A live coordinator selects the next cohort before the previous round is analysed.
            round_ = self._reopen_round() or self.engine.open_round(self._names)
            self.engine.run_pending_jobs(self._job_runner.run)
            if not (round_ := round_ or self.engine.open_round(self._names)):
                return
            yield round_
            self.engine.close_round(round_.number)

    def _reopen_round(self) -> RoundRow | None:
        """Return an interrupted open round, reset to its start, or None."""
        round_ = self.journal.get_latest_round()
        if round_.phase is not RoundPhase.OPEN:
            return None
        selected = self.engine.get_selected_clients(round_.number)
        self.journal.participations.put(
            *(ParticipationRow(round=round_.number, client=name) for name in selected)
        )
        return round_

    def get_selected_clients(self, round_number: int) -> list[str]:
        """Return the clients selected for `round_number` that are not disconnected."""
        roster = self.journal.get_clients_by_name()
        selected = self.engine.get_selected_clients(round_number)
        return [name for name in selected if roster[name].standing is not Standing.DISCONNECTED]

    @property
    def temporary_path(self) -> Path:
        """The file to which an update is written before `submit_update`."""
        return self.engine.directory.incoming / "draft"

    def submit_update(
        self, name: str, round_number: int, sample_count: int, poisoned: bool
    ) -> None:
        """Submit `temporary_path` as the update of `name` for `round_number`, with `sample_count`.

        `poisoned` is the ground truth, for `get_poisoned_updates`.
        """
        if poisoned:
            # Stored in the journal so that the run can be resumed. No detector reads it.
            self._poisoned_note.set(sorted(self.get_poisoned_updates() | {(round_number, name)}))
        self.engine.submit_update(name, round_number, self.temporary_path, sample_count)

    def get_poisoned_updates(self) -> set[tuple[int, str]]:
        """Return the round and the client of each poisoned update."""
        return {(round_number, name) for round_number, name in self._poisoned_note.get()}
