import json
import math

import numpy as np
import torch

from fedwarden_common.data.contract import DataContract
from fedwarden_common.standing import Standing
from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import run_cli, wait_until
from support.scripted_clients import read_history

ROUND_COUNT = 4
INVALID_METRICS = {
    "nan": math.nan,
    "inf": math.inf,
    "huge": 1e308,
    "x" * 65: 1,
    "\x1b[2J": 1,
    "": 1,
}


def send_report(client, round_number, digest, samples=10, **metrics):
    report = pb.EvaluationReport(
        round=round_number, digest=digest, samples=samples, metrics=metrics
    )
    return client.stub.Report(report).rejection


def create_false_metrics(round_number):
    """Claims that each round is better than the one before, which the validation data denies."""
    return {"accuracy": 1e6 * round_number, "loss": -1e6 * round_number} | INVALID_METRICS


def train_run(run, is_lying):
    """Round 2 has the best model, and mallory is flagged in round 3."""
    clients = run.connect_clients("a", "b", "c", "mallory")
    for number in range(1, ROUND_COUNT + 1):
        for client in clients:
            weights = client.download_weights(number)
            step = (1 if number <= 2 else -4) * np.eye(3, 4, dtype="f4")
            weights["weight"] = weights["weight"] + step
            if client.name == "mallory" and number == 3:
                weights["weight"] += 9
            is_liar = is_lying and client.name in ("c", "mallory")
            if is_liar and number > 1:
                wait_until(
                    lambda c=client, n=number: n - 1 in [o.round for o in c.directive.evaluations]
                )
                for offer in client.directive.evaluations:
                    claims = create_false_metrics(offer.round)
                    assert not send_report(client, offer.round, offer.model.digest, 2**53, **claims)
            metrics = create_false_metrics(number) if is_liar else None
            assert client.upload(number, weights, metrics=metrics).refusal == pb.REFUSAL_NONE
    run.finish()
    history = read_history(run)
    for row in history["participations"]:
        del row["metrics"]
    status = json.loads(run_cli("status", "--json", "-d", run.root).stdout)
    return history, clients[0].directive.final_model.digest, status


def test_a_lying_site_changes_no_model_finding_or_best_round(new_run):
    inputs, targets = torch.eye(3, 4).repeat(10, 1), torch.arange(3).repeat(10)
    runs = [
        new_run(
            contract=DataContract(classes=("x", "y", "z")),
            validation=(inputs, targets),
            run={"rounds": ROUND_COUNT, "min_clients": 4, "grace_seconds": 100},
            defence={"detector": "median"},
            median={"interval": 1, "delta": 0.5},
        )
        for _ in range(2)
    ]
    for run in runs:
        (run.root / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 3)")
        run.serve()
    *expected, expected_status = train_run(runs[0], is_lying=False)
    *actual, status = train_run(runs[1], is_lying=True)
    assert actual == expected
    assert any(finding["flagged"] for finding in actual[0]["findings"])
    assert status["best"] == expected_status["best"]
    assert status["best"]["round"] == 2
    assert set(status["site_evaluation"]["pooled"]) == {"accuracy", "loss"}
    assert status["site_training"]["pooled"] == {"accuracy": 4e6, "loss": -4e6}


def test_a_report_is_stored_only_for_an_offered_model_and_within_the_limits(new_run):
    run = new_run(run={"rounds": 5}, evaluation={"site_interval": 2}).serve()
    a, b = run.connect_clients("a", "b")
    digests = []  # of the verified model of rounds 0, 1 and so on
    for number in (1, 2, 3):
        digests.append(a.wait_for_assignment(number).model.digest)
        if number < 3:
            a.submit_update(number)
            b.submit_update(number)
    (offer,) = wait_until(lambda: a.directive.evaluations)
    assert (offer.round, offer.model.digest) == (2, digests[2])

    for round_number, index in ((0, 0), (1, 1), (2, 1), (3, 2), (2**32 - 1, 2)):
        assert "not offered" in send_report(a, round_number, digests[index], loss=1)
    assert "samples" in send_report(a, 2, digests[2], samples=0, loss=1)
    assert "finite" in send_report(a, 2, digests[2], **INVALID_METRICS)
    assert "1 to 32" in send_report(a, 2, digests[2], **{f"m{n}": n for n in range(33)})
    for loss in (1, 2):
        assert not send_report(a, 2, digests[2], loss=loss, **INVALID_METRICS)
    with run.open_journal() as journal:
        journal.clients.put(journal.get_client("b").replace(override=Standing.DISCONNECTED))
    run.apply_action("pause")  # reloads the coordinator's snapshot
    wait_until(lambda: not b.directive.evaluations and b.standing == "disconnected")
    assert "disconnected" in send_report(b, 2, digests[2], loss=1)
    with run.open_journal() as journal:
        (row,) = journal.site_evaluations.get_all()
    assert (row.round, row.client, row.metrics) == (2, "a", {"loss": 2})
