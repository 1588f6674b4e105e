"""The request bodies, against the formats and limits that each service documents."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwarden_server.storage.rows import EventRow
from fedwarden_server.web.webhook_formats import build_request, detect_format

MARKUP = "a_b is banned: @everyone <!channel> [x](https://a.test) **&**"


def build_ban_request(url, message, format_name="auto"):
    event = EventRow(id=7, time=1, level="warning", name="client.banned", message=message)
    return build_request(url, format_name, event)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://hooks.slack.com/services/T0/B0/SECRET", "slack"),
        ("https://discord.com/api/webhooks/1/SECRET", "discord"),
        ("https://ptb.Discord.com/api/v10/webhooks/1/SECRET", "discord"),
        ("https://a.b.environment.api.powerplatform.com:443/powerautomate/SECRET", "teams"),
        ("https://prod-1.westus.logic.azure.com/workflows/SECRET", "teams"),
        ("https://notdiscord.com/hook", "json"),
        ("https://discord.com.example.org/discord.com", "json"),
    ],
)
def test_the_format_follows_from_the_domain(url, expected):
    assert detect_format(url) == expected
    assert build_ban_request(url, "x") == build_ban_request(url, "x", expected)


def test_slack_gets_escaped_text_without_markup_or_previews():
    assert build_ban_request("https://chat.test/", MARKUP, "slack").body == {
        "text": "Fedwarden: a_b is banned: @everyone &lt;!channel&gt; "
        "[x](https://a.test) **&amp;**",
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def test_discord_gets_escaped_content_that_mentions_nobody():
    url = "https://discord.com/api/webhooks/1/SECRET"
    request = build_ban_request(f"{url}/slack?thread_id=5", MARKUP)
    assert request.url == f"{url}?thread_id=5&wait=true"
    assert request.body == {
        "content": r"Fedwarden: a\_b is banned: @everyone \<!channel\> "
        r"\[x\](https://a.test) \*\*&\*\*",
        "allowed_mentions": {"parse": []},
        "flags": 4,
    }


@given(st.text("*\\a😀", min_size=1, max_size=4), st.integers(1, 3000))
def test_discord_content_is_within_the_limit_and_unescapes_to_the_text(unit, count):
    content = build_ban_request("https://chat.test/", unit * count, "discord").body["content"]
    assert len(content.encode("utf-16-le")) // 2 <= 2000
    text = re.sub(r"\\(.)", r"\1", content)
    assert text == f"Fedwarden: {unit * count}" or (len(text), text[-1]) == (1000, "…")


def test_teams_gets_an_adaptive_card_with_plain_text():
    body = build_ban_request("https://chat.test/", MARKUP, "teams").body
    (attachment,) = body["attachments"]
    assert (body["type"], body["event"], body["id"]) == ("message", "client.banned", 7)
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert (card["type"], card["version"]) == ("AdaptiveCard", "1.2")
    text_run = {"type": "TextRun", "text": f"Fedwarden: {MARKUP}"}
    assert card["body"] == [{"type": "RichTextBlock", "inlines": [text_run]}]
