"""Reports the state that is not in the journal: sessions, disk space and certificate expiry."""

import asyncio
import json
import os
import shutil
import time
from contextlib import suppress
from typing import NoReturn

from fedwarden_common.files import replace_atomically
from fedwarden_common.log import log
from fedwarden_server.alerts import Alert, check_certificate_expiry, check_disk_space
from fedwarden_server.runtime.certificates import CertificateIssuer
from fedwarden_server.runtime.sessions import SessionRegistry
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.runtime.wait_logger import WaitLogger
from fedwarden_server.storage.directory import RunDirectory

STATUS_INTERVAL_SECONDS = 0.25
CHECK_INTERVAL_SECONDS = 2
ALERT_REPEAT_SECONDS = 3600


class HealthMonitor:
    """Logs disk and certificate alerts, and keeps the live status file of `directory` current."""

    def __init__(
        self,
        directory: RunDirectory,
        executor: StateExecutor,
        sessions: SessionRegistry,
        wait_logger: WaitLogger,
        issuer: CertificateIssuer,
        defence_summary: str,
    ) -> None:
        self._directory, self._executor, self._sessions = directory, executor, sessions
        self._wait_logger, self._issuer = wait_logger, issuer
        self._defence_summary = defence_summary
        self._alerts: list[Alert] = []
        self._logged_at: dict[str, float] = {}
        self._written_status: dict[str, object] = {}
        self._model_bytes = directory.get_model_path(executor.snapshot.round.base).stat().st_size
        self._write_live_status()  # replaces the file of the previous coordinator process

    async def run(self) -> NoReturn:
        """Repeats the checks until it is cancelled."""
        while True:
            with suppress(OSError):  # the heartbeat, by which `status` detects a frozen process
                os.utime(self._directory.live_file)
            self._check_health()
            await self._issuer.save_expiry_times()
            for _ in range(round(CHECK_INTERVAL_SECONDS / STATUS_INTERVAL_SECONDS)):
                self._write_live_status()
                await asyncio.sleep(STATUS_INTERVAL_SECONDS)

    def _check_health(self) -> None:
        clients, issuer, now = self._executor.snapshot.clients, self._issuer, time.time()
        free_bytes = shutil.disk_usage(self._directory.state).free
        expiry_times = {
            name: expires_at
            for name, expires_at in issuer.expiry_times.items()
            if name in clients and clients[name].key_id
        }
        results = (
            check_disk_space(free_bytes, self._model_bytes, len(clients)),
            check_certificate_expiry(
                expiry_times, issuer.lifetime_seconds, issuer.authority_expires_at, now
            ),
        )
        self._alerts = [alert for alert in results if alert]
        for event, message in self._alerts:
            if now >= self._logged_at.get(event, 0) + ALERT_REPEAT_SECONDS:
                self._logged_at[event] = now
                log("warning", event, message)

    def _write_live_status(self) -> None:
        status: dict[str, object] = {
            "connected": sorted(self._sessions.by_client),
            "waiting": "" if self._executor.snapshot.finished else self._wait_logger.message,
            "concerns": [alert._asdict() for alert in (*self._wait_logger.alerts, *self._alerts)],
            "defence": self._defence_summary,
        }
        if status != self._written_status:
            with suppress(OSError):  # the next journal write reports a full disk
                # No fsync: this runs on the event loop, and the file need not survive a crash.
                with replace_atomically(self._directory.live_file, fsync=False) as temporary_path:
                    temporary_path.write_text(json.dumps(status))
                self._written_status = status
