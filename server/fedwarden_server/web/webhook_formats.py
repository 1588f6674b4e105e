"""The request for an event, in the documented format of each chat service."""

import html
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from fedwarden_common.log import escape_control_characters
from fedwarden_server.settings.web import WebhookFormat
from fedwarden_server.storage.rows import EventRow

_FORMATS_BY_DOMAIN: dict[str, WebhookFormat] = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "api.powerplatform.com": "teams",
    "logic.azure.com": "teams",
    "webhook.office.com": "teams",
}
# Discord's limit is 2,000 characters. Escaping, or counting in UTF-16, at most doubles a text.
MAX_CHAT_TEXT_LENGTH = 1000
_DISCORD_SUPPRESS_EMBEDS = 1 << 2


class WebhookRequest(NamedTuple):
    """A POST of the JSON `body` to `url`."""

    url: str
    body: dict[str, object]
    user_agent: str = "fedwarden"


def detect_format(url: str) -> WebhookFormat:
    """Returns the format of the service whose domain `url` has, or "json"."""
    host = f".{urlsplit(url).hostname}"
    matches = (name for domain, name in _FORMATS_BY_DOMAIN.items() if host.endswith(f".{domain}"))
    return next(matches, "json")


def build_request(url: str, format_name: WebhookFormat, event: EventRow) -> WebhookRequest:
    """Returns the request that posts `event` to `url`. No service parses its text as markup."""
    chat_text = text = f"Fedwarden: {escape_control_characters(event.message)}"
    if len(text) > MAX_CHAT_TEXT_LENGTH:
        chat_text = text[: MAX_CHAT_TEXT_LENGTH - 1] + "…"
    match detect_format(url) if format_name == "auto" else format_name:
        case "slack":
            options = dict.fromkeys(("mrkdwn", "unfurl_links", "unfurl_media"), False)
            return WebhookRequest(url, {"text": html.escape(chat_text, quote=False), **options})
        case "discord":
            return _build_discord_request(url, chat_text)
        case "teams":
            # A custom workflow at the same kind of URL may read the event's own fields.
            body = _build_event_body(event, chat_text) | _build_teams_message(chat_text)
            return WebhookRequest(url, body)
        case _:
            return WebhookRequest(url, _build_event_body(event, text))


def _build_event_body(event: EventRow, text: str) -> dict[str, object]:
    return {
        # Slack-compatible services display `text`, and would parse "<" as markup.
        "text": html.escape(text, quote=False),
        "event": event.name,
        **event.model_dump(include={"id", "time", "round", "client"}),
        **event.fields,
    }


def _build_discord_request(url: str, text: str) -> WebhookRequest:
    parts = urlsplit(url)
    # Without `wait`, Discord reports success for a message that it did not save.
    query = urlencode(dict(parse_qsl(parts.query)) | {"wait": "true"})
    path = parts.path.removesuffix("/slack")  # that endpoint cannot disable mentions
    body = {
        "content": re.sub(r"[\\*_~`|\[\]<>]", r"\\\g<0>", text),
        "allowed_mentions": {"parse": []},
        "flags": _DISCORD_SUPPRESS_EMBEDS,
    }
    url = parts._replace(path=path, query=query).geturl()
    return WebhookRequest(url, body, "DiscordBot (fedwarden, 1)")  # the form that Discord requires


def _build_teams_message(text: str) -> dict[str, object]:
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        # A TextBlock would render Markdown.
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}],
    }
    content_type = "application/vnd.microsoft.card.adaptive"
    return {
        "type": "message",
        "attachments": [{"contentType": content_type, "contentUrl": None, "content": card}],
    }
