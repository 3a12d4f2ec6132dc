"""Counts that a config can state, as near as possible to those that were asked for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import nn

from prunus.base.arguments import some
from prunus.base.attributes import Path
from prunus.base.errors import PrunusError
from prunus.coupling.counts import default_step
from prunus.coupling.structure import COUNTED_KINDS, Counts, Group, Member, Structure
from prunus.cuts.uniform.fields import Builder, Field, find_fields
from prunus.cuts.uniform.runtimes import LANGUAGE_MODELS, Runtime
from prunus.libraries.empty import Blueprint
from prunus.libraries.registry import configured_parts, library_of
from prunus.libraries.transformers_inputs import is_causal

TRIES = 64
ATTENTION = ("heads", "kv_heads", "head_dim")


@dataclass(eq=False)
class Family:
    """Groups that the config can only resize together, each by the same share."""

    groups: list[Group]
    fields: list[Field]

    def counts(self, share: Fraction) -> dict[int, int]:
        return {group.atom: int(group.section_size * share) for group in self.groups}

    def shares(self, round_to: int | None, runtime: Runtime | None) -> list[Fraction]:
        """The shares that leave every group a whole, and where possible a round, count."""
        parts = math.gcd(*(group.section_size for group in self.groups))
        shares = [Fraction(kept, parts) for kept in range(parts, 0, -1)]
        if any(group.kind in COUNTED_KINDS for group in self.groups):
            return shares
        narrowest = min(group.size for group in self.groups)
        step = round_to or default_step(narrowest)
        if runtime and not round_to:
            step = max(step, runtime.multiple(narrowest))
        return [share for share in shares if share == 1 or narrowest * share % step == 0]


class Widths:
    """What one model's config can state about its groups."""

    def __init__(
        self, model: nn.Module, structure: Structure, runtime: Runtime | None = None
    ) -> None:
        """The model may also hold the one that has a config."""
        parts = configured_parts(model)
        prefix, part = next(iter(parts.items())) if len(parts) == 1 else ("", model)
        library = library_of(part)
        recipe = library.recipe(part) if library.config_attribute else None
        if recipe is None:
            raise PrunusError(
                f"uniform=True needs a stock transformers or diffusers model, whose config states "
                f"its widths, and {type(model).__name__} is none. Leave uniform out, and use "
                "prunus.save and prunus.load."
            )
        self.structure, self.builder = structure, Builder(library, recipe, prefix)
        dense = self.builder.build({})
        if dense is None or dense.shapes != Blueprint.of(part, prefix).shapes:
            raise PrunusError(
                "This model's config no longer describes it, so uniform=True cannot make it plain. "
                "Merge any adapters, and start from a model that was not pruned unevenly."
            )
        self.dense, self.runtime = dense, runtime
        self.default = LANGUAGE_MODELS if is_causal(part) else None
        self.fields = find_fields(self.builder, dense, structure)
        self.left_whole: dict[str, str] = {}
        """Why each of these selected groups cannot follow the request."""
        self.families: list[Family] = []

    def movable(self, selected: Iterable[str]) -> list[str]:
        """Those of the selected groups that the config can resize. ``even_out`` works on them."""
        self.left_whole = {}
        self.families = list(self._movable(set(selected)))
        if not self.families and self.left_whole:
            raise self._nothing()
        return [group.name for family in self.families for group in family.groups]

    def _movable(self, selected: set[str]) -> Iterator[Family]:
        for family in _families(self.structure, self.fields):
            chosen = [group.name for group in family.groups if group.name in selected]
            others = [group for group in family.groups if group.name not in selected]
            if not family.fields:
                reason = "no field of the config states its width"
            elif any(self._reaches_outside(group) for group in family.groups):
                reason = "it reaches layers that the config does not describe"
            elif others:
                names = " and ".join(field.name for field in family.fields)
                reason = (
                    f"the config ({names}) ties it to the {others[0].kind} group "
                    f"{others[0].name}, which is not selected"
                )
            else:
                yield family
                continue
            self.left_whole |= dict.fromkeys(chosen, reason)

    def _reaches_outside(self, group: Group) -> bool:
        prefix = self.builder.prefix
        return bool(prefix) and not all(m.tensor.startswith(f"{prefix}.") for m in group.members)

    def notes(self, cut: Collection[str]) -> Iterator[str]:
        """Why selected groups stay whole, other than those that are ``cut``."""
        whole = {name: why for name, why in self.left_whole.items() if name not in cut}
        for reason in dict.fromkeys(whole.values()):
            names = [name for name in whole if whole[name] == reason]
            yield f"Left whole for a plain checkpoint: {some(names)}, as {reason}."

    def _nothing(self) -> PrunusError:
        lines = (f"  {name}: {why}" for name, why in list(self.left_whole.items())[:8])
        limit = f"for {self.runtime.name}" if self.runtime else "with uniform=True"
        advice = f"Nothing can be pruned {limit}. Select more kinds, or leave it out."
        return PrunusError("\n".join([advice, *lines]))

    def even_out(
        self, wanted: Counts, round_to: int | None, ratios: Mapping[str, float] | None = None
    ) -> dict[int, int]:
        """The nearest counts from which the library builds exactly the pruned shapes."""
        runtime = self.runtime or (None if round_to else self.default)
        options = [
            self._options(linked, wanted, round_to, ratios or {}, runtime)
            for linked in self._linked()
        ]
        full = dict(self.structure.full)
        counts = full | {atom: n for choices in options for atom, n in choices[0].items()}
        if not self.can_state(counts):
            counts = full
            for choices in options:
                tries = (counts | choice for choice in choices[:TRIES])
                counts = next(filter(self.can_state, tries), counts)
        for family in self.families:
            names = " and ".join(field.name for field in family.fields)
            judge = self.runtime.name if self.runtime else "the config"
            reason = f"{judge} accepts no value of {names} that is nearer to the request"
            held = (g for g in family.groups if wanted[g.atom] < full[g.atom] == counts[g.atom])
            self.left_whole |= {group.name: reason for group in held}
        if counts == full != wanted:
            raise self._nothing()
        return counts

    def _linked(self) -> list[list[Family]]:
        """Families whose product a field states (query heads), with the coarse choices first."""
        owner = {group.atom: family for family in self.families for group in family.groups}
        sets: list[list[Family]] = []
        for family in sorted(self.families, key=lambda f: -len(f.groups[0].members[0].atoms)):
            if not any(family in linked for linked in sets):
                atoms = family.groups[0].members[0].atoms
                sets.append(list(dict.fromkeys(owner[atom] for atom in atoms if atom in owner)))
        return sorted(sets, key=lambda linked: min(g.size for f in linked for g in f.groups))

    def _options(
        self,
        linked: Sequence[Family],
        wanted: Counts,
        round_to: int | None,
        ratios: Mapping[str, float],
        runtime: Runtime | None,
    ) -> list[dict[int, int]]:
        targets = [
            Fraction(sum(wanted[g.atom] for g in f.groups), sum(g.section_size for g in f.groups))
            for f in linked
        ]
        # The wanted counts were rounded once already, so aim for the ratio itself if there is one.
        asked = {ratios.get(group.name) for family in linked for group in family.groups}
        ratio = asked.pop() if len(asked) == 1 else None
        total = math.prod(targets) if ratio is None else 1 - Fraction(str(ratio))

        def distance(shares: Sequence[Fraction]) -> tuple[Any, Any]:
            apart = (abs(share - target) for share, target in zip(shares, targets, strict=True))
            return abs(math.prod(shares) - total), sum(apart)

        options = []
        for shares in sorted(
            itertools.product(*(f.shares(round_to, runtime) for f in linked)), key=distance
        ):
            parts = (family.counts(share) for family, share in zip(linked, shares, strict=True))
            counts = {atom: count for part in parts for atom, count in part.items()}
            everywhere = {**self.structure.full, **counts}
            if None in self.values(everywhere).values():
                continue
            if runtime is None or self._suits(runtime, linked, everywhere, bool(round_to)):
                options.append(counts)
        return options

    def _suits(
        self, runtime: Runtime, linked: Sequence[Family], counts: Counts, is_rounded: bool
    ) -> bool:
        """Whether each matrix that these families change has sides that the runtime takes."""
        config = self.builder.recipe["config"]
        if not runtime.frees_heads(config) and not self._heads_fill_the_stream(counts):
            return False
        # The groups of one family differ only in their layer, so one of each kind speaks for all.
        groups = {(g.kind, g.size): g for family in linked for g in family.groups}.values()
        for group in groups:
            if group.kind == "experts" or counts[group.atom] == group.section_size:
                continue
            for member in group.members:
                shape = self.dense.shapes.get(member.tensor, ())
                if len(shape) > 1:
                    is_input = member.dim == len(shape) - 1
                    step = runtime.multiple(shape[member.dim], is_input)
                    if _size(member, counts) % (min(step, runtime.inputs) if is_rounded else step):
                        return False
        return True

    def _heads_fill_the_stream(self, counts: Counts) -> bool:
        """Whether attention has shrunk by just the share that the residual stream has."""
        shares = {
            (group.kind, group.size): Fraction(counts[group.atom], group.section_size)
            for group in self.structure.groups
        }
        attention = math.prod(share for (kind, _), share in shares.items() if kind in ATTENTION)
        return attention == math.prod(n for (kind, _), n in shares.items() if kind == "residual")

    def values(self, counts: Counts) -> dict[Path, int | float | None]:
        """The fields that change, and their new values."""
        values = ((field, field.value_at(self.structure, counts)) for field in self.fields)
        return {field.path: value for field, value in values if value != field.value}

    def can_state(self, counts: Counts) -> bool:
        if not all(condition.holds(counts) for condition in self.structure.conditions):
            return False
        built = self.builder.build(self.values(counts))
        if built is None or _scales(built) != _scales(self.dense):
            return False
        shapes = {name: list(shape) for name, shape in self.dense.shapes.items()}
        for member in (member for group in self.structure.groups for member in group.members):
            if member.tensor in shapes:
                shapes[member.tensor][member.dim] = _size(member, counts)
        return shapes == {k: list(v) for k, v in built.shapes.items()}


