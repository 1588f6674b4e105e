"""Access control for the dashboard and the metrics, whose scores would guide an attacker."""

from collections.abc import Mapping
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from fedwarden_common.addresses import parse_ip_address
from fedwarden_server.settings.web import WebSettings


def get_rejection_reason(
    settings: WebSettings, source: str, path: str, headers: Mapping[str, str]
) -> str | None:
    """Returns why a request for `path` from the IP address `source` is forbidden, or None.

    `headers` must accept the header names in their canonical case.
    """
    address = ip_address(source)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if not address.is_loopback and not any(address in ip_network(n) for n in settings.allow):
        return f"{address} may not read this. To let it, add it to web.allow in fedwarden.toml."

    # A web page can resolve a name of its own to this machine, and so become same-origin (DNS
    # rebinding). It cannot do that with an IP address.
    host = headers.get("Host", "")
    name = _parse_host_name(host)
    if not parse_ip_address(name) and name not in ("localhost", settings.listen, *settings.hosts):
        return "this server does not answer to that name. Add it to web.hosts in fedwarden.toml."

    # A cross-site link may open the page, which holds no data. All else must be same-origin.
    is_navigation = path == "/" and headers.get("Sec-Fetch-Dest") == "document"
    is_same_site = headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    is_same_origin = headers.get("Origin") in (None, f"http://{host}", f"https://{host}")
    if not (is_same_origin and (is_same_site or is_navigation)):
        return "another web page may not read this."
    return None


def _parse_host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
