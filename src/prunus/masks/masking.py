"""Choose masks by any pattern, and zero the weights under them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.coupling.selection import check_ratio
from prunus.cuts.analysis import Analysis
from prunus.cuts.session import Session
from prunus.cuts.width.goals import Goal, Target
from prunus.cuts.width.importance import FROM_DATA, FROM_WEIGHTS, Importance
from prunus.cuts.width.method import Method, PruningStep
from prunus.cuts.width.steps import next_counts
from prunus.masks.channels import FOR_UNITS, by_group, choose_channels, unit_masks
from prunus.masks.config import Align
from prunus.masks.elements import WITH_DATA, WITHOUT_DATA, mask_elements
from prunus.masks.requests import MaskableWeights, Requests
from prunus.masks.weights import Weight
from prunus.surgery import SetValue


class Masking:
    """One call of ``sparsify``, and the masks that it has applied so far."""

    def __init__(self, session: Session, importance: Importance) -> None:
        self.session, self.importance = session, importance
        self.surgery, self.ranks, self.notes = session.surgery, session.ranks, session.notes
        self.masks: dict[Weight, Tensor] = {}
        self._found = session.analyze() if session.examples else None
        self.weights = MaskableWeights(session.model, self._found.findings if self._found else None)
        self.calibration = session.calibration(self._found) if self._found else None

    @property
    def analysis(self) -> Analysis:
        if self._found is None:
            raise PrunusError(
                "Channel masks follow the coupled groups, and finding those takes an example "
                "input: sparsify(model, example, ...)."
            )
        return self._found

    def mask(
        self, requests: Requests, kinds: str | Iterable[str] | None, round_to: int | None
    ) -> None:
        channels = {w: each for w, each in requests.items() if each.pattern.kind == "channel"}
        if channels:
            groups = by_group(self.analysis, channels, kinds, self.notes)
            if not groups:
                raise PrunusError("\n".join(["No channel can be masked.", *self.notes]))
            self._apply_units(*choose_channels(self._step(), groups, round_to))
        elif kinds is not None or round_to is not None:
            raise PrunusError("kinds and round_to are for pattern='channel'. Leave them out.")
        elements = {w: each for w, each in requests.items() if w not in channels}
        if elements:
            self._apply(*mask_elements(elements, self.importance, self.calibration, self.notes))

    def mask_as_pruned(
        self, sparsity: Any, global_ranking: bool, selectors: dict[str, Any], round_to: int | None
    ) -> None:
        """The units that ``prune`` would remove with this ratio."""
        analysis, step = self.analysis, self._step()
        for share in sparsity.values() if isinstance(sparsity, Mapping) else [sparsity]:
            check_ratio(share, "sparsity")
        goal = Goal.of(global_ranking, ratio=sparsity)
        counts = next_counts(step, Target.of(goal, analysis, selectors, None, round_to))
        groups = [group for group in analysis.groups if counts[group.atom] < group.section_size]
        self._apply_units(*step.choose(groups, counts))

    def align(self, aligned: Mapping[Weight, Align]) -> None:
        for target, align in aligned.items():
            if align.source in self.masks:
                self._apply({target: align.mask(target, self.masks[align.source])}, {})

    def _step(self) -> PruningStep:
        importance = FOR_UNITS.get(self.importance, self.importance)
        method = Method(importance, refit=importance == "obs", reestimate_bn=False)
        return PruningStep(self.session, self.analysis, method)

    def _apply_units(self, keep: Mapping[str, list[int]], values: dict[str, Tensor]) -> None:
        weights = self.weights.all
        found = unit_masks(self.analysis.structure, keep, weights)
        self._apply({weights[name]: mask for name, mask in found.items()}, values)

    def _apply(self, masks: Mapping[Weight, Tensor], values: dict[str, Tensor]) -> None:
        values = self.ranks.broadcast(values)
        self.surgery.apply(SetValue(name, values.pop(name)) for name in list(values))
        agreed = self.ranks.broadcast({weight.name: mask.cpu() for weight, mask in masks.items()})
        for weight in masks:
            mask = agreed[weight.name]
            if weight in self.masks:
                mask = mask & self.masks[weight]
            self.masks[weight] = mask
            removed = ~mask.to(weight.tensor.device)
            self.surgery.set_value(weight.name, weight.tensor.masked_fill(removed, 0))


def resolve_importance(importance: Importance | None, has_data: bool) -> Importance:
    if importance is None:
        return "sparsegpt" if has_data else "magnitude"
    if callable(importance):
        return importance
    known = dict.fromkeys((*WITHOUT_DATA, *WITH_DATA, *FROM_WEIGHTS, *FROM_DATA))
    name = choice("The importance", importance, known)
    if needs_data(name) and not has_data:
        raise PrunusError(f"The importance {name!r} needs data. Pass some batches of inputs.")
    return name


def needs_data(importance: Importance) -> bool:
    return importance in WITH_DATA + FROM_DATA
