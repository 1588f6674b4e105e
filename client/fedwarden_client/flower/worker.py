"""Runs a Flower app for `FlowerProcess`: `python worker.py DESCRIPTOR MODULE:APP NODE_CONFIG`.

It is a script for the app's environment, so it imports only NumPy and flwr, and is valid in
Python 3.11. Each request and reply is a JSON header and then raw array bytes, never a pickle.
"""

import json
import os
import signal
import sys
import time
import tomllib
import uuid
from collections.abc import Mapping
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

Header = dict[str, Any]
Arrays = dict[str, Any]


class AppError(Exception):
    """The app cannot be loaded, or its reply is invalid. The parent reports the message."""


def send_message(connection: Connection, header: Header, arrays: Mapping[str, Any]) -> None:
    """Sends `header` and `arrays` over `connection`. A value that JSON lacks becomes null."""
    arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    types = {name: (values.dtype.str, values.shape) for name, values in arrays.items()}
    contents = list(map(_view_bytes, arrays.values()))
    connection.send_bytes(json.dumps([header, types], default=lambda _: None).encode())
    # Unframed, because `Connection` copies a large message several times.
    for content in contents:
        while content:
            content = content[os.write(connection.fileno(), content) :]


def receive_message(connection: Connection) -> tuple[Header, Arrays]:
    """Returns the next header and arrays. Raises `EOFError` if the peer has exited."""
    header, types = json.loads(connection.recv_bytes())
    arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in types.items()}
    for content in map(_view_bytes, arrays.values()):
        while content:
            if not (count := os.readv(connection.fileno(), [content])):
                raise EOFError
            content = content[count:]
    return header, arrays


def _view_bytes(values: Any) -> memoryview:
    """Returns the memory of the row-major `values`. Raises `TypeError` for an array of objects."""
    return memoryview(values.reshape(-1).view(np.uint8))


def _import_object(spec: str) -> Any:
    module_name, _, name = spec.rpartition(":")
    if not (module_name and name):
        raise AppError("write it as MODULE:APP, as in my_project.client_app:app")
    directory = Path.cwd()
    if module_name.endswith(".py"):
        directory, module_name = Path(module_name).resolve().parent, Path(module_name).stem
    sys.path.insert(0, str(directory))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise AppError(
            f"{sys.executable} finds no module {error.name!r}. Run the command in the app's "
            "directory, and name the interpreter of its environment with --flower-python"
        ) from None
    if not hasattr(module, name):
        raise AppError(f"the module {module_name!r} has no attribute {name!r}")
    return getattr(module, name)


def _load_app(spec: str) -> Any:
    from flwr.client import Client, ClientApp, NumPyClient

    target = _import_object(spec)
    if isinstance(target, ClientApp):
        return target
    if isinstance(target, type) and issubclass(target, (Client, NumPyClient)):
        target = target()
    if isinstance(target, (Client, NumPyClient)):
        return ClientApp(client_fn=lambda context: target.to_client())
    if callable(target):
        return ClientApp(client_fn=target)
    raise AppError(f"it is a {type(target).__name__}, not a ClientApp, NumPyClient or client_fn")


