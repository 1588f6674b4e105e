"""The process that is connected to Ray, on behalf of the analysis worker.

When the head is lost, Ray's calls block without a timeout, and Ray then ends the calling process.
The worker can kill and replace this process, and so never calls Ray itself.

It reads pickled requests from the socket whose descriptor is its argument. It answers each with
the pickled pair (error message, result). It does not import torch.
"""

import logging
import os
import pickle
import socket
import sys
import threading
from collections import deque
from collections.abc import Generator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import ray

from fedwarden_server.settings.schema import AnalysisSettings

MAX_RETRIES = 3  # per task, after the loss of its node or process
MAX_BYTES_IN_FLIGHT = 1 << 30


def _run_task(payload: bytes, device: str, inputs: bytes, weights: bytes) -> object:
    return pickle.loads(payload).compute_outputs(device, inputs, weights)


class RayDriver:
    """The requests, as methods. A stream yields the outputs of several weight files in order."""

    def __init__(self) -> None:
        self._streams: dict[int, Generator[object]] = {}

    def connect(self, settings: AnalysisSettings, payload: bytes) -> None:
        """Join the cluster of `settings`, and return once a node has run a trial task.

        `payload` is a pickled `ModelPayload`.
        """
        ray.init(settings.cluster, log_to_driver=False, logging_level=logging.ERROR)
        self._settings, self._payload = settings, ray.put(payload)
        # By default Ray starts a new process for each task that has a GPU.
        self._task: Any = ray.remote(max_calls=0, max_retries=MAX_RETRIES)(_run_task)
        trial_task: Any = ray.remote(max_calls=0)(lambda: None)
        ray.get(trial_task.options(**self._select_resources()).remote())

    def open_stream(self, stream_id: int, weights: Sequence[Path], inputs: bytes) -> None:
        """Register the stream `stream_id` for the files `weights` and the serialized `inputs`."""
        self._streams[stream_id] = self._compute_outputs(weights, inputs)

    def read_stream(self, stream_id: int) -> object:
        """Return the next outputs of the stream `stream_id`."""
        return next(self._streams[stream_id])

    def close_stream(self, stream_id: int) -> None:
        """Cancel the pending tasks of the stream `stream_id`."""
        self._streams.pop(stream_id).close()

    def _select_resources(self) -> dict[str, int]:
        device, threads = self._settings.device, self._settings.threads
        use_gpu = device.startswith("cuda")
        if device == "auto":
            list_nodes: Any = ray.nodes
            nodes = [node["Resources"] for node in list_nodes() if node["Alive"]]
            use_gpu = any(node.get("GPU") and node.get("CPU", 0) >= threads for node in nodes)
        return {"num_cpus": threads, "num_gpus": int(use_gpu)}

    def _compute_outputs(self, weights: Sequence[Path], inputs: bytes) -> Generator[object]:
        task, inputs_ref = self._task.options(**self._select_resources()), ray.put(inputs)
        device = self._settings.device.partition(":")[0]  # a task sees only the GPU that it has
        tasks = (
            task.remote(self._payload, device, inputs_ref, path.read_bytes()) for path in weights
        )
        pending_tasks = deque(
            islice(tasks, max(1, MAX_BYTES_IN_FLIGHT // weights[0].stat().st_size))
        )
        try:
            while pending_tasks:
                outputs = ray.get(pending_tasks[0]).copy()
                pending_tasks.popleft()
                pending_tasks.extend(islice(tasks, 1))
                yield outputs
        finally:
            for pending_task in pending_tasks:
                ray.cancel(pending_task, force=True)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main(descriptor: int) -> None:
    """Serve the requests on the socket `descriptor` until stdin is closed."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    driver, connection = RayDriver(), socket.socket(fileno=descriptor)
    with connection.makefile("rb") as reader:
        while reader.peek(1):
            method, arguments = pickle.load(reader)
            reply: tuple[str | None, object]
            try:
                reply = None, getattr(driver, method)(*arguments)
            except Exception as error:
                reply = str(error).strip().rpartition("\n")[2] or type(error).__name__, None
            connection.sendall(pickle.dumps(reply))


if __name__ == "__main__":
    main(int(sys.argv[1]))
