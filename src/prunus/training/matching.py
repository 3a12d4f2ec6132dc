"""Which hidden states of a pruned model to compare with which entries of the dense model's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.state import join
from prunus.coupling.structure import Group
from prunus.cuts.analysis import Analysis
from prunus.surgery import history
from prunus.tracing.algebra.layout import Layout, positions


def is_renumbered(student: nn.Module, teacher: nn.Module | None) -> bool:
    """Whether items of a list were deleted, so that the names no longer pair up."""
    if teacher is None or not isinstance(student, nn.ModuleList | nn.Sequential):
        return False
    return dict(student.named_children()).keys() != dict(teacher.named_children()).keys()


def repeated_layers(student: nn.Module, teacher: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost items of lists of modules: a transformer's layers, or a ResNet's blocks."""
    is_list = isinstance(student, nn.ModuleList | nn.Sequential)
    theirs, ours = dict(teacher.named_children()), dict(student.named_children())
    if is_renumbered(student, teacher):
        return
    for key, child in ours.items():
        if key not in theirs or next(child.parameters(), None) is None:
            continue
        if is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield join(prefix, key)
        else:
            yield from repeated_layers(child, theirs[key], join(prefix, key))


class Matcher:
    """Narrows the teacher's hidden states to the units that the student has kept."""

    def __init__(self, student: nn.Module, teacher: nn.Module, example: Call) -> None:
        self._student, self._teacher, self._example = student, teacher, example
        self._layouts: dict[str, list[Layout]] | None = None
        self._groups: tuple[Group, ...] = ()
        self._indices: dict[tuple[str, int, int], Tensor] = {}

    def narrow(self, name: str, values: Tensor, like: Tensor) -> Tensor:
        for dim, (size, wanted) in enumerate(zip(values.shape, like.shape, strict=False)):
            if size != wanted:
                # The student may go on shrinking, so its width is part of the key.
                if (name, dim, wanted) not in self._indices:
                    self._indices[name, dim, wanted] = self._kept(name, dim, size).to(values.device)
                values = values.index_select(dim, self._indices[name, dim, wanted])
        if values.shape != like.shape:
            raise PrunusError(
                f"{name} gives {tuple(like.shape)}, which no pruning of the teacher explains. The "
                "teacher must be a copy of the model from before it was pruned. Or pass "
                "hidden_weight=0."
            )
        return values

    def _kept(self, name: str, dim: int, size: int) -> Tensor:
        layouts = self._analysed().get(name, [])
        stays = torch.ones(size, dtype=torch.bool, device="cpu")
        layout = layouts[dim] if dim < len(layouts) else ()
        atoms = {atom for box in layout for atom in box.atoms}
        kept = _kept_positions(self._student, self._teacher)
        for group in self._groups:
            member = group.members[0]
            if atoms.issuperset(member.atoms) and (member.tensor, member.dim) in kept:
                gone = ~torch.isin(member.positions, kept[member.tensor, member.dim]).any(1)
                stays[positions(layout, member.atoms)[gone].flatten()] = False
        return stays.nonzero().flatten()

    def _analysed(self) -> dict[str, list[Layout]]:
        if self._layouts is None:
            with torch.autocast(next(self._teacher.parameters()).device.type, enabled=False):
                findings = Analysis(self._teacher, [self._example]).findings
            self._groups = findings.structure.groups
            self._layouts = {}
            for scope in findings.tape.runs[0].scopes:
                floats = [value for value in scope.outputs if value.dtype.is_floating_point]
                if floats:
                    self._layouts[scope.name] = list(map(findings.atoms.layout, floats[0].axes))
        return self._layouts


def _kept_positions(student: nn.Module, teacher: nn.Module) -> dict[Any, Tensor]:
    """In the teacher's indices, which differ from the original ones if it was pruned too."""
    ours, theirs = (
        {(edit.tensor, edit.dim): torch.tensor(edit.keep, device="cpu") for edit in edits.slices}
        for edits in (history(student), history(teacher))
    )
    return {
        key: torch.isin(theirs[key], kept).nonzero().flatten() if key in theirs else kept
        for key, kept in ours.items()
    }
