"""Converts between the user's model and the transferred files, exactly or quantized."""

from contextlib import suppress
from pathlib import Path

from fedwarden_client.bindings.base import ModelBinding
from fedwarden_client.connection import ConnectionClosedError
from fedwarden_client.transfers import TransferManager
from fedwarden_common.layout import Layout
from fedwarden_common.quantization import UpdateQuantizer, dequantize_weights
from fedwarden_common.tensors import TensorFile
from fedwarden_proto.v1.federation_pb2 import ModelFile


class WeightCodec:
    """Moves the weights of `binding` through `transfers` without loss."""

    def __init__(self, transfers: TransferManager, layout: Layout, binding: ModelBinding) -> None:
        self._transfers, self._layout, self._binding = transfers, layout, binding
        self._cached_digest: str | None = None  # of the model whose weights are on disk
        self._cached_path = Path()

    def download_weights(self, file: ModelFile) -> bool:
        """Loads `file` into the model. Returns False if it is no longer available."""
        self._cached_digest = None
        with suppress(ConnectionClosedError):
            if path := self._download_file(file):
                self._cached_digest, self._cached_path = file.digest, path
        return self.load_cached_weights(file)

    def load_cached_weights(self, file: ModelFile) -> bool:
        """Loads `file` into the model if it was the last download. Returns whether it was."""
        if is_cached := file.digest == self._cached_digest:
            self._binding.load_weights(self._cached_path)
        return is_cached

    def write_update(self) -> Path:
        """Writes the model's weights to `TransferManager.update_file`, and returns that path."""
        self._binding.save_weights(self._layout.exchanged_tensors, self._transfers.update_file)
        return self._transfers.update_file

    def clear_residual(self) -> None:
        """Discards the quantization residual of earlier uploads. The exact encoding has none."""

    def _download_file(self, file: ModelFile) -> Path | None:
        return self._transfers.download(file, "model")


class QuantizedWeightCodec(WeightCodec):
    """Moves the weights in the compact encoding: see `fedwarden_common.quantization`."""

    def __init__(self, transfers: TransferManager, layout: Layout, binding: ModelBinding) -> None:
        super().__init__(transfers, layout, binding)
        self._base_path = transfers.directory / "start.safetensors"
        self._quantizer = UpdateQuantizer(layout)

    def write_update(self) -> Path:
        path = super().write_update()
        self._quantizer.quantize_update(TensorFile(path), TensorFile(self._base_path), path)
        return path

    def clear_residual(self) -> None:
        self._quantizer.clear_residual()

    def _download_file(self, file: ModelFile) -> Path | None:
        if not (quantized := self._transfers.download_compact(file)):
            return None
        dequantize_weights(self._layout, TensorFile(quantized), self._base_path)
        return self._base_path
