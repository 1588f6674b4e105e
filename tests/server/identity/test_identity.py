import stat
import time

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from fedwarden_client import FedwardenError, connect, join
from fedwarden_common.channel import open_channel
from fedwarden_common.credentials import Credentials
from fedwarden_common.identity import PEM, Identity, generate_key, serialize_key
from fedwarden_common.tokens import decode_token
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1 import operator_pb2
from fedwarden_proto.v1.enrolment_pb2 import EnrolRequest
from fedwarden_proto.v1.enrolment_pb2_grpc import EnrolmentStub
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub
from fedwarden_proto.v1.operator_pb2_grpc import OperatorStub
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from support.harness import TIMEOUT_SECONDS, run_cli, wait_until


@pytest.fixture
def run(new_run):
    return new_run().serve()


def get_status_code(call):
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code()


def call_describe(run, identity, port_offset=0):
    authority = CertificateAuthority.load(run.directory.authority_file).certificate_pem
    with open_channel("127.0.0.1", run.port + port_offset, authority, identity) as channel:
        return FederationStub(channel).Describe(pb.DescribeRequest(), timeout=TIMEOUT_SECONDS)


def test_only_a_current_certificate_from_this_authority_is_accepted(run):
    credentials = Credentials(run.enrol_client("a"))
    assert call_describe(run, credentials.pem).tensors
    key = generate_key()
    foreign = serialize_key(key) + CertificateAuthority.create().issue_client_certificate(
        "a", "client", key.public_key(), 60
    )
    expired = serialize_key(key) + CertificateAuthority.load(
        run.directory.authority_file
    ).issue_client_certificate("a", "owner", key.public_key(), -60)
    for identity in (None, foreign, expired):
        assert (
            get_status_code(lambda i=identity: call_describe(run, i)) == grpc.StatusCode.UNAVAILABLE
        )
    assert get_status_code(lambda: call_describe(run, None, 1)) == grpc.StatusCode.UNIMPLEMENTED


def test_a_client_cannot_make_any_operator_call(run):
    (client,) = run.connect_clients("a")
    stub = OperatorStub(client.channel)
    for call in (
        lambda: stub.Steer(operator_pb2.Action(verb="vouch", client="a")),
        lambda: stub.Invite(operator_pb2.InviteRequest(names=["b"], role="operator", seconds=9)),
        lambda: list(stub.Ask(operator_pb2.Question(topic="status"))),
        lambda: list(stub.Export(operator_pb2.ExportRequest())),
    ):
        assert get_status_code(call) == grpc.StatusCode.PERMISSION_DENIED


def test_a_token_works_once_and_not_after_it_expires(run, tmp_path):
    token = run.invite("a")
    assert run_cli("join", token, "-d", tmp_path / "a").stdout.startswith("joined as a")
    assert join(token, tmp_path / "a") == "a"
    result = run_cli("join", token, "-d", tmp_path / "thief", check=False)
    assert result.returncode == 1
    assert "already been used" in result.stderr

    expired_token = run.invite("b", seconds=0.01)
    time.sleep(0.02)
    with pytest.raises(FedwardenError, match="has expired"):
        join(expired_token, tmp_path / "b")
    with pytest.raises(FedwardenError, match="not a complete token"):
        join(token[:-30], tmp_path / "c")
    with pytest.raises(FedwardenError, match="already holds the key of a"):
        join(run.invite("d"), tmp_path / "a")


def test_a_lost_reply_can_be_retried_and_the_request_does_not_choose_the_name(run):
    token = decode_token(run.invite("a"))
    subject = x509.Name.from_rfc4514_string("CN=root,OU=operator")
    request = x509.CertificateSigningRequestBuilder(subject).sign(generate_key(), hashes.SHA256())
    message = EnrolRequest(secret=token.secret, certificate_request=request.public_bytes(PEM))
    authority = x509.load_der_x509_certificate(token.authority).public_bytes(PEM)
    with open_channel("127.0.0.1", run.port + 1, authority) as channel:
        for _ in range(2):
            identity = Identity.from_certificate(
                EnrolmentStub(channel).Enrol(message, timeout=TIMEOUT_SECONDS).pem
            )
            assert (identity.name, identity.role) == ("a", "client")


def test_keys_are_private_and_the_coordinator_never_holds_a_clients(run):
    token = run.invite("a")
    join(token, run.work_directory / "a")
    key_file = run.work_directory / "a" / "identity.pem"
    for path in (key_file, run.directory.authority_file):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    stored = b"".join(path.read_bytes() for path in run.root.rglob("*") if path.is_file())
    assert key_file.read_bytes().splitlines()[2] not in stored
    assert decode_token(token).secret not in stored


def test_a_new_invitation_keeps_the_standing_and_retires_the_old_key(run):
    (old,) = run.connect_clients("a")
    run.apply_action("ban", "a")
    join(run.invite("a"), run.work_directory / "new-machine")
    assert old.stream_errors.get(timeout=TIMEOUT_SECONDS).code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(FedwardenError, match="replaced"):
        connect(old.root)
    assert run.connect(run.work_directory / "new-machine").standing == "banned"


def test_revoking_closes_an_open_connection(run):
    (client,) = run.connect_clients("a")
    unused = run.invite("a")
    run.apply_action("revoke", "a")
    assert "revoked" in client.stream_errors.get(timeout=TIMEOUT_SECONDS).details()
    assert (
        get_status_code(lambda: client.stub.Renew(pb.RenewRequest()))
        == grpc.StatusCode.UNAUTHENTICATED
    )
    with pytest.raises(FedwardenError, match="revoked"):
        join(unused, run.work_directory / "again")


def test_the_newest_connection_wins_and_a_clone_raises_an_alarm(run):
    root = run.enrol_client("a")
    first, second = run.connect(root), run.connect(root)
    assert first.stream_errors.get(timeout=TIMEOUT_SECONDS).code() == grpc.StatusCode.ABORTED
    assert second.stream_errors.empty()
    assert not run.read_log("client.cloned")
    run.connect(root)
    run.connect(root)
    assert wait_until(lambda: run.read_log("client.cloned"))[0]["client"] == "a"


def test_an_operator_works_from_another_directory(run):
    operator_directory = run.enrol_client("olga", "operator")
    join(run_cli("invite", "a", "-d", operator_directory).stdout, run.work_directory / "a")
    client = run.connect(run.work_directory / "a")
    run_cli("ban", "a", "-d", operator_directory)
    wait_until(lambda: client.standing == "banned")
    assert run.read_log("operator.ban")[0]["by"] == "olga"
    assert '"banned"' in run_cli("status", "--json", "-d", operator_directory).stdout
    assert (
        "round 0"
        in run_cli("export", operator_directory / "m.safetensors", "-d", operator_directory).stdout
    )
    assert (
        "Did you mean 'olga'"
        in run_cli("ban", "olge", "-d", operator_directory, check=False).stderr
    )
    assert (
        get_status_code(lambda: call_describe(run, Credentials(operator_directory).pem)).name
        == "PERMISSION_DENIED"
    )
