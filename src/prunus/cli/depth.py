"""``--drop-blocks``, alone or after the widths were pruned."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from prunus.errors import PrunusError
from prunus.planning.report import Report
from prunus.planning.selection import check_ratio

DropBlocks = Annotated[
    list[str] | None,
    Option(
        "--drop-blocks",
        metavar="SHARE|NAMES",
        help="Drop this share of the residual blocks, such as 0.25 or 25%, the least useful first. "
        "Or name blocks and layers as inspect shows them.",
    ),
]
WholeLayers = Annotated[
    bool,
    Option("--whole-layers", help="With a share, drop whole layers, for from_pretrained."),
]

# "0.1" could also name a module inside nn.Sequential. A glob such as "[0].1" always does.
_SHARE = re.compile(r"[-+]?(0?[.,]\d+|[\d.,]+\s*%|[01][.,]0*)")


def parse_depth(texts: list[str] | None, whole_layers: bool) -> dict[str, Any]:
    """The arguments of ``drop_blocks``, or none if it is not asked for."""
    texts = [text.strip() for text in texts or ()]
    if len(texts) == 1 and _SHARE.fullmatch(texts[0]):
        try:
            number = float(texts[0].removesuffix("%").replace(",", "."))
        except ValueError:
            raise PrunusError(f"--drop-blocks {texts[0]!r} is not a share, such as 25%.") from None
        share = check_ratio(number / 100 if "%" in texts[0] else number, "--drop-blocks")
        return {"ratio": share, "whole_layers": whole_layers}
    if whole_layers:
        raise PrunusError("--whole-layers goes with a share, such as --drop-blocks 0.2.")
    names = [name.strip() for text in texts for name in text.split(",")]
    return {"names": [name for name in names if name]} if texts else {}


def combined(widths: Report | None, depth: Report) -> Report:
    """One report to show. Narrowing renames nothing, so both speak of the same blocks."""
    if widths is None:
        return depth
    ours, theirs = widths.plan, depth.plan
    return replace(
        widths,
        plan=replace(ours, dropped=theirs.dropped, removal=theirs.removal, harm=theirs.harm),
        params_after=depth.params_after,
        macs_after=depth.macs_after,
        left_alone=widths.left_alone | depth.left_alone,
        notes=tuple(dict.fromkeys(widths.notes + depth.notes)),
        edits=widths.edits + depth.edits,
    )
