"""One HTML file that needs nothing else. Names reach it as JSON, and only ever become text."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from prunus.display.rows import frozen_by_reason

# The page gets passed around, and where libraries are installed is of no use to its readers.
_INSTALLED = re.compile(r"(?:[A-Za-z]:)?[/\\][^,()]*?[/\\](?:site|dist)-packages[/\\]")


def to_html(data: dict[str, Any]) -> str:
    shown = {
        **data,
        "frozen": [[_short(why), tensors] for why, tensors in frozen_by_reason(data).items()],
        "left_alone": [[name, _short(why)] for name, why in data["left_alone"].items()],
        "harm": list(data["harm"].items()),
        "blocks": [{**block, "reason": _short(block["reason"])} for block in data["blocks"]],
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


def _short(text: str) -> str:
    return _INSTALLED.sub("", text)
