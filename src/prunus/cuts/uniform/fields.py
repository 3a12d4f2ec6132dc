"""Find which widths each config field controls, by building the model with that field changed."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from prunus.base import attributes
from prunus.base.attributes import Path
from prunus.coupling.structure import COUNTED_KINDS, Counts, Group, Structure
from prunus.libraries.base import Library, Recipe
from prunus.libraries.empty import Blueprint, skeleton

# Heads and their size are often equal numbers, and doubling either doubles the same dimensions.
STATES_A_COUNT = re.compile(r"(head|expert)s?(_kv)?$")
STATES_A_RATIO = re.compile(r"ratio|mult|expan")
MAY_BE_UNSET = re.compile(r"inner|dim|size|heads")
TRIAL_VALUE = 48

Dimension = tuple[str, int]


@dataclass(frozen=True)
class Field:
    """A config field that grows in proportion to each of its groups."""

    path: Path
    value: int | float
    groups: tuple[Group, ...]
    dimensions: frozenset[Dimension]
    """Those that change when this field alone does."""

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def value_at(self, structure: Structure, counts: Counts) -> int | float | None:
        """None if that is not a value of the field's type."""
        value = Fraction(self.value)
        for atom in _stated_atoms(self.groups[0]):
            value *= Fraction(counts.get(atom, 1), structure.full.get(atom, 1))
        if isinstance(self.value, float):
            return float(value)
        return int(value) if value.denominator == 1 else None


class Builder:
    """Builds variants of one model without weights. ``prefix`` is its name in what holds it."""

    def __init__(self, library: Library, recipe: Recipe, prefix: str) -> None:
        self.library, self.recipe, self.prefix = library, recipe, prefix
        self.implied: dict[Path, int] = {}
        plain = self.build({})
        for path, value in library.implied_settings(recipe["config"]).items():
            # Keep it if the model reads it, and is the same with it.
            if self.build({path: value}) == plain != self.build({path: 2 * value}):
                self.implied[path] = value

    def build(self, values: Mapping[Path, Any], implied: bool = True) -> Blueprint | None:
        """None if the library refuses these values."""
        recipe = copy.deepcopy(self.recipe)
        for path, value in {**(self.implied if implied else {}), **values}.items():
            attributes.write(recipe["config"], path, value)
        try:
            return Blueprint.of(skeleton(self.library, recipe), self.prefix)
        except Exception:
            return None


def find_fields(builder: Builder, dense: Blueprint, structure: Structure) -> list[Field]:
    sizes, fields = {_stated_size(group) for group in structure.groups}, []
    for path, value in (dict(leaves(builder.recipe["config"], ())) | builder.implied).items():
        label = attributes.Attribute("", path).label
        is_ratio = bool(STATES_A_RATIO.search(label)) and type(value) in (int, float)
        if value is None and MAY_BE_UNSET.search(label):
            trials = [TRIAL_VALUE]
        elif is_ratio or (type(value) is int and value in sizes and not label.endswith("_id")):
            trials = [value * 2, value // 2]
        else:
            continue
        builds = (builder.build({path: trial}) for trial in trials)
        changed = next((each for each in builds if each is not None), None)
        if changed is None or changed.shapes.keys() != dense.shapes.keys():
            continue
        dimensions = _changed_dimensions(dense, changed)
        counts = bool(STATES_A_COUNT.search(label))
        groups = [
            group
            for group in structure.groups
            if (group.kind in COUNTED_KINDS) == counts
            and (group.kind == "hidden" if is_ratio else value in (None, _stated_size(group)))
            and (_touches(group, dimensions) or (counts and _is_inside(group, dense, changed)))
        ]
        if groups and (is_ratio or len(set(map(_stated_size, groups))) == 1):
            fields.append(Field(path, value or _stated_size(groups[0]), tuple(groups), dimensions))
    return fields


def _stated_atoms(group: Group) -> tuple[int, ...]:
    """A config counts all the query heads, but the dimensions of one head."""
    return (group.atom,) if group.kind == "head_dim" else group.members[0].atoms


def _stated_size(group: Group) -> int:
    return group.section_size if group.kind == "head_dim" else group.size


def leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict | list):
        for key, item in attributes.entries(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def _changed_dimensions(before: Blueprint, after: Blueprint) -> frozenset[Dimension]:
    return frozenset(
        (name, dim)
        for name, shape in before.shapes.items()
        for dim, (old, new) in enumerate(zip(shape, after.shapes[name], strict=False))
        if old != new
    )


def _touches(group: Group, dimensions: frozenset[Dimension]) -> bool:
    return any((member.tensor, member.dim) in dimensions for member in group.members)


def _is_inside(group: Group, before: Blueprint, after: Blueprint) -> bool:
    """Where heads only divide a width, their number shows in attributes and not in shapes."""
    changed = {key[0] for key, value in before.numbers.items() if after.numbers.get(key) != value}
    prefixes = tuple(f"{module}." for module in changed)
    return any(member.tensor.startswith(prefixes) for member in group.members)
