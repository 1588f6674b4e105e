"""A caller can distinguish the causes of a failure by the class of its error."""

import pytest
from torch import nn

from fedwarden_client import (
    AuthenticationError,
    ConfigurationError,
    CoordinatorUnreachableError,
    FedwardenError,
    ModelError,
    StorageError,
    connect,
    join,
)
from fedwarden_common.credentials import Credentials
from support.harness import TIMEOUT_SECONDS


def get_error_type(function, *arguments, **options):
    with pytest.raises(FedwardenError) as caught:
        function(*arguments, **options)
    return caught.type


def test_each_cause_raises_its_own_class(new_run, tmp_path):
    run = new_run().serve()
    valid, revoked = run.enrol_client("a"), run.enrol_client("b")
    used_token, unused_token = run.invite("c"), run.invite("d")
    join(used_token, tmp_path / "first")
    run.apply_action("revoke", "b")

    assert get_error_type(connect, revoked) is AuthenticationError
    assert issubclass(get_error_type(join, used_token, tmp_path / "second"), AuthenticationError)
    assert get_error_type(join, used_token[:-40], tmp_path / "second") is AuthenticationError
    assert get_error_type(connect, tmp_path / "missing") is ConfigurationError
    with connect(valid) as federation:
        assert get_error_type(next, federation.rounds(nn.Linear(4, 2))) is ModelError

    run.process.kill()
    run.process.wait()
    assert get_error_type(connect, valid, timeout=0) is CoordinatorUnreachableError
    error_type = get_error_type(join, unused_token, tmp_path / "third", timeout=0)
    assert error_type is CoordinatorUnreachableError
    (valid / "identity.pem").write_text("")
    assert get_error_type(connect, valid) is StorageError


def test_join_and_connect_fail_over_to_a_reachable_host(new_run, tmp_path):
    run = new_run(network={"listen": "127.0.0.1"}).serve()
    token, directory = run.invite("a"), tmp_path / "client"
    join(token, directory, hosts=["127.0.0.2"], timeout=0)
    assert Credentials(directory).coordinator_config.hosts == ["127.0.0.1", "127.0.0.2"]
    Credentials(directory).prefer_hosts(["127.0.0.2"])
    with connect(directory, timeout=TIMEOUT_SECONDS) as federation:
        assert federation.standing == "trusted"
