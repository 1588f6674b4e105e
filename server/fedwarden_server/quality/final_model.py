"""Selects the model that `export` saves by default, and that clients receive at the end."""

from typing import NamedTuple

from fedwarden_common.metrics import format_metric, get_metric_label
from fedwarden_server.quality.degradation import compute_degradation
from fedwarden_server.quality.early_stopping import is_stopped_early
from fedwarden_server.quality.ranking import find_best_round
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import RoundRow


class ModelSelection(NamedTuple):
    """The round of the final model, the best round, and why the former is not the newest."""

    final: RoundRow
    best: RoundRow | None
    reason: str = ""


def select_final_model(directory: RunDirectory, journal: Journal) -> ModelSelection:
    """Selects the newest verified round, or the best if that is far better or the run stopped."""
    newest, best = journal.get_latest_verified_round(), find_best_round(directory, journal)
    evaluated, spec = journal.rounds.get_latest_done(), directory.primary_metric
    if best is None or best.vetted == newest.vetted:
        return ModelSelection(newest, best)
    best_value, value = best.metrics[spec.name], evaluated.metrics.get(spec.name)
    # A rollback may restore a model before its evaluation.
    is_measured = value is not None or evaluated.restored_from is None
    if is_stopped_early(directory, journal):
        patience = directory.settings.evaluation.patience
        unit = "round" if patience == 1 else "rounds"
        cause = f"{get_metric_label(spec.name)} did not improve for {patience} {unit}"
    elif is_measured and compute_degradation(spec, best_value, value) >= 1:
        cause = f"round {evaluated.number} is far worse, with {format_metric(spec.name, value)}"
    else:
        return ModelSelection(newest, best)
    reason = f"round {best.number} is the best, with {format_metric(spec.name, best_value)}"
    return ModelSelection(best, best, f"{reason}; {cause}")


def format_export_advice(selection: ModelSelection, metric: str) -> str:
    """Returns which models the `export` commands save, with the best value of `metric`."""
    final, best, reason = selection
    if reason:
        return f"`fedwarden export` saves the final model: {reason}."
    if best is None or best.vetted == final.vetted:
        return "`fedwarden export` saves the model."
    return (
        f"`fedwarden export` saves the last model, and `fedwarden export --best` that of round "
        f"{best.number}, with {format_metric(metric, best.metrics[metric])}."
    )
