"""The cut that removes units from groups."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from prunus.base.errors import PrunusError
from prunus.coupling.structure import Group, Structure
from prunus.cuts.plan.cut import Cut, Totals
from prunus.cuts.uniform.widths import Widths
from prunus.cuts.uniform.writing import write_config
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Surgery
from prunus.surgery.blame import GroupsFailed, Keep, blame
from prunus.surgery.checks import Check
from prunus.surgery.cutting import cut, require_same_model


@dataclass
class WidthCut(Cut):
    """With ``uniform``, the model's config must be able to state the widths, and then does."""

    keep: dict[str, list[int]]
    structure: Structure = field(repr=False)
    uniform: bool = False
    # What the config can state, where an analysis has found that out already.
    widths: Widths | None = field(default=None, repr=False, compare=False)

    type = "widths"

    @property
    def before(self) -> Totals:
        return self._totals({})

    @property
    def after(self) -> Totals:
        return self._totals(self.validated())

    def _totals(self, keep: dict[str, list[int]]) -> Totals:
        counts = self.structure.counts(keep)
        return Totals(int(self.structure.params(counts)), int(self.structure.macs(counts)))

    def validated(self) -> dict[str, list[int]]:
        """``keep`` in ascending lists, without whole groups. Raises if the model would break."""
        groups, keep = self.structure.by_name, {}
        for name, given in self.keep.items():
            if name not in groups:
                raise PrunusError(f"The plan keeps units of {name!r}, which is not a group.")
            units = _checked_units(groups[name], given)
            if len(units) < groups[name].size:
                keep[name] = units
        counts = self.structure.counts(keep)
        for condition in self.structure.conditions:
            if not condition.holds(counts):
                involved = (self.structure.by_atom[atom] for atom in condition.variables)
                sizes = ", ".join(
                    f"{g.name} ({counts[g.atom] * g.sections} of {g.size})" for g in involved
                )
                raise PrunusError(
                    f"The model's code ({condition.place}) cannot work with these counts: {sizes}. "
                    "See each group's multiple and tied_to."
                )
        return keep

    def apply(self, surgery: Surgery, checks: Sequence[Check]) -> list[str]:
        keep = self.validated()
        require_same_model(surgery.model, self.structure)
        notes = self._cut(surgery, keep, checks)
        guard_saving(surgery.model)
        return notes

    def _cut(
        self, surgery: Surgery, keep: dict[str, list[int]], checks: Sequence[Check]
    ) -> list[str]:
        if not self.uniform:
            return cut(surgery, self.structure, keep, checks=checks)
        widths = self.widths or Widths(surgery.model, self.structure)
        counts = self.structure.counts(keep)
        if not widths.can_state(counts):
            raise PrunusError("The model's config cannot state these widths. Leave uniform out.")
        notes = cut(surgery, self.structure, keep, checks=checks)
        write_config(surgery, widths, counts, [check for check in checks if not check.training])
        return notes

    def blame(self, model: nn.Module, checks: Sequence[Check]) -> GroupsFailed | None:
        """The groups whose cut makes the model fail, whatever values it has."""

        def attempt(surgery: Surgery, keep: Keep) -> None:
            cut(surgery, self.structure, keep, checks=checks)
            for check in checks:
                Check.run(check, model)

        return blame(model, self.structure, self.validated(), attempt)

    def describe(self) -> dict[str, Any]:
        kept = self.structure.remaining(self.keep)
        groups = [
            {"name": group.name, "kind": group.kind, "size": group.size, "kept": kept[group.name]}
            for group in self.structure.groups
            if group.name in self.keep
        ]
        return {"groups": groups}

    def to_json(self) -> dict[str, Any]:
        uniform = {"uniform": True} if self.uniform else {}
        return {"keep": self.validated(), **uniform, "structure": self.structure.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        structure = Structure.from_json(data["structure"])
        return cls(dict(data["keep"]), structure, bool(data.get("uniform")))


def _checked_units(group: Group, given: Iterable[Any]) -> list[int]:
    try:
        units = sorted(map(operator.index, given))
    except TypeError as error:
        raise PrunusError(f"The units of {group.name} must be a list of integers.") from error
    if not units:
        raise PrunusError(f"The plan would leave {group.name} with no units. Keep at least one.")
    if len(set(units)) < len(units) or units[0] < 0 or units[-1] >= group.size:
        raise PrunusError(
            f"The units of {group.name} must be distinct, from 0 to {group.size - 1}."
        )
    per_section = [0] * group.sections
    for unit in units:
        per_section[unit // group.section_size] += 1
    if len(set(per_section)) > 1:
        raise PrunusError(
            f"{group.name} has {group.sections} sections of {group.section_size} units, which must "
            f"all keep the same number, not {per_section}."
        )
    return units
