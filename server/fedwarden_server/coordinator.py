"""The composition root of `fedwarden serve`: creates, starts and stops every component."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from grpc_health.v1 import health, health_pb2_grpc

from fedwarden_common.addresses import format_endpoint
from fedwarden_common.errors import StorageError
from fedwarden_common.log import log
from fedwarden_proto.v1 import enrolment_pb2_grpc, operator_pb2_grpc
from fedwarden_server.admin.shared_access import synchronize_access
from fedwarden_server.analysis.supervisor import WorkerSupervisor
from fedwarden_server.engine.events import log_run_finished
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.queries.status import get_run_status
from fedwarden_server.rpc.downloads import DownloadHandler
from fedwarden_server.rpc.enrolment import EnrolmentService
from fedwarden_server.rpc.federation import FederationService
from fedwarden_server.rpc.grpc_server import create_grpc_server, get_bind_address
from fedwarden_server.rpc.operator import OperatorService
from fedwarden_server.rpc.site_reports import SiteReportHandler
from fedwarden_server.rpc.uploads import UploadHandler
from fedwarden_server.runtime.access_sync import AccessSynchronizer
from fedwarden_server.runtime.analysis_pipeline import AnalysisPipeline
from fedwarden_server.runtime.build_executor import BuildExecutor
from fedwarden_server.runtime.certificates import CertificateIssuer
from fedwarden_server.runtime.health_monitor import HealthMonitor
from fedwarden_server.runtime.limits import DEFAULT_LIMITS, CoordinatorLimits
from fedwarden_server.runtime.scheduler import RoundScheduler
from fedwarden_server.runtime.sessions import SessionRegistry
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.runtime.wait_logger import WaitLogger
from fedwarden_server.storage.database import JournalError
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.spare_files import SpareFilePool
from fedwarden_server.storage.upload_spool import UploadSpool
from fedwarden_server.tracking.exporter import export_metrics
from fedwarden_server.web.scrapes import ScrapeTracker
from fedwarden_server.web.server import serve_http
from fedwarden_server.web.webhook import create_webhook

STOP_GRACE_SECONDS = 0.2  # for the calls in progress when the gRPC servers stop


class Coordinator:
    """Serves the run in `directory`. Create it on the event loop, while holding the run's lock.

    With `stay`, it keeps listening after the last round. Raises `FedwardenError` or
    `JournalError` if the settings or the stored state are unusable.
    """

    def __init__(
        self,
        directory: RunDirectory,
        *,
        stay: bool = False,
        limits: CoordinatorLimits = DEFAULT_LIMITS,
    ) -> None:
        self._directory, self._stay, self._limits = directory, stay, limits
        settings = directory.settings
        self._engine = engine = RoundEngine(directory)
        self._spare_files = SpareFilePool(directory.incoming / ".spare")
        self._spare_files.delete_files()  # those that a crash left behind
        engine.tensor_store.spare_files = self._spare_files
        engine.check_storage()
        synchronize_access(directory, engine.journal)
        self._executor = executor = StateExecutor(directory, engine.journal)
        self._access_synchronizer = AccessSynchronizer(directory, executor, engine.journal)
        self._builder = BuildExecutor(executor, engine.build_models)
        self._sessions = SessionRegistry(settings.run.reconnect_seconds)
        wait_logger = WaitLogger(settings.run, limits)
        self._scheduler = RoundScheduler(
            engine, executor, self._builder, self._sessions, wait_logger, limits
        )
        self._supervisor = WorkerSupervisor(directory)
        engine.fit_step = self._builder.wrap_coroutine(self._supervisor.fit_step)
        self._pipeline = AnalysisPipeline(engine, executor, self._builder, self._supervisor)
        self._webhook = create_webhook(directory)
        self._authority = CertificateAuthority.load(directory.authority_file)
        self._issuer = CertificateIssuer(
            self._authority,
            settings.network.certificate_seconds,
            executor,
            engine.journal.notes.certificate_expiries,
        )
        defence_summary = engine.defence.format_summary()
        self._health_monitor = HealthMonitor(
            directory, executor, self._sessions, wait_logger, self._issuer, defence_summary
        )

    async def run(self) -> None:
        """Serves until the run is complete. Cancelling it loses no committed state."""
        async with AsyncExitStack() as stack:
            stack.callback(self._spare_files.delete_files)
            stack.push_async_callback(self._executor.close)
            stack.push_async_callback(self._access_synchronizer.publish_decisions)
            stack.push_async_callback(self._issuer.save_expiry_times)
            stack.push_async_callback(self._supervisor.stop)
            stack.push_async_callback(self._builder.close)
            scrapes = ScrapeTracker()
            dashboard_url = stack.enter_context(serve_http(self._directory, scrapes=scrapes))
            stack.enter_context(export_metrics(self._directory))
            if self._webhook:
                self._webhook.start()
                self._executor.event_listeners.append(self._webhook.on_event)
                stack.callback(self._webhook.stop)
            await self._executor.write(self._engine.reconcile_standings)
            await stack.enter_async_context(self._serve_grpc())
            self._log_start(dashboard_url)
            async with asyncio.TaskGroup() as task_group:
                background_tasks = [
                    task_group.create_task(self._pipeline.run()),
                    task_group.create_task(self._health_monitor.run()),
                    task_group.create_task(self._access_synchronizer.run()),
                ]
                await self._scheduler.run()
                finished_at = time.monotonic()
                await self._complete_run()
                if self._stay:
                    log("info", "run.staying", "still listening for late clients and the dashboard")
                    await asyncio.Future()
                await scrapes.wait_for_scrapes(finished_at)
                for task in background_tasks:
                    task.cancel()

    @asynccontextmanager
    async def _serve_grpc(self) -> AsyncIterator[None]:
        directory, executor, limits = self._directory, self._executor, self._limits
        network, engine, journal = directory.settings.network, self._engine, self._engine.journal
        create_server = partial(create_grpc_server, network, self._authority, limits)
        main_server = create_server(network.port, mutual_tls=True)
        enrolment_server = create_server(network.port + 1, mutual_tls=False)
        FederationService(
            directory,
            executor,
            limits,
            scheduler=self._scheduler,
            sessions=self._sessions,
            issuer=self._issuer,
            downloads=DownloadHandler(directory, executor, engine.tensor_store),
            uploads=UploadHandler(
                directory,
                executor,
                engine.admission,
                journal.rounds,
                UploadSpool(self._spare_files),
                limits,
            ),
            site_reports=SiteReportHandler(directory.settings, executor, journal),
        ).register_handlers(main_server)
        operator = OperatorService(directory, executor, journal, limits)
        enrolment = EnrolmentService(directory, executor, journal, self._issuer, limits)
        operator_pb2_grpc.add_OperatorServicer_to_server(operator, main_server)  # type: ignore[arg-type]
        enrolment_pb2_grpc.add_EnrolmentServicer_to_server(enrolment, enrolment_server)  # type: ignore[arg-type]
        servers = (main_server, enrolment_server)
        for server in servers:
            health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
            await server.start()
        try:
            yield
        finally:
            await asyncio.gather(*(server.stop(STOP_GRACE_SECONDS) for server in servers))
            await enrolment.close()

    def _log_start(self, dashboard_url: str) -> None:
        settings, defence = self._directory.settings, self._engine.defence
        network, round_number = settings.network, self._executor.snapshot.round.number
        resumption = f", resuming at round {round_number}" if round_number else ""
        address = format_endpoint(get_bind_address(network), network.port)
        log(
            "info",
            "run.started",
            f"{settings.run.model} for {settings.run.rounds} rounds{resumption}; "
            f"listening on {address} as {', '.join(network.hosts)}",
        )
        log("info", "defence.in_force", defence.format_summary())
        for limitation in defence.limitations:
            log("info", "defence.blind_spot", limitation)
        webhook_note = "; bans and alarms go to the webhook" if self._webhook else ""
        message = f"dashboard at {dashboard_url}, metrics at {dashboard_url}metrics{webhook_note}"
        log("info", "web.listening", message, url=dashboard_url)

    async def _complete_run(self) -> None:
        """Logs the result, and drains the clients unless an earlier process already did."""
        round_ = self._executor.snapshot.round
        await self._executor.read(partial(log_run_finished, self._directory, self._engine.journal))
        shutdown_round = self._engine.journal.notes.shutdown_round
        if await self._executor.read(shutdown_round.get) != round_.number:
            await self._scheduler.drain_clients()
            await self._executor.write_row(lambda: shutdown_round.set(round_.number))
        await self._log_site_evaluation()

    async def _log_site_evaluation(self) -> None:
        status = await self._executor.read(
            partial(get_run_status, self._directory, self._engine.journal)
        )
        if summary := status.site_evaluation:
            fields = summary.model_dump(exclude={"sites"})
            message = f"on the sites' held-out data, the model of {summary.format_summary()}"
            log("info", "sites.evaluated", message, **fields)


async def run_coordinator(
    directory: RunDirectory, *, stay: bool = False, limits: CoordinatorLimits = DEFAULT_LIMITS
) -> None:
    """Runs a `Coordinator` with these arguments, and raises the first error of any of its tasks.

    Raises `StorageError` if the state directory cannot be read or written.
    """
    coordinator = Coordinator(directory, stay=stay, limits=limits)
    try:
        await coordinator.run()
    except (ExceptionGroup, JournalError) as failure:
        error = failure.exceptions[0] if isinstance(failure, ExceptionGroup) else failure
        if isinstance(error, OSError):
            raise StorageError(
                f"cannot use {directory.state}: {error}. Nothing committed is lost: fix that, "
                "for example by freeing disk space, and run `serve` again."
            ) from None
        raise error from error.__cause__


async def serve(
    directory: RunDirectory, *, stay: bool = False, limits: CoordinatorLimits = DEFAULT_LIMITS
) -> None:
    """Runs `run_coordinator` with these arguments until it completes, or SIGINT or SIGTERM."""
    task = asyncio.create_task(run_coordinator(directory, stay=stay, limits=limits))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        log("info", "run.stopped", "stopped without data loss. `fedwarden serve` resumes the run.")
