"""Where the dense model's units lie in tensors that have shrunk since."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prunus.coupling.structure import Group, Structure
from prunus.training.parallel import full, placed_like

Keep = dict[str, list[int]]
AddUp = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Place:
    """The unit ``units[i]`` owns the index ``positions[i]`` along one dimension of a parameter."""

    name: str
    dim: int
    units: Tensor
    positions: Tensor

    def add_up(self, size: int, values: Tensor) -> Tensor:
        others = [dim for dim in range(values.dim()) if dim != self.dim]
        sums = full(values.sum(others) if others else values)[self.positions]
        return sums.new_zeros(size).index_add_(0, self.units.to(sums.device), sums)


class UnitMap:
    """Moves values between parameters and the units of groups, which keep their dense numbers."""

    def __init__(
        self, structure: Structure, keep: Keep, parameters: Mapping[str, Tensor], shrunk: bool
    ) -> None:
        self._parameters = parameters
        self._present = structure.kept_positions(keep if shrunk else {})
        self._places: dict[str, list[_Place]] = {}

    def totals(self, group: Group, part: Callable[[str, AddUp], Tensor | None]) -> Tensor | None:
        """The sum of ``part(name, add_up)`` over the group's parameters, or None if none has one.

        ``add_up`` sums a tensor like that parameter over each unit's entries.
        """
        total = None
        for place in self._of(group):
            found = part(place.name, partial(place.add_up, group.size))
            if found is not None:
                total = found if total is None else total + found.to(total)
        return total

    def spread(self, group: Group, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """For each member parameter, each unit's value at its weights, and zero elsewhere."""
        for place in self._of(group):
            parameter = self._parameters[place.name]
            line = torch.zeros(parameter.shape[place.dim], device=parameter.device)
            line[place.positions] = values.to(line)[place.units]
            line = line.view(-1, *[1] * (parameter.dim() - place.dim - 1))
            yield place.name, placed_like(line.expand(parameter.shape), parameter)

    def _of(self, group: Group) -> list[_Place]:
        if group.name not in self._places:
            self._places[group.name] = list(self._locate(group))
        return self._places[group.name]

    def _locate(self, group: Group) -> Iterator[_Place]:
        for member in group.members:
            if member.tensor not in self._parameters:
                continue
            grid = member.positions
            units = torch.arange(group.size, device="cpu").repeat_interleave(grid.shape[1])
            positions = grid.flatten()
            there = self._present.get((member.tensor, member.dim))
            if there is not None:
                stays = torch.isin(positions, there)
                units, positions = units[stays], torch.searchsorted(there, positions[stays])
            device = self._parameters[member.tensor].device
            yield _Place(member.tensor, member.dim, units.to(device), positions.to(device))
