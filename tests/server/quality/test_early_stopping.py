import numpy as np
import pytest
import torch
from safetensors.numpy import load, load_file

from fedwarden_common.data.contract import DataContract
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.runtime.state_executor import StateSnapshot
from support.harness import wait_until


def get_outcome(run):
    status = get_run_status(run.engine.directory, run.engine.journal)
    return status.is_finished, status.is_stopped_early, status.final_round


@pytest.mark.parametrize(
    ("min_improvement", "scores", "final_round"),
    [
        (0, [0.6, 0.7, 0.69, 0.71, 0.7, 0.7], 4),
        (0.02, [0.6, 0.7, 0.71, 0.705], 3),
        (0.02, [0.6, 0.615, 0.63, 0.63, 0.62], 4),  # small gains add up
    ],
)
def test_the_run_stops_on_the_best_model(make_scored_run, min_improvement, scores, final_round):
    run = make_scored_run(evaluation={"patience": 2, "min_improvement": min_improvement})
    for score in scores:
        assert not get_outcome(run)[0]
        run.score_rounds(score)
        run.reopen()
    assert get_outcome(run) == (True, True, final_round)
    assert run.engine.open_round("abc") is None


def test_no_round_opens_beyond_the_limit_while_an_evaluation_is_pending(make_scored_run):
    run = make_scored_run(evaluation={"patience": 2})
    run.score_rounds(0.7)
    engine, run_jobs, run.run_jobs = run.engine, run.run_jobs, lambda *_: None
    run.score_rounds(0.8)
    assert engine.advance_to_job().round == 2  # verified, and not evaluated
    engine.open_round("abc")
    assert not StateSnapshot.read(engine.directory, engine.journal).previous_round_verified
    engine.close_round(3, next_available="abc")
    assert engine.journal.get_latest_round().number == 3
    run_jobs()
    assert engine.open_round("abc").number == 4


def test_a_rollback_or_a_new_length_restarts_the_count(make_scored_run):
    def roll_back(number):
        action = Action(verb="rollback", round=number)
        apply_action(run.engine.directory, run.engine.journal, action, "operator")

    run = make_scored_run(evaluation={"patience": 2})
    run.score_rounds(0.6, 0.9, 0.7)
    roll_back(1)
    run.score_rounds(0.7, 0.65, 0.65)
    assert get_outcome(run) == (True, True, 5)
    roll_back(5)
    assert get_outcome(run)[:2] == (True, True)

    run.reopen(run={"rounds": 50})
    run.score_rounds(0.65)
    assert not get_outcome(run)[0]
    run.score_rounds(0.65)
    assert get_outcome(run) == (True, True, 5)


def test_clients_and_an_operator_receive_the_best_model_over_tls(new_run):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    torch.nn.init.zeros_(model.bias)
    run = new_run(
        model=model,
        contract=DataContract(outputs=1, task="regression"),
        validation=(torch.zeros(2, 1), torch.tensor([[-8.0], [12.0]])),  # the best bias is 2
        run={"rounds": 9, "min_clients": 1},
        evaluation={"patience": 2},
        tracking={"tensorboard_directory": "logs"},
    )
    (run.root / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(1, 1)\n")
    run.serve()
    operator = open_backend(run.enrol_client("admin", "operator"))
    (client,) = run.connect_clients("a")
    for number in (1, 2, 3):
        client.submit_update(number)
    wait_until(lambda: len(run.read_log("round.done")) == 3)
    path = run.work_directory / "remote.safetensors"
    for is_best, expected_bias in ((True, 2), (False, 3)):
        operator.export_model(None, path, best=is_best)
        assert load_file(path)["bias"] == [expected_bias]
    client.submit_update(4)
    wait_until(lambda: client.directive.finished)
    np.testing.assert_equal(load(client.download(client.directive.final_model))["bias"], [2])
    run.finish()
    (entry,) = run.read_log("run.finished")
    assert (entry["round"], entry["final_round"], entry["stopped_early"]) == (4, 2, True)
    assert "R squared did not improve for 2 rounds" in entry["message"]
    assert b"validation/r2" in next(run.root.glob("logs/*/events.*")).read_bytes()

    run.clients.clear()
    run.serve("--rounds", 13).connect(client.root).wait_for_assignment(5)
