"""Exports a round's verified model."""

import json
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fedwarden_common.errors import ConfigurationError, RunStateError
from fedwarden_common.exports import write_export
from fedwarden_common.tensors import TensorFile
from fedwarden_server.admin.actions import get_retained_round, get_retraction_warning
from fedwarden_server.analysis.local_export import write_local_tensors
from fedwarden_server.quality.final_model import select_final_model
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.tensor_store import TensorStore

_UNTRAINED_WARNING = (
    "The local tensors have their initial values, because the run has no validation data. Train "
    "them before use, or take a site's final-model.safetensors."
)


def export_model(
    directory: RunDirectory,
    journal: Journal,
    round_number: int | None,
    path: Path,
    *,
    best: bool = False,
) -> None:
    """Writes the verified model of `round_number`, the `best` one, or the final model to `path`.

    The metadata names the round and its metrics. Raises `FedwardenError` if there is no such
    model, or its file is deleted or corrupted.
    """
    metadata = {}
    if best and round_number is not None:
        raise ConfigurationError("--best and --round each choose a round. Give one of them.")
    if round_number is None:
        with journal.read_transaction():
            selection = select_final_model(directory, journal)
        if not (selected := selection.best if best else selection.final):
            raise RunStateError(_format_missing_best(directory))
        round_number = selected.number
        if selection.reason and not best:
            metadata["selection"] = selection.reason
    tensor_store, manifest = TensorStore(directory), directory.manifest
    round_, digest = get_retained_round(directory, journal, round_number)
    model = tensor_store.open_model(digest)
    frozen = tensor_store.open_model(manifest.frozen) if manifest.frozen else None
    metadata |= {
        "round": str(round_number),
        "metrics": json.dumps(round_.metrics),
        "primary_metric": directory.primary_metric.name,
    }
    if warning := get_retraction_warning(directory, journal, round_number):
        metadata["caution"] = warning
    model_spec = directory.settings.run.model
    with ExitStack() as resources:
        local = None
        if manifest.local_patterns and manifest.validation:
            local_path = Path(resources.enter_context(TemporaryDirectory()), "local.safetensors")
            write_local_tensors(directory, model.path, local_path)
            local, metadata["local_tensors"] = TensorFile(local_path), "calibrated"
        elif manifest.local_patterns:
            metadata["local_tensors"] = "initial"
            metadata["caution"] = f"{warning or ''} {_UNTRAINED_WARNING}".strip()
        layout, contract = manifest.layout, manifest.contract
        write_export(path, layout, contract, model, frozen, model_spec, local, **metadata)


def _format_missing_best(directory: RunDirectory) -> str:
    cause = "the run has no validation data"
    if directory.manifest.validation:
        cause = "no evaluated model is free of retracted updates and rollbacks yet"
    return f"there is no best round, because {cause}. `fedwarden export` saves the newest model."
