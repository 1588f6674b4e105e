"""Reads `fedwarden.toml`, and writes it with a comment on every setting."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from fedwarden_common.errors import ConfigurationError, format_validation_error
from fedwarden_common.files import write_private_file
from fedwarden_common.settings import SettingsTable
from fedwarden_server.settings.schema import Settings

# Functions import tomlkit when they write, because it is slow to import and to parse with.
if TYPE_CHECKING:
    from tomlkit import TOMLDocument
    from tomlkit.items import Table


def parse_settings(values: Mapping[str, Any], source: str) -> Settings:
    """Validates `values`. Raises `ConfigurationError`, naming `source` and every invalid key."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise ConfigurationError(f"{source}: {format_validation_error(error)}") from None


def read_settings(path: Path) -> Settings:
    """Reads the file at `path`. Raises `ConfigurationError` if its content is invalid."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8. Save it again in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}.") from None
    return parse_settings(values, str(path))


def format_settings(settings: Settings) -> str:
    """Returns `settings` as TOML. An unset key appears as a comment with an example value."""
    import tomlkit

    document = tomlkit.document()
    document.add(tomlkit.comment("Fedwarden's settings. `serve` reads them when it starts."))
    _add_fields(document, settings)
    return tomlkit.dumps(document)


def _add_fields(container: TOMLDocument | Table, settings: SettingsTable) -> None:
    import tomlkit

    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, SettingsTable):
            table = tomlkit.table()
            _add_fields(table, value)
            container.add(name, table)
            continue
        if isinstance(value, dict) and isinstance(settings, Settings):
            table = tomlkit.table(is_super_table=False)
            table.add(tomlkit.comment(field.description or ""))
            table.update(value)
            container.add(name, table)
            continue
        container.add(tomlkit.comment(field.description or ""))
        if isinstance(value, dict):
            inline_table = tomlkit.inline_table()
            inline_table.update(value)
            container.add(name, inline_table)
        elif value is None and field.examples:
            container.add(tomlkit.comment(tomlkit.dumps({name: field.examples[0]}).strip()))
        else:
            container.add(name, value)


def set_rounds(path: Path, rounds: int) -> None:
    """Sets `run.rounds` in the file at `path`, and keeps its comments and formatting.

    Raises `ConfigurationError`, with the file unchanged, if its content is invalid.
    """
    import tomlkit

    read_settings(path)
    if rounds < 1:
        raise ConfigurationError(f"rounds is {rounds}, and must be at least 1.")
    document: Any = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    document["run"]["rounds"] = rounds
    write_private_file(path, tomlkit.dumps(document).encode())


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses TABLE.KEY=VALUE strings into values by TABLE.KEY. A non-TOML value is a string.

    Raises `ConfigurationError` for a string without "=".
    """
    overrides = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise ConfigurationError(f"{assignment!r} is not of the form run.deadline_seconds=60.")
        try:
            overrides[name.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[name.strip()] = text
    return overrides


def apply_overrides(
    tables: Mapping[str, Mapping[str, Any]], overrides: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Returns a copy of `tables` with `overrides`, keyed by TABLE.KEY or plugins.NAME.KEY.

    Raises `ConfigurationError` for a key without a table.
    """
    merged = {table: dict(values) for table, values in tables.items()}
    for name, value in overrides.items():
        table, _, key = name.partition(".")
        if not key:
            raise ConfigurationError(f"Name the table of the setting {name!r}, as in defence.lag.")
        values = merged.setdefault(table, {})
        if table == "plugins" and "." in key:
            plugin_name, _, key = key.rpartition(".")
            values[plugin_name] = {**values.get(plugin_name, {}), key: value}
        else:
            values[key] = value
    return merged
