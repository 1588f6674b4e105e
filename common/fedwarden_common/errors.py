"""The errors that commands print without a traceback."""

from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

RESTORE_ADVICE = "Restore it from a backup with `fedwarden restore FILE`"


class FedwardenError(Exception):
    """Base class of the errors that a user can fix. The message names the cause and the fix."""


class ConfigurationError(FedwardenError):
    """A setting, option or argument is invalid, or the installation lacks a component."""


class DataError(FedwardenError):
    """A dataset cannot be read, or does not satisfy the run's data contract."""


class ModelError(FedwardenError):
    """A model cannot be built or federated, or does not match the run's model or data."""


class AuthenticationError(FedwardenError):
    """A key, certificate or token is missing, invalid, expired, revoked or not authorized."""


class CoordinatorUnreachableError(FedwardenError):
    """The coordinator did not respond before the timeout. A later attempt may succeed."""


class StorageError(FedwardenError):
    """A stored file is missing, corrupted or locked, or the disk cannot be written."""


class RunStateError(FedwardenError):
    """The request is valid, but the current state of the run does not allow it."""


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the closest match to `name`, or else lists `choices`."""
    sorted_choices = sorted(choices)
    if matches := get_close_matches(name, sorted_choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(sorted_choices[:30]) or '(none)'}."


def validate_choice(kind: str, name: str, choices: Collection[str]) -> str:
    """Returns `name`, or raises `ConfigurationError` about that `kind` if it is not a choice."""
    if name not in choices:
        raise ConfigurationError(f"there is no {kind} {name!r}. {suggest_choice(name, choices)}")
    return name


def _format_dotted_location(location: Sequence[int | str]) -> str:
    return ".".join(map(str, location))


def format_validation_error(
    error: ValidationError,
    format_location: Callable[[Sequence[int | str]], str] = _format_dotted_location,
) -> str:
    """Returns "location: message" for each problem in `error`, joined by semicolons.

    `format_location` converts the path of a field to the name that the user knows it by.
    """
    return "; ".join(
        (f"{format_location(problem['loc'])}: " if problem["loc"] else "")
        + problem["msg"].removeprefix("Value error, ")
        for problem in error.errors()
    )
