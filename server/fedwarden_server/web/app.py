"""The HTTP routes. Handlers run on worker threads and read the journal, never the engine."""

import asyncio
import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fedwarden_common.errors import FedwardenError, format_validation_error
from fedwarden_common.log import log
from fedwarden_server.queries.dispatch import Query, execute_query
from fedwarden_server.settings.web import WebSettings
from fedwarden_server.storage.database import JournalError
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.web.access import get_rejection_reason
from fedwarden_server.web.rendering import render_dashboard
from fedwarden_server.web.scrapes import PROMETHEUS_HEADER, ScrapeTracker

_API_TOPICS = ("status", "course", "grid", "closeup")
# A browser opens at most 6 connections to a host, and its tabs need one for their polls.
MAX_LONG_POLLS = 5
_STOP_CHECK_INTERVAL_SECONDS = 0.1
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def create_app(
    directory: RunDirectory, stop_event: threading.Event, scrapes: ScrapeTracker
) -> Starlette:
    """Returns the read-only ASGI application for the run in `directory`.

    `/api/final` is a long poll, which returns the data of a report once `stop_event` is set.
    Requests from Prometheus are recorded in `scrapes`.
    """
    long_poll_slots = asyncio.Semaphore(MAX_LONG_POLLS)
    read_lock = threading.Lock()  # however many users there are, they share one thread's CPU time

    @contextmanager
    def open_journal() -> Iterator[Journal]:
        with read_lock, closing(directory.open_journal()) as journal:
            yield journal

    def get_dashboard(_: Request) -> Response:
        page = render_dashboard()
        return _create_response(page.html, "text/html", page.security_policy)

    def get_health(_: Request) -> Response:
        with closing(directory.open_journal()) as journal:
            journal.get_latest_round()
        return _create_response("ok\n", "text/plain")

    def get_metrics(request: Request) -> Response:
        from fedwarden_server.web import metrics  # prometheus_client is slow to import

        started_at = time.monotonic()
        with open_journal() as journal:
            body = metrics.render_metrics(directory, journal)
        if request.client and PROMETHEUS_HEADER in request.headers:
            scrapes.record_scrape(request.client.host, started_at)
        return _create_response(body, metrics.CONTENT_TYPE)

    def get_query_result(topic: str, request: Request) -> Response:
        if stop_event.is_set() and topic != "report":  # no poll may supersede the final state
            return _create_error_response(HTTPStatus.SERVICE_UNAVAILABLE, "shutting down")
        parameters = {name: value for name, value in request.query_params.items() if value}
        try:
            query = Query.model_validate(parameters | {"topic": topic})
        except ValidationError as error:
            return _create_error_response(HTTPStatus.BAD_REQUEST, format_validation_error(error))
        with open_journal() as journal:
            result = execute_query(directory, journal, query)
        return _create_response(json.dumps(result, separators=(",", ":")), "application/json")

    async def get_final_report(request: Request) -> Response:
        if not long_poll_slots.locked():
            async with long_poll_slots:
                while not (stop_event.is_set() or await request.is_disconnected()):
                    await asyncio.sleep(_STOP_CHECK_INTERVAL_SECONDS)
        if not stop_event.is_set():
            return Response(status_code=HTTPStatus.NO_CONTENT, headers=_build_headers())
        return await asyncio.to_thread(get_query_result, "report", request)

    app = Starlette(
        routes=[
            Route("/", get_dashboard),
            Route("/healthz", get_health),
            Route("/metrics", get_metrics),
            Route("/api/final", get_final_report),
            *(Route(f"/api/{topic}", partial(get_query_result, topic)) for topic in _API_TOPICS),
        ],
        middleware=[Middleware(_AccessMiddleware, directory.settings.web)],
        exception_handlers={
            HTTPStatus.NOT_FOUND: _handle_unknown_path,
            FedwardenError: _handle_journal_error,
            JournalError: _handle_journal_error,
            Exception: _handle_unexpected_error,
        },
    )
    app.router.redirect_slashes = False
    return app


class _AccessMiddleware:
    """Rejects methods other than GET and HEAD, and requests that the access rules forbid."""

    def __init__(self, app: ASGIApp, settings: WebSettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._get_rejection(Request(scope)) or self._app
        await handler(scope, receive, send)

    def _get_rejection(self, request: Request) -> Response | None:
        if request.method not in ("GET", "HEAD"):
            return _create_error_response(HTTPStatus.NOT_IMPLEMENTED, "use GET or HEAD")
        # Not `request.url.path`, which the Host header takes part in.
        path, source = request.scope["path"], request.scope["client"][0]
        if path == "/healthz":
            return None
        reason = get_rejection_reason(self._settings, source, path, request.headers)
        return _create_error_response(HTTPStatus.FORBIDDEN, reason) if reason else None


def _handle_unknown_path(_request: Request, _error: Exception) -> Response:
    return _create_error_response(HTTPStatus.NOT_FOUND, "there is only /, /metrics and /healthz")


def _handle_journal_error(_request: Request, _error: Exception) -> Response:
    return _create_error_response(HTTPStatus.SERVICE_UNAVAILABLE, "cannot read the run's journal")


def _handle_unexpected_error(_request: Request, error: Exception) -> Response:
    log("error", "web.failed", f"cannot handle an HTTP request: {error!r}")
    return _create_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, "see the coordinator's log")


def _create_error_response(status: HTTPStatus, message: str) -> Response:
    return PlainTextResponse(message, status, _build_headers())


def _create_response(
    body: str | bytes, content_type: str, security_policy: str | None = None
) -> Response:
    return Response(body, headers=_build_headers(security_policy), media_type=content_type)


def _build_headers(security_policy: str | None = None) -> dict[str, str]:
    policy = security_policy or "default-src 'none'"
    return _SECURITY_HEADERS | {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"}
