"""What an analysis found, as plain data: enough to cut the model without running it again."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from prunus.base.attributes import Attribute
from prunus.tracing.algebra.layout import Box, Factor, Layout, positions
from prunus.tracing.algebra.polynomial import COMPARISONS, WHOLE, Condition, Polynomial

Kind = Literal["hidden", "residual", "heads", "kv_heads", "head_dim", "experts", "state"]
BlockKind = Literal["attention", "feed_forward", "convolution", "other"]

KINDS: tuple[str, ...] = get_args(Kind)
MAX_WIDTH = 1 << 24
COUNTED_KINDS = ("heads", "kv_heads", "experts")
BLOCK_KINDS: tuple[str, ...] = get_args(BlockKind)

# The units kept of each atom. For a group with sections, that is the number in each section.
Counts = Mapping[int, int]


@dataclass(frozen=True)
class Member:
    """One dimension of one tensor, along which a group's units lie."""

    tensor: str
    dim: int
    layout: Layout = field(repr=False)
    atoms: tuple[int, ...] = field(repr=False)

    @property
    def positions(self) -> Tensor:
        """Row ``u`` holds unit ``u``'s indices along ``dim``."""
        return positions(self.layout, self.atoms)


@dataclass(frozen=True)
class Group:
    """Units that are coupled across tensors, so that each must go from all members or none."""

    name: str
    kind: str
    size: int
    sections: int
    multiple: int
    tied_to: tuple[str, ...]
    exact: bool
    members: tuple[Member, ...] = field(repr=False)

    @property
    def atom(self) -> int:
        """The variable that stands for this group's count in costs and conditions."""
        return self.members[0].atoms[-1]

    @property
    def section_size(self) -> int:
        return self.size // self.sections


@dataclass(frozen=True)
class Block:
    """A residual branch: the model keeps every shape without it."""

    name: str
    kind: str
    layer: str | None  # the repeated layer that holds it
    modules: tuple[str, ...] = field(repr=False)  # the outermost ones that lie wholly inside
    groups: tuple[str, ...] = field(repr=False)  # those that no other part of the model shares
    params: int
    macs: int
    droppable: bool
    reason: str = field(default="", repr=False)  # why it is not droppable


@dataclass(frozen=True)
class Frozen:
    """A dimension of a weight, all or part of which cannot be pruned."""

    tensor: str
    dim: int
    reason: str
    operator: str = ""


@dataclass(frozen=True)
class Binding:
    """An integer attribute that states a width.

    ``read``: the model computes with it. ``named``: no run read it, but its name and value say
    which widths it may mean. ``equal``: only its value does, so it is reported and not rewritten.
    """

    attribute: Attribute
    value: int
    formulas: tuple[Polynomial, ...]
    evidence: Literal["read", "named", "equal"]


