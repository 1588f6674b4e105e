import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedwarden_client import ModelError, RunStateError, connect
from support.harness import TIMEOUT_SECONDS, build_tiny_model, wait_until


class MixedStateModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.norm = nn.BatchNorm1d(4)
        self.bfloat16_weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        self.float16_weight = nn.Parameter(torch.ones(3, dtype=torch.float16))
        self.scalar = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        self.frozen = nn.Parameter(torch.rand(100_000), requires_grad=False)
        self.register_buffer("temperature", torch.tensor(2.0))
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("large_counter", torch.tensor(2**60 + 1))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))


def shift_parameters(model, delta):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += delta * parameter.requires_grad


def test_buffers_low_precision_ties_and_frozen_tensors_federate(new_run):
    expected = MixedStateModel()
    run = new_run(model=expected, run={"rounds": 2}).serve()

    def run_client(directory, delta):
        model = MixedStateModel()
        with connect(directory) as federation:
            for round_ in federation.rounds(model):
                shift_parameters(model, delta)
                model.norm.running_var += delta
                model.temperature += delta
                model.norm.num_batches_tracked += 7
                assert round_.submit(samples=10).accepted
            assert federation.save_final_model(
                run.work_directory / f"{federation.name}.safetensors"
            )
        return model

    with ThreadPoolExecutor() as pool:
        models = list(pool.map(run_client, [run.enrol_client("a"), run.enrol_client("b")], [1, 3]))
    run.finish()
    run.export_model()
    for name in ("export", "a"):
        models.append(saved := MixedStateModel())
        saved.load_state_dict(load_file(run.work_directory / f"{name}.safetensors"))

    shift_parameters(expected, 4)
    expected.norm.running_var += 4
    expected.temperature += 4
    expected.norm.num_batches_tracked += 14
    for model in models:
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        assert model.head.weight is model.embedding.weight
    with run.open_journal() as journal:
        round_model_path = run.directory.get_model_path(journal.get_round(2).base)
    assert round_model_path.stat().st_size < expected.frozen.nbytes / 10


def test_a_ban_and_an_unban_reach_a_client_that_is_busy_training(new_run, caplog):
    run = new_run(run={"min_clients": 1}).serve()
    with (
        connect(run.enrol_client("a")) as federation,
        caplog.at_level(logging.WARNING, "fedwarden"),
    ):
        next(federation.rounds(build_tiny_model()))
        run.apply_action("ban", "a", reason="a secret of the operator's")
        wait_until(lambda: federation.standing == "banned")
        run.apply_action("unban", "a")
        wait_until(lambda: len(caplog.messages) == 2)
        assert federation.standing == "trusted"
    assert "a is now banned, because an operator decided so" in caplog.messages[0]
    assert "a is unbanned" in caplog.messages[1]
    assert "secret" not in caplog.text


def test_an_offline_client_receives_its_ban_on_reconnecting(new_run):
    run = new_run().serve()
    directory = run.enrol_client("a")
    run.process.terminate()
    run.process.wait(TIMEOUT_SECONDS)
    run.apply_action("ban", "a")
    run.serve()
    with connect(directory) as federation:
        assert federation.standing == "banned"


def test_training_settings_come_from_the_coordinator_and_a_round_can_be_skipped(new_run):
    run = new_run(run={"min_clients": 1}, training={"epochs": 7, "optimizer": "adam"}).serve()
    model, assignments = build_tiny_model(), []
    with connect(run.enrol_client("a")) as federation:
        for round_ in federation.rounds(model):
            assignments.append((round_.number, round_.settings.epochs, round_.settings.optimizer))
            shift_parameters(model, 1)
            if round_.number == 1:
                assert round_.submit(samples=0).refusal == "bad_sample_count"
            if round_.number == 3:
                round_.submit(samples=1)
                with pytest.raises(RunStateError, match="already submitted"):
                    round_.submit(samples=1)
    run.finish()
    assert assignments == [(number, 7, "adam") for number in (1, 2, 3)]
    torch.testing.assert_close(model.bias, build_tiny_model().bias + 1)


def test_a_wrong_model_raises_before_any_round(new_run):
    run = new_run(run={"min_clients": 1}).serve()
    with (
        connect(run.enrol_client("a")) as federation,
        pytest.raises(ModelError, match=r"'weight' is F32\[2, 4\], but .* F32\[3, 4\]"),
    ):
        next(federation.rounds(nn.Linear(4, 2)))
    assert not run.read_log("round.opened")
