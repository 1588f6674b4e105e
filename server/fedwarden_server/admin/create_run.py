"""Creates a new run directory."""

import secrets
import shutil
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from fedwarden_common.data.batches import Batch, flatten_inputs, select_rows
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import read_sample, wrap_batch
from fedwarden_common.data.loading import interleave_classes
from fedwarden_common.errors import ConfigurationError, ModelError
from fedwarden_common.evaluation import compute_all_metrics
from fedwarden_common.files import compute_file_digest, fsync_path, write_private_file
from fedwarden_common.layout import TensorRole, TensorSpec
from fedwarden_common.metrics import MetricSpec
from fedwarden_common.models.adapter import ModelAdapter, preserve_training_modes
from fedwarden_common.models.local_tensors import mark_local_tensors
from fedwarden_common.models.observers import list_observer_buffers
from fedwarden_common.models.wrappers import list_wrapper_chain
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.selection import resolve_task
from fedwarden_common.weights import get_layout, save_weights
from fedwarden_server.admin.shared_access import inherit_access, read_inheritance
from fedwarden_server.defence import Defence, count_fit_examples
from fedwarden_server.detection.base import DetectorContext
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.identity.linked_runs import exchange_records
from fedwarden_server.settings.file import format_settings
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.access_record import AccessRecord, merge_into_file
from fedwarden_server.storage.directory import Manifest, RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import RoundPhase, RoundRow
from fedwarden_server.storage.tensor_store import TensorStore

MAX_MODEL_BYTES = 16 << 30  # as float32, in which aggregation holds all of it in memory


def create_run(
    root: Path,
    settings: Settings,
    model: nn.Module,
    contract: DataContract,
    validation: Batch | None,
    task: Task | None = None,
    *,
    clients_from: RunDirectory | None = None,
    lift_bans: bool = False,
) -> RunDirectory:
    """Creates a run in `root` that starts from the current weights of `model`, and returns it.

    `validation` is (inputs, targets), and `task` is needed only if it is custom. The run shares
    the clients of `clients_from`, if given, with their bans unless `lift_bans`. Raises
    `FedwardenError`, with nothing written, if `root` holds a run, the defence settings are invalid,
    or `model` is too large, has nothing to train or does not suit `validation`.
    """
    directory = RunDirectory(root)
    directory.require_no_run()
    validation_count = len(validation[1]) if validation else 0
    # Validates the defence settings before anything is written.
    context = DetectorContext(validation_count, contract.classifier_classes)
    fit_count = count_fit_examples(validation_count)
    has_local_tensors = bool(settings.run.local_tensors)
    if has_local_tensors and validation and not fit_count:
        raise ConfigurationError(
            f"{validation_count} validation examples are too few to both calibrate the "
            "coordinator's values of run.local_tensors and score models. Give more of them."
        )
    fit_count *= Defence(settings, context, fit_count, root).fits or has_local_tensors
    metrics = _list_metrics(model, contract, validation, task) if validation else ()

    # Staged, so that an `init` that fails or is killed does not block the next one.
    staging = RunDirectory(root / ".fedwarden-init")
    shutil.rmtree(staging.root, ignore_errors=True)
    try:
        _write_run_files(staging, settings, model, contract, validation, metrics, fit_count)
        if clients_from:
            authority = CertificateAuthority.load(clients_from.authority_file)
            record = read_inheritance(clients_from)
            inherit_access(staging, record, lift_bans=lift_bans)
            merge_into_file(staging, AccessRecord(run_paths=record.run_paths), final_root=root)
        else:
            authority = CertificateAuthority.create()
        authority.save(staging.authority_file)
        staging.state.rename(directory.state)
        staging.settings_file.rename(directory.settings_file)
        fsync_path(root)
    finally:
        shutil.rmtree(staging.root, ignore_errors=True)
    if clients_from:
        exchange_records(directory)  # enters this run in the others
    return directory