@dataclass(frozen=True)
class Rescale:
    """Weights that make up for an attention scale which follows the head size."""

    width: Polynomial
    tensor: str
    dim: int
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Structure:
    groups: tuple[Group, ...]
    shapes: dict[str, tuple[int, ...]]  # of every parameter and member
    optional: tuple[str, ...]  # members that are plain attributes, which a model may lack
    bindings: tuple[Binding, ...]
    rescales: tuple[Rescale, ...]
    conditions: tuple[Condition, ...]
    params: Polynomial
    macs: Polynomial

    @cached_property
    def by_name(self) -> dict[str, Group]:
        return {group.name: group for group in self.groups}

    @cached_property
    def by_atom(self) -> dict[int, Group]:
        return {group.atom: group for group in self.groups}

    @cached_property
    def full(self) -> Counts:
        return {group.atom: group.section_size for group in self.groups}

    def counts(self, keep: Mapping[str, Any]) -> dict[int, int]:
        groups = self.by_name
        kept = {groups[name].atom: len(keep[name]) // groups[name].sections for name in keep}
        return {**self.full, **kept}

    def remaining(self, keep: Mapping[str, Any]) -> dict[str, int]:
        """Each group's size after the cut. Query heads also go with their key-value head."""
        counts = self.counts(keep)
        return {
            group.name: group.size
            * math.prod(counts.get(atom, 1) for atom in group.members[0].atoms)
            // math.prod(self.full.get(atom, 1) for atom in group.members[0].atoms)
            for group in self.groups
        }

    def kept_positions(self, keep: Mapping[str, Any]) -> dict[tuple[str, int], Tensor]:
        """The indices that stay, for each dimension of each tensor that loses any."""
        masks: dict[tuple[str, int], Tensor] = {}
        for name, units in keep.items():
            group = self.by_name[name]
            gone = sorted(set(range(group.size)).difference(units))
            for member in group.members if gone else ():
                size = self.shapes[member.tensor][member.dim]
                everything = torch.ones(size, dtype=torch.bool, device="cpu")
                mask = masks.setdefault((member.tensor, member.dim), everything)
                mask[member.positions[gone].flatten()] = False
        return {key: mask.nonzero().flatten() for key, mask in masks.items()}

    def shapes_after(self, keep: Mapping[str, Any]) -> dict[str, list[int]]:
        shapes = {tensor: list(shape) for tensor, shape in self.shapes.items()}
        for (tensor, dim), kept in self.kept_positions(keep).items():
            shapes[tensor][dim] = len(kept)
        return shapes

    def to_json(self) -> dict[str, Any]:
        return {
            "groups": [
                {**vars(group), "members": [list(vars(m).values()) for m in group.members]}
                for group in self.groups
            ],
            "shapes": self.shapes,
            "optional": self.optional,
            "bindings": [
                [*b.attribute, b.value, [formula.to_json() for formula in b.formulas], b.evidence]
                for b in self.bindings
            ],
            "rescales": [[r.width.to_json(), r.tensor, r.dim, r.positions] for r in self.rescales],
            "conditions": [
                [c.value.to_json(), c.relation, c.place, c.divisor.to_json()]
                for c in self.conditions
            ],
            "params": self.params.to_json(),
            "macs": self.macs.to_json(),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Structure:
        """Raises ``ValueError``, ``TypeError`` or ``LookupError`` on anything malformed."""
        formula = Polynomial.from_json
        shapes = {name: tuple(shape) for name, shape in dict(data["shapes"]).items()}
        if any(relation not in (*COMPARISONS, WHOLE) for _, relation, *_ in data["conditions"]):
            raise ValueError("a condition has an unknown relation")
        structure = Structure(
            tuple(_group_from_json(group, shapes) for group in data["groups"]),
            shapes,
            tuple(data["optional"]),
            tuple(
                Binding(Attribute(module, tuple(path)), value, tuple(map(formula, options)), how)
                for module, path, value, options, how in data["bindings"]
            ),
            tuple(
                Rescale(formula(w), name, dim, tuple(at)) for w, name, dim, at in data["rescales"]
            ),
            tuple(
                Condition(formula(value), relation, place, formula(divisor))
                for value, relation, place, divisor in data["conditions"]
            ),
            formula(data["params"]),
            formula(data["macs"]),
        )
        structure._require_consistent()
        return structure

    def _require_consistent(self) -> None:
        formulas = [
            self.params,
            self.macs,
            *(formula for binding in self.bindings for formula in binding.formulas),
            *(rescale.width for rescale in self.rescales),
            *(part for each in self.conditions for part in (each.value, each.divisor)),
        ]
        if any(atom not in self.full for formula in formulas for atom in formula.variables):
            raise ValueError("a formula names a group that there is not")
        for rescale in self.rescales:
            size = self.shapes[rescale.tensor][rescale.dim]
            if not all(position in range(size) for position in rescale.positions):
                raise ValueError(f"a position lies outside {rescale.tensor}")


def _group_from_json(data: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> Group:
    members = []
    for tensor, dim, boxes, atoms in data["members"]:
        layout = tuple(Box(offset, tuple(Factor(*f) for f in factors)) for offset, factors in boxes)
        sizes = {factor.atom: factor.size for box in layout for factor in box.factors}
        if sum(box.size for box in layout) != shapes[tensor][dim]:
            raise ValueError(f"the layout of {tensor} does not fill it")
        if not _is_permutation(layout):
            raise ValueError(f"the layout of {tensor} does not hold each position once")
        if math.prod(sizes[atom] for atom in atoms) != data["size"]:
            raise ValueError(f"{tensor} does not hold the units of {data['name']}")
        members.append(Member(tensor, dim, layout, tuple(atoms)))
    if not members or data["kind"] not in KINDS or data["size"] % data["sections"]:
        raise ValueError(f"{data['name']} is no whole group")
    return Group(**{**data, "tied_to": tuple(data["tied_to"]), "members": tuple(members)})


@lru_cache(maxsize=64)  # most members of a group share one
def _is_permutation(layout: Layout) -> bool:
    numbers = [number for box in layout for number in (box.offset, *chain(*box.factors))]
    size = sum(box.size for box in layout)
    if not all(type(number) is int for number in numbers) or not 0 < size <= MAX_WIDTH:
        return False
    found = torch.cat([box.grid().flatten() for box in layout]).sort().values
    return torch.equal(found, torch.arange(size, device="cpu"))
