"""Runs clients' models on a Ray cluster, and locally for as long as the cluster is unavailable."""

import os
import pickle
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from fedwarden_common.data.batches import Inputs, flatten_inputs
from fedwarden_common.log import log
from fedwarden_common.tensors import Array
from fedwarden_server.analysis.inference import ModelRunner, ModelSpec
from fedwarden_server.analysis.ray_node import ModelPayload, replace_device

CONNECT_TIMEOUT_SECONDS = 60  # how long analysis waits for the first connection
RECONNECT_DELAY_SECONDS = 60
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_BACKEND_LOG_LEVEL": "error",  # it warns every 5 s while it cannot connect
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # until a driver without a head exits
}


class ClusterError(Exception):
    """The cluster, or the process that is connected to it, has failed."""


class _DriverProcess:
    """A `ray_driver` process. A request raises `ClusterError` after `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            module = "fedwarden_server.analysis.ray_driver"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_socket.fileno())],
                stdin=subprocess.PIPE,  # it exits at EOF, however this process ends
                pass_fds=[child_socket.fileno()],
                env=_DRIVER_ENVIRONMENT | os.environ,
            )
        self._socket.settimeout(timeout)
        self._reader = self._socket.makefile("rb")

    def send_request(self, method: str, *arguments: object) -> None:
        with suppress(OSError):  # `receive_result` reports the failure
            self._socket.sendall(pickle.dumps((method, arguments)))

    def wait_for_result(self, timeout: float) -> bool:
        return bool(select.select([self._socket], [], [], max(0, timeout))[0])

    def receive_result(self) -> Any:
        try:
            error_message, result = pickle.load(self._reader)
        except TimeoutError:
            raise ClusterError(f"no result in {self._socket.gettimeout():g} s") from None
        except OSError, ValueError, EOFError, pickle.UnpicklingError:
            raise ClusterError("the connection to its head was lost") from None
        if error_message:
            raise ClusterError(error_message)
        return result

    def call(self, method: str, *arguments: object) -> Any:
        self.send_request(method, *arguments)
        return self.receive_result()

    def kill(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._reader.close()
        self._socket.close()


class RayModelRunner(ModelRunner):
    """A runner that falls back to local inference, so that a cluster failure stops no round and
    flags no client. It reconnects in the background."""

    def __init__(self, spec: ModelSpec, root: Path, frozen: Path | None) -> None:
        self._settings = settings = spec.settings
        # analysis.device describes the nodes, and the coordinator may lack their GPUs.
        lacks_gpu = settings.device.startswith("cuda") and not torch.cuda.is_available()
        super().__init__(replace_device(spec, "cpu") if lacks_gpu else spec, root, frozen)
        self._payload = pickle.dumps(ModelPayload.from_files(spec, root, frozen))
        self._stream_ids, self._reconnect_at = count(), 0.0
        self._is_connected = self._is_fallback_logged = False
        self._connect_deadline = time.monotonic() + min(
            CONNECT_TIMEOUT_SECONDS, settings.timeout_seconds / 4
        )
        self._driver: _DriverProcess | None = self._start_driver()

    def compute_outputs(self, weights: Sequence[Path], inputs: Inputs) -> Iterator[Array]:
        """Yield the outputs on `inputs` for each file in `weights`, in order."""
        completed_count = 0
        if weights and (driver := self._find_connected_driver()):
            stream_id = next(self._stream_ids)
            try:
                driver.call("open_stream", stream_id, weights, save(flatten_inputs(inputs)))
                try:
                    for _ in weights:
                        yield driver.call("read_stream", stream_id)
                        completed_count += 1
                except GeneratorExit:  # the caller needs no more outputs
                    completed_count = len(weights)
                driver.call("close_stream", stream_id)
            except ClusterError as error:
                if driver is self._driver:  # otherwise another stream has seen the failure
                    self._disconnect(driver, error)
        yield from super().compute_outputs(weights[completed_count:], inputs)

    def _start_driver(self) -> _DriverProcess:
        # The supervisor replaces a worker that is silent for the whole timeout.
        driver = _DriverProcess(self._settings.timeout_seconds / 2)
        driver.send_request("connect", self._settings, self._payload)
        return driver

    def _find_connected_driver(self) -> _DriverProcess | None:
        if self._driver is None and time.monotonic() >= self._reconnect_at:
            self._driver = self._start_driver()
        if (driver := self._driver) is None or self._is_connected:
            return driver
        if not driver.wait_for_result(self._connect_deadline - time.monotonic()):
            self._log_fallback(
                "its head does not answer, or no node has the CPUs of analysis.threads and the "
                "GPU of analysis.device"
            )
            return None
        try:
            driver.receive_result()
        except ClusterError as error:
            self._disconnect(driver, error)
            return None
        self._is_connected, self._is_fallback_logged = True, False
        log("info", "analysis.cluster", f"analysing on the Ray cluster at {self._settings.cluster}")
        return driver

    def _disconnect(self, driver: _DriverProcess, error: ClusterError) -> None:
        driver.kill()
        self._driver, self._is_connected, self._connect_deadline = None, False, 0
        self._reconnect_at = time.monotonic() + RECONNECT_DELAY_SECONDS
        self._log_fallback(str(error))

    def _log_fallback(self, cause: str) -> None:
        if not self._is_fallback_logged:
            self._is_fallback_logged = True
            message = f"the Ray cluster at {self._settings.cluster} failed ({cause})"
            log("warning", "analysis.local", f"{message}; analysing locally until it is back")
