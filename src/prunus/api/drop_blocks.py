"""``drop_blocks``: choose blocks by name or by measurement, and remove them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.ranks import Ranks
from prunus.base.support import require_supported, unwrap
from prunus.calibration.data import Batch, Progress, read_batches, silent
from prunus.coupling.selection import Selectors, check_ratio
from prunus.coupling.structure import BLOCK_KINDS
from prunus.cuts.analysis import Analysis, analyze
from prunus.cuts.depth.naming import resolve, touching
from prunus.cuts.depth.ranking import least_useful
from prunus.cuts.depth.stubbing import Refusal, Replacement
from prunus.cuts.plan.plan import Plan
from prunus.cuts.plan.report import Report
from prunus.surgery import Surgery

NO_DATA = (
    "No data was given, so blocks were ranked on the example alone. That says little about a "
    "pretrained model unless the example is real: pass data."
)


def drop_blocks(
    model: nn.Module,
    example: Any,
    *,
    names: Selectors | None = None,
    ratio: float | None = None,
    data: Iterable[Any] | None = None,
    whole_layers: bool = False,
    kinds: str | Iterable[str] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    distributed: bool = True,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Remove residual branches or whole layers, in place. If that fails, nothing changes.

    Give ``names``, or the ``ratio`` of the blocks to remove, those that ``data`` misses least.
    With ``whole_layers``, the ratio counts repeated layers. ``kinds``, ``only`` and ``ignore``
    narrow what it counts. With ``data`` under ``torchrun``, call it on all ranks.
    """
    if (names is None) == (ratio is None):
        raise PrunusError("Say which blocks to drop: pass either names=[...] or ratio=0.25.")
    if names is not None and (whole_layers or any(x is not None for x in (kinds, only, ignore))):
        raise PrunusError(
            "whole_layers, kinds, only and ignore go with ratio. With names, name the blocks or "
            "layers themselves."
        )
    tell, call = progress or silent, as_call(example)
    share = 0.0 if ratio is None else check_ratio(ratio)
    data = data if names is None else None
    ranks = Ranks.of(distributed and data is not None)
    require_supported(unwrap(model))
    with Surgery(model) as surgery, ranks.together():
        batches = [Batch(call, example, 0)]
        if data is not None:
            batches = ranks.share(data, read_batches(data, call))
        tell("Analysing", 0, 1)
        analysis = analyze(model, example, more_examples=more_examples)
        tell("Analysing", 1, 1)
        if names is not None:
            plan = analysis.plan_without(names)
        else:
            units = _units(analysis, whole_layers, kinds, only, ignore)
            plan = _plan_by_ratio(analysis, units, share, batches, ranks, tell)
            plan.notes += [NO_DATA] * (data is None)
        tell("Dropping", 0, 1)
        report = plan.apply(analysis.model)
        surgery.edits += report.edits
        tell("Dropping", 1, 1)
    return report


def _units(
    analysis: Analysis,
    whole_layers: bool,
    kinds: str | Iterable[str] | None,
    only: Selectors | None,
    ignore: Selectors | None,
) -> dict[str, list[str]]:
    """What the ratio counts, with the blocks in each."""
    blocks = analysis.depth
    allowed = BLOCK_KINDS if kinds is None else [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in (kind for kind in allowed if kind not in BLOCK_KINDS):
        raise PrunusError(f"No block has the kind {kind!r}. They are {', '.join(BLOCK_KINDS)}.")
    chosen = set(blocks.within(resolve(blocks, "*" if only is None else only)))
    chosen -= touching(blocks, ignore)
    chosen = {name for name in chosen if blocks.by_name[name].kind in allowed}
    units = blocks.layers if whole_layers else {name: [name] for name in blocks.by_name}
    if found := {unit: names for unit, names in units.items() if chosen.issuperset(names)}:
        return found
    raise PrunusError(
        f"No {'whole layer' if whole_layers else 'block'} is selected. Check whole_layers, kinds, "
        "only and ignore against analysis.blocks."
    )


def _plan_by_ratio(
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
