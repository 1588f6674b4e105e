"""The `[web]` table of `fedwarden.toml`."""

from ipaddress import ip_network
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from fedwarden_common.addresses import normalize_host
from fedwarden_common.settings import SettingsTable

WEBHOOK_VARIABLE = "FEDWARDEN_WEBHOOK"

type WebhookFormat = Literal["auto", "json", "slack", "teams", "discord"]


def validate_webhook_url(url: str) -> str:
    """Returns `url`, or raises a `ValueError` that quotes none of it, because it may be secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not (url.isascii() and url.isprintable()) or " " in url:
        raise ValueError("the webhook must be an http:// or https:// URL in ASCII, with no spaces.")
    return url


def _normalize_network(text: str) -> str:
    return str(ip_network(text, strict=False))


class WebSettings(SettingsTable):
    """Access to the dashboard and the metrics, and the webhook's URL."""

    listen: Annotated[str, AfterValidator(normalize_host)] = "127.0.0.1"
    """The address or name that the dashboard and the metrics bind."""
    allow: tuple[Annotated[str, AfterValidator(_normalize_network)], ...] = ()
    """Who may read them besides this machine, as in "10.0.5.0/24". Never a client's address."""
    hosts: tuple[Annotated[str, AfterValidator(normalize_host)], ...] = ()
    """Accepted Host header names, besides localhost, `listen` and any IP address."""
    webhook: Annotated[str, AfterValidator(validate_webhook_url)] | None = Field(
        None, repr=False, examples=["https://chat.example.org/hooks/SECRET"]
    )
    """Each ban, unban and alarm is posted here. $FEDWARDEN_WEBHOOK overrides it."""
    webhook_format: WebhookFormat = "auto"
    """json, slack, teams or discord. auto selects by the URL's domain, and otherwise json."""
