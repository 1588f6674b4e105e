"""The `[training]` and `[config]` tables, from the settings file to a client's loop."""

import grpc
import pytest

from fedwarden_client import connect
from fedwarden_client.flower.trainer import build_flower_config
from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import build_tiny_model

CONFIG = {"steps": 3, "augment": {"flip": True}, "sizes": [1, 2], "mixed": [1.0, "é"]}


def test_each_round_gets_the_config_and_its_scheduled_settings(new_run):
    training = {"optimizer": "adamw", "proximal_mu": 0.1, "schedule": "linear", "learning_rate": 1}
    run = new_run(run={"min_clients": 1}, training=training, config=CONFIG).serve()
    root, learning_rates = run.enrol_client("a"), []
    call = run.connect(root, watch=False).stub.Describe.future(pb.DescribeRequest())
    assert call.code() is grpc.StatusCode.FAILED_PRECONDITION
    assert "requires adamw, fedprox, config, which" in call.details()
    with connect(root) as federation:
        for round_ in federation.rounds(build_tiny_model()):
            assert round_.config == federation.config == CONFIG
            assert (round_.settings.optimizer, round_.settings.proximal_mu) == ("adamw", 0.1)
            learning_rates.append(round_.settings.learning_rate)
            round_.submit(1)
    assert learning_rates == pytest.approx([1, 0.505, 0.01])

    flat = {"steps": 3, "augment.flip": True, "sizes": [1, 2], "mixed": '[1.0, "\\u00e9"]'}
    assert build_flower_config(round_, {}, allows_lists=True) == flat | {
        "server-round": 3,
        "server_round": 3,
        "proximal-mu": 0.1,
        "proximal_mu": 0.1,
    }
    assert build_flower_config(None, CONFIG, allows_lists=False)["sizes"] == "[1, 2]"
