"""The child process that runs a Flower app."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from fedwarden_client.flower import worker
from fedwarden_client.flower.worker import Arrays, Header
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tensors import Array

_EXIT_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 1
_FLOWER_ENVIRONMENT = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


class FlowerProcess:
    """The app `spec`, loaded in `process` and reached over `connection`.

    Attributes:
        uses_client_fn: Whether the app gets its arrays as a list, without names.
        can_evaluate: False if the app is known to have no evaluate handler.
    """

    def __init__(self, spec: str, process: subprocess.Popen[bytes], connection: Connection) -> None:
        self.spec, self._process, self._connection = spec, process, connection
        header, _ = self._receive_reply()
        self.uses_client_fn: bool = header["uses_client_fn"]
        self.can_evaluate: bool = header["can_evaluate"]

    def call_app(self, request: Header, arrays: Mapping[str, Array]) -> tuple[Header, Arrays]:
        """Returns the app's reply. Raises `ConfigurationError` if the app fails or exits."""
        with suppress(ConnectionError):  # `_receive_reply` reports the exit
            worker.send_message(self._connection, request, arrays)
        return self._receive_reply()

    def _receive_reply(self) -> tuple[Header, Arrays]:
        try:
            # The app's own children may keep the socket open after it has exited.
            while not self._connection.poll(_POLL_INTERVAL_SECONDS):
                if self._process.poll() is not None and not self._connection.poll():
                    raise EOFError
            header, arrays = worker.receive_message(self._connection)
        except EOFError, OSError:
            raise ConfigurationError(
                f"the Flower app {self.spec} exited with status {_stop_process(self._process)}; "
                "its output is above. Fix the cause, and run this command again to resume."
            ) from None
        if "error" in header:
            raise ConfigurationError(f"the Flower app {self.spec}: {header['error']}.")
        return header, arrays


def _stop_process(process: subprocess.Popen[bytes]) -> int:
    with suppress(subprocess.TimeoutExpired):
        return process.wait(_EXIT_TIMEOUT_SECONDS)
    process.kill()
    return process.wait()


@contextmanager
def start_app(spec: str, python: str | None, node_config: str | None) -> Iterator[FlowerProcess]:
    """Yields the loaded app `spec`, and stops its process afterwards.

    Args:
        spec: `module:name` or `file.py:name`, relative to the working directory.
        python: The interpreter of the app's environment. Defaults to this one.
        node_config: Space-separated `KEY=VALUE` pairs for `context.node_config`.

    Raises:
        ConfigurationError: `python` cannot be run, or the app cannot be loaded.
    """
    connection, child_connection = Pipe()
    descriptor = child_connection.fileno()
    # -P keeps the script's directory off the app's import path.
    arguments = ["-P", worker.__file__, str(descriptor), spec, node_config or ""]
    with child_connection:
        try:
            process = subprocess.Popen(
                [python or sys.executable, *arguments],
                pass_fds=[descriptor],
                env=os.environ | _FLOWER_ENVIRONMENT,
            )
        except OSError as error:
            connection.close()
            raise ConfigurationError(
                f"cannot run --flower-python {python}: {error.strerror}. Name the interpreter of "
                "the app's environment, as in .venv/bin/python."
            ) from None
    try:
        yield FlowerProcess(spec, process, connection)
    finally:
        connection.close()  # an idle worker exits when it reads the end of the stream
        _stop_process(process)
