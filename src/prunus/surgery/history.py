"""All the structural edits that lead from a freshly built model to a pruned one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from prunus.base.attributes import RECORD, Attribute
from prunus.base.errors import PrunusError
from prunus.base.private import registered_tensors
from prunus.base.state import join, named_tensors
from prunus.base.support import unwrap
from prunus.surgery.edits import RESTRUCTURINGS, Restructure, SetAttribute, Slice
from prunus.surgery.transaction import Surgery


@dataclass(frozen=True)
class History:
    """Indices are the original ones, and names those that modules have after restructuring."""

    restructurings: tuple[Restructure, ...] = ()
    slices: tuple[Slice, ...] = ()
    attributes: tuple[SetAttribute, ...] = ()
    optional: tuple[str, ...] = ()  # plain tensor attributes, which a fresh model may not have yet

    @contextmanager
    def replay(self, model: nn.Module) -> Iterator[Surgery]:
        """Apply the edits to a dense model, and take them back if the block raises."""
        with Surgery(model) as surgery:
            surgery.apply(self.restructurings)
            missing = set(self.optional).difference(named_tensors(surgery.model))
            surgery.apply(edit for edit in self.slices if edit.tensor not in missing)
            surgery.apply(self.attributes)
            yield surgery

    def to_json(self) -> dict[str, Any]:
        return {
            "restructurings": [vars(edit) for edit in self.restructurings],
            "slices": [edit_to_json(edit) for edit in self.slices],
            "attributes": [edit_to_json(edit) for edit in self.attributes],
            "optional": list(self.optional),
        }

    @staticmethod
    def from_json(data: Any) -> History:
        try:
            return History(
                tuple(_restructure(**edit) for edit in data["restructurings"]),
                tuple(_slice(**edit) for edit in data["slices"]),
                tuple(_set_attribute(**edit) for edit in data["attributes"]),
                tuple(map(str, data["optional"])),
            )
        except (LookupError, TypeError, ValueError) as error:
            raise PrunusError(f"The list of edits is damaged: {error}") from error


def history(model: nn.Module) -> History:
    restructurings, slices, attributes, optional = [], [], [], []
    for name, module in unwrap(model).named_modules():
        record = vars(module).get(RECORD, {})
        for how, options in record.get("restructurings", {}).values():
            restructurings.append(Restructure(name, how, options))
        for (key, dim), (size, keep) in record.get("slices", {}).items():
            slices.append(Slice(join(name, key), dim, size, keep))
            if key not in registered_tensors(module):
                optional.append(join(name, key))
        for path, (old, new) in record.get("attributes", {}).items():
            attributes.append(SetAttribute(Attribute(name, path), old, new))
    return History(tuple(restructurings), tuple(slices), tuple(attributes), tuple(optional))


def edit_to_json(edit: Slice | Restructure | SetAttribute) -> dict[str, Any]:
    if isinstance(edit, Slice):
        return {**vars(edit), "keep": list(edit.keep)}
    if isinstance(edit, Restructure):
        return vars(edit)
    module, path = edit.attribute
    return {"module": module, "path": list(path), "old": edit.old, "new": edit.new}


def edit_from_json(data: dict[str, Any]) -> Slice | Restructure | SetAttribute:
    if "tensor" in data:
        return _slice(**data)
    return _restructure(**data) if "how" in data else _set_attribute(**data)


def _restructure(module: str, how: str, options: dict[str, Any]) -> Restructure:
    if how not in RESTRUCTURINGS:
        raise ValueError(f"{how!r} is not a change that this version of prunus knows")
    return Restructure(str(module), how, dict(options))


def _slice(tensor: str, dim: int, size: int, keep: list[int]) -> Slice:
    numbers = [dim, size, *keep]
    if not keep or any(type(number) is not int or number < 0 for number in numbers):
        raise ValueError(f"the slice of {tensor} is not made of indices")
    if any(a >= b for a, b in itertools.pairwise([*keep, size])):
        raise ValueError(f"the slice of {tensor} does not ascend within its size")
    return Slice(str(tensor), dim, size, tuple(keep))


def _set_attribute(module: str, path: list[str | int], old: Any, new: Any) -> SetAttribute:
    # Only numbers: a string could name an implementation for a library to fetch and run.
    if not path or any(type(key) not in (str, int) for key in path):
        raise ValueError(f"{path} is not the path of an attribute")
    if not all(isinstance(value, int | float) for value in (old, new)):
        raise ValueError(f"{path[-1]} is not set from one number to another")
    return SetAttribute(Attribute(str(module), tuple(path)), old, new)
