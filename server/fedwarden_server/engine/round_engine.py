"""A run's rounds, one committed step at a time. The coordinator and the simulator both use this.

A round goes through `open_round`, the uploads, `close_round`, and then the steps that
`get_next_step` reports. Each step is one transaction and depends only on stored state, so after a
crash it runs again with the same result. Nothing here waits or uses the network.

Closing and verifying a round build a model, which can take long. Each therefore has three parts:

1. `plan_close` or `get_next_step` reads a `ModelPlan`, and changes nothing.
2. `build_models` writes the files. It is the only method that another thread may call, and the
   journal's thread is free for bans and uploads meanwhile.
3. `commit_close` or `commit_verification` checks in its transaction that the plan still holds.
   If it returns False, nothing was committed, and the caller starts again at part 1.

`close_round`, `advance_to_job` and `run_pending_jobs` run all three parts on the calling thread.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path

from fedwarden_common.files import compute_file_digest
from fedwarden_common.standing import Standing
from fedwarden_server.aggregation.cohort import AggregationRule
from fedwarden_server.analysis.jobs import (
    AnalysisResult,
    EvaluationJob,
    EvaluationResult,
    Job,
    JobResult,
)
from fedwarden_server.analysis.planning import plan_analysis
from fedwarden_server.defence import build_defence
from fedwarden_server.engine.admission import (
    ReceivedUpload,
    Upload,
    UploadAdmission,
    ValidatedUpdate,
)
from fedwarden_server.engine.decisions import (
    apply_detection_results,
    decide_flagged_clients,
    release_suspects,
)
from fedwarden_server.engine.events import (
    record_fit_failure,
    record_round_closed,
    record_round_done,
)
from fedwarden_server.engine.model_builder import FitStep, GlobalModelBuilder, ModelBuild
from fedwarden_server.engine.model_plan import ModelPlan, ModelPlanner
from fedwarden_server.engine.opening import RoundOpener
from fedwarden_server.engine.phases import RoundTrigger, apply_transition, can_transition
from fedwarden_server.engine.update_validation import UpdateRejectedError
from fedwarden_server.quality.early_stopping import record_progress
from fedwarden_server.quality.ranking import find_best_round
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import verify_file
from fedwarden_server.storage.rows import ClientRow, ParticipationRow, RoundPhase, RoundRow
from fedwarden_server.storage.tensor_store import TensorStore


def has_trusted_client(clients: Mapping[str, ClientRow], names: Set[str]) -> bool:
    """Returns whether one of `names` is trusted. Otherwise a round would use no update."""
    return any(clients[name].standing is Standing.TRUSTED for name in names)


class RoundEngine:
    """Runs the rounds of the run in `directory`.

    `rule` replaces the configured aggregation rule. Writes skip fsync unless `durable`. A run with
    the fit needs `fit_step` to be set, to a function that `build_models` may call on its thread.
    """

    def __init__(
        self, directory: RunDirectory, *, rule: AggregationRule | None = None, durable: bool = True
    ) -> None:
        self.directory = directory
        self.settings = directory.settings
        directory.manifest.list_metrics(self.settings)  # validates the [evaluation] table
        self.defence = defence = build_defence(directory)
        self.journal = journal = directory.open_journal(durable=durable)
        defence.rule = rule or defence.rule
        self.fit_step: FitStep | None = None
        self.tensor_store = TensorStore(directory, durable=durable)
        self.admission = UploadAdmission(directory, journal, self.tensor_store)
        self._opener = RoundOpener(directory, journal, defence)
        self._planner = ModelPlanner(journal, defence)
        self._builder = GlobalModelBuilder(
            self.tensor_store,
            directory.manifest.layout,
            defence,
            directory.settings.training.epochs,
        )

    def check_storage(self) -> None:
        """At startup: raises if the journal or a served model is corrupted, and prunes uploads."""
        self.journal.check_integrity()
        self.check_served_models()
        oldest = self.journal.rounds.get_recent(self.settings.run.keep_updates)[0]
        self.tensor_store.prune_incoming(before=oldest.opened_at)

    def reconcile_standings(self) -> None:
        """At startup: releases the suspects if the settings no longer name an active detector."""
        if not self.defence.active_detector:
            with self.journal.transaction():
                release_suspects(self.journal)

    def check_served_models(self) -> None:
        """Raises `StorageError` if a model that clients are about to download is corrupted."""
        latest = self.journal.get_latest_round()
        for digest in (latest.model or latest.base, self.directory.manifest.frozen):
            if digest:
                self.tensor_store.open_model(digest)

    def open_round(self, available: Collection[str]) -> RoundRow | None:
        """Returns the next round, or None if it is not due or no trusted client is `available`."""
        with self.journal.transaction():
            return self._opener.open_round(available, self.journal.get_clients_by_name())

    def expand_cohort(self, available: Collection[str]) -> None:
        """Adds the `available` clients to the open round, which has lost its quorum."""
        with self.journal.transaction():
            self._opener.expand_cohort(available, self.journal.get_clients_by_name())

    def get_selected_clients(self, round_number: int) -> list[str]:
        """Returns the names of the clients in round `round_number`, sorted."""
        return [row.client for row in self.journal.participations.get_by_round(round_number)]

    def submit_update(
        self, client: str, round_number: int, path: Path, sample_count: int
    ) -> ParticipationRow:
        """Admits, validates and commits the file at `path` like an upload, and returns its row.

        Raises `UpdateRejectedError` if round `round_number` takes no upload from `client`.
        """
        upload = Upload(client, round_number, compute_file_digest(path), sample_count)
        admission = self.admission.admit_upload(upload)
        validated = admission.validate_update(upload, path, self.directory.manifest.layout)
        if isinstance(validated, ValidatedUpdate):
            self.tensor_store.sync_path(validated.path)
        (result,) = self.admission.commit_uploads([ReceivedUpload(upload, path, validated)])
        if isinstance(result, UpdateRejectedError):
            raise result
        return result

    def plan_close(self, round_number: int) -> ModelPlan | None:
        """Returns the plan that closes round `round_number`, or None if it is no longer open.

        The previous round must be verified.
        """
        round_ = self.journal.get_round(round_number)
        if not can_transition(round_, RoundTrigger.CLOSE):
            return None
        clients = self.journal.get_clients_by_name()
        return self._planner.plan_close(round_, clients, eligible=clients)

    def build_models(self, plan: ModelPlan) -> ModelBuild:
        """Writes the model files of `plan`, without journal access, on any thread.

        Pruning skips the result's files until it is passed to the matching commit method.
        Raises `StorageError` if an input file is corrupted, or `OSError` if a write fails.
        """
        return self._builder.build_models(plan, self.fit_step)

    def commit_close(self, build: ModelBuild, *, next_available: Collection[str] = ()) -> bool:
        """Closes the round of `build`. Returns False if it must be planned again.

        That is the case after a rollback, or if a client in the model is no longer trusted. An
        update that arrived during the build is not in M(t), but is analysed like any other. So
        uploads cannot postpone the close.

        With `next_available` clients, the next round opens in the same transaction, so that
        neither a decision nor a crash can come between the two and change its cohort.
        """
        with self._open_commit(build):
            round_ = self.journal.get_round(build.plan.round.number)
            if not can_transition(round_, RoundTrigger.CLOSE):
                return False
            clients = self.journal.get_clients_by_name()
            included = {row.client for row in build.plan.participations if row.included}
            plan = self._planner.plan_close(round_, clients, eligible=included)
            if (plan.start, plan.steps) != (build.plan.start, build.plan.steps):
                return False
            round_, rows = self._store_fit(build, plan)
            round_ = apply_transition(round_, RoundTrigger.CLOSE, closed_at=time.time())
            if build.checkpoints:
                round_ = round_.replace(**build.checkpoints[-1]._asdict())
            self.journal.rounds.put(round_)
            record_round_closed(self.journal, round_.number, rows)
            if next_available:
                self._opener.open_round(next_available, clients)
        return True

    def close_round(self, round_number: int, *, next_available: Collection[str] = ()) -> None:
        """Plans, builds and commits the close of round `round_number`, if it is still open."""
        while plan := self.plan_close(round_number):
            self.commit_close(self.build_models(plan), next_available=next_available)

    def get_oldest_unfinished_round(self) -> RoundRow | None:
        """Returns the first round that is closed but not done, or None."""
        return self.journal.rounds.find_oldest_pending()

    def get_next_step(self) -> Job | JobResult | ModelPlan | None:
        """Returns what the oldest unfinished round needs next, or None. Changes nothing.

        - A `Job`: run it, and pass its result to `finish_job`.
        - A `JobResult`: there is no detector or no validation data, so pass it to `finish_job`.
        - A `ModelPlan`: pass it to `build_models`, and the result to `commit_verification`.

        Raises `StorageError` if a file that the job needs is corrupted.
        """
        if not (round_ := self.get_oldest_unfinished_round()):
            return None
        if round_.phase is RoundPhase.CLOSED:
            if detectors := self.defence.detectors:
                return plan_analysis(self.directory, self.journal, round_.number, detectors)
            return AnalysisResult(round=round_.number)
        if round_.phase is RoundPhase.DECIDED:
            return self._planner.plan_verification(round_)
        if self.directory.manifest.validation and round_.vetted:
            model = verify_file(self.directory.get_model_path(round_.vetted), round_.vetted)
            return EvaluationJob(round=round_.number, model=model)
        return EvaluationResult(round=round_.number)

    def commit_verification(self, build: ModelBuild) -> bool:
        """Stores V(t) and the replayed checkpoints of `build`. Returns False if it is outdated."""
        plan, result = build.plan, build.checkpoints[-1]
        with self._open_commit(build):
            # The plan depends only on committed decisions, which nothing but a rollback changes.
            if not can_transition(self.journal.get_round(plan.round.number), RoundTrigger.VERIFY):
                return False
            verified = apply_transition(
                self._store_fit(build, plan)[0],
                RoundTrigger.VERIFY,
                model=plan.round.model or result.model,
                vetted=build.verified_model,
                optimizer_state=result.optimizer_state,
            )
            replayed = zip([s.round for s in plan.steps[:-1]], build.checkpoints[1:-1], strict=True)
            affected = [(r.replace(holds_retracted_updates=True), c) for r, c in replayed]
            for round_, (model, state) in (*affected, (verified, result)):
                self.journal.rounds.put(
                    round_.replace(checkpoint=model, checkpoint_optimizer_state=state)
                )
        return True

    def advance_to_job(self) -> Job | None:
        """Commits every pending step that needs no job runner, and returns the next job or None."""
        while True:
            step = self.get_next_step()
            if isinstance(step, ModelPlan):
                self.commit_verification(self.build_models(step))
            elif isinstance(step, JobResult):
                self.finish_job(step)
            else:
                return step

    def run_pending_jobs(self, run_job: Callable[[Job], JobResult]) -> None:
        """Takes every closed round to phase DONE, calling `run_job` for each job."""
        while job := self.advance_to_job():
            self.finish_job(run_job(job))

    def apply_early_decisions(self, result: AnalysisResult) -> list[ClientRow]:
        """Commits only the decisions on the flagged clients of `result`, and returns their rows.

        Optional before `finish_job`, so that a ban does not wait for the other findings' writes.
        """
        if not can_transition(self.journal.get_round(result.round), RoundTrigger.DECIDE):
            return []
        with self.journal.transaction():
            return decide_flagged_clients(
                self.journal, self.defence, result.round, result.detections
            )

    def finish_job(self, result: JobResult) -> None:
        """Commits `result`, or drops it if a rollback has ended its round."""
        round_ = self.journal.get_round(result.round)
        if isinstance(result, AnalysisResult):
            if can_transition(round_, RoundTrigger.DECIDE):
                self._commit_analysis(round_, result)
        elif can_transition(round_, RoundTrigger.EVALUATE):
            self._commit_evaluation(round_, result)

    @contextmanager
    def _open_commit(self, build: ModelBuild) -> Iterator[None]:
        try:
            with self.journal.transaction():
                yield
        finally:
            self._builder.release_build(build)

    def _store_fit(
        self, build: ModelBuild, plan: ModelPlan
    ) -> tuple[RoundRow, list[ParticipationRow]]:
        """Stores the participations of `plan` with the fit of `build`, and returns all rows."""
        round_, rows = build.apply_fit(plan.round, plan.participations)
        self.journal.participations.put(*rows)
        if build.fit and build.fit.failure:
            record_fit_failure(self.journal, round_.number, build.fit.failure)
        return round_, rows

    def _commit_analysis(self, round_: RoundRow, result: AnalysisResult) -> None:
        with self.journal.transaction():
            apply_detection_results(self.journal, self.defence, round_.number, result.detections)
            self.journal.rounds.put(
                apply_transition(round_, RoundTrigger.DECIDE, analysis_seconds=result.seconds)
            )

    def _commit_evaluation(self, round_: RoundRow, result: EvaluationResult) -> None:
        journal, run = self.journal, self.settings.run
        round_ = apply_transition(round_, RoundTrigger.EVALUATE).with_metrics(result.metrics)
        reuses_updates = self.defence.retracts or self.defence.detectors
        pruned_round = round_.number - (run.keep_updates if reuses_updates else 0)
        with journal.transaction():
            record_progress(self.directory, journal, round_)
            journal.rounds.put(round_)
            record_round_done(self.directory, journal, round_)
            # Stored, so that a larger `keep_updates` after a restart reads no deleted file.
            if pruned_round > journal.notes.pruned_round.get():
                journal.notes.pruned_round.set(pruned_round)
            journal.prune_history(round_.number - max(run.keep_history, 2 * run.keep_updates))
        self.tensor_store.prune_updates(pruned_round)
        self._prune_models(round_.number - run.model_window)

    def _prune_models(self, last_round: int) -> None:
        if last_round > 0:
            rounds = [*self.journal.rounds.get_range(last_round + 1), self.journal.get_round(0)]
            digests = {digest for round_ in rounds for digest in round_.get_digests()}
            # The best of the pruned rounds, because a newer best may yet be retracted or undone.
            if best := find_best_round(self.directory, self.journal, last=last_round):
                digests |= {best.vetted, best.optimizer_state}
            permanent = {self.directory.manifest.frozen, self.journal.get_origin()}
            self.tensor_store.prune_models(digests | permanent)
