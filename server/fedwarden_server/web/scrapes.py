"""Delays the exit of a finished run until Prometheus has scraped that state.

Otherwise no alert rule can tell a finished run from a crash in its last round.
"""

import asyncio
import time
from typing import NamedTuple

from fedwarden_common.log import log

PROMETHEUS_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"  # identifies a periodic scraper
DEFAULT_INTERVAL_SECONDS = 60  # Prometheus's default, assumed until a second scrape
MAX_INTERVAL_SECONDS = 300  # after which Prometheus treats a series as stale
MARGIN_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.1


class _Scrape(NamedTuple):
    started_at: float
    interval: float


class ScrapeTracker:
    """The latest scrape by each Prometheus server. One thread may record while another waits."""

    def __init__(self) -> None:
        self._scrapes: dict[str, _Scrape] = {}

    def record_scrape(self, address: str, started_at: float) -> None:
        """Records a scrape from `address` that read the journal after monotonic `started_at`."""
        scrapes = {
            other: scrape
            for other, scrape in self._scrapes.items()
            if started_at - scrape.started_at <= MAX_INTERVAL_SECONDS
        }
        previous = scrapes.get(address)
        interval = started_at - previous.started_at if previous else DEFAULT_INTERVAL_SECONDS
        self._scrapes = scrapes | {address: _Scrape(started_at, interval)}

    async def wait_for_scrapes(self, since: float) -> None:
        """Returns when every server has scraped after the monotonic time `since`, or is overdue."""
        if self._is_scrape_due(since):
            log("info", "run.staying", "waiting for Prometheus to scrape the final state")
        while self._is_scrape_due(since):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _is_scrape_due(self, since: float) -> bool:
        now = time.monotonic()
        return any(
            started_at < since and now < started_at + interval + MARGIN_SECONDS
            for started_at, interval in self._scrapes.values()
        )
