"""Parses durations on the command line."""

import re

import typer

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Returns the seconds in `text`, such as 30m. Raises `typer.BadParameter` unless positive."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]?)", str(text).strip().lower())
    if not match or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a duration such as 90s, 30m, 12h or 7d.")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
