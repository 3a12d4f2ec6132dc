"""``drop_blocks``: choose blocks by name or by measurement, and remove them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prunus.base.errors import PrunusError
from prunus.base.ranks import Distributed
from prunus.calibration.data import Batch, Progress
from prunus.calibration.splitting import HELD_OUT
from prunus.coupling.selection import Selectors, check_ratio
from prunus.coupling.structure import BlockKind
from prunus.cuts.depth.choosing import plan_by_ratio, select_units
from prunus.cuts.plan.plan import Report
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
    whole_layers: bool = False,
    kinds: BlockKind | Iterable[BlockKind] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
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
        whole_layers: Let ``ratio`` count repeated layers, so that a config can state the result.
        kinds: The kinds of block that ``ratio`` counts. By default all.
        only: Names, globs or modules of the only blocks that ``ratio`` counts.
        ignore: Those of blocks that stay.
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
    with open_session(
        model,
        example,
        more_examples,
        data=data,
        distributed=data is not None and distributed,
        progress=progress,
        hold_out=HELD_OUT,
    ) as session:
        analysis = session.analyze()
        if names is not None:
            plan = analysis.plan_without(names)
        else:
            batches = session.batches
            if batches is None:
                batches = [Batch(session.examples[0], example, 0)]
            units = select_units(analysis, whole_layers, kinds, only, ignore)
            plan = plan_by_ratio(analysis, units, share, batches, session.ranks, session.progress)
            if data is None:
                plan.notes.append(NO_DATA)
        session.reference()
        session.progress("Dropping", 0, 1)
        report = plan.apply_in(session.surgery, {})
        session.progress("Dropping", 1, 1)
        return session.judge(report, "dropping less, or distill")
