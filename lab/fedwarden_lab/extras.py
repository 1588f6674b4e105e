"""Checks for optional dependencies before the work that needs them starts."""

from importlib.util import find_spec

from fedwarden_common.errors import ConfigurationError

INSTALL_COMMANDS = {
    "lab": "pip install 'fedwarden[lab]'",
    # Flower pins older releases of Fedwarden's dependencies, which its aggregators do not use.
    "peers": "pip install 'fedwarden[peers]' && pip install --no-deps flwr==1.42.0",
}


def require_package(package: str, extra: str) -> None:
    """Raise `ConfigurationError`, with the command that installs `extra`, if `package` is
    missing."""
    if find_spec(package) is None:
        raise ConfigurationError(
            f"This needs {package}. Install it with: {INSTALL_COMMANDS[extra]}"
        )