def _list_metrics(
    model: nn.Module, contract: DataContract, validation: Batch, task: Task | None
) -> tuple[MetricSpec, ...]:
    """Evaluates a few examples, so that a faulty task fails here and not in the first round."""
    sample = read_sample(wrap_batch(validation))
    task = resolve_task(contract, model, sample, task)
    device = ModelAdapter(model).device
    with preserve_training_modes(model):
        names = compute_all_metrics(model, task, wrap_batch(sample), device)
    primary = task.choose_primary_metric(validation[1])
    if primary not in names:
        raise ModelError(
            f"the task's primary metric is {primary!r}, but it computed only {', '.join(names)}. "
            "Check `primary_metric`, and that the model's outputs are finite."
        )
    return tuple(
        MetricSpec(name=name, higher_is_better=name not in task.lower_is_better)
        for name in dict.fromkeys([primary, *names])
    )


def _list_model_features(model: nn.Module) -> list[str]:
    """Returns the capabilities that a client needs to exchange the tensors of `model`."""
    modules = list_wrapper_chain(model)[-1].modules()
    is_needed = {
        "wrapped_submodules": any(len(list_wrapper_chain(module)) > 1 for module in modules),
        "quantization_observers": bool(list_observer_buffers(model)),
    }
    return [name for name in is_needed if is_needed[name]]


def _write_run_files(
    directory: RunDirectory,
    settings: Settings,
    model: nn.Module,
    contract: DataContract,
    validation: Batch | None,
    metrics: tuple[MetricSpec, ...],
    fit_count: int,
) -> None:
    local_patterns = settings.run.local_tensors
    layout = mark_local_tensors(model, get_layout(model), local_patterns)
    if not layout.parameters:
        raise ModelError("the model has no trainable parameter, so there is nothing to learn.")
    size_bytes = 4 * sum(spec.size for spec in layout.exchanged_tensors)
    if size_bytes > MAX_MODEL_BYTES:
        raise ModelError(
            f"the model has {size_bytes / 2**30:.1f} GiB as float32, and the limit is "
            f"{MAX_MODEL_BYTES / 2**30:g}. Freeze some layers: frozen ones do not count."
        )

    def store_tensors(specs: list[TensorSpec]) -> str:
        save_weights(model, specs, directory.incoming / "initial")
        return TensorStore(directory).move_model(directory.incoming / "initial")

    directory.state.mkdir(mode=0o700, parents=True)
    for subdirectory in (directory.models, directory.updates, directory.incoming):
        subdirectory.mkdir()
    frozen = layout.filter_by_role(TensorRole.FROZEN, TensorRole.LOCAL)
    requires = tuple(dict.fromkeys((*contract.requires, *_list_model_features(model))))
    manifest = Manifest(
        layout=layout,
        contract=contract.model_copy(update={"requires": requires}),
        frozen=store_tensors(frozen) if frozen else None,
        validation=_store_validation(directory, validation, settings.run.seed, fit_count),
        validation_examples=len(validation[1]) if validation else 0,
        fit_examples=fit_count,
        metrics=metrics,
        local_patterns=local_patterns,
        local_tensors_id=secrets.token_hex(8) if local_patterns else "",
        run_id=secrets.token_hex(8),
    )
    manifest.list_metrics(settings)  # validates the [evaluation] table
    write_private_file(directory.manifest_file, manifest.model_dump_json().encode())
    _create_journal(directory, store_tensors(layout.exchanged_tensors))
    write_private_file(directory.settings_file, format_settings(settings).encode())


def _store_validation(
    directory: RunDirectory, validation: Batch | None, seed: int, fit_count: int
) -> str | None:
    if validation is None:
        return None
    inputs, targets = validation
    # Shuffled, so that any prefix is a uniform sample.
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
    if fit_count:  # both parts then have each class in the same proportion
        order = interleave_classes(order, targets, 0.5)
    save_file(
        flatten_inputs(select_rows(inputs, order)) | {"y": targets[order].contiguous()},
        directory.validation_file,
    )
    fsync_path(directory.validation_file)
    return compute_file_digest(directory.validation_file)


def _create_journal(directory: RunDirectory, initial_digest: str) -> None:
    journal = Journal.create(directory.journal_file)
    journal.rounds.put(
        RoundRow(
            number=0,
            phase=RoundPhase.DONE,
            base=initial_digest,
            model=initial_digest,
            vetted=initial_digest,
            checkpoint=initial_digest,
            opened_at=time.time(),
        )
    )
    journal.close()
