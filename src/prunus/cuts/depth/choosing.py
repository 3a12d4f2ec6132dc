"""Choose which blocks or whole layers to drop."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress

from prunus.base.errors import PrunusError
from prunus.calibration.data import Batch
from prunus.calibration.distances import logits_of
from prunus.coupling.selection import Selectors, as_list
from prunus.coupling.structure import BLOCK_KINDS
from prunus.cuts.analysis import Analysis
from prunus.cuts.blocks.naming import selected
from prunus.cuts.blocks.stubbing import Refusal, Replacement
from prunus.cuts.depth.ranking import Ranking
from prunus.cuts.depth.stand_ins import stubs_for
from prunus.cuts.plan.plan import Plan
from prunus.cuts.session import Session


def select_units(
    analysis: Analysis,
    whole_layers: bool,
    kinds: str | Iterable[str] | None,
    only: Selectors | None,
    ignore: Selectors | None,
) -> list[str]:
    """What the ratio counts."""
    blocks = analysis.depth
    allowed = BLOCK_KINDS if kinds is None else as_list(kinds)
    for kind in (kind for kind in allowed if kind not in BLOCK_KINDS):
        raise PrunusError(f"No block has the kind {kind!r}. They are {', '.join(BLOCK_KINDS)}.")
    chosen = selected(blocks, only, ignore)
    found = blocks.units(whole_layers, (n for n in chosen if blocks.by_name[n].kind in allowed))
    if found:
        return found
    raise PrunusError(
        f"No {'whole layer' if whole_layers else 'block'} is selected. Check whole_layers, kinds, "
        "only and ignore against analysis.blocks."
    )


def count_for(share: float, units: int) -> int:
    count = min(math.floor(share * units + 0.5), max(units - 1, 1))
    if not count:
        raise PrunusError(
            f"A ratio of {share:g} is less than one of the {units} to choose from. "
            f"Use at least {math.ceil(50 / units - 1e-9) / 100:g}."
        )
    return count


class Candidates:
    """The stubs that stand for each block or layer, and why the others cannot go."""

    def __init__(self, analysis: Analysis, units: Iterable[str]) -> None:
        self.analysis = analysis
        self.stubs: dict[str, list[Replacement]] = {}
        self.refused: dict[str, str] = {}
        for unit in units:
            try:
                self.stubs[unit] = stubs_for(analysis.depth, unit)
            except Refusal as refusal:
                self.refused[unit] = str(refusal)

    def rank(
        self,
        session: Session,
        batches: list[Batch],
        expected: int,
        savings: Mapping[str, float] | None = None,
    ) -> Ranking:
        if not self.analysis.findings.proven:
            raise PrunusError(
                "Blocks cannot be ranked on the meta device. Load weights, or give names."
            )
        self.analysis.require_sound()
        reference = session.reference()
        logits = reference.logits if reference else logits_of(session.model, batches, session.ranks)
        blocks, ranks, progress = self.analysis.depth, session.ranks, session.progress
        return Ranking(blocks, self.stubs, batches, logits, ranks, progress, expected, savings)

    def plan(self, ranking: Ranking, names: list[str]) -> Plan | None:
        """If these cannot go together, the ranking loses the first that is to blame."""
        with suppress(PrunusError):
            plan = self.analysis.plan_without(names)
            plan.harm, plan.left_alone = ranking.finish(), self.refused
            return plan
        # Checking each choice is slow and rarely needed, so it is the second resort.
        for count, name in enumerate(names, start=1):
            try:
                self.analysis.plan_without(names[:count])
            except PrunusError as error:
                self.refused[name] = str(error.__cause__ or error)
                ranking.refuse(name)
                break
        return None

    def least_useful(
        self, session: Session, batches: list[Batch], count: int
    ) -> tuple[list[str], Plan]:
        total = len(self.stubs) + len(self.refused)
        ranking = self.rank(session, batches, count) if len(self.stubs) >= count else None
        while ranking and len(names := ranking.first(count)) == count:
            plan = self.plan(ranking, names)
            if plan:
                return names, plan
        lines = [f"  {name}: {why}" for name, why in list(self.refused.items())[:8]]
        head = f"{count} of {total} cannot be dropped. Nothing was changed. Try a lower ratio."
        raise PrunusError("\n".join([head, *lines]))
