import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedwarden_common.errors import FedwardenError
from fedwarden_lab.simulation.baselines import BASELINE_RULES
from fedwarden_lab.simulation.recording import replay_recording
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.simulation.simulator import simulate
from support.harness import invoke_cli

TIED_MODEL_SOURCE = """
from torch import nn

def build():
    model = nn.Sequential(
        nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 12),
        nn.Linear(12, 4),
    )
    model[0].requires_grad_(False)
    model[4].weight = model[2].weight
    return model
"""


def dump_without_timing(result):
    return result.model_dump(exclude={"seconds"})


def dump_decisions(result):
    return result.model_dump(include={"flags", "flagged", "bans", "unbans"})


def test_command_simulates_a_custom_model_and_table(blobs_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(TIED_MODEL_SOURCE)
    with np.load(blobs_path) as data:
        rows = [",".join([*map(str, x), "abcd"[y]]) for x, y in zip(*data.values(), strict=True)]
    header = ",".join([*(f"f{column}" for column in range(12)), "label"])
    (tmp_path / "rows.csv").write_text("\n".join([header, *rows]))
    output = invoke_cli(
        *("simulate", "--data", "rows.csv", "--model", "model.py:build", "--clients", 6),
        *("--rounds", 6, "--attack", "gaussian:40", "--attackers", 1, "--start", 2, "--json"),
        *("--detector", "median", "--watch", "aadd1", "--set", "median.interval=2", "-d", "kept"),
    )
    result = json.loads(output)
    assert [ban["client"] for ban in result["bans"]] == result["attackers"]
    assert result["flags"] == {"tp": 5, "fn": 0, "fp": 0, "tn": 31}
    assert result["watched"].keys() == {"median", "aadd1"}
    assert result["backdoor_success"] is None
    status = json.loads(invoke_cli("status", "-d", "kept", "--json"))
    assert sum(client["standing"] == "banned" for client in status["clients"]) == 1


def test_a_round_is_the_weighted_mean_of_the_recorded_updates(tabular_scenario, tmp_path):
    simulate(tabular_scenario.replace(size_ratio=2, rounds=2), record=tmp_path)
    samples = [
        entry["samples"]
        for entry in json.loads((tmp_path / "recording.json").read_text())["rounds"][0]
    ]
    updates = [load_file(tmp_path / "1" / f"{index}.safetensors") for index in range(6)]
    for name, found in load_file(tmp_path / "2" / "base.safetensors").items():
        mean = sum(n * update[name] for n, update in zip(samples, updates, strict=True))
        torch.testing.assert_close(found, mean / sum(samples))


def test_watch_mode_counts_flags_without_changing_the_run(tabular_scenario):
    attacked = tabular_scenario.replace(attack="relabel", attackers=2)
    plain, watched = simulate(attacked), simulate(attacked.replace(detector="aadd1", act=False))
    assert (watched.loss, watched.bans) == (plain.loss, [])
    assert (plain.flags.tp, watched.flags.tp) == (0, 8)


def test_quantization_changes_the_loss_and_preserves_accuracy(tabular_scenario):
    exact, compact = (
        simulate(tabular_scenario.replace(compact=compact)) for compact in (False, True)
    )
    assert compact.loss != exact.loss
    assert compact.accuracy == pytest.approx(exact.accuracy, abs=0.02)


def test_oracle_has_no_attackers_and_sampling_selects_a_fraction(tabular_scenario):
    oracle = simulate(
        tabular_scenario.replace(attack="relabel", attackers=2, oracle=True, sample=0.5)
    )
    assert (oracle.attackers, oracle.poisoned) == ([], {})
    assert oracle.flags.tn == 2 * tabular_scenario.rounds


def test_a_replay_reaches_the_decisions_of_the_run(tabular_scenario, tmp_path):
    scenario = tabular_scenario.replace(
        attack="relabel", attackers=1, detector="aadd2", rounds=6, sample=0.8
    )
    live = simulate(scenario, record=tmp_path)
    assert live.bans
    assert dump_decisions(replay_recording(tmp_path, scenario)) == dump_decisions(live)


def test_shadow_attacks_are_not_aggregated_and_replay_on_any_schedule(tabular_scenario, tmp_path):
    scenario = tabular_scenario.replace(attackers=2)
    recorded = simulate(scenario, record=tmp_path, shadow_attacks=["relabel", "lazy"])
    assert dump_without_timing(recorded) == dump_without_timing(simulate(scenario))
    replayed = scenario.replace(attack="relabel", attackers=1, every=2, detector="aadd1", act=False)
    result = replay_recording(tmp_path, replayed)
    assert result.flagged == result.poisoned == {replayed.attacker_names[0]: [1, 3]}
    with pytest.raises(FedwardenError, match="no twins for 'flip'"):
        replay_recording(tmp_path, replayed.replace(attack="flip"))
    with pytest.raises(FedwardenError, match="not empty"):
        simulate(scenario, record=tmp_path)


@pytest.mark.parametrize("attack", ["relabel", "alie", "replay"])
def test_interrupted_run_resumes_to_the_same_result(tabular_scenario, tmp_path, attack):
    scenario = tabular_scenario.replace(
        attack=attack, attackers=2, detector="aadd1", rounds=5, curve=True
    )
    completed_rounds = []

    def interrupt():
        completed_rounds.append(None)
        if len(completed_rounds) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(scenario, output_directory=tmp_path, resume=True, on_round=interrupt)
    assert dump_without_timing(
        simulate(scenario, output_directory=tmp_path, resume=True)
    ) == dump_without_timing(simulate(scenario))


@pytest.mark.skipif(not find_spec("flwr") or not find_spec("byzfl"), reason="needs flwr and byzfl")
def test_every_baseline_resists_an_attack_that_breaks_fedavg(tabular_scenario):
    scenario = tabular_scenario.replace(attack="ipm:10", attackers=1, clients=7)
    assert simulate(scenario).accuracy < 0.5
    for rule in BASELINE_RULES:
        assert simulate(scenario.replace(aggregation=rule)).accuracy > 0.9, rule
    with pytest.raises(FedwardenError, match="not defined for 2 attackers"):
        simulate(scenario.replace(aggregation="flower-bulyan", attackers=2))
    assert simulate(scenario.replace(attack="byzfl:SignFlipping")).flags.fn == scenario.rounds


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"clients": 0}, "--clients"),
        ({"attackers": 10}, "fewer than the 10 clients"),
        ({"split": "dirichlet:0"}, "positive ALPHA"),
        ({"start": 17}, "after the last round"),
        ({"start": 5, "stop": 4}, "before it starts"),
        ({"detector": "aad1"}, "Did you mean 'aadd1'"),
        ({"settings": {"defence.lagg": 0}}, "Did you mean 'lag'"),
        ({"examples": 2}, "too few"),
    ],
)
def test_invalid_scenario_is_rejected_with_its_cause(blobs_path, values, expected_message):
    with pytest.raises(FedwardenError, match=expected_message):
        simulate(Scenario.create(data=blobs_path, model="mlp", **values))
