"""Which units of a masked model can go, and the new biases that removing them takes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from prunus.coupling.counts import choose_counts
from prunus.coupling.findings import Findings
from prunus.coupling.magnitude import best_units
from prunus.coupling.shifts import Shifts
from prunus.coupling.structure import Group
from prunus.masks.constants import Constants
from prunus.masks.folding import find_folds, folded
from prunus.masks.units import Flags, Units, every
from prunus.masks.usage import Cause, Obstacle, Usage, blocked
from prunus.tracing.tape import Node, Role, Run, Tape


class RemovableUnits:
    """Two passes over the tape. ``tensors`` are the model's, less those that it changes."""

    def __init__(self, findings: Findings, tensors: Mapping[str, Tensor], exact: bool) -> None:
        self.findings, self.structure, self.exact = findings, findings.structure, exact
        self.units = Units(findings)
        self.constants = Constants(self.units, tensors, ignore_padding=not exact)
        runs = _telling_runs(findings.tape)
        for run in runs:
            self.constants.follow(run.nodes)
        self._nodes = {node for run in runs for node in run.nodes}
        self._folds = find_folds(Shifts(findings.tape, runs), self.constants)
        usage = Usage(self.constants, self._folds)
        for run in runs:
            usage.follow(run)
        self.obstacles = usage.obstacles
        made_up_for = {atom for each in self.structure.rescales for atom in each.width.variables}
        for group in self.structure.groups:
            if group.atom in findings.scales and group.atom not in made_up_for:
                self.obstacles[group.name].append(Obstacle(Cause.SCALE, None, every(group, True)))
        self.free: Flags = {group.name: self._free(group) for group in self.structure.groups}

    def masked(self, group: Group) -> Tensor:
        """The units that no layer feeds, or that no layer reads. They may still leave a trace."""
        reads = [
            obstacle
            for obstacle in self.obstacles[group.name]
            if obstacle.cause is Cause.USED
            and obstacle.node
            and obstacle.node.role is not Role.REDUCTION
        ]
        unread = (
            ~blocked(group, reads) if reads and group.kind != "experts" else every(group, False)
        )
        unfed = [self.unfed(group, node) for node in self.producers(group)]
        return unread | torch.stack(unfed).all(0) if unfed else unread

    def producers(self, group: Group) -> list[Node]:
        return [node for node in self.findings.producers[group.atom] if node in self._nodes]

    def unfed(self, group: Group, producer: Node) -> Tensor:
        out = producer.outputs[0]
        state = self.constants.state(out)
        if state is None or group not in self.units.groups(out.axes):
            return every(group, False)
        return ~self.units.touched(out.axes, group, state.isnan())

    def keep(self, free: Flags, round_to: int | None) -> dict[str, list[int]]:
        """Every unit that is not free, and as few others as the model's code allows."""
        groups = self.structure.groups
        fewest = {
            g.atom: max(1, int((~free[g.name]).view(g.sections, -1).sum(1).max())) for g in groups
        }
        shares = {group.atom: fewest[group.atom] / group.section_size for group in groups}
        counts = choose_counts(self.structure, shares, round_to, once=False, fewest=fewest)
        return {
            group.name: best_units(group, (~free[group.name]).float(), counts[group.atom])
            for group in groups
            if counts[group.atom] < group.section_size
        }

    def new_values(self, keep: Mapping[str, list[int]]) -> dict[str, Tensor]:
        kept = {name: every(self.structure.by_name[name], False) for name in keep}
        for name, units in keep.items():
            kept[name][units] = True
        return folded(self._folds, self.constants, kept)

    def _free(self, group: Group) -> Tensor:
        obstacles = self.obstacles[group.name]
        # With no obstacle, only a run that failed uses it. A state's width is the caller's too.
        if not obstacles or group.kind == "state":
            return every(group, False)
        free = ~blocked(group, obstacles)
        return free if self.exact else free | self.masked(group)


def _telling_runs(tape: Tape) -> list[Run]:
    """Those in eval mode, and those in train mode that reach more, such as an auxiliary head."""
    runs: list[Run] = []
    reached: set[str | None] = {None}
    for run in (run for run in tape.runs if run.finished):
        names = {value.weight for node in run.nodes for value in node.inputs}
        if not run.training or names - reached:
            runs.append(run)
            reached |= names
    return runs
