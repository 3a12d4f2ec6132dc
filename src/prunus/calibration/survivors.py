"""Which channels of the dense model's activations the cut model still has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.coupling.findings import Findings
from prunus.tracing.algebra.axes import Axis
from prunus.tracing.algebra.layout import positions
from prunus.tracing.tape import Value


@dataclass(frozen=True)
class Survivors:
    findings: Findings  # of the dense model
    keep: Mapping[str, list[int]]

    def of(self, value: Value, tensor: Tensor) -> Tensor:
        """``tensor`` is what the dense model has for ``value`` on some batch."""
        if tensor.dim() != len(value.axes):
            return tensor
        for dim, axis in enumerate(value.axes):
            stays = self._along(axis)
            if len(stays) == tensor.shape[dim] and not stays.all():
                tensor = tensor.index_select(dim, stays.nonzero()[:, 0].to(tensor.device))
        return tensor

    def _along(self, axis: Axis) -> Tensor:
        layout = self.findings.atoms.layout(axis)
        stays = torch.ones(axis.size, dtype=torch.bool, device="cpu")
        for name, units in self.keep.items():
            group = self.findings.structure.by_name[name]
            atoms = group.members[0].atoms
            boxes = [box for box in layout if group.atom in box.atoms]
            if boxes and all(atom in box.atoms for box in boxes for atom in atoms):
                gone = sorted(set(range(group.size)).difference(units))
                stays[positions(layout, atoms)[gone].flatten()] = False
        return stays
