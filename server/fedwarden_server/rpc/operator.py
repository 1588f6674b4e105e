"""The gRPC service for operators. operator.proto documents the requests and replies."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf.message import Message
from grpc import StatusCode
from pydantic import ValidationError

from fedwarden_common.errors import FedwardenError, format_validation_error
from fedwarden_common.files import CHUNK_BYTES, read_chunks
from fedwarden_common.identity import Identity
from fedwarden_proto.v1 import operator_pb2 as pb
from fedwarden_proto.v1.federation_pb2 import Chunk
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.admin.export_model import export_model
from fedwarden_server.identity.certificate_authority import OWNER
from fedwarden_server.identity.invitations import create_invitations
from fedwarden_server.queries.dispatch import Query, execute_query
from fedwarden_server.rpc.calls import CallContext, CallError
from fedwarden_server.rpc.interceptors import AuthenticatedService, require_role
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRole


class OperatorService(AuthenticatedService):
    """Serves the operator commands. `journal` is the connection that belongs to `executor`."""

    def __init__(
        self,
        directory: RunDirectory,
        executor: StateExecutor,
        journal: Journal,
        limits: CoordinatorLimits,
    ) -> None:
        super().__init__(executor, limits)
        self._directory, self._journal = directory, journal

    @require_role("operator", OWNER)
    async def Steer(
        self, request: pb.Action, context: CallContext, caller: Identity
    ) -> pb.ActionReply:
        """Commits the action in `request` on behalf of `caller`, and returns its confirmation."""
        with _forward_user_errors():
            action = Action.model_validate(_get_set_fields(request))
            message = await self._executor.write(
                lambda: apply_action(self._directory, self._journal, action, caller.name)
            )
        return pb.ActionReply(message=message)

    @require_role("operator", OWNER)
    async def Invite(
        self, request: pb.InviteRequest, context: CallContext, caller: Identity
    ) -> pb.InviteReply:
        """Returns an invitation token for each of `request.names`."""
        role: ClientRole = "operator" if request.role == "operator" else "client"
        with _forward_user_errors():
            tokens = await self._executor.write(
                lambda: create_invitations(
                    self._directory,
                    self._journal,
                    request.names,
                    role,
                    request.seconds,
                    caller.name,
                )
            )
        return pb.InviteReply(tokens=tokens)

    @require_role("operator", OWNER)
    async def Ask(self, request: pb.Question, context: CallContext, caller: Identity) -> None:
        """Streams the result of the query in `request` as JSON."""
        with _forward_user_errors():
            query = Query.model_validate(_get_set_fields(request))
            result = await self._run_read(
                lambda journal: execute_query(self._directory, journal, query)
            )
        data = json.dumps(result).encode()
        for start in range(0, len(data), CHUNK_BYTES):
            await context.write(Chunk(data=data[start : start + CHUNK_BYTES]))

    @require_role("operator", OWNER)
    async def Export(
        self, request: pb.ExportRequest, context: CallContext, caller: Identity
    ) -> None:
        """Streams the verified model that `request` selects."""
        round_number = request.round if request.HasField("round") else None
        with (
            _forward_user_errors(),
            TemporaryDirectory(prefix=".", dir=self._directory.incoming) as temporary_directory,
        ):
            path = Path(temporary_directory, "export")
            await self._run_read(
                lambda journal: export_model(
                    self._directory, journal, round_number, path, best=request.best
                )
            )
            for chunk in read_chunks(path):
                await context.write(Chunk(data=chunk))

    async def _run_read[T](self, read: Callable[[Journal], T]) -> T:
        """Runs `read` on its own thread and journal connection, so that no round waits for it."""

        def open_and_read() -> T:
            with closing(self._directory.open_journal()) as journal:
                return read(journal)

        return await asyncio.to_thread(open_and_read)


def _get_set_fields(message: Message) -> dict[str, object]:
    return {field.name: value for field, value in message.ListFields()}


@contextmanager
def _forward_user_errors() -> Iterator[None]:
    """Converts errors into `CallError`, because an operator may see their messages."""
    try:
        yield
    except ValidationError as error:
        raise CallError(StatusCode.INVALID_ARGUMENT, format_validation_error(error)) from None
    except FedwardenError as error:
        raise CallError(StatusCode.FAILED_PRECONDITION, str(error)) from None
