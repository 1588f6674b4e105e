"""A dict of NumPy arrays as the model, on a client and at `init`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from fedwarden_client import ModelError
from fedwarden_client.bindings.selection import bind_model
from fedwarden_common.data.contract import DataContract
from fedwarden_common.layout import Layout, TensorSpec
from fedwarden_common.models.adapter import compute_trial_outputs
from fedwarden_common.models.array_module import ArrayModule
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.weights import get_layout
from support.harness import TIMEOUT_SECONDS

LAYOUT = Layout(
    tensors=(
        TensorSpec(name="weight", dtype="F32", shape=(2, 3), role="parameter", aliases=("tied",)),
        TensorSpec(name="steps", dtype="I64", shape=(), role="counter"),
        TensorSpec(name="base", dtype="F32", shape=(2,), role="frozen"),
    )
)
# None in `sys.modules` makes an import fail, as in a client-only installation.
CLIENT_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(
    ["torch", "scipy", "sklearn", "PIL", "httpx", "tomlkit", "fedwarden_server", "fedwarden_lab"]
))
import fedwarden_client.cli, fedwarden_client.diagnostics.command, fedwarden_client.flower.trainer
from fedwarden_client import connect

arrays = {}
with connect(sys.argv[1], compact=True) as federation:
    for round_ in federation.rounds(arrays, lambda a: (5, {"mean": a["dense.kernel"].mean()})):
        arrays["dense.kernel"] = arrays["dense.kernel"].astype("float64") + 1
        assert round_.submit(samples=10).accepted
    assert federation.save_final_model(sys.argv[2])
print(arrays["dense.kernel"].mean())
"""


def build_arrays():
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    return {"weight": weight, "tied": weight, "steps": np.array(3), "base": np.ones(2, np.float32)}


def test_a_client_without_torch_trains_and_evaluates(new_run, tmp_path):
    initial = {"steps": np.array(0), "dense.kernel": np.zeros((40, 40), np.float32)}
    run = new_run(model=ArrayModule(initial), run={"rounds": 2, "min_clients": 1}).serve()
    command = [sys.executable, "-c", CLIENT_SCRIPT, run.enrol_client("a"), tmp_path / "final"]
    output = subprocess.check_output(command, timeout=TIMEOUT_SECONDS)
    run.finish()
    assert float(output) == pytest.approx(2)
    np.testing.assert_equal(load_file(tmp_path / "final"), run.export_model())
    assert "mean 2" in run.read_log("sites.evaluated")[-1]["message"]


def test_loads_are_in_place_unless_the_array_is_read_only(tmp_path):
    arrays = build_arrays()
    weight, arrays["steps"].flags.writeable = arrays["weight"], False
    save_file({"weight": weight + 1, "steps": np.array(7)}, tmp_path / "model")
    bind_model(arrays, LAYOUT).load_weights(tmp_path / "model")
    assert arrays["weight"] is weight
    assert (weight[0, 0], arrays["steps"]) == (1, 7)


def test_a_column_major_float64_array_is_saved_by_value(tmp_path):
    arrays = build_arrays()
    arrays["weight"] = np.asfortranarray(arrays["weight"], np.float64)
    bind_model(arrays, LAYOUT).save_weights(LAYOUT.exchanged_tensors, tmp_path / "update")
    saved = load_file(tmp_path / "update")
    assert saved.keys() == {"weight", "steps"}
    np.testing.assert_array_equal(saved["weight"], build_arrays()["weight"], strict=True)


def test_the_output_bias_is_added():
    binding = bind_model(arrays := build_arrays(), LAYOUT)
    binding.add_bias("base", [0.5, -1])
    assert arrays["base"].tolist() == [1.5, 0]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"extra": np.zeros(1)}, "'extra' is not part"),
        ({"weight": np.zeros((3, 2))}, r"has shape \(3, 2\)"),
        ({"tied": np.zeros((2, 3))}, "ties 'tied' to 'weight'"),
        ({"base": np.zeros(2)}, "holds frozen"),
        ({"steps": np.array(0.5)}, "cannot represent"),
        ({"steps": np.array("text")}, "cannot represent"),
    ],
)
def test_a_change_that_an_update_cannot_carry_raises(change, expected, tmp_path):
    binding = bind_model(arrays := build_arrays(), LAYOUT)
    save_file({"base": arrays["base"]}, tmp_path / "frozen")
    binding.load_frozen_tensors(tmp_path / "frozen")
    arrays.update(change)
    with pytest.raises(ModelError, match=expected):
        binding.check_model()
        binding.save_weights(LAYOUT.exchanged_tensors, tmp_path / "update")


def test_an_unsupported_model_type_raises():
    with pytest.raises(ModelError, match="the model is a list"):
        bind_model([np.zeros(1)], LAYOUT)


def test_init_keeps_the_order_of_a_list_and_explains_the_missing_forward_pass(tmp_path):
    (tmp_path / "model.py").write_text("def build(): return [[1], [[0.5, 0.5]]]")
    model = build_model(f"{tmp_path}/model.py:build", DataContract())
    specs = [(spec.name, spec.dtype, spec.role) for spec in get_layout(model).tensors]
    assert specs == [("0", "I64", "counter"), ("1", "F64", "parameter")]
    with pytest.raises(ModelError, match="Omit --validation"):
        compute_trial_outputs(model, torch.zeros(2, 2))
    with pytest.raises(ModelError, match="flat dict"):
        ArrayModule({"layer": {"kernel": np.zeros(1)}})
