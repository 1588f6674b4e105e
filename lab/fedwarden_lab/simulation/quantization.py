"""Applies the compact encoding to a simulated client's weights, as a network transfer would."""

from collections import defaultdict
from pathlib import Path

from fedwarden_common.quantization import UpdateQuantizer, dequantize_weights, quantize_weights
from fedwarden_common.tensors import TensorFile
from fedwarden_server.storage.directory import RunDirectory


class QuantizationRoundTrip:
    """Quantizes and dequantizes weights, with temporary files in the run's `directory`."""

    def __init__(self, directory: RunDirectory) -> None:
        self._layout = directory.manifest.layout
        self._quantized_path = directory.incoming / "packed"
        self._dequantized_base_path = directory.incoming / "start"
        self._quantizers = defaultdict[str, UpdateQuantizer](lambda: UpdateQuantizer(self._layout))

    def download(self, base: Path) -> Path:
        """Return the path of `base` after quantization, which is what clients train from."""
        quantize_weights(self._layout, TensorFile(base), self._quantized_path)
        dequantize_weights(
            self._layout, TensorFile(self._quantized_path), self._dequantized_base_path
        )
        return self._dequantized_base_path

    def upload(self, client: str, update: Path, base: Path) -> None:
        """Overwrite the `update` of `client` with its reconstruction on top of `base`."""
        quantizer = self._quantizers[client]
        quantizer.quantize_update(
            TensorFile(update), TensorFile(self._dequantized_base_path), self._quantized_path
        )
        dequantize_weights(self._layout, TensorFile(self._quantized_path), update, TensorFile(base))
