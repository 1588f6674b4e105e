import json

import numpy as np
import pytest
from opacus.accountants import RDPAccountant

from fedwarden_client import ConfigurationError, connect
from fedwarden_client.privacy_ledger import PrivacyLedger
from fedwarden_client.trainer import train_until_done
from fedwarden_common.errors import StorageError
from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import TIMEOUT_SECONDS, build_tiny_model, run_cli
from support.scripted_clients import run_in_background


def compute_epsilon(sample_rate, step_count):
    accountant = RDPAccountant()
    for _ in range(step_count):
        accountant.step(noise_multiplier=1, sample_rate=sample_rate)
    return accountant.get_epsilon(1e-5)


def test_the_ledger_never_exceeds_or_forgets(tmp_path):
    ledger = PrivacyLedger(tmp_path)
    for values in (
        {"delta": 1e-6},
        {"epsilon": float("nan")},
        {"epsilon": 1, "noise_multiplier": 0},
    ):
        with pytest.raises(ConfigurationError, match="--dp"):
            ledger.set_budget(values)
    assert not ledger.has_budget
    ledger.set_budget({"epsilon": 4})
    assert ledger.charge_steps(0.1, 10)
    assert not ledger.charge_steps(1, 1) and not ledger.charge_steps(0.1, 2**40)
    PrivacyLedger(tmp_path).set_budget({"noise_multiplier": 3})
    spend = PrivacyLedger(tmp_path).get_spend()
    assert (spend.epsilon, spend.max_epsilon) == (pytest.approx(compute_epsilon(0.1, 10)), 4)
    ledger.path.write_text("{")
    with pytest.raises(StorageError, match="spend is unknown"):
        ledger.set_budget({"epsilon": 4})


def test_a_budget_holds_across_runs_and_the_operator_sees_it(new_run, tmp_path):
    data, model = str(tmp_path / "data.npz"), f"{tmp_path}/model.py:build"
    np.savez(data, x=np.eye(4, dtype="f4")[np.arange(64) % 4], y=np.arange(64) % 3)
    (tmp_path / "model.py").write_text("import torch\ndef build(): return torch.nn.Linear(4, 3)")
    root, budget = tmp_path / "site", compute_epsilon(0.5, 3 * 2) + 0.01  # three rounds

    first = new_run(run={"min_clients": 1, "rounds": 2}).serve()
    options = ["--data", data, "--model", model, "--dp-epsilon", budget]
    run_cli("train", "-d", root, "--join", first.invite("a"), *options)
    first.finish()

    second = new_run(run={"min_clients": 2, "rounds": 2}, clients_from=first.directory).serve()
    site, (peer,) = root, second.connect_clients("b")
    assert peer.stub.ReportPrivacy(pb.PrivacySpend(epsilon=float("nan"))).rejection
    with connect(site) as federation:
        with pytest.raises(ConfigurationError, match="would bypass"):
            next(federation.rounds(build_tiny_model()))
        with pytest.raises(ConfigurationError, match="exact metrics"):
            train_until_done(federation, model, data, data, None, "cpu", 0)
        future = run_in_background(lambda: [peer.submit_update(number) for number in (1, 2)])
        train_until_done(federation, model, data, None, None, "cpu", 0)
        future.result(TIMEOUT_SECONDS)
    second.finish()

    with second.open_journal() as journal:
        rows = [journal.participations.find(number, "a") for number in (1, 2)]
    assert [(row.outcome, row.metrics) for row in rows] == [("accepted", None), ("skipped", None)]
    status = json.loads(run_cli("status", "-d", second.root, "--json").stdout)
    spent = pytest.approx(budget - 0.01)
    expected = {"epsilon": spent, "max_epsilon": budget, "delta": 1e-5, "exhausted": True}
    assert [client["privacy"] for client in status["clients"]] == [expected, None]
    assert "exhausted: skips rounds" in run_cli("status", "-d", second.root).stdout
