"""Bundles the files under page/ into one HTML document, for the dashboard and for a report."""

import hashlib
import json
from base64 import b64encode
from functools import cache
from pathlib import Path
from string import Template
from typing import NamedTuple

from fedwarden_server.queries.results import RunReport

_ASSET_DIRECTORY = Path(__file__).with_name("page")
_STYLESHEETS = ("vendor/uPlot.min.css", "style.css")
_SCRIPTS = (
    "vendor/uPlot.iife.min.js",
    "dom.js",
    "data_sources.js",
    "charts.js",
    "summary.js",
    "round_matrix.js",
    "evidence.js",
    "site_metrics.js",
    "main.js",
)


class RenderedPage(NamedTuple):
    """An HTML document, and a Content-Security-Policy that allows only its own script and style."""

    html: str
    security_policy: str


@cache
def render_dashboard() -> RenderedPage:
    """Returns the live dashboard, which holds no data and fetches it from `/api`."""
    return _render_page(None)


def render_report(report: RunReport) -> str:
    """Returns an HTML document that embeds `report` and makes no request."""
    return _render_page(report).html


def _render_page(report: RunReport | None) -> RenderedPage:
    style = "\n".join(map(_read_asset, _STYLESHEETS))
    licence = f"/*! uPlot: {_read_asset('vendor/uPlot.LICENSE')}*/"
    script = "\n".join([licence, *map(_read_asset, _SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_format_hash_source(script)}; "
        f"style-src {_format_hash_source(style)}; img-src data:; "
        f"connect-src '{'none' if report else 'self'}'; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'"
    )
    value = report.to_json_value() if report else None
    # Without a literal "<", no text in the data can close its script element.
    data = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    template = Template(_read_asset("index.html"))
    html = template.substitute(policy=policy, style=style, script=script, data=data)
    return RenderedPage(html, policy)


def _read_asset(name: str) -> str:
    return (_ASSET_DIRECTORY / name).read_text(encoding="utf-8")


def _format_hash_source(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
