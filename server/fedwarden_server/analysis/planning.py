"""Builds the analysis job of a closed round from the journal."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fedwarden_server.aggregation.sample_counts import SampleCounts
from fedwarden_server.analysis.jobs import AnalysisJob, AnalysisUpdate
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import verify_file
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ParticipationRow, get_sample_counts


def plan_analysis(
    directory: RunDirectory, journal: Journal, round_number: int, detectors: Iterable[str]
) -> AnalysisJob:
    """Return the job that analyses round `round_number` of `journal` with `detectors`.

    Verifies the digest of each file in `directory` that the job names, and raises `StorageError` if
    one is missing or corrupted.
    """
    window = directory.settings.run.keep_updates
    oldest = journal.get_oldest_usable_round(round_number, window)
    # Use the standings from before any early decision, so that a rerun after a crash is identical.
    standings = {name: client.standing for name, client in journal.get_clients_by_name().items()}
    standings |= journal.get_early_decisions(round_number) or {}

    @cache
    def verify_model(digest: str | None) -> Path:
        return verify_file(directory.get_model_path(str(digest)), digest)

    @cache
    def verify_base(base_round: int) -> Path:
        return verify_model(journal.get_round(base_round).base)

    def verify_update(row: ParticipationRow) -> Path:
        # Corruption on the coordinator's disk must not be attributed to a client.
        return verify_file(directory.get_update_path(row.round, row.client), row.digest)

    def create_update(row: ParticipationRow, counts: SampleCounts) -> AnalysisUpdate:
        assert row.trained_on
        earlier = journal.participations.find_last_accepted(row.client, oldest, round_number)
        return AnalysisUpdate(
            round=row.trained_on,
            weights=verify_update(row),
            base=verify_base(row.trained_on),
            client=row.client,
            standing=standings[row.client],
            sample_count=counts.get_effective_count(row.client),
            norm=row.norm,
            previous=verify_update(earlier) if earlier else None,
            previous_base=verify_base(earlier.trained_on) if earlier else None,
            previous_norm=earlier.norm if earlier else None,
        )

    accepted = journal.participations.get_accepted(round_number)
    updates = []
    if accepted:
        counts = get_sample_counts(accepted, directory.settings.defence.sample_counts)
        updates = [create_update(row, counts) for row in accepted]
    return AnalysisJob(
        round=round_number,
        base=verify_base(round_number),
        initial_model=verify_model(journal.get_origin()),
        verified_model=verify_model(journal.get_round(round_number - 1).vetted),
        earlier_bases=[
            verify_base(r.number) for r in journal.rounds.get_range(oldest + 1, round_number - 1)
        ],
        updates=updates,
        detector_states={
            name: journal.notes.get_detector_state_note(name).get() for name in detectors
        },
    )
