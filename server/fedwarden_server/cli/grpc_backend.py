"""An operator's commands over gRPC."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from fedwarden_common.channel import (
    RPC_TIMEOUT_SECONDS,
    convert_rpc_error,
)
from fedwarden_common.credentials import Credentials
from fedwarden_common.errors import CoordinatorUnreachableError
from fedwarden_common.failover import HostFailover
from fedwarden_common.identity import generate_key, serialize_key
from fedwarden_proto.v1 import operator_pb2 as pb
from fedwarden_proto.v1.federation_pb2 import RenewRequest
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub
from fedwarden_proto.v1.operator_pb2_grpc import OperatorStub
from fedwarden_server.admin.actions import Action
from fedwarden_server.cli.admin_backend import AdminBackend
from fedwarden_server.identity.certificate_authority import OWNER, CertificateAuthority
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ClientRole


class GrpcBackend(AdminBackend):
    """Calls the first reachable of `hosts`. `get_identity` returns a PEM key and certificate."""

    def __init__(
        self,
        hosts: Sequence[str],
        port: int,
        ca_certificate: bytes,
        get_identity: Callable[[], bytes],
    ) -> None:
        self._failover, self._get_identity = HostFailover(hosts, port, ca_certificate), get_identity

    def _call_rpc[T](self, send_request: Callable[[grpc.Channel], T]) -> T:
        try:
            return self._failover.call_first_reachable(send_request, self._get_identity())
        except grpc.RpcError as error:
            raise convert_rpc_error(error) from None
        except CoordinatorUnreachableError as error:
            raise CoordinatorUnreachableError(f"{error}. Try `fedwarden doctor`.") from None

    def run_query(self, query: Query) -> Any:
        def send_request(channel: grpc.Channel) -> Any:
            message = pb.Question(**query.model_dump())
            chunks = OperatorStub(channel).Ask(message, timeout=RPC_TIMEOUT_SECONDS)
            return json.loads(b"".join(chunk.data for chunk in chunks))

        return self._call_rpc(send_request)

    def apply_action(self, action: Action) -> str:
        message = pb.Action(**action.model_dump())
        return self._call_rpc(
            lambda channel: OperatorStub(channel).Steer(message, timeout=RPC_TIMEOUT_SECONDS)
        ).message

    def create_invitations(self, names: list[str], role: ClientRole, seconds: float) -> list[str]:
        message = pb.InviteRequest(names=names, role=role, seconds=seconds)
        response = self._call_rpc(
            lambda channel: OperatorStub(channel).Invite(message, timeout=RPC_TIMEOUT_SECONDS)
        )
        return list(response.tokens)

    def export_model(self, round_number: int | None, path: Path, *, best: bool = False) -> None:
        request = pb.ExportRequest(round=round_number, best=best)

        def send_request(channel: grpc.Channel) -> None:
            with path.open("wb") as file:
                for chunk in OperatorStub(channel).Export(request):
                    file.write(chunk.data)

        self._call_rpc(send_request)


def connect_as_operator(credentials: Credentials) -> GrpcBackend:
    """Returns a backend that authenticates with `credentials`, and renews them when due."""
    config = credentials.coordinator_config
    address = (config.hosts, config.port, config.authority.encode())

    def request_renewal(channel: grpc.Channel) -> bytes:
        return FederationStub(channel).Renew(RenewRequest(), timeout=RPC_TIMEOUT_SECONDS).pem

    def get_current_identity() -> bytes:
        credentials.check_validity_period()
        if time.time() >= credentials.identity.renewal_due_at:
            credentials.replace_certificate(
                GrpcBackend(*address, lambda: credentials.pem)._call_rpc(request_renewal)
            )
        return credentials.pem

    return GrpcBackend(*address, get_current_identity)


def connect_as_owner(directory: RunDirectory, user: str) -> GrpcBackend:
    """Returns a backend that acts as `user`, with a short-lived certificate from the CA key."""
    authority = CertificateAuthority.load(directory.authority_file)
    network = directory.settings.network
    key = generate_key()
    identity = serialize_key(key) + authority.issue_client_certificate(
        user[:63], OWNER, key.public_key(), RPC_TIMEOUT_SECONDS
    )
    hosts = [*dict.fromkeys(["localhost", *network.hosts])]
    return GrpcBackend(hosts, network.port, authority.certificate_pem, lambda: identity)
