import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import DataError, FedwardenError
from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.bench.converge import comparison, systems
from fedwarden_lab.bench.converge.comparison import FEDADAM, FEDAVG, FEDWARDEN, RunResult
from fedwarden_lab.bench.converge.relay import HOST, open_links
from fedwarden_lab.bench.converge.workloads import (
    WORKLOADS,
    SourceDirectories,
    Workload,
    prepare_job,
)


def generate_clusters(_sources, _directory):
    torch.manual_seed(0)
    targets = torch.arange(900) % 3
    contract = DataContract(format=2, classes=("a", "b", "c"), input_shape=(8,))
    return contract, (torch.randn(3, 8)[targets] / 2 + torch.randn(900, 8), targets)


CLUSTERS = Workload(
    "clusters", generate_clusters, "mlp", TrainingSettings(epochs=5), 4, 3, 400, 200, 300
)


def test_a_job_has_disjoint_examples_and_label_skew(tmp_path):
    job = prepare_job(CLUSTERS, None, tmp_path, 0)
    examples = [job.read_examples(name) for name in (*job.seeds, "validation", "test")]
    assert len(torch.cat([inputs for inputs, _ in examples]).unique(dim=0)) == 900
    assert max(y.bincount().max() / len(y) for _, y in examples[:3]) > 0.5


@pytest.mark.parametrize(
    ("name", "package"),
    [("table", "r-cran-kernlab"), ("cnn", "dataset-fashion-mnist"), ("lora", "wordnet-base")],
)
def test_missing_data_names_its_package(tmp_path, name, package):
    with pytest.raises(DataError, match=package):
        prepare_job(WORKLOADS[name], SourceDirectories(*[tmp_path / "absent"] * 3), tmp_path, 0)


def test_the_connections_of_a_link_share_its_rate_in_each_direction():
    payload = bytes(range(256)) * 100

    def echo_payload(server):
        with server.accept()[0] as connection:
            connection.sendall(connection.recv(len(payload), socket.MSG_WAITALL))

    def send_payload(port):
        with socket.create_connection((HOST, port)) as connection:
            connection.sendall(payload)
            return connection.recv(len(payload), socket.MSG_WAITALL)

    with (
        socket.create_server((HOST, 0)) as server,
        ThreadPoolExecutor(4) as pool,
        open_links(server.getsockname()[1], 1, 8 * len(payload) / 0.05) as ports,
    ):
        started_at = time.monotonic()
        pool.map(echo_payload, [server] * 2)
        assert list(pool.map(send_payload, ports * 2)) == [payload] * 2
        assert time.monotonic() - started_at > 0.13  # two uploads, then one download


def test_the_table_compares_the_first_rounds_that_reach_the_target():
    def create_run(seconds, target_round):
        return RunResult(seconds=seconds, scores=[], final_score=0.91, target_round=target_round)

    runs = {
        FEDAVG: create_run([2, 4, 6, 8], 3),
        FEDADAM: create_run([2, 4, 6, 8], None),
        FEDWARDEN: create_run([2.4, 5, 7, 9], 1),
    }
    result = comparison.WorkloadResult(
        4, "accuracy", 0.9, {}, 0.1, {"loopback": runs, "slow": runs}
    )
    rows = comparison.tabulate_result("test", result).rows
    assert [row[2:] for row in rows[:3]] == [
        ["3", "2.000", "6.0", "1.00", ""],
        ["over 4", "2.000", "over 8.0", "-", ""],
        ["1", "2.400", "2.4", "0.40", "yes (target 0.5)"],
    ]
    assert rows[-1][-1] == "no (target 0.2)"


@pytest.mark.soak
def test_every_system_trains_on_both_links(tmp_path, flower_python):
    job = prepare_job(CLUSTERS, None, tmp_path, 0)
    result = comparison.compare_systems(job, comparison.LINKS, Path(flower_python), lambda: None)
    loopback, slow = result.runs.values()
    assert result.target > 0.5
    assert loopback[FEDWARDEN].final_score > 0.5
    assert loopback[FEDAVG].scores == slow[FEDAVG].scores
    assert loopback[FEDADAM].scores == result.fedadam_scores[result.fedadam_eta]
    saved = json.loads(comparison.tabulate_result("clusters", result).model_dump_json())
    assert len(saved["measurements"]["runs"]["loopback"][FEDWARDEN]["seconds"]) == 4


@pytest.mark.soak
def test_a_failed_client_ends_the_run_with_its_error(tmp_path):
    job = prepare_job(replace(CLUSTERS, round_count=1), None, tmp_path, 0)
    with pytest.raises(FedwardenError, match=r"(?s)a client failed.*IndexError"):
        systems.run_fedwarden(job, None, 2)  # the clients have no seed for round 2
