"""One HTML file that needs nothing else. Names reach it as JSON, and only ever become text."""

from __future__ import annotations

import base64
import hashlib
import json
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from prunus.display.rows import frozen_by_reason, short


def to_html(data: dict[str, Any]) -> str:
    shown = {
        **data,
        "frozen": list(frozen_by_reason(data).items()),
        "left_alone": [[name, short(why)] for name, why in data["left_alone"].items()],
        "harm": list(data["harm"].items()),
        "blocks": [{**block, "reason": short(block["reason"])} for block in data["blocks"]],
    }
    html, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(html).substitute(
        title=escape(data["title"]),
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
        script=script,
        data=json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c"),
    )