def _size(member: Member, counts: Counts) -> int:
    boxes = (box.factors for box in member.layout)
    return sum(math.prod(counts.get(f.atom, f.size) for f in factors) for factors in boxes)


def _scales(blueprint: Blueprint) -> list[float]:
    """A config that changed one of these would change what the kept weights compute."""
    return [value for value in blueprint.numbers.values() if isinstance(value, float)]


def _families(structure: Structure, fields: Sequence[Field]) -> list[Family]:
    family_of = {group.atom: Family([group], []) for group in structure.groups}
    free = {group.atom for field in fields if field.dimensions for group in field.groups}
    outer = {group.atom for group in structure.groups if group.kind != "head_dim"}
    layouts = {(m.tensor, m.dim): m.layout for group in structure.groups for m in group.members}
    for field in fields:
        own = [group.atom for group in field.groups]
        # A width with no field of its own, such as 4 * hidden_size, follows this one.
        boxes = (box for dim in sorted(field.dimensions) for box in layouts.get(dim, ()))
        factors = ([atom for atom in box.atoms if atom in outer] for box in boxes)
        followers = [atom for atoms in factors if free.isdisjoint(atoms) for atom in atoms]
        if own[0] not in outer:
            followers = []
        parts = list(dict.fromkeys(family_of[atom] for atom in (*own, *followers)))
        groups = [group for part in parts for group in part.groups]
        joined = Family(groups, [*(f for part in parts for f in part.fields), field])
        family_of |= {group.atom: joined for group in groups}
    return list(dict.fromkeys(family_of.values()))
