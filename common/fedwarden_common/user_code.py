"""Calls a user's `file.py:function`. The spec is always local; a peer never supplies it."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from fedwarden_common.errors import ConfigurationError, FedwardenError, suggest_choice


class FunctionSpec(NamedTuple):
    """A parsed `file.py:function`. `str` converts it back."""

    file: str
    function: str  # empty if the spec names only a file

    def __str__(self) -> str:
        return f"{self.file}:{self.function}" if self.function else self.file


def parse_function_spec(spec: str) -> FunctionSpec | None:
    """Splits `spec`, or returns None unless it has the form `file.py:function` or `file.py`."""
    if spec.endswith(".py"):
        return FunctionSpec(spec, "")
    file, _, function = spec.rpartition(":")
    return FunctionSpec(file, function) if file.endswith(".py") else None


def is_function_spec(spec: str) -> bool:
    """Returns whether `spec` has the form `file.py:function` or `file.py`."""
    return parse_function_spec(spec) is not None


def load_callable(
    spec: str, error_type: type[FedwardenError] = ConfigurationError
) -> Callable[..., object]:
    """Returns the function or class that `spec` names. A file runs once per process.

    Raises `error_type` if it does not exist or its file raises.
    """
    file, name = parse_function_spec(spec) or (spec, "")
    path = Path(file).expanduser().resolve()
    if not name:
        raise error_type(f"Name the function to call, as in {file}:build.")
    if not path.is_file():
        raise error_type(f"There is no file {path}. Check the path in {spec!r}.")
    with _translate_errors(spec, error_type):
        module = _import_file(path)
    functions: dict[str, Callable[..., object]] = {
        key: value for key, value in vars(module).items() if callable(value)
    }
    if name not in functions:
        raise error_type(f"{file} has no function {name!r}. {suggest_choice(name, functions)}")
    return functions[name]


def call_function(spec: str, error_type: type[FedwardenError] = ConfigurationError) -> object:
    """Calls `spec` without arguments. Raises `error_type` if it does not exist or raises."""
    function = load_callable(spec, error_type)
    with _translate_errors(spec, error_type):
        return function()


@contextmanager
def _translate_errors(spec: str, error_type: type[FedwardenError]) -> Iterator[None]:
    try:
        yield
    except FedwardenError:
        raise
    except (Exception, SystemExit) as error:
        path = Path((parse_function_spec(spec) or (spec,))[0]).expanduser().resolve()
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f" at line {line_numbers[-1]}" if line_numbers else ""
        raise error_type(f"{spec} failed{location}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    # The name is unique because two files may both be model.py, and one may be random.py.
    name = f"fedwarden_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # lets the file import sibling modules
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
