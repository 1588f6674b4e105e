"""An exported model: one safetensors file with a complete state dict and the data contract."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedwarden_common.data.contract import DataContract, decode_contract
from fedwarden_common.errors import StorageError
from fedwarden_common.layout import Layout, TensorRole
from fedwarden_common.tensors import TensorFile, write_tensors
from fedwarden_common.user_code import is_function_spec


def write_export(
    path: Path,
    layout: Layout,
    contract: DataContract,
    model: TensorFile,
    frozen: TensorFile | None,
    model_spec: str | None = None,
    local: TensorFile | None = None,
    **metadata: str,
) -> None:
    """Writes the tensors of `model` and `frozen` to `path`, under every name in `layout`.

    The header holds `contract` and `metadata`, and `model_spec` unless it names the user's file.
    `local` replaces the initial values that `frozen` has of the local tensors. Raises
    `StorageError` if the write fails.
    """
    if model_spec and not is_function_spec(model_spec):
        metadata["builtin_model"] = model_spec
    tensors, sources = {}, {TensorRole.FROZEN: frozen, TensorRole.LOCAL: local or frozen}
    for spec in layout.tensors:
        values = (sources.get(spec.role) or model).read_tensor(spec.name)
        tensors.update(dict.fromkeys((spec.name, *spec.aliases), values))
    write_tensors(
        tensors, path, {"format": "pt", "contract": contract.model_dump_json(), **metadata}
    )


def read_metadata(path: str | Path) -> dict[str, str]:
    """Returns the header metadata at `path`. Raises `StorageError` unless it is safetensors."""
    try:
        with safe_open(path, framework="np") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise StorageError(
            f"{path} is truncated or is not a safetensors file. Save it with `fedwarden export`."
        ) from error


def contract_of(path: str | Path) -> DataContract:
    """Returns the data contract of the export at `path`. Raises `StorageError` if it has none."""
    if (text := read_metadata(path).get("contract")) is None:
        raise StorageError(f"{path} holds no data contract. Save it with `fedwarden export`.")
    return decode_contract(text)
