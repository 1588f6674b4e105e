"""The bridge to Flower apps, with the real flwr package. `test_examples` runs whole federations."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import numpy as np
import pytest

from fedwarden_client import ConfigurationError, ModelError
from fedwarden_client.flower.process import start_app
from fedwarden_client.flower.trainer import name_outputs
from fedwarden_client.flower.worker import receive_message, send_message
from fedwarden_common.layout import Layout, TensorSpec
from support.harness import run_cli

APP_SOURCE = """
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import ClientApp, NumPyClient

app = ClientApp()

@app.train()
def train(message, context):
    count = context.state.config_records.get("calls", {"count": 0})["count"] + 1
    context.state["calls"] = ConfigRecord({"count": count})
    step = context.run_config["optimizer.step"] * context.node_config["scale"]
    arrays = ArrayRecord([a + step for a in message.content["arrays"].to_numpy_ndarrays()])
    metrics = MetricRecord({"num-examples": 7, "calls": count} if count < 3 else {})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

class FitOnlyClient(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] * (2 // config["divisor"])], 3, {"loss": 0.5, "note": b"bytes"}
"""


def create_request(message_type, **config):
    return {"type": message_type, "round": 1, "node_id": 5, "config": config}


def create_layout(**options):
    first = TensorSpec(name="weight", dtype="F32", shape=(1,), role="parameter", **options)
    return Layout(tensors=(first, first.model_copy(update={"name": "bias", "aliases": ()})))


@pytest.fixture
def app_directory(tmp_path, monkeypatch):
    (tmp_path / "my_app.py").write_text(APP_SOURCE)
    (tmp_path / "pyproject.toml").write_text("[tool.flwr.app.config]\noptimizer.step = 0.5")
    monkeypatch.chdir(tmp_path)


def test_a_client_app_keeps_its_context_and_gets_its_configs(app_directory, flower_python):
    with start_app("my_app:app", flower_python, "scale=4 name='a b'") as app:
        assert not app.can_evaluate
        for count in (1, 2):
            reply, arrays = app.call_app(create_request("train"), {"weight": np.ones(1)})
            assert reply == {"samples": 7, "metrics": {"calls": count}}
            assert arrays == {"0": [3]}
        with pytest.raises(ConfigurationError, match="num-examples"):
            app.call_app(create_request("train"), {"weight": np.ones(1)})


def test_a_numpy_client_class_trains_and_shows_its_exception(app_directory, flower_python, capfd):
    inputs = {"weight": np.ones(1)}
    with start_app("my_app.py:FitOnlyClient", flower_python, None) as app:
        reply, arrays = app.call_app(create_request("train", divisor=1), inputs)
        assert reply == {"samples": 3, "metrics": {"loss": 0.5, "note": None}}
        assert arrays == {"0": [2]}
        assert app.call_app(create_request("evaluate"), inputs)[0]["metrics"] == {}
        with pytest.raises(ConfigurationError, match="exited with status 1"):
            app.call_app(create_request("train", divisor=0), inputs)
    assert "ZeroDivisionError" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "pass --data DATA, or --flower-app"),
        (["--flower-app", "a:b", "--data", "x"], "--data configures the built-in trainer"),
        (["--flower-app", "a:b", "--flower-python", "absent/python"], "cannot run --flower-python"),
    ],
)
def test_invalid_options_fail_before_any_connection(arguments, expected, tmp_path):
    assert expected in run_cli("train", "-d", tmp_path, *arguments, check=False).stderr


def test_outputs_are_matched_by_name_or_by_position():
    layout = create_layout()
    assert name_outputs({"0": 1, "1": 2}, layout) == {"weight": 1, "bias": 2}
    assert name_outputs({"bias": 2, "weight": 1}, layout) == {"weight": 1, "bias": 2}
    with pytest.raises(ModelError, match="returned 1 arrays"):
        name_outputs({"0": 1}, layout)
    with pytest.raises(ModelError, match="lacks 'bias'"):
        name_outputs({"weight": 1}, layout)
    with pytest.raises(ModelError, match="cannot be matched by position"):
        name_outputs({"0": 1, "1": 2, "2": 3}, create_layout(aliases=("tied",)))


def test_a_message_keeps_every_array_and_a_truncated_one_is_an_error():
    arrays = {
        "transposed": np.arange(1 << 18, dtype=np.float32).reshape(4, -1).T,
        "scalar": np.array(3),
        "empty": np.zeros((0, 2), np.float16),
        "mask": np.array([True, False]),
    }
    sender, receiver = Pipe()
    with ThreadPoolExecutor(1) as pool, sender, receiver:
        pool.submit(send_message, sender, {"round": 1}, arrays)
        header, received = receive_message(receiver)
        assert header == {"round": 1}
        assert list(received) == list(arrays)
        for name, values in arrays.items():
            np.testing.assert_array_equal(received[name], values, strict=True)
        with pytest.raises(TypeError):
            send_message(sender, {}, {"objects": np.array([{}])})
        sender.send_bytes(b'[{}, {"weight": ["<f4", [2]]}]')
        sender.close()
        with pytest.raises(EOFError):
            receive_message(receiver)
