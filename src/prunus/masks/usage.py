"""Backward over the tape: what the output needs, and so what stands in the way of each unit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from prunus.coupling.structure import Group
from prunus.masks.constants import Constants
from prunus.masks.folding import Fold
from prunus.masks.linear import Linear
from prunus.masks.units import Flags, every
from prunus.tracing.tape import Node, Origin, Role, Run, Value


class Cause(Enum):
    """Why removing a unit would change the output, the most telling first."""

    MIXED = "each unit counts in the {name} at {place}, even if it is zero"
    SCALE = "the code uses their number as a factor"
    PADDING = "they are constants that meet zero padding at {place}"
    NO_BIAS = "they are constants, and the layer at {place} has no bias of its own to take them in"
    USED = "they still reach the output through {place}"


@dataclass(frozen=True)
class Obstacle:
    cause: Cause
    node: Node | None
    units: Tensor

    def __str__(self) -> str:
        node = self.node
        return (
            self.cause.value.format(name=node.name, place=node.place) if node else self.cause.value
        )


class Usage:
    """``obstacles`` has, for each group, an entry for each operator that uses its units up."""

    def __init__(self, constants: Constants, folds: Mapping[Node, Fold]) -> None:
        self.constants, self.units, self.folds = constants, constants.units, folds
        self.obstacles: dict[str, list[Obstacle]] = defaultdict(list)
        # A group that an entry omits is needed whole.
        self._needs: dict[Value, Flags] = {}

    def follow(self, run: Run) -> None:
        for value in run.outputs:
            self._require(value, {})
        for node in reversed(run.nodes):
            needs = self._output_needs(node)
            if node in self.constants.layers:
                self._linear(self.constants.layers[node], needs)
            else:
                self._other(node, needs)

    def _output_needs(self, node: Node) -> Flags:
        """What no operator reads is needed whole: Python code may look at it."""
        merged: Flags = {}
        for value in (value for value in node.outputs if value in self._needs):
            needs = self._needs.pop(value)
            for group in self.units.groups(value.axes):
                needed = needs.get(group.name, every(group, True))
                merged[group.name] = needed | merged.get(group.name, False)
        return merged

    def _require(self, value: Value, needs: Flags) -> None:
        if value.origin is not Origin.WEIGHT:
            known = self._needs.get(value, needs)
            self._needs[value] = {
                name: known[name] | needs[name] for name in known if name in needs
            }

    def _linear(self, layer: Linear, needs: Flags) -> None:
        read = layer.feeding(self.units.at_positions(layer.outputs, needs))
        x, fold = self.constants.vector(layer.x, layer.dim), self.folds.get(layer.node)
        causes = {Cause.USED: read & x.isnan()}
        constant = read & (x.nan_to_num(0) != 0)
        if not layer.even:
            causes[Cause.PADDING] = constant
        else:
            causes[Cause.NO_BIAS] = constant & fold.inputs.isnan() if fold else constant
        axes = (layer.inputs,)
        for group in self.units.groups(layer.node.summed):
            for cause, flags in causes.items():
                self._block(group, cause, layer.node, self.units.touched(axes, group, flags))
        reads = {g.name: self.units.touched(axes, g, read) for g in self.units.groups(axes)}
        others = self.units.groups(axis for axis in layer.x.axes if axis is not layer.inputs)
        for group in others:
            reads.pop(group.name, None)
        self._require(layer.x, reads)
        for value in (value for value in layer.node.inputs if value is not layer.x):
            self._require(value, {})

    def _other(self, node: Node, needs: Flags) -> None:
        for group in self.units.groups(node.mixed + node.chosen):
            self._block(group, Cause.MIXED, node, every(group, True))
        for group in self.units.groups(node.summed):
            self._block(group, Cause.USED, node, ~self._adds_nothing(node, group))
        used_up = self.units.atoms.of(node.summed + node.mixed + node.chosen).keys()
        groups = self.units.structure.by_name
        passed = {
            name: needed
            for name, needed in needs.items()
            if used_up.isdisjoint(groups[name].members[0].atoms) and node.role is not Role.OPAQUE
        }
        for value in node.inputs:
            self._require(value, self._through_factor(node, value, passed))

    def _through_factor(self, node: Node, value: Value, needs: Flags) -> Flags:
        """What is multiplied by zero is not needed. The zero is, so both cannot give way."""
        if node.name != "mul" or len(node.inputs) != 2 or self.constants.state(value) is not None:
            return needs
        other = node.inputs[node.inputs[0] is value]
        groups = self.units.structure.by_name
        return {
            name: needed & ~self.constants.zero_units(other, groups[name])
            for name, needed in needs.items()
        }

    def _adds_nothing(self, node: Node, group: Group) -> Tensor:
        """The units whose terms in this operator's sum are all zero."""
        if node.role is Role.RECURRENCE:
            return self._recurrent(node, group)
        factors = node.inputs[:2] if node.role is Role.ATTENTION else node.inputs
        if node.name.startswith(("add", "badd")):
            factors = factors[1:]
        zeros = [self.constants.zero_units(v, group) for v in factors if v is not node.bias]
        return torch.stack(zeros).any(0)

    def _recurrent(self, node: Node, group: Group) -> Tensor:
        unread, zero = every(group, True), every(group, True)
        for value in node.inputs:
            if value.origin is Origin.WEIGHT and group in self.units.groups(value.axes[1:2]):
                columns = self.constants.vector(value, 1) != 0
                unread &= ~self.units.touched(value.axes[1:2], group, columns)
        for value in (node.inputs[0], *node.outputs):
            if group in self.units.groups(value.axes):
                zero &= self.constants.zero_units(value, group)
        return unread | zero

    def _block(self, group: Group, cause: Cause, node: Node, units: Tensor) -> None:
        self.obstacles[group.name].append(Obstacle(cause, node, units))


def blocked(group: Group, obstacles: Sequence[Obstacle]) -> Tensor:
    return torch.stack([every(group, False), *(obstacle.units for obstacle in obstacles)]).any(0)
