"""Host names and IP addresses."""

import re
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address

from fedwarden_common.errors import ConfigurationError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    """Returns `host` as an IP address, or None if it is not one."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def normalize_host(host: str) -> str:
    """Returns `host` in lower case, without brackets. Raises `ValueError` if it is malformed."""
    host = host.removeprefix("[").removesuffix("]").lower()
    host = host.removesuffix(".")  # certificates name hosts without the root's dot
    if parse_ip_address(host) is None and not re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,252}", host):
        raise ValueError(
            f"{host!r} is not a host name or an IP address. Leave out any scheme or port."
        )
    return host


def is_wildcard(host: str) -> bool:
    """Returns whether `host` is the unspecified address, which is valid only for binding."""
    if isinstance(address := parse_ip_address(host), IPv6Address):
        return address.is_unspecified
    try:
        return socket.inet_aton(host) == bytes(4)  # like a resolver, it parses "0" and "0x0"
    except OSError:
        return False


def reject_wildcard_hosts(hosts: Iterable[str], source: str) -> None:
    """Raises `ConfigurationError`, naming the option `source`, if `hosts` has a wildcard."""
    for host in filter(is_wildcard, hosts):
        raise ConfigurationError(
            f"{source}: {host} is an address to listen on, and clients cannot connect to it. "
            "Give the name or address at which they reach the coordinator, or localhost if they "
            "run on the same machine. The address to bind is the setting network.listen, and "
            "defaults to all addresses when a host is not local."
        )


def is_loopback(host: str) -> bool:
    """Returns whether `host` is localhost or a loopback address."""
    address = parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def format_endpoint(host: str, port: int) -> str:
    """Returns "host:port", with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
