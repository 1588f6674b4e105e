"""Posts each ban, unban and alarm to a URL, in order and at least once.

A thread follows the journal and stores the id of the last delivered event in a file. No round waits
for it. Events that could not be sent, or were recorded while `serve` was stopped, are sent later.
"""

import json
import logging
import os
import threading
import time
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from fedwarden_common.errors import ConfigurationError
from fedwarden_common.files import write_private_file
from fedwarden_common.log import log
from fedwarden_server.alerts import ALERT_EVENTS
from fedwarden_server.settings.web import WEBHOOK_VARIABLE, validate_webhook_url
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import BAN_EVENTS, EventRow
from fedwarden_server.web.webhook_formats import build_request

POSTED_EVENTS = (*BAN_EVENTS, "defence.alarm", *ALERT_EVENTS)
REQUEST_TIMEOUT_SECONDS = 10
MAX_RETRY_DELAY_SECONDS = 300
MAX_RETRY_AFTER_SECONDS = 86400
DRAIN_TIMEOUT_SECONDS = 2  # how long `serve` waits at exit for a request in progress
_PERMANENT_STATUS_CODES = (400, 413, 422)  # the same body would be rejected again


class _Failure(NamedTuple):
    cause: str  # without any part of the URL
    retry_after_seconds: float = 0


def create_webhook(directory: RunDirectory) -> Webhook | None:
    """Returns the webhook that the environment or the settings name, not yet started, or None.

    Raises `ConfigurationError` if the URL in the environment is invalid.
    """
    try:
        url = os.environ.get(WEBHOOK_VARIABLE, "").strip() or directory.settings.web.webhook
        return Webhook(directory, validate_webhook_url(url)) if url else None
    except ValueError as error:
        raise ConfigurationError(f"${WEBHOOK_VARIABLE}: {error}") from None


class Webhook:
    """Delivers the `POSTED_EVENTS` of the run in `directory` to `url`, which is never logged."""

    def __init__(self, directory: RunDirectory, url: str) -> None:
        self._directory, self._url = directory, url
        self._cursor_file = directory.state / "webhook.place"
        self._change_event, self._is_stopping = threading.Event(), False
        self._stopped_event = threading.Event()
        self._thread = threading.Thread(target=self._deliver_events, name="webhook", daemon=True)

    def start(self) -> None:
        """Starts delivery after the stored cursor. A new webhook receives no past events."""
        try:
            self._cursor = int(self._cursor_file.read_text())
        except FileNotFoundError, ValueError:
            with closing(self._directory.open_journal()) as journal:
                self._save_cursor(journal.events.get_last_id())
        self._thread.start()

    def on_event(self, event: EventRow) -> None:
        """Wakes the delivery thread if the committed `event` is to be posted."""
        if event.name in POSTED_EVENTS:
            self._change_event.set()

    def stop(self) -> None:
        """Makes a last delivery attempt, and waits for it for at most `DRAIN_TIMEOUT_SECONDS`."""
        self._is_stopping = True
        self._change_event.set()
        self._thread.join(DRAIN_TIMEOUT_SECONDS)
        self._stopped_event.set()

    def _save_cursor(self, event_id: int) -> None:
        self._cursor = event_id
        with suppress(OSError):  # at worst, the event is sent again after a restart
            write_private_file(self._cursor_file, str(event_id).encode())

    def _deliver_events(self) -> None:
        delay: float | None = None
        with closing(self._directory.open_journal()) as journal:
            while True:
                self._change_event.clear()
                is_last_attempt = self._is_stopping
                event = journal.events.find_next(self._cursor, POSTED_EVENTS)
                failure = self._post_event(event) if event else None
                if event and not failure:
                    self._save_cursor(event.id or 0)
                    delay = None
                    continue
                if failure and delay is None:
                    message = f"the webhook {failure.cause}. Its events are kept and sent again."
                    log("warning", "webhook.failed", message)
                delay = min(2 * (delay or 0.5), MAX_RETRY_DELAY_SECONDS) if failure else None
                if failure and failure.retry_after_seconds:
                    # Neither a new event nor the last attempt may shorten the service's delay.
                    if self._stopped_event.wait(failure.retry_after_seconds):
                        return
                elif is_last_attempt:
                    return
                else:
                    self._change_event.wait(delay)

    def _post_event(self, event: EventRow) -> _Failure | None:
        """Returns why `event` must be retried, or None."""
        # Imported here so that `serve` starts without them.
        import ssl

        import httpx

        logging.getLogger("httpx").setLevel(logging.WARNING)  # at INFO it logs the URL
        request = build_request(self._url, self._directory.settings.web.webhook_format, event)
        try:
            with httpx.stream(  # streaming leaves the response body unread
                "POST",
                request.url,
                content=json.dumps(request.body).encode(),
                headers={"Content-Type": "application/json", "User-Agent": request.user_agent},
                timeout=REQUEST_TIMEOUT_SECONDS,
                follow_redirects=False,  # a redirect would turn the POST into a GET, and succeed
                verify=ssl.create_default_context(),  # the system's CAs include private ones
            ) as response:
                status_code, retry_after = response.status_code, response.headers.get("Retry-After")
        # httpx raises ImportError for a SOCKS proxy in the environment.
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
            return _Failure(f"cannot be reached ({type(error).__name__})")
        if status_code in _PERMANENT_STATUS_CODES:
            message = f"the webhook rejected event {event.id} with status {status_code}"
            advice = "Check that web.webhook_format names the receiver's format."
            log("warning", "webhook.failed", f"{message}, so it is not sent again. {advice}")
        elif not httpx.codes.is_success(status_code):
            delay = parse_retry_after(retry_after or "", time.time())
            return _Failure(f"responded with status {status_code}", delay)
        return None


def parse_retry_after(value: str, now: float) -> float:
    """Returns the delay of the Retry-After header `value` at the Unix time `now`; 0 if invalid."""
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - now
        except ValueError, OverflowError:
            return 0
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0
