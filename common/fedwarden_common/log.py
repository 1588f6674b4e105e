"""Structured logging: events with stable names, as text or JSON Lines."""

import json
import logging
import os
import sys
from collections.abc import Container
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.formatting import add_directory_option

_logger = logging.getLogger("fedwarden")
_LEVEL_COLORS = {"debug": "bright_black", "info": "green", "warning": "yellow", "error": "red"}


class LogFormat(StrEnum):
    """The values of `--log`."""

    TEXT = "text"
    JSON = "json"


LogFormatOption = Annotated[
    LogFormat, typer.Option("--log", envvar="FEDWARDEN_LOG", help="json writes JSON Lines.")
]
VerboseOption = Annotated[bool, typer.Option("-v", "--verbose", help="Also log each step.")]


def escape_control_characters(text: str) -> str:
    """Escapes the unprintable characters in `text`, which prevents log injection."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def log(level: str, event: str, message: str, /, **fields: object) -> None:
    """Logs `message` at `level`, with the stable name `event` and structured `fields`.

    It uses the standard logger "fedwarden", so the embedding program controls the output.
    """
    level_number = logging.getLevelNamesMapping()[level.upper()]
    _logger.log(
        level_number,
        "%s",
        escape_control_characters(message),
        extra={"event": event, "fields": fields},
    )


def format_line(time: float, level: str, event: str, message: str, *, color: bool) -> str:
    """Returns one line of the text log for the Unix `time`, with ANSI styles if `color`."""
    timestamp = datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M:%S")
    level_column, event_column = f"{level:<7}", f"{event:<20}"
    message = escape_control_characters(message)
    if color:
        timestamp, event_column = (
            typer.style(timestamp, dim=True),
            typer.style(event_column, dim=True),
        )
        level_column = typer.style(level_column, fg=_LEVEL_COLORS.get(level, "red"))
        if level not in ("debug", "info"):
            message = typer.style(message, bold=True)
    return f"{timestamp} {level_column} {event_column} {message}"


def format_message(message: str, fields: Container[str], directory: Path | None) -> str:
    """Returns `message` with `-d directory` in its commands, unless it quotes a "reason" field."""
    return (
        message
        if directory is None or "reason" in fields
        else add_directory_option(message, directory)
    )


def supports_color(stream: object) -> bool:
    """Returns whether `stream` is a terminal and $NO_COLOR is unset."""
    return bool(getattr(stream, "isatty", bool)()) and not os.environ.get("NO_COLOR")


class _BaseFormatter(logging.Formatter):
    def __init__(self, directory: Path | None) -> None:
        super().__init__()
        self._directory = directory

    def get_message(self, record: logging.LogRecord) -> str:
        return format_message(record.getMessage(), vars(record).get("fields", ()), self._directory)


class _TextFormatter(_BaseFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return format_line(
            record.created,
            record.levelname.lower(),
            vars(record).get("event", "notice"),
            self.get_message(record),
            color=supports_color(sys.stderr),
        )


class _JsonLinesFormatter(_BaseFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname.lower(),
                "event": vars(record).get("event", "notice"),
                "message": self.get_message(record),
                **{k: v for k, v in vars(record).get("fields", {}).items() if v is not None},
            }
        )


def configure_logging(
    log_format: LogFormat = LogFormat.TEXT, *, verbose: bool = False, directory: Path | None = None
) -> None:
    """Logs to stderr in `log_format`, with debug events if `verbose`.

    Commands that a message suggests get `-d directory`.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        _JsonLinesFormatter(directory)
        if log_format is LogFormat.JSON
        else _TextFormatter(directory)
    )
    for logger in (_logger, logging.getLogger("fedwarden_common")):
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
