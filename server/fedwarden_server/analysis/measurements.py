"""Computes each measurement that at least one detector requires, once per round."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from fedwarden_common.tensors import Array, TensorFile
from fedwarden_server.aggregation.sample_counts import compute_trained_count
from fedwarden_server.analysis.deviation import measure_deviations
from fedwarden_server.analysis.jobs import AnalysisJob, AnalysisUpdate
from fedwarden_server.analysis.update_features import FeatureExtractor
from fedwarden_server.analysis.update_selection import select_updates
from fedwarden_server.detection.base import MeasurementKind, RoundMeasurements, UpdateMeasurements
from fedwarden_server.storage.directory import RunDirectory

if TYPE_CHECKING:
    from fedwarden_common.data.batches import Inputs
    from fedwarden_server.analysis.evaluator import Evaluator

# Called with the client whose update is processed next, or None for shared work, so that the
# coordinator can attribute a worker crash or hang.
type ProgressCallback = Callable[[str | None], None]
type MeasuredUpdate = tuple[AnalysisUpdate, UpdateMeasurements]


def measure_round(
    job: AnalysisJob,
    required: Set[MeasurementKind],
    directory: RunDirectory,
    evaluator: Evaluator | None,
    on_progress: ProgressCallback,
) -> RoundMeasurements:
    """Return the `required` measurements of the updates in `job`, omitting unanalysable ones.

    Without an `evaluator`, measurements that need validation data are skipped. `directory` provides
    the layout and the settings, and `on_progress` is called before each model is run.
    """
    pairs = [
        (
            u,
            UpdateMeasurements(
                u.client,
                u.standing,
                u.sample_count,
                u.norm,
                is_late=u.round != job.round,
                previous_norm=u.previous_norm,
            ),
        )
        for u in job.updates
        if u.client not in job.unanalysable_clients
    ]
    result = RoundMeasurements(job.round, [], labels=evaluator.labels if evaluator else None)
    if MeasurementKind.VALIDATION_OUTPUTS in required and evaluator:
        result.base_outputs = next(evaluator.compute_outputs([job.base]))
        for _, measured, outputs in _iterate_outputs(pairs, evaluator, on_progress):
            if not _has_overflow(outputs, result.base_outputs):
                measured.outputs = outputs
        pairs = [(update, measured) for update, measured in pairs if measured.outputs is not None]
    counts = [update.sample_count for update in job.updates]
    trained_count = compute_trained_count(counts, directory.settings.training.epochs)
    if MeasurementKind.UPDATE_FEATURES in required:
        whitenings = evaluator.fit_whitenings(job.base, trained_count) if evaluator else None
        extractor = FeatureExtractor(directory.manifest.layout, job, whitenings)
        result.is_tabular = bool(evaluator and evaluator.is_tabular)
        result.recent_steps = extractor.compute_recent_steps()
        result.parameter_count = extractor.parameter_count
        for update, measured in pairs:
            measured.features = extractor.extract_features(update)
    selected, sample = select_updates([measured for _, measured in pairs], job.round)
    for _, measured in pairs:
        measured.is_sampled = measured.client in sample
    overflowing = set[str]()
    probe_inputs = None
    if MeasurementKind.PROBE_OUTPUTS in required and evaluator:
        probe_inputs, labels = evaluator.select_probe_examples(trained_count)
        result.probe_labels = labels.numpy()
    for base in sorted({update.base for update, _ in pairs if update.client in selected}):
        group = [pair for pair in pairs if pair[0].base == base and pair[0].client in selected]
        if probe_inputs is not None and evaluator:
            overflowing.update(_add_probe_outputs(group, probe_inputs, evaluator, on_progress))
            group = [pair for pair in group if pair[0].client not in overflowing]
        if MeasurementKind.LOSS_CHANGE in required and evaluator and group:
            overflowing.update(
                _add_loss_changes(group, result.probe_labels, trained_count, evaluator, on_progress)
            )
    pairs = [pair for pair in pairs if pair[0].client not in overflowing]
    if MeasurementKind.MEDIAN_DEVIATION in required:
        _add_deviations(pairs, directory)
    result.updates = [measured for _, measured in pairs]
    return result


def _add_probe_outputs(
    pairs: Sequence[MeasuredUpdate],
    inputs: Inputs,
    evaluator: Evaluator,
    on_progress: ProgressCallback,
) -> Iterator[str]:
    """Measure `pairs`, which share a base, and yield the clients whose outputs overflow."""
    base_outputs = next(evaluator.compute_outputs([pairs[0][0].base], inputs=inputs))
    for update, measured, outputs in _iterate_outputs(pairs, evaluator, on_progress, inputs):
        if _has_overflow(outputs, base_outputs):
            yield update.client
        else:
            measured.probe_outputs, measured.base_probe_outputs = outputs, base_outputs
            measured.batch_norm_variances = evaluator.measure_variances(update.weights)


def _add_loss_changes(
    pairs: Sequence[MeasuredUpdate],
    probe_labels: Array | None,
    trained_count: int,
    evaluator: Evaluator,
    on_progress: ProgressCallback,
) -> Iterator[str]:
    """Measure `pairs`, which share a base, and yield the clients whose loss overflows."""
    results: Iterator[tuple[AnalysisUpdate, UpdateMeasurements, Array]]
    base_outputs = pairs[0][1].base_probe_outputs
    if base_outputs is not None and probe_labels is not None:
        # A classifier has already been run on the probe set.
        comparison = evaluator.compare_probe_losses(probe_labels, base_outputs)
        results = ((u, m, m.probe_outputs) for u, m in pairs if m.probe_outputs is not None)
    else:
        inputs, _ = examples = evaluator.select_loss_examples(trained_count)
        base_outputs = next(evaluator.compute_outputs([pairs[0][0].base], inputs=inputs))
        comparison = evaluator.compare_losses(examples, base_outputs)
        results = _iterate_outputs(pairs, evaluator, on_progress, inputs)
    for update, measured, outputs in results:
        measured.loss_change = comparison.measure(outputs)
        if _has_overflow(outputs, base_outputs) or (
            comparison.is_finite and not measured.loss_change
        ):
            yield update.client


def _iterate_outputs(
    pairs: Sequence[MeasuredUpdate],
    evaluator: Evaluator,
    on_progress: ProgressCallback,
    inputs: Inputs | None = None,
) -> Iterator[tuple[AnalysisUpdate, UpdateMeasurements, Array]]:
    outputs = evaluator.compute_outputs([update.weights for update, _ in pairs], inputs=inputs)
    for update, measured in pairs:
        on_progress(update.client)
        yield update, measured, next(outputs)
    on_progress(None)


def _has_overflow(outputs: Array, base_outputs: Array) -> bool:
    """Return whether `outputs` are non-finite although `base_outputs` are finite.

    An overflow that the base model already has is not attributed to the client.
    """
    return bool(np.isfinite(base_outputs).all() and not np.isfinite(outputs).all())


def _add_deviations(pairs: Sequence[MeasuredUpdate], directory: RunDirectory) -> None:
    if len(pairs) < 2:
        return
    open_file = cache(TensorFile)
    use_previous = directory.settings.median.against == "previous"
    files = [
        (open_file(u.weights), open_file(u.previous if use_previous and u.previous else u.base))
        for u, _ in pairs
    ]
    deviations = measure_deviations(directory.manifest.layout, files)
    for (_, measured), deviation in zip(pairs, deviations, strict=True):
        measured.deviation = float(deviation)
