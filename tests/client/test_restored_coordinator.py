"""Running clients resume when the coordinator returns to a round that they have completed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest
import torch

from fedwarden_client import connect
from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import TIMEOUT_SECONDS, wait_until


def build_model():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 32)  # large enough for the compact encoding to quantize it


class SteppedClient:
    """The library's loop, which reports each round and then waits for the scale of its step."""

    def __init__(self, pool, directory, compact):
        self.rounds, self.scales, self.receipts = Queue(), Queue(), Queue()
        self.future = pool.submit(self._run_rounds, directory, compact)

    def _run_rounds(self, directory, compact):
        model = build_model()
        step = torch.linspace(-1, 1, model.weight.numel()).view_as(model.weight) ** 3
        with connect(directory, compact=compact) as self.federation, torch.no_grad():
            for round_ in self.federation.rounds(model):
                self.rounds.put(round_.number)
                if (scale := self.scales.get(timeout=TIMEOUT_SECONDS)) is not None:
                    model.weight += scale * step
                    self.receipts.put(round_.submit(samples=10))
        return model

    def expect_round(self, round_number):
        assert self.rounds.get(timeout=TIMEOUT_SECONDS) == round_number

    def submit_step(self, scale):
        self.scales.put(scale)
        return self.receipts.get(timeout=TIMEOUT_SECONDS).refusal


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def restart_coordinator(run, *, save_to=None, restore_from=None):
    """Copies the directory as a file-level backup tool would, without `fedwarden restore`."""
    run.process.kill()
    run.process.wait()
    if save_to:
        shutil.copytree(run.root, save_to)
    if restore_from:
        shutil.rmtree(run.root)
        shutil.copytree(restore_from, run.root)
    run.serve()


@pytest.mark.parametrize("compact", [False, True])
def test_a_client_repeats_the_rounds_that_a_restore_undid(new_run, tmp_path, pool, compact):
    run = new_run(model=build_model(), run={"rounds": 3, "min_clients": 1}).serve()
    client = SteppedClient(pool, run.enrol_client("a"), compact)
    client.expect_round(1)
    restart_coordinator(run, save_to=tmp_path / "round-1")
    assert client.submit_step(1) is None
    client.expect_round(2)  # a plain restart repeats nothing
    restart_coordinator(run, save_to=tmp_path / "round-2-of-first-attempt")

    # The round in training has not opened in the restored run. Round 1 has the same base again.
    restart_coordinator(run, restore_from=tmp_path / "round-1")
    assert client.submit_step(1) == "not_asked"
    client.expect_round(1)
    assert client.submit_step(-5) is None
    client.expect_round(2)

    # The round in training is open in the restored run, but starts from another model.
    restart_coordinator(run, restore_from=tmp_path / "round-2-of-first-attempt")
    assert client.submit_step(100) == "not_asked"
    client.expect_round(2)
    assert client.submit_step(0) is None
    client.expect_round(3)
    client.scales.put(None)
    model = client.future.result(TIMEOUT_SECONDS)
    run.finish()

    # Neither the rejected step nor its quantization residual reached the model.
    expected = torch.from_numpy(run.export_model(1)["weight"])
    torch.testing.assert_close(model.weight, expected, rtol=0, atol=0)


def test_a_pending_upload_is_sent_once_and_its_round_can_repeat(new_run, tmp_path, pool):
    run = new_run(model=build_model(), run={"rounds": 2, "min_clients": 1}).serve()
    directory = run.enrol_client("a")
    client = SteppedClient(pool, directory, compact=False)
    client.expect_round(1)
    run.process.kill()
    run.process.wait()
    shutil.copytree(run.root, tmp_path / "round-1")
    client.scales.put(1)
    wait_until((directory / "transfers/update.json").exists)
    client.federation.close()
    client.future.exception(TIMEOUT_SECONDS)

    run.serve()
    client = SteppedClient(pool, directory, compact=False)
    client.expect_round(2)
    restart_coordinator(run, restore_from=tmp_path / "round-1")
    client.scales.put(None)
    for round_number in (1, 2):
        client.expect_round(round_number)
        assert client.submit_step(1) is None
    client.future.result(TIMEOUT_SECONDS)
    run.finish()


def test_a_client_that_never_repeats_a_round_is_told_to_restart(new_run):
    # Like an older client, it sends no base digest.
    client, _ = new_run().serve().connect_clients("a", "b")
    receipt = client.upload(3, client.download_weights(1))
    assert receipt.refusal == pb.REFUSAL_NOT_ASKED
    assert "restart this client" in receipt.detail
