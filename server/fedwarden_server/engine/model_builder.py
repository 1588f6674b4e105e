"""Writes the model files of a `ModelPlan`. It has no journal access, so any thread may run it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.layout import Layout
from fedwarden_common.tensors import Array
from fedwarden_server.aggregation.cohort import Cohort, WeightedUpdate
from fedwarden_server.aggregation.model_update import add_offsets, apply_step
from fedwarden_server.aggregation.sample_counts import compute_trained_count
from fedwarden_server.analysis.jobs import FitJob, FitResult, FitUpdate
from fedwarden_server.defence import Defence
from fedwarden_server.engine.model_plan import AggregationStep, Checkpoint, ModelPlan
from fedwarden_server.storage.rows import ParticipationRow, RoundRow
from fedwarden_server.storage.tensor_store import TensorStore

type FitStep = Callable[[FitJob], FitResult]


@dataclass
class ModelBuild:
    """The result of `plan`, which is on disk but not yet committed."""

    plan: ModelPlan
    checkpoints: list[Checkpoint] = field(default_factory=list)  # the start, then one for each step
    pinned_digests: list[str] = field(default_factory=list)
    fit: FitResult | None = None  # of the last step
    verified_model: str | None = None  # the last checkpoint with the output bias

    def apply_fit(
        self, round_: RoundRow, rows: Sequence[ParticipationRow]
    ) -> tuple[RoundRow, list[ParticipationRow]]:
        """Returns `round_` and its `rows` with the fitted coefficients, if there are any."""
        if not self.fit or self.fit.failure:
            return round_, list(rows)
        clients = (row.client for row in self.plan.steps[-1].updates)
        weights = dict(zip(clients, self.fit.weights, strict=True))
        return (
            round_.replace(momentum=self.fit.momentum, output_bias=self.fit.output_bias),
            [row.replace(fitted_weight=weights.get(row.client)) for row in rows],
        )


def _restrict_to_weights(fit: FitResult) -> FitResult:
    """Returns `fit` for a server optimizer, which sets the step size and the momentum itself.

    The output bias is dropped, because it was fitted to a step that is not the one taken.
    """
    step_size = max(1, sum(fit.weights))
    weights = [weight / step_size for weight in fit.weights]
    return fit.model_copy(update={"weights": weights, "momentum": 0.0, "output_bias": {}})


class GlobalModelBuilder:
    """Aggregates updates with the tensors in `layout` by the rules of `defence`.

    `epochs` is the number that clients are told to train for.
    """

    def __init__(
        self, tensor_store: TensorStore, layout: Layout, defence: Defence, epochs: int
    ) -> None:
        self._epochs = epochs
        self._store, self._layout, self._defence = tensor_store, layout, defence
        self._lock = threading.Lock()  # all builds write to the same temporary file

    def build_models(self, plan: ModelPlan, fit_step: FitStep | None) -> ModelBuild:
        """Runs the steps of `plan`. Its inputs and outputs stay pinned until `release_build`.

        `fit_step` is required if a step needs a fit. Raises `StorageError` if an input file is
        corrupted, or `OSError` if a write fails.
        """
        build = ModelBuild(plan)
        if plan.start is None:
            return build
        build.checkpoints.append(plan.start)
        inputs = [*filter(None, plan.start), *(step.round.base for step in plan.steps)]
        self._store.pin_models(inputs)
        build.pinned_digests.extend(inputs)
        try:
            with self._lock:
                for step in plan.steps:
                    try:
                        build.checkpoints.append(self._run_step(build, step, fit_step))
                    except ConfigurationError as error:
                        raise ConfigurationError(
                            f"round {step.round.number} needs the plug-ins that it was first "
                            f"aggregated with: {error}"
                        ) from None
                if plan.is_verification:
                    build.verified_model = self._add_output_bias(build)
        except BaseException:
            self.release_build(build)
            raise
        return build

    def release_build(self, build: ModelBuild) -> None:
        """Lets pruning delete the files of `build` that the journal does not refer to."""
        self._store.unpin_models(build.pinned_digests)
        build.pinned_digests.clear()

    def _run_step(
        self, build: ModelBuild, step: AggregationStep, fit_step: FitStep | None
    ) -> Checkpoint:
        store, start, round_, rows = self._store, build.checkpoints[-1], step.round, step.updates
        if not rows:
            return start
        total_weight = sum(row.weight or 0 for row in rows)
        updates = [
            WeightedUpdate(store.open_update(r), (r.weight or 0) / total_weight, r.clip_scale or 0)
            for r in rows
        ]
        cohort = Cohort(self._layout, store.open_model(round_.base), updates)
        start_model = store.open_model(start.model)
        start_state = store.open_model(start.optimizer_state) if start.optimizer_state else None
        clip_buffers = round_.clip_bound is not None
        if step.needs_fit:
            assert fit_step, "a run with the fit needs a job runner to build its models"
            # With a server optimizer, the fit has no previous step, and so no momentum.
            fit_state = None if round_.server_optimizer else start_state
            job = FitJob(
                round=round_.number,
                start=start_model.path,
                optimizer_state=fit_state.path if fit_state else None,
                base=cohort.base.path,
                updates=[
                    FitUpdate(
                        path=u.tensors.path,
                        weight=u.weight,
                        clip_scale=u.scale,
                        norm=r.norm,
                        is_vouched=r.client in step.vouched_clients,
                    )
                    for u, r in zip(updates, rows, strict=True)
                ],
                clip_buffers=clip_buffers,
                trained_count=compute_trained_count((r.samples for r in rows), self._epochs),
            )
            fit = fit_step(job)
            build.fit = _restrict_to_weights(fit) if round_.server_optimizer else fit
            round_, rows = build.apply_fit(round_, rows)
        if round_.momentum is not None:
            # A replay leaves a retracted update out, and gives its weight to no other.
            cohort = cohort.reweight([row.fitted_weight or 0 for row in rows])
        model, optimizer_state = apply_step(
            start_model,
            start_state,
            cohort,
            self._defence.get_rule(round_),
            clip_buffers=clip_buffers,
            momentum=round_.momentum,
            optimizer=self._defence.create_optimizer(round_),
        )
        state_digest = self._save_model(build, optimizer_state) if optimizer_state else None
        return Checkpoint(self._save_model(build, model), state_digest)

    def _add_output_bias(self, build: ModelBuild) -> str:
        digest = build.checkpoints[-1].model
        offsets = (build.fit or build.plan.round).output_bias
        if not offsets:
            return digest
        model = add_offsets(self._layout, self._store.open_model(digest), offsets)
        return self._save_model(build, model)

    def _save_model(self, build: ModelBuild, tensors: dict[str, Array]) -> str:
        build.pinned_digests.append(digest := self._store.save_model(tensors))
        return digest