class AppRunner:
    """Loads the app `spec`, and calls it with one `Context` for the life of the process."""

    def __init__(self, spec: str, node_config: str) -> None:
        try:
            from flwr.app import Context, RecordDict
            from flwr.common.config import flatten_dict, parse_config_args
        except ImportError as error:
            raise AppError(
                f"{sys.executable} cannot import flwr 1.42 or later ({error}). Name the "
                "interpreter of the app's environment with --flower-python"
            ) from None
        self._app = _load_app(spec)
        # `ClientApp` has no public way to list its handlers.
        self.uses_client_fn = self._app._call is not None
        self.can_evaluate = self.uses_client_fn or "evaluate.default" in self._app._registered_funcs
        project_file = Path("pyproject.toml")
        project = (
            tomllib.loads(project_file.read_text("utf-8-sig")) if project_file.exists() else {}
        )
        run_config = project.get("tool", {}).get("flwr", {}).get("app", {}).get("config")
        self._context = Context(
            run_id=1,
            node_id=0,
            node_config=parse_config_args([node_config] if node_config else None),
            state=RecordDict(),
            run_config=flatten_dict(run_config),
        )

    def handle_request(self, request: Header, arrays: Arrays) -> tuple[Header, Arrays]:
        """Returns the app's sample count, metrics and arrays for a train or evaluate `request`."""
        self._context.node_id = request["node_id"]
        if self.uses_client_fn:
            return self._call_client_fn(request, arrays)
        return self._call_handler(request, arrays)

    def _call_handler(self, request: Header, arrays: Arrays) -> tuple[Header, Arrays]:
        from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

        record = ArrayRecord({name: Array(values) for name, values in arrays.items()})
        content = RecordDict({"arrays": record, "config": ConfigRecord(request["config"])})
        reply = self._call_app(request, content)
        metrics = {k: v for record in reply.metric_records.values() for k, v in record.items()}
        if not isinstance(sample_count := metrics.pop("num-examples", None), (int, float)):
            raise AppError(f'its {request["type"]} reply needs a MetricRecord with "num-examples"')
        header = {"samples": sample_count, "metrics": metrics}
        if request["type"] == "evaluate":
            return header, {}
        if len(records := list(reply.array_records.values())) != 1:
            raise AppError(f"its train reply needs one ArrayRecord, and has {len(records)}")
        return header, {name: array.numpy() for name, array in records[0].items()}

    def _call_client_fn(self, request: Header, arrays: Arrays) -> tuple[Header, Arrays]:
        from flwr import common
        from flwr.compat.common import recorddict_compat as compat

        inputs = common.ndarrays_to_parameters(list(arrays.values())), request["config"]
        if request["type"] == "train":
            reply = self._call_app(
                request, compat.fitins_to_recorddict(common.FitIns(*inputs), False)
            )
            result = compat.recorddict_to_fitres(reply, False)
            metrics, outputs = result.metrics, common.parameters_to_ndarrays(result.parameters)
        else:
            content = compat.evaluateins_to_recorddict(common.EvaluateIns(*inputs), False)
            result = compat.recorddict_to_evaluateres(self._call_app(request, content))
            if result.status.code == common.Code.EVALUATE_NOT_IMPLEMENTED:
                return {"samples": 1, "metrics": {}}, {}  # no metrics, so no report
            metrics, outputs = {"loss": result.loss, **result.metrics}, []
        if result.status.code != common.Code.OK:
            raise AppError(f"it returned {result.status.code.name}: {result.status.message}")
        header = {"samples": result.num_examples, "metrics": dict(metrics)}
        return header, {str(index): values for index, values in enumerate(outputs)}

    def _call_app(self, request: Header, content: Any) -> Any:
        from flwr.app import DEFAULT_TTL, Message, Metadata

        # Outside Flower's runtime, a `Message` needs explicit metadata.
        metadata = Metadata(
            run_id=self._context.run_id,
            message_id=uuid.uuid4().hex,
            src_node_id=1,
            dst_node_id=self._context.node_id,
            reply_to_message_id="",
            group_id=str(request["round"]),
            created_at=time.time(),
            ttl=DEFAULT_TTL,
            message_type=request["type"],
        )
        reply = self._app(Message(content=content, metadata=metadata), self._context)
        if not isinstance(reply, Message):
            raise AppError(f"it returned a {type(reply).__name__}, not a Message")
        if reply.has_error():
            raise AppError(f"it replied with error {reply.error.code}: {reply.error.reason}")
        return reply.content


def serve_requests(connection: Connection, spec: str, node_config: str) -> None:
    """Answers requests until the parent exits. The app's own exceptions end the process."""
    try:
        runner = AppRunner(spec, node_config)
        header = {"uses_client_fn": runner.uses_client_fn, "can_evaluate": runner.can_evaluate}
        send_message(connection, header, {})
        while True:
            try:
                request = receive_message(connection)
            except EOFError:
                return
            send_message(connection, *runner.handle_request(*request))
    except AppError as error:
        send_message(connection, {"error": str(error)}, {})


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent handles Ctrl-C
    descriptor, app_spec, node_config_text = sys.argv[1:]
    del sys.argv[1:]  # the app may parse its arguments on import
    serve_requests(Connection(int(descriptor)), app_spec, node_config_text)
