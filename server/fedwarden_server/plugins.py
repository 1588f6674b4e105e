"""Loads a plug-in from a file or an entry point, validates its options and reports its faults."""

import inspect
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError

from fedwarden_common.errors import (
    ConfigurationError,
    FedwardenError,
    format_validation_error,
    validate_choice,
)
from fedwarden_common.settings import SettingsTable
from fedwarden_common.user_code import load_callable, parse_function_spec


class PluginError(FedwardenError):
    """A plug-in raised an exception or returned an invalid result."""


class PluginOptions(SettingsTable):
    """The schema of a plug-in's settings table: a pydantic model that rejects unknown keys."""


class Plugin:
    """Base class of the plug-in interfaces. `options` is an instance of the nested `Options`."""

    kind: ClassVar[str]  # for messages
    entry_point_group: ClassVar[str]
    Options: ClassVar[type[PluginOptions]] = PluginOptions

    def __init__(self, options: Any) -> None:
        self.options = options


def get_table_name(name: str) -> str:
    """Returns the key under `[plugins]` of the plug-in `name`: its class or entry point name."""
    return spec.function if (spec := parse_function_spec(name)) else name


def load_plugin_class(
    interface: type[Plugin], name: str, root: Path, builtin_names: Collection[str]
) -> type[Any]:
    """Returns the subclass of `interface` that `name` refers to.

    `name` is an entry point, or `file.py:Name` with a path relative to `root`. `builtin_names` are
    only suggested for a misspelled name. Raises `FedwardenError` if the class cannot be loaded.
    """
    found: object
    if spec := parse_function_spec(name):
        if not spec.function:
            raise ConfigurationError(f"Name the class of the {interface.kind}, as in {name}:Name.")
        found = load_callable(str(spec._replace(file=str(root / Path(spec.file).expanduser()))))
    else:
        installed = entry_points(group=interface.entry_point_group)
        validate_choice(interface.kind, name, [*builtin_names, *installed.names])
        entry_point, *others = installed.select(name=name)
        if others:
            raise ConfigurationError(
                f"both {entry_point.value} and {others[0].value} are installed as the "
                f"{interface.kind} {name!r}. Uninstall one of them."
            )
        with report_plugin_errors(f"the {interface.kind} {name} ({entry_point.value})"):
            found = entry_point.load()
    if not (isinstance(found, type) and issubclass(found, interface)):
        raise ConfigurationError(
            f"the {interface.kind} {name} must be a subclass of "
            f"fedwarden_server.{interface.__name__}."
        )
    if not (isinstance(found.Options, type) and issubclass(found.Options, PluginOptions)):
        raise ConfigurationError(
            f"`Options` of {name} must be a subclass of fedwarden_server.PluginOptions."
        )
    return found


def create_plugin[P: Plugin](
    plugin_class: type[P], name: str, values: Mapping[str, Any], *arguments: object
) -> P:
    """Returns `plugin_class(options, *arguments)`, with the options validated from `values`.

    Raises `ConfigurationError` for invalid `values`, or `PluginError` if the constructor raises.
    """
    description = f"the {plugin_class.kind} {name}"
    with report_plugin_errors(description, plugin_class):
        try:
            options = plugin_class.Options.model_validate(dict(values))
        except ValidationError as error:
            message = f"the settings of {description}: {format_validation_error(error)}"
            raise ConfigurationError(message) from None
        plugin = plugin_class(options, *arguments)
        plugin.options = options  # also if a constructor omits `super().__init__`
    return plugin


@contextmanager
def report_plugin_errors(description: str, plugin_class: type | None = None) -> Iterator[None]:
    """Converts an exception to a `PluginError` with `description` and the line in the plug-in."""
    try:
        yield
    except FedwardenError:
        raise
    except (Exception, SystemExit) as error:
        path = plugin_class and inspect.getsourcefile(plugin_class)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        location = f" at line {frames[-1].lineno} of {path}" if frames else ""
        raise PluginError(
            f"{description} failed{location}: {type(error).__name__}: {error}. Nothing is lost: "
            "fix it, or change fedwarden.toml, and run the command again."
        ) from error
