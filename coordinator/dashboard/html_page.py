"""Render the dashboard as one HTML file with inline styles and scripts. A report also embeds a snapshot."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

_STYLES = ("theme.css", "layout.css", "charts.css", "devices.css")
_SCRIPTS = (
    "dom.js",
    "formatting.js",
    "tooltip.js",
    "charts.js",
    "overview.js",
    "learning.js",
    "fleet.js",
    "timeline.js",
    "activity.js",
    "devices.js",
    "polling.js",
    "main.js",
)


def render_page(snapshot: dict[str, Any] | None = None) -> bytes:
    """Return the page. Without `snapshot`, the page polls the server that served it."""
    html = Template(_read_assets("page.html")).substitute(
        policy=build_content_security_policy(is_live=snapshot is None),
        style=_read_assets(*_STYLES),
        script=_read_assets(*_SCRIPTS),
        # Escaping "<" prevents text from a device from closing the enclosing script element.
        snapshot=serialize_json(snapshot).replace("<", "\\u003c"),
    )
    return html.encode()


def serialize_json(document: object) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def build_content_security_policy(*, is_live: bool) -> str:
    """Return a policy that allows only the inline script and style, requires Trusted Types and blocks other origins."""
    script_hash = _compute_csp_hash(_read_assets(*_SCRIPTS))
    style_hash = _compute_csp_hash(_read_assets(*_STYLES))
    policy = (
        f"default-src 'none'; script-src {script_hash}; style-src {style_hash}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return f"{policy}; connect-src 'self'" if is_live else policy


@cache
def _read_assets(*names: str) -> str:
    return "\n".join((files("coordinator.dashboard") / "page" / name).read_text(encoding="utf-8") for name in names)


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
