"""A real coordinator process on loopback, and raw gRPC clients for it."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from queue import Queue

import grpc
import numpy as np
import torch
from safetensors.numpy import load, load_file, save
from typer.testing import CliRunner
from xxhash import xxh3_128_hexdigest

from fedwarden_client import join
from fedwarden_common.capabilities import CAPABILITIES
from fedwarden_common.channel import open_channel
from fedwarden_common.cli import _build_app
from fedwarden_common.credentials import Credentials
from fedwarden_common.data.contract import DataContract
from fedwarden_common.proto_conversion import decode_standing
from fedwarden_lab.ports import find_free_ports
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub
from fedwarden_server.admin.actions import Action
from fedwarden_server.admin.create_run import create_run
from fedwarden_server.admin.shared_access import inherit_network
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.settings.schema import Settings

FEDWARDEN_COMMAND = [sys.executable, "-m", "fedwarden_common"]
TIMEOUT_SECONDS = 120  # only a failing test waits this long


def run_cli(*arguments, check=True, **options):
    result = subprocess.run(
        [*FEDWARDEN_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        **options,
    )
    assert not check or result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def invoke_cli(*arguments):
    """Returns the stdout of a command run in this process, which has already imported torch."""
    app = _build_app(arguments[0])
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def wait_until(condition, description="the condition"):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.02)
    return result


def build_tiny_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)


def create_run_directory(
    root, model=None, contract=None, validation=None, clients_from=None, lift_bans=False, **tables
):
    """`tables` override fedwarden.toml. Without `validation`, the coordinator imports no torch."""
    defaults = {
        "run": {"model": "model.py:build", "rounds": 3, "seed": 1},
        "defence": {"detector": "none"},
        "network": {"hosts": ["127.0.0.1"], "port": find_free_ports()},
    }
    values = {name: defaults.get(name, {}) | tables.get(name, {}) for name in defaults | tables}
    if clients_from:
        values["network"] = inherit_network(clients_from, tables.get("network"))
    settings = Settings.model_validate(values)
    return create_run(
        root,
        settings,
        model or build_tiny_model(),
        contract or DataContract(),
        validation,
        clients_from=clients_from,
        lift_bans=lift_bans,
    )


class RunHarness:
    """A run directory, its `serve` process and the clients that a test has connected."""

    def __init__(self, work_directory, **options):
        self.work_directory = Path(work_directory)
        self.directory = create_run_directory(self.work_directory / "coordinator", **options)
        self.root, self.port = self.directory.root, self.directory.settings.network.port
        self.log_file = self.work_directory / "serve.log"
        self.process = None
        self.processes, self.clients = [], []

    def serve(self, *arguments, command=FEDWARDEN_COMMAND, env=None):
        start_count = len(self.read_log("run.started"))
        self.process = self.spawn(
            [*command, "serve", "-d", self.root, "-v", "--log", "json", *arguments],
            self.log_file,
            env,
        )
        return self.wait_for_start(start_count)

    def wait_for_start(self, previous_count):
        """Waits for start number `previous_count` + 1, or for the process to exit."""
        wait_until(
            lambda: (
                len(self.read_log("run.started")) > previous_count
                or self.process.poll() is not None
            )
        )
        return self

    def spawn(self, command, log_file, env=None):
        with log_file.open("a") as log:
            process = subprocess.Popen(
                [*map(str, command)], stdout=log, stderr=log, env=os.environ | (env or {})
            )
        self.processes.append(process)
        return process

    def close(self):
        for client in self.clients:
            client.close()
        for process in self.processes:
            process.kill()
            process.wait()

    def finish(self):
        for client in self.clients:
            client.close_when_finished()
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.log_file.read_text()

    def invite(self, name, role="client", seconds=600):
        return open_backend(self.root).create_invitations([name], role, seconds)[0]

    def enrol_client(self, name, role="client"):
        join(self.invite(name, role), self.work_directory / name)
        return self.work_directory / name

    def connect_clients(self, *names):
        """Enrols all `names` before it connects any, and returns their `RawClient`s."""
        return [self.connect(root) for root in [self.enrol_client(name) for name in names]]

    def connect(self, root, *, watch=True):
        self.clients.append(RawClient(root, watch=watch))
        return self.clients[-1]

    def apply_action(self, verb, client=None, **fields):
        return open_backend(self.root).apply_action(Action(verb=verb, client=client, **fields))

    def read_log(self, event=None):
        lines = self.log_file.read_text().split("\n")[:-1] if self.log_file.exists() else []
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def open_journal(self):
        return closing(self.directory.open_journal())

    def export_model(self, round_number=None):
        open_backend(self.root).export_model(
            round_number, self.work_directory / "export.safetensors"
        )
        return load_file(self.work_directory / "export.safetensors")


class RawClient:
    """A client that uses only the gRPC protocol, and makes one call at a time for a test."""

    def __init__(self, root, *, watch=True):
        credentials = Credentials(root)
        self.root, self.name, config = (
            root,
            credentials.identity.name,
            credentials.coordinator_config,
        )
        self.channel = open_channel(
            config.hosts[0], config.port, config.authority.encode(), credentials.pem
        )
        self.stub = FederationStub(self.channel)
        self.directive, self.stream_errors = None, Queue()
        if watch:
            self._stream = self.stub.Watch(
                pb.Hello(instance=os.urandom(8).hex(), capabilities=CAPABILITIES)
            )
            threading.Thread(target=self._read_directives, daemon=True).start()
            wait_until(lambda: self.directive or not self.stream_errors.empty())

    def _read_directives(self):
        try:
            for self.directive in self._stream:  # noqa: B020
                pass
        except grpc.RpcError as error:
            self.stream_errors.put(error)

    def close(self):
        self.channel.close()

    def close_when_finished(self):
        if self.directive:
            wait_until(lambda: self.directive.finished or not self.stream_errors.empty())
            with suppress(grpc.RpcError, ValueError):
                self.stub.Leave(pb.LeaveRequest(), timeout=2)
        self.close()

    @property
    def standing(self):
        return decode_standing(self.directive)[0]

    def wait_for_assignment(self, round_number):
        def find_assignment():
            assignment = self.directive.assignment
            return assignment if assignment.round == round_number else None

        return wait_until(find_assignment, f"{self.name} to be selected in round {round_number}")

    def download(self, file):
        chunks = self.stub.Download(pb.DownloadRequest(digest=file.digest), timeout=TIMEOUT_SECONDS)
        return b"".join(chunk.data for chunk in chunks)

    def download_weights(self, round_number):
        return load(self.download(self.wait_for_assignment(round_number).model))

    def upload(
        self,
        round_number,
        weights,
        sample_count=10,
        *,
        truncate_at=None,
        offset=0,
        metrics=None,
        **file,
    ):
        data = weights if isinstance(weights, bytes) else save(weights)
        file = pb.ModelFile(**{"digest": xxh3_128_hexdigest(data), "size": len(data)} | file)
        header = pb.UploadHeader(
            round=round_number, file=file, samples=sample_count, offset=offset, metrics=metrics
        )
        parts = [pb.UploadPart(header=header)] + [
            pb.UploadPart(data=data[start : min(start + (1 << 20), truncate_at or len(data))])
            for start in range(offset, truncate_at or len(data), 1 << 20)
        ]
        return self.stub.Upload(iter(parts), timeout=TIMEOUT_SECONDS)

    def submit_update(self, round_number, delta=1.0, sample_count=10):
        """Uploads the round's weights plus `delta`, and returns the uploaded weights."""
        weights = shift_weights(self.download_weights(round_number), delta)
        receipt = self.upload(round_number, weights, sample_count)
        assert receipt.refusal == pb.REFUSAL_NONE, receipt.detail
        return weights


def shift_weights(weights, delta):
    return {name: np.asarray(values + delta, values.dtype) for name, values in weights.items()}
