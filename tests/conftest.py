import itertools
import os
import sys
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", FLWR_TELEMETRY_ENABLED="0")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support.dashboard", "support.harness", "support.scripted_clients")


@pytest.fixture
def new_run(tmp_path):
    """A factory of `RunHarness`es, whose processes are killed after the test."""
    from support.harness import RunHarness

    runs, indices = [], itertools.count()

    def create_run(**options):
        runs.append(RunHarness(tmp_path / f"run{next(indices)}", **options))
        return runs[-1]

    yield create_run
    for run in runs:
        run.close()
        assert not run.read_log("call.failed")


@pytest.fixture
def flower_python():
    """The interpreter of the environment with flwr that `make test` creates."""
    if not (path := Path(sys.prefix, "flower/bin/python")).exists():
        pytest.skip(f"{path} is missing; `make test` creates it")
    return str(path)


@pytest.fixture
def start_clients(monkeypatch):
    """A function that starts a `ScriptedClient` per directory, with a short reconnect backoff."""
    from fedwarden_client import connection
    from fedwarden_common import channel
    from support.fault_injection import override_options
    from support.scripted_clients import ScriptedClient

    short_backoff = {"grpc.initial_reconnect_backoff_ms": 100, "grpc.max_reconnect_backoff_ms": 200}
    monkeypatch.setattr(
        channel, "_CLIENT_OPTIONS", override_options(channel._CLIENT_OPTIONS, short_backoff)
    )
    monkeypatch.setattr(connection, "MAX_RETRY_DELAY_SECONDS", 0.3)
    started = []

    def start_in_directories(directories, **options):
        started.extend(
            clients := [ScriptedClient(directory, **options) for directory in directories]
        )
        return clients

    yield start_in_directories
    for client in started:
        client.stop()
