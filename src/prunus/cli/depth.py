"""``--drop-blocks``, alone or after the widths were pruned."""

from __future__ import annotations

import re
from typing import Annotated, Any

from typer import Option

from prunus.base.errors import PrunusError
from prunus.cli.budgets import parse_share
from prunus.cli.options import split_list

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
        return {"ratio": parse_share(texts[0], "--drop-blocks"), "whole_layers": whole_layers}
    if whole_layers:
        raise PrunusError("--whole-layers goes with a share, such as --drop-blocks 0.2.")
    return {"names": split_list(texts) or []} if texts else {}
