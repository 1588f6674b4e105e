import numpy as np
import pytest
import torch

from fedwarden_common.data.contract import DataContract
from fedwarden_server.analysis.evaluator import Evaluator
from support.harness import shift_weights

HONEST_DELTAS = {"a": 0.001, "b": 0.002, "c": 0.003, "d": 0.004}


@pytest.fixture
def make_validated_fixture(make_fixture):
    def create_fixture(**tables):
        model = torch.nn.Linear(3, 3)
        model.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
        labels = torch.arange(30) % 3
        fixture = make_fixture(
            model=model,
            contract=DataContract(classes=("x", "y", "z")),
            validation=(torch.eye(3)[labels] * 1e30 ** tables.pop("huge", 0), labels),
            **tables,
        )
        source = "import torch\ndef build(): return torch.nn.Linear(3, 3)"
        (fixture.engine.directory.root / "model.py").write_text(source)
        return fixture

    return create_fixture


def swap_classes(weights):
    return weights | {"weight": np.eye(3, dtype=np.float32)[[1, 0, 2]]}


def test_aadd_disconnects_for_a_time(make_validated_fixture):
    fixture = make_validated_fixture(defence={"detector": "aadd1"}, aadd={"disconnect_rounds": 2})
    history = []
    for _ in range(5):
        number = fixture.run_round(HONEST_DELTAS | {"m": swap_classes})
        history.append(("m" in fixture.engine.get_selected_clients(number), fixture.standings["m"]))
    assert history == [
        (True, "suspect"),
        (True, "suspect"),
        (True, "disconnected"),
        (False, "disconnected"),
        (False, "trusted"),
    ]


def test_several_detectors_watch_with_one_pass_and_none_acts(make_validated_fixture, monkeypatch):
    fixture = make_validated_fixture(
        defence={"detector": "none", "watch": ["aadd1", "aadd2", "median"]}
    )
    passes, compute_outputs = [], Evaluator.compute_outputs

    def count_passes(self, weights, **options):
        passes.extend(path.stem for path in weights)
        return compute_outputs(self, weights, **options)

    monkeypatch.setattr(Evaluator, "compute_outputs", count_passes)
    fixture.run_round(HONEST_DELTAS | {"m": swap_classes})
    flags = fixture.engine.journal.findings.select("flagged")
    assert [(f.client, f.detector) for f in flags] == [
        ("m", name) for name in ("aadd1", "aadd2", "median")
    ]
    assert [passes.count(name) for name in "abcdm"] == [1] * 5
    assert set(fixture.standings.values()) == {"trusted"}


def test_a_model_that_overflows_counts_against_its_sender(make_validated_fixture):
    fixture = make_validated_fixture(defence={"detector": "aadd1", "lag": 0}, huge=1)
    fixture.run_round(HONEST_DELTAS | {"m": 1e12})
    (finding,) = fixture.engine.journal.findings.select("flagged")
    assert (finding.client, finding.ground) == ("m", "unanalysable")


def test_the_median_detector_bans_and_unbans(make_fixture):
    fixture = make_fixture(defence={"detector": "median"}, median={"interval": 2})
    history = []
    for delta in [1, 1] + [0.002] * 4:
        fixture.run_round(HONEST_DELTAS | {"m": delta})
        history.append(fixture.standings["m"])
    assert history == ["trusted"] + ["banned"] * 4 + ["trusted"]


@pytest.mark.parametrize(("against", "flagged"), [("global", True), ("previous", False)])
def test_a_constant_offset_cancels_against_the_previous_update(make_fixture, against, flagged):
    fixture = make_fixture(
        defence={"detector": "median"}, median={"interval": 1, "against": against}
    )
    for scale in (1, 2, 3):
        deltas = {name: delta * scale for name, delta in HONEST_DELTAS.items()}
        fixture.run_round(
            deltas | {"m": lambda w, scale=scale: shift_weights(w, 1 + 0.002 * scale)}
        )
    assert fixture.engine.journal.findings.select_newest(1, "client = 'm'")[0].flagged == flagged
