"""The task that runs on a Ray node. Files arrive as bytes, so no shared disk is needed."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from safetensors.torch import load

from fedwarden_common.data.batches import unflatten_inputs
from fedwarden_common.tensors import Array
from fedwarden_common.user_code import parse_function_spec
from fedwarden_server.analysis.inference import ModelRunner, ModelSpec

_runners: dict[tuple[str, str], ModelRunner] = {}  # cached across tasks in a node's process


@dataclass(frozen=True)
class ModelPayload:
    """Everything that a node needs to build the model."""

    id: str
    spec: ModelSpec
    sources: dict[str, bytes]  # the user's model and task files, by the names that `spec` uses
    frozen: bytes | None

    @classmethod
    def from_files(cls, spec: ModelSpec, root: Path, frozen: Path | None) -> Self:
        """Return the payload for the arguments of a `ModelRunner`."""
        sources = {}

        def add_source(text: str, file_name: str) -> str:
            if not (function_spec := parse_function_spec(text)):
                return text
            sources[file_name] = (root / function_spec.file).read_bytes()
            return str(function_spec._replace(file=file_name))

        task = spec.task and add_source(spec.task, "task.py")
        spec = replace(spec, model=add_source(spec.model, "model.py"), task=task)
        return cls(secrets.token_hex(), spec, sources, frozen.read_bytes() if frozen else None)

    def compute_outputs(self, device: str, inputs: bytes, weights: bytes) -> Array:
        """Return the outputs on `device` for the safetensors files `inputs` and `weights`."""
        with TemporaryDirectory() as name:
            directory, key = Path(name), (self.id, device)
            if key not in _runners:
                for file_name, source in self.sources.items():
                    (directory / file_name).write_bytes(source)
                (directory / "frozen").write_bytes(self.frozen or b"")
                _runners.clear()
                frozen = directory / "frozen" if self.frozen else None
                _runners[key] = ModelRunner(replace_device(self.spec, device), directory, frozen)
            (directory / "weights").write_bytes(weights)
            batch = unflatten_inputs(load(inputs))
            return next(_runners[key].compute_outputs([directory / "weights"], batch))


def replace_device(spec: ModelSpec, device: str) -> ModelSpec:
    """Return `spec` with `device` as its `analysis.device`."""
    return replace(spec, settings=spec.settings.model_copy(update={"device": device}))
