"""Which units stay, as an object to look at, edit, store and apply."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.support import require_supported, unwrap
from prunus.coupling.structure import Block, Frozen, Group, Structure
from prunus.cuts.plan.curves import find_curves
from prunus.cuts.plan.removal import Removal
from prunus.cuts.plan.report import Report
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import SetValue, Surgery
from prunus.surgery.checks import Check, observe
from prunus.surgery.cutting import cut, require_same_model

FORMAT = 1
MAX_JSON_BYTES = 1 << 30


@dataclass
class Plan:
    """``keep`` maps a group's name to the units that stay. Groups that it omits stay whole."""

    keep: dict[str, list[int]]
    structure: Structure = field(repr=False)
    dropped: list[str] = field(default_factory=list)
    # What the analysis knew. None of it is stored in JSON.
    checks: tuple[Check, ...] = field(default=(), repr=False, compare=False)
    frozen: tuple[Frozen, ...] = field(default=(), repr=False, compare=False)
    left_alone: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    notes: list[str] = field(default_factory=list, repr=False, compare=False)
    blocks: tuple[Block, ...] = field(default=(), repr=False, compare=False)
    # What the ranking measured, for reports: by unit for each group, and by block or layer.
    scores: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)
    harm: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    removal: Removal = field(default=Removal(), repr=False)  # how ``dropped`` go; this is stored

    @property
    def params(self) -> int:
        """The number of parameters once the plan is applied."""
        counts = self.structure.counts(self.validated())
        return int(self.structure.params(counts)) - self.removal.params

    @property
    def macs(self) -> int:
        return int(self.structure.macs(self.structure.counts(self.validated()))) - self.removal.macs

    def apply(self, model: nn.Module, example: Any = None) -> Report:
        """Cut in place and run to check. A plan from JSON needs ``example`` for that."""
        return self.apply_with(model, {}, example)

    def apply_with(
        self, model: nn.Module, values: Mapping[str, Any], example: Any = None
    ) -> Report:
        """Like ``apply``, after giving some tensors new values of their present shapes."""
        keep, structure, inner = self.validated(), self.structure, unwrap(model)
        require_supported(inner)
        require_same_model(inner, structure)
        checks = (
            self.checks if example is None else (*self.checks, observe(inner, as_call(example)))
        )
        curves = find_curves(inner, [structure.by_name[n] for n in keep], self.scores, keep)
        with Surgery(model) as surgery:
            surgery.apply(SetValue(name, value) for name, value in values.items())
            notes = cut(surgery, structure, keep, checks=checks)
            surgery.apply(self.removal.edits)
            for check in checks:
                check.run(inner)
            guard_saving(inner)
        if not checks:
            notes.append("The cut model was not run, since the plan came without an example.")
        edits = tuple(edit for edit in surgery.edits if not isinstance(edit, SetValue))
        return Report(
            plan=self,
            params_before=int(structure.params(structure.full)),
            params_after=self.params,
            macs_before=int(structure.macs(structure.full)),
            macs_after=self.macs,
            left_alone={k: why for k, why in self.left_alone.items() if k not in keep},
            frozen=self.frozen,
            notes=(*self.notes, *notes),
            edits=edits,
            curves=curves,
            title=type(inner).__name__,
        )

    def validated(self) -> dict[str, list[int]]:
        """``keep`` in ascending lists, without whole groups. Raises if the model would break."""
        groups, keep = self.structure.by_name, {}
        for name, units in self.keep.items():
            if name not in groups:
                raise PrunusError(f"The plan keeps units of {name!r}, which is not a group.")
            if len(units := _checked_units(groups[name], units)) < groups[name].size:
                keep[name] = units
        if sorted(self.dropped) != sorted(self.removal.blocks):
            raise PrunusError(
                "A plan's dropped blocks cannot be edited. Call analysis.plan_without(names)."
            )
        if self.dropped and keep:
            raise PrunusError(
                "One plan either drops blocks or cuts units. Apply one, then analyse again."
            )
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

    def to_json(self) -> str:
        content = {"keep": self.validated(), "dropped": self.dropped}
        content |= {"removal": self.removal.to_json()} if self.dropped else {}
        return json.dumps({"prunus_plan": FORMAT, **content, "structure": self.structure.to_json()})

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        if not isinstance(text, str | bytes) or len(text) > MAX_JSON_BYTES:
            raise PrunusError(f"Pass a plan's JSON text, of at most {MAX_JSON_BYTES >> 20} MiB.")
        try:
            data = json.loads(text)
            if data["prunus_plan"] > FORMAT:
                raise PrunusError("This plan is from a newer version of prunus. Upgrade prunus.")
            structure = Structure.from_json(data["structure"])
            plan = Plan(dict(data["keep"]), structure, list(data["dropped"]))
            if plan.dropped:
                plan.removal = Removal.from_json(data["removal"])
            plan.validated()
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise PrunusError(f"This is not a whole prunus plan: {error!r}") from error
        return plan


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
