"""Scores of whole units, from the weights or from the run's own gradients, and regularisers."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.private import BatchNorm
from prunus.calibration.saliency import unit_saliency
from prunus.coupling.structure import Group
from prunus.training.units import AddUp, UnitMap

NO_GRADIENTS = (
    "This importance needs gradients, and the optimizer has taken no step since the last event. "
    "Call pruner.step() after optimizer.step(), or start later."
)


def require_finite(name: str, scores: Tensor) -> None:
    if not scores.isfinite().all():
        raise PrunusError(
            f"The scores of {name} are NaN or infinite, so training has diverged. Nothing was "
            "pruned. Resume from a checkpoint with a lower learning rate."
        )


def batch_norm_scales(model: nn.Module) -> set[str]:
    norms = (m for m in model.modules() if isinstance(m, BatchNorm))
    scales = {id(norm.weight) for norm in norms}
    return {name for name, parameter in model.named_parameters() if id(parameter) in scales}


class UnitScores:
    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        groups: list[Group],
        units: UnitMap,
    ) -> None:
        self._parameters, self._groups, self.units = parameters, groups, units
        members = {member.tensor for group in groups for member in group.members}
        self.scales = members & batch_norm_scales(model)
        self.gathered: dict[str, Tensor] = {}

    def of(self, group: Group, importance: str) -> Tensor:
        """A group with no gradients or no BatchNorm is ranked by magnitude."""
        found = self.gathered.get(group.name)
        if importance == "bn_scale":
            found = self.units.totals(group, self._scale)
            count = sum(member.tensor in self.scales for member in group.members)
            found = None if found is None else found / count
        scores = self._norms(group) if found is None else found
        require_finite(group.name, scores)
        return scores

    def gather(self, importance: str, gradients: Mapping[str, Tensor], scale: float) -> None:
        def part(name: str, add_up: AddUp) -> Tensor | None:
            if name not in gradients:
                return None
            gradient = upcast(gradients[name]) / scale
            return unit_saliency(importance, self._parameters[name], gradient, add_up)

        for group in self._groups:
            total = self.units.totals(group, part)
            if total is not None:
                self.gathered[group.name] = total + self.gathered.get(group.name, 0)

    def add_penalty(self, kind: str, gradients: Mapping[str, Tensor], strength: float) -> None:
        """Add the gradient of the sum of the units' norms, or of the absolute BatchNorm scales."""
        if kind == "bn_slimming":
            for name in self.scales.intersection(gradients):
                gradients[name].add_(self._weight(name).sign(), alpha=strength)
            return
        for group in self._groups:
            norms = self._norms(group)
            for name, factor in self.units.spread(group, torch.where(norms > 0, 1 / norms, 0)):
                if name in gradients:
                    gradients[name].addcmul_(self._weight(name), factor, value=strength)

    def _norms(self, group: Group) -> Tensor:
        squares = self.units.totals(group, lambda name, add_up: add_up(self._weight(name).square()))
        return torch.zeros(group.size, device="cpu") if squares is None else squares.sqrt()

    def _scale(self, name: str, add_up: AddUp) -> Tensor | None:
        return add_up(self._weight(name).abs()) if name in self.scales else None

    def _weight(self, name: str) -> Tensor:
        return upcast(self._parameters[name].detach())
