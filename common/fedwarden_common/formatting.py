"""Formats lists, durations and suggested commands for messages."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

COORDINATOR_CONFIG_FILE = "coordinator.json"  # marks the directory of a client or a remote operator

# A command for another directory or machine names its own -d. The lab's -d is for its output,
# and `predict` has none.
_SUGGESTED_COMMAND = re.compile(
    r"`fedwarden (?!bench|demo|paper|predict|simulate)([a-z]+)(?=[ `])(?![^`]* -d )"
)
_COORDINATOR_COMMANDS = ("serve", "backup", "restore")


def add_directory_option(message: str, directory: Path) -> str:
    """Adds `-d` to each command in `message` that would not find `directory` without it."""

    def add_directory(match: re.Match[str]) -> str:
        is_remote = (directory / COORDINATOR_CONFIG_FILE).exists() and not (
            directory / "fedwarden.toml"
        ).exists()
        if is_remote and match[1] in _COORDINATOR_COMMANDS:
            return f"{match[0]} -d RUN_DIR"
        if directory == Path(os.environ.get("FEDWARDEN_DIR", "")):
            return match[0]
        return f"{match[0]} -d {shlex.quote(str(directory))}"

    return _SUGGESTED_COMMAND.sub(add_directory, message)


def format_list(names: Sequence[str], max_count: int = 8) -> str:
    """Joins the first `max_count` of `names` with commas, and counts the remainder."""
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def format_duration(seconds: float) -> str:
    """Formats `seconds` in the largest unit that gives a value of at least 2."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return (
                f"{round(seconds / unit_seconds, 1 if seconds < 10 * unit_seconds else 0):g} {unit}"
            )
    return f"{round(seconds, 2):g} s"


def format_ranges(numbers: Sequence[int]) -> list[str]:
    """Merges consecutive `numbers`: [3, 4, 5, 9] becomes ["3-5", "9"]."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
