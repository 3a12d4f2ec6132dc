"""One HTML file that needs nothing else. Names reach it as JSON, and only ever become text."""

from __future__ import annotations

import base64
import hashlib
import json
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from prunus.display import rows

# They become one script, in this order.
SCRIPTS = ("page.data.js", "page.elements.js", "page.map.js", "page.details.js", "page.js")


def to_html(data: dict[str, Any]) -> str:
    script = "\n".join(map(_read, SCRIPTS))
    content = json.dumps(_content(data), separators=(",", ":"))
    return Template(_read("page.html")).substitute(
        title=escape(data["title"]),
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_read("page.css"),
        script=script,
        data=content.replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _content(data: dict[str, Any]) -> dict[str, Any]:
    """What the script reads. Measurements come as text, since JSON has no NaN or infinity."""
    is_report = "params_after" in data
    # An operator that froze a width is news. A model's inputs and outputs are not.
    frozen = sorted(data["frozen"], key=lambda each: not each["operator"])
    quantized = rows.quantized_rows(data)
    return {
        **{key: data[key] for key in ("params", "macs", "groups", "dropped", "notes")},
        "blocks": [{**block, "reason": rows.short(block["reason"])} for block in data["blocks"]],
        "frozen": list(rows.frozen_by_reason({"frozen": frozen}).items()),
        "left_alone": [[name, rows.short(why)] for name, why in data["left_alone"].items()],
        "harm": [[name, f"{harm:.2g}"] for name, harm in data["harm"].items()],
        "quantized": {
            "titles": rows.QUANTIZED_TITLES,
            "rows": quantized,
            "folded": rows.fold((), quantized, limit=None).rows,
        },
        "report": _report(data) if is_report else None,
    }


def _report(data: dict[str, Any]) -> dict[str, Any]:
    totals = [[title, _with_arrows(text)] for title, text in rows.totals(data)]
    if data.get("speedup"):
        totals.append(["Speed-up", f"{data['speedup']['factor']:.2f}x"])
    dropped = rows.fold((), rows.dropped_rows(data), spell_out=True, limit=None)
    return {
        "totals": totals,
        "quality": _quality(data["quality"]) if data.get("quality") else None,
        "dropped_layers": data["dropped_layers"],
        "dropped_names": [row[0] for row in dropped.rows],
    }


def _quality(quality: dict[str, Any]) -> dict[str, Any]:
    return {
        "change": _with_arrows(rows.quality_change(quality)),
        "basis": rows.quality_basis(quality),
        "ruined": bool(quality["ruined"]),
    }


def _with_arrows(text: str) -> str:
    return text.replace("->", "→")
