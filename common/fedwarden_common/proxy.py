"""Selects the HTTP proxy for a host. gRPC channels and the TLS probe both use this selection."""

import os
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_network
from urllib.parse import unquote, urlsplit

from fedwarden_common.addresses import format_endpoint, is_loopback, parse_ip_address

# The variables that gRPC documents, in its order of precedence.
PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
BYPASS_VARIABLES = ("no_grpc_proxy", "no_proxy")
_DEFAULT_PROXY_PORT = 443  # gRPC's default for any target


@dataclass(frozen=True)
class HttpProxy:
    """A proxy for CONNECT requests, from the environment variable `variable`."""

    variable: str
    host: str
    port: int
    headers: dict[str, str] = field(repr=False)  # its credentials, if any

    def __str__(self) -> str:
        return f"the proxy {format_endpoint(self.host, self.port)} of ${self.variable}"


def find_proxy(host: str) -> HttpProxy | None:
    """Returns the proxy for connections to `host`, or None for a direct connection.

    As in gRPC, a value that is not an http:// URL selects no proxy.
    """
    variable = _find_variable(PROXY_VARIABLES)
    if variable is None or is_loopback(host) or _is_bypassed(host):
        return None
    try:
        url = urlsplit(os.environ[variable])
        port = url.port or _DEFAULT_PROXY_PORT
    except ValueError:
        return None
    if url.scheme != "http" or not url.hostname:
        return None
    headers = {}
    if user_info := unquote(url.netloc.rpartition("@")[0]):
        headers["Proxy-Authorization"] = f"Basic {b64encode(user_info.encode()).decode()}"
    return HttpProxy(variable, url.hostname, port, headers)


def format_bypass_advice(host: str) -> str:
    """Returns the instruction for connecting to `host` without the proxy."""
    variable = _find_variable(BYPASS_VARIABLES) or BYPASS_VARIABLES[-1]
    return f"To connect directly, add {host} to ${variable}."


def format_proxy_advice(host: str) -> str:
    """Returns advice, with a leading space, if a proxy variable is set but unusable for `host`."""
    names = [name for name in os.environ if name.lower() in PROXY_VARIABLES and os.environ[name]]
    if not names or is_loopback(host) or _is_bypassed(host):
        return ""
    return (
        f" ${min(names)} is not used. If the connection needs a proxy, set "
        "grpc_proxy=http://HOST:PORT, with the name in lower case."
    )


def _find_variable(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in os.environ), None)


def _is_bypassed(host: str) -> bool:
    # gRPC applies the list again, so this must match every host that gRPC matches.
    variable, address = _find_variable(BYPASS_VARIABLES), parse_ip_address(host)
    for entry in filter(None, os.environ[variable].lower().split(",") if variable else ()):
        if entry.strip() == "*" or host.endswith(entry.strip()):
            return True
        with suppress(ValueError):
            if address and address in ip_network(entry.strip(), strict=False):
                return True
    return False
