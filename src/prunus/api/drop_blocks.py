"""``drop_blocks``: choose blocks by name or by measurement, and remove them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prunus.base.errors import PrunusError
from prunus.base.ranks import Distributed
from prunus.calibration.data import Batch, Progress
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.splitting import HELD_OUT
from prunus.coupling.selection import Selectors, check_ratio
from prunus.coupling.structure import BlockKind
from prunus.cuts.blocks.naming import resolve
from prunus.cuts.depth.choosing import Candidates, count_for, select_units
from prunus.cuts.depth.stand_ins import without
from prunus.cuts.plan.plan import Report
from prunus.cuts.repair import Effort, Repair, check_effort
from prunus.cuts.session import open_session

NO_DATA = (
    "No data was given, so blocks were ranked on the example alone. That says little about a "
    "pretrained model unless the example is real: pass data."
)


def drop_blocks(
    model: Any,
    example: Any = None,
    *,
    names: Selectors | None = None,
    ratio: float | None = None,
    data: Iterable[Any] | None = None,
    refit: bool | None = None,
    effort: Effort = "normal",
    whole_layers: bool = False,
    kinds: BlockKind | Iterable[BlockKind] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    max_memory: int = MAX_MEMORY,
    distributed: Distributed = True,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Remove residual branches or whole layers, in place. If that fails, nothing changes.

    Give either ``names`` or ``ratio``.

    Args:
        model: Any module with residual additions.
        example: One input: a tensor, a tuple of arguments, a dict of keyword arguments,
            ``prunus.Inputs`` or a function of the model. A library's model needs none.
        names: The blocks or layers to drop, as names, globs or modules.
        ratio: The share of the selected blocks to drop, those that the data misses least.
        data: Batches in the form of the example. Without them, blocks are ranked on the example.
            An eighth stays out of the ranking and the refit, for the report's quality.
        refit: Refit the branches that stay, so that the residual stream meets the dense model's
            again. It needs data. By default only with ``effort="high"``.
        effort: After a refit, "normal" also tunes the norms and biases of a model that predicts
            each token, and "quick" does not. "high" refits, and tunes each layer too.
        whole_layers: Let ``ratio`` count repeated layers, so that a config can state the result.
        kinds: The kinds of block that ``ratio`` counts. By default all.
        only: Names, globs or modules of the only blocks that ``ratio`` counts.
        ignore: Those of blocks that stay.
        max_memory: The bytes that the refit may hold, beside the model.
        distributed: Under ``torchrun``, call this on all ranks, which then share the data. Pass a
            process group for those ranks only, or False to work alone.
        more_examples: Further inputs, which reach code that the example does not.
        progress: Called with the name of a stage, the steps done in it and their total.
    """
    if (names is None) == (ratio is None):
        raise PrunusError("Say which blocks to drop: pass either names=[...] or ratio=0.25.")
    if names is not None and (whole_layers or any(x is not None for x in (kinds, only, ignore))):
        raise PrunusError(
            "whole_layers, kinds, only and ignore go with ratio. With names, name the blocks or "
            "layers themselves."
        )
    share = 0.0 if ratio is None else check_ratio(ratio)
    level = check_effort(effort)
    refit = _check_refit(refit, level, has_data=data is not None)
    with open_session(
        model,
        example,
        more_examples,
        data=data,
        max_memory=max_memory,
        distributed=data is not None and distributed,
        progress=progress,
        hold_out=HELD_OUT,
    ) as session:
        analysis = session.analyze()
        if names is not None:
            plan = analysis.plan_without(names)
            chosen = resolve(analysis.depth, names)
        else:
            batches = session.batches
            if batches is None:
                batches = [Batch(session.examples[0], example, 0)]
            units = select_units(analysis, whole_layers, kinds, only, ignore)
            count = count_for(share, len(units))
            chosen, plan = Candidates(analysis, units).least_useful(session, batches, count)
            if data is None:
                plan.notes.append(NO_DATA)
        session.reference()
        calibration = session.calibration(analysis) if refit else None
        repair = Repair.before_cut(session, analysis, calibration) if calibration else None
        if repair:
            with without(analysis.depth, chosen):
                repair.run({}, chosen, level)
        session.progress("Dropping", 0, 1)
        report = plan.apply_in(session.surgery, {}).noting(*session.notes)
        session.progress("Dropping", 1, 1)
        return session.judge(report, _advice(refit, level))


def _check_refit(refit: bool | None, effort: str, has_data: bool) -> bool:
    if refit not in (None, True, False):
        raise PrunusError(f"refit is True or False, not {refit!r}.")
    if effort == "high" and refit is False:
        raise PrunusError("effort='high' is a refit. Leave out one of effort and refit=False.")
    if (refit or effort == "high") and not has_data:
        raise PrunusError("A refit needs data. Pass some batches of inputs.")
    return bool(refit) or effort == "high"


def _advice(refit: bool, effort: str) -> str:
    if effort == "high":
        return "dropping less, more data, or distill"
    stronger = "effort='high'" if refit else "refit=True"
    return f"{stronger}, dropping less, or distill"
