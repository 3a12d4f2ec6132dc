"""Choose which blocks or whole layers to drop."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

from prunus.base.errors import PrunusError
from prunus.base.ranks import Ranks
from prunus.calibration.data import Batch, Progress
from prunus.coupling.selection import Selectors, as_list
from prunus.coupling.structure import BLOCK_KINDS
from prunus.cuts.analysis import Analysis
from prunus.cuts.blocks.naming import resolve, touching
from prunus.cuts.blocks.stubbing import Refusal, Replacement
from prunus.cuts.depth.ranking import least_useful
from prunus.cuts.plan.plan import Plan


def select_units(
    analysis: Analysis,
    whole_layers: bool,
    kinds: str | Iterable[str] | None,
    only: Selectors | None,
    ignore: Selectors | None,
) -> dict[str, list[str]]:
    """What the ratio counts, with the blocks in each."""
    blocks = analysis.depth
    allowed = BLOCK_KINDS if kinds is None else as_list(kinds)
    for kind in (kind for kind in allowed if kind not in BLOCK_KINDS):
        raise PrunusError(f"No block has the kind {kind!r}. They are {', '.join(BLOCK_KINDS)}.")
    chosen = set(blocks.within(resolve(blocks, "*" if only is None else only)))
    chosen -= touching(blocks, ignore)
    chosen = {name for name in chosen if blocks.by_name[name].kind in allowed}
    units = blocks.layers if whole_layers else {name: [name] for name in blocks.by_name}
    found = {unit: names for unit, names in units.items() if chosen.issuperset(names)}
    if found:
        return found
    raise PrunusError(
        f"No {'whole layer' if whole_layers else 'block'} is selected. Check whole_layers, kinds, "
        "only and ignore against analysis.blocks."
    )


def plan_by_ratio(
    analysis: Analysis,
    units: dict[str, list[str]],
    share: float,
    batches: list[Batch],
    ranks: Ranks,
    tell: Progress,
) -> Plan:
    count = min(math.floor(share * len(units) + 0.5), max(len(units) - 1, 1))
    if not count:
        raise PrunusError(
            f"A ratio of {share:g} is less than one of the {len(units)} to choose from. "
            f"Use at least {math.ceil(50 / len(units) - 1e-9) / 100:g}."
        )
    if not analysis.findings.proven:
        raise PrunusError(
            "Blocks cannot be ranked on the meta device. Load weights, or give names."
        )
    analysis.require_sound()
    candidates, refused = _candidates(analysis, units)

    def allowed(names: list[str]) -> bool:
        try:
            analysis.plan_without(names)
        except PrunusError as error:
            refused[names[-1]] = str(error.__cause__ or error)
        return names[-1] not in refused

    # Checking each choice is slow and rarely needed, so it is the second resort.
    for check in (lambda names: True, allowed) if len(candidates) >= count else ():
        chosen, harm = least_useful(analysis.depth, candidates, count, batches, ranks, tell, check)
        with suppress(PrunusError):
            if len(chosen) == count:
                plan = analysis.plan_without(chosen)
                plan.harm, plan.left_alone = harm, refused
                return plan
    lines = [f"  {name}: {why}" for name, why in list(refused.items())[:8]]
    head = f"{count} of {len(units)} cannot be dropped. Nothing was changed. Try a lower ratio."
    raise PrunusError("\n".join([head, *lines]))


def _candidates(
    analysis: Analysis, units: dict[str, list[str]]
) -> tuple[dict[str, list[Replacement]], dict[str, str]]:
    """The stubs that stand for each unit while it is measured, and why the others cannot go."""
    blocks, candidates, refused = analysis.depth, {}, {}
    for unit in units:
        try:
            if unit in blocks.branches:
                branches = [blocks.branches[unit]]
                candidates[unit] = blocks.stubbing.for_branches(branches, widest=False)
            else:
                candidates[unit] = [blocks.stubbing.for_layer(unit)]
        except Refusal as refusal:
            refused[unit] = str(refusal)
    return candidates, refused
