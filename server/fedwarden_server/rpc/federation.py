"""The gRPC service for clients. federation.proto documents the requests and replies."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from cryptography import x509
from grpc import StatusCode, aio

from fedwarden_common.capabilities import EVALUATION
from fedwarden_common.identity import Identity
from fedwarden_common.proto_conversion import encode_layout, encode_standing, encode_training
from fedwarden_common.standing import Standing
from fedwarden_common.user_code import is_function_spec
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.enrolment_pb2 import Certificate
from fedwarden_proto.v1.federation_pb2_grpc import add_FederationServicer_to_server
from fedwarden_server.engine.events import VERBOSE_LOG_MAX_CLIENTS
from fedwarden_server.engine.scheduling import derive_training_seed
from fedwarden_server.engine.update_validation import UpdateRejectedError
from fedwarden_server.rpc.calls import CallContext, CallError, send_message
from fedwarden_server.rpc.downloads import DownloadHandler
from fedwarden_server.rpc.interceptors import (
    AuthenticatedService,
    authenticate_caller,
    require_role,
)
from fedwarden_server.rpc.rate_limiting import log_rate_limited
from fedwarden_server.rpc.requirements import list_required_capabilities
from fedwarden_server.rpc.site_reports import SiteReportHandler
from fedwarden_server.rpc.uploads import UploadHandler
from fedwarden_server.runtime.certificates import CertificateIssuer
from fedwarden_server.runtime.limits import CoordinatorLimits
from fedwarden_server.runtime.scheduler import RoundScheduler
from fedwarden_server.runtime.sessions import SessionRegistry
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ParticipationStatus, RoundPhase, RoundRow


class FederationService(AuthenticatedService):
    """Pushes directives to the clients, serves models and accepts updates."""

    def __init__(
        self,
        directory: RunDirectory,
        executor: StateExecutor,
        limits: CoordinatorLimits,
        *,
        scheduler: RoundScheduler,
        sessions: SessionRegistry,
        issuer: CertificateIssuer,
        downloads: DownloadHandler,
        uploads: UploadHandler,
        site_reports: SiteReportHandler,
    ) -> None:
        super().__init__(executor, limits, directory.manifest.run_id)
        self._scheduler, self._sessions, self._issuer = scheduler, sessions, issuer
        self._downloads, self._uploads, self._site_reports = downloads, uploads, site_reports
        self._run_settings = directory.settings.run
        self._instance = secrets.token_hex(8)
        self._training = directory.settings.training
        config = json.dumps(directory.settings.config) if directory.settings.config else ""
        manifest, model = directory.manifest, self._run_settings.model
        self._description = pb.RunDescription(
            tensors=encode_layout(manifest.layout),
            frozen=downloads.find_model_file(manifest.frozen),
            builtin_model="" if is_function_spec(model) else model,
            data_contract=manifest.contract.model_dump_json(),
            config=config,
            local_tensors_id=manifest.local_tensors_id,
            run_id=manifest.run_id,
        )
        self._required_capabilities = list_required_capabilities(manifest, directory.settings)

    def register_handlers(self, server: aio.Server) -> None:
        """Adds the methods of this service to `server`."""
        # Upload and Download exchange raw bytes, which avoids protobuf's copies of the model.
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Upload": grpc.stream_unary_rpc_method_handler(
                self.Upload, None, pb.Receipt.SerializeToString
            ),
            "Download": grpc.unary_stream_rpc_method_handler(
                self.Download, pb.DownloadRequest.FromString
            ),
        }
        service_name = pb.DESCRIPTOR.services_by_name["Federation"].full_name
        add_FederationServicer_to_server(self, server)  # type: ignore[arg-type]
        server.add_registered_method_handlers(service_name, handlers)

    @require_role("client")
    async def Describe(
        self, request: pb.DescribeRequest, context: CallContext, caller: Identity
    ) -> pb.RunDescription:
        """Returns the run's tensor layout, frozen tensors and data contract."""
        self._check_capabilities(caller.name, request.capabilities)
        self._description.has_pending_rounds = not self._executor.snapshot.finished
        return self._description

    @require_role("client")
    async def Watch(self, request: pb.Hello, context: CallContext, caller: Identity) -> None:
        """Streams the directive of `caller`, initially and after each change."""
        name, can_evaluate = caller.name, EVALUATION in request.capabilities
        self._check_capabilities(name, request.capabilities)
        if name not in self._sessions.by_client:
            self._log_connection("client.connected", name, "connected")
        session = self._sessions.open_session(name, request.instance[:64], time.monotonic())
        self._scheduler.notify_change(name)
        last_directive = None
        try:
            while not session.replaced:
                session.change_event.clear()
                authenticate_caller(self._executor.snapshot, caller)
                if (directive := self._build_directive(name, can_evaluate)) != last_directive:
                    await send_message(context, directive, self._limits.transfer_timeout_seconds)
                    last_directive = directive
                with suppress(TimeoutError):
                    async with asyncio.timeout(caller.expires_at - time.time()):
                        await session.change_event.wait()
            raise CallError(StatusCode.ABORTED, f"a newer connection of {name} replaced this one")
        finally:
            self._sessions.close_session(session, time.monotonic())
            if not session.replaced and not self._executor.snapshot.finished:
                self._log_connection("client.offline", name, "offline")

    @require_role("client")
    async def Download(
        self, request: pb.DownloadRequest, context: CallContext, caller: Identity
    ) -> None:
        """Streams the model `request.digest`, starting at `request.offset`."""
        name = caller.name
        is_retry = self._sessions.record_download(name, request.digest[:32], time.monotonic())
        for chunk in self._downloads.iter_chunks(request.digest, request.offset, is_retry=is_retry):
            if self._executor.snapshot.clients[name].standing is Standing.DISCONNECTED:
                raise CallError(StatusCode.PERMISSION_DENIED, "a disconnected client gets no model")
            await send_message(context, chunk, self._limits.transfer_timeout_seconds)
            self._sessions.record_download(name, request.digest, time.monotonic())

    @require_role("client")
    async def Compact(
        self, request: pb.ModelFile, context: CallContext, caller: Identity
    ) -> pb.ModelFile:
        """Returns the digest and size of the quantized copy of the model `request.digest`."""
        return await self._downloads.get_quantized_file(request.digest)

    @require_role("client")
    async def Upload(self, request: object, context: CallContext, caller: Identity) -> pb.Receipt:
        """Reads an update from `context`, and returns its receipt, also for a rejection."""
        self._sessions.record_activity(caller.name)
        try:
            participation = await self._uploads.receive_upload(caller.name, context)
        except UpdateRejectedError as error:
            message = f"rejected an upload of {caller.name}: {error}"
            log_rate_limited(
                "info", "upload.refused", message, client=caller.name, refusal=error.refusal
            )
            return pb.Receipt(
                refusal=_encode_rejection(error.refusal),
                detail=str(error),
                coordinator_instance=self._instance,
            )
        return pb.Receipt(
            refusal=_encode_rejection(participation.refusal or "none"),
            detail=participation.detail or "",
            answered_round=participation.round,
            coordinator_instance=self._instance,
        )

    @require_role("client")
    async def Uploaded(
        self, request: pb.ModelFile, context: CallContext, caller: Identity
    ) -> pb.UploadedBytes:
        """Returns the offset at which `caller` can resume the upload of the file `request`."""
        return pb.UploadedBytes(count=self._uploads.count_received_bytes(caller.name, request))

    @require_role("client")
    async def Skip(
        self, request: pb.SkipRequest, context: CallContext, caller: Identity
    ) -> pb.SkipReply:
        """Records that `caller` sends no update for `request.round`."""
        self._sessions.record_activity(caller.name)
        participation = await self._uploads.skip_round(caller.name, request.round)
        return pb.SkipReply(coordinator_instance=self._instance if participation else "")

    @require_role("client")
    async def Report(
        self, request: pb.EvaluationReport, context: CallContext, caller: Identity
    ) -> pb.ReportReply:
        """Stores the evaluation by `caller` of an offered model, or replies why not."""
        rejection = await self._site_reports.store_report(caller.name, request)
        return pb.ReportReply(rejection=rejection or "")

    @require_role("client")
    async def ReportPrivacy(
        self, request: pb.PrivacySpend, context: CallContext, caller: Identity
    ) -> pb.ReportReply:
        """Stores what `caller` has spent of its privacy budget, or replies why not."""
        rejection = await self._site_reports.store_privacy_spend(caller.name, request)
        return pb.ReportReply(rejection=rejection or "")

    @require_role("client")
    async def Leave(
        self, request: pb.LeaveRequest, context: CallContext, caller: Identity
    ) -> pb.LeaveReply:
        """Records that `caller` is shutting down, so that no round waits for it."""
        self._scheduler.record_departure(caller.name)
        return pb.LeaveReply()

    @require_role("client", "operator")
    async def Renew(
        self, request: pb.RenewRequest, context: CallContext, caller: Identity
    ) -> Certificate:
        """Returns a new certificate for the key that `caller` authenticated with."""
        (certificate_pem,) = context.auth_context()["x509_pem_cert"]
        key = x509.load_pem_x509_certificate(certificate_pem).public_key()
        return Certificate(pem=self._issuer.issue_certificate(caller.name, caller.role, key))

    def _check_capabilities(self, name: str, capabilities: Sequence[str]) -> None:
        if missing := [entry for entry in self._required_capabilities if entry not in capabilities]:
            message = (
                f"this run requires {', '.join(missing)}, which the Fedwarden version of {name} "
                "lacks. Upgrade fedwarden on that client: its key stays valid."
            )
            log_rate_limited("warning", "client.outdated", message, client=name)
            raise CallError(StatusCode.FAILED_PRECONDITION, message)

    def _encode_offer(self, round_: RoundRow) -> pb.Evaluation:
        offer = pb.Evaluation(
            round=round_.number, model=self._downloads.find_model_file(round_.model)
        )
        for name, values in (round_.output_bias or {}).items():
            offer.output_bias_tensor, offer.output_bias[:] = name, values
        return offer

    def _build_directive(self, name: str, can_evaluate: bool) -> pb.Directive:
        """Reads only what `StateSnapshot.get_directive_inputs` lists."""
        snapshot = self._executor.snapshot
        client, round_ = snapshot.clients[name], snapshot.round
        participation = snapshot.participations.get(name)
        directive = encode_standing(client.standing, client.ground)
        directive.finished, directive.coordinator_instance = snapshot.finished, self._instance
        if client.standing is Standing.DISCONNECTED:
            return directive
        if can_evaluate:
            directive.evaluations.extend(map(self._encode_offer, snapshot.offered_rounds))
        if snapshot.final_round:
            final_model = self._downloads.find_model_file(snapshot.final_round.vetted)
            final_offer = pb.Evaluation(round=snapshot.final_round.number, model=final_model)
            directive.final_model.CopyFrom(final_offer.model)
            if can_evaluate:
                directive.final_evaluation.CopyFrom(final_offer)
        elif (
            round_.phase is RoundPhase.OPEN
            and participation
            and participation.outcome is ParticipationStatus.ASKED
        ):
            training = self._training.apply_schedule(round_.number, self._run_settings.rounds)
            assignment = pb.Assignment(
                round=round_.number,
                total_rounds=self._run_settings.rounds,
                model=self._downloads.find_model_file(round_.base),
                training=encode_training(training),
                config=self._description.config,
                seed=derive_training_seed(self._run_settings.seed, round_.number, name),
            )
            directive.assignment.CopyFrom(assignment)
        return directive

    def _log_connection(self, event: str, name: str, state: str) -> None:
        is_verbose = len(self._executor.snapshot.clients) <= VERBOSE_LOG_MAX_CLIENTS
        level = "info" if is_verbose else "debug"
        log_rate_limited(level, event, f"{name} is {state}", client=name)


def _encode_rejection(code: str) -> pb.Refusal.ValueType:
    return pb.Refusal.Value(f"REFUSAL_{code.upper()}")
