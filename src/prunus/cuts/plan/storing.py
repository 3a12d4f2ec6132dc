"""A plan's cuts as JSON.

The first cut, always one of widths, lies at the top level. Version 1 adds dropped blocks under
``removal``. Version 2, for all other plans, lists the later cuts under ``then``.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from prunus.base.errors import PrunusError
from prunus.cuts.plan.bits_cut import BitsCut
from prunus.cuts.plan.block_cut import BlockCut
from prunus.cuts.plan.cut import Cut
from prunus.cuts.plan.expert_cut import ExpertCut
from prunus.cuts.plan.width_cut import WidthCut

FORMAT = 2
MAX_JSON_BYTES = 1 << 30
CUTS: dict[str, type[Cut]] = {cut.type: cut for cut in (WidthCut, BlockCut, ExpertCut, BitsCut)}


def write_cuts(cuts: Sequence[Cut]) -> str:
    first, *later = cuts
    data = {"prunus_plan": 1, **first.to_json(), "dropped": []}
    match later:
        case [BlockCut() as removal] if not data["keep"]:
            data |= {"dropped": removal.blocks, "removal": removal.to_json()}
        case [_, *_]:
            data["prunus_plan"] = FORMAT
            data["then"] = [{"type": cut.type, **cut.to_json()} for cut in later]
    return json.dumps(data)


def read_cuts(text: str | bytes) -> list[Cut]:
    """Raises what ``json`` and each kind's ``from_json`` do."""
    if not isinstance(text, str | bytes) or len(text) > MAX_JSON_BYTES:
        raise PrunusError(f"Pass a plan's JSON text, of at most {MAX_JSON_BYTES >> 20} MiB.")
    data = json.loads(text)
    later = data["then"] if data["prunus_plan"] == FORMAT else []
    if data["prunus_plan"] > FORMAT or any(cut["type"] not in CUTS for cut in later):
        raise PrunusError("This plan is from a newer version of prunus. Upgrade prunus.")
    cuts: list[Cut] = [WidthCut.from_json(data)]
    if data["dropped"]:
        removal = BlockCut.from_json({**data["removal"], "before": cuts[0].before})
        if sorted(data["dropped"]) != sorted(removal.blocks):
            raise ValueError("its two lists of dropped blocks differ")
        cuts.append(removal)
    return cuts + [CUTS[cut["type"]].from_json(cut) for cut in later]
