"""Find and replace the tensors in nested arguments and results."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set, ValuesView
from typing import Any, TypeVar

from torch import Tensor, nn

from prunus.base.errors import PrunusError

MAX_NESTING = 64

T = TypeVar("T")
_SEQUENCES = (list, tuple)  # a union would be built anew for each argument of each operator


def map_leaves(item: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """For the arguments and results of operators, which nest in plain containers only."""
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, _SEQUENCES):
        items = [map_leaves(each, kind, change) for each in item]
        return items if isinstance(item, list) else tuple(items)
    if type(item) is dict:
        return {key: map_leaves(each, kind, change) for key, each in item.items()}
    return item


def leaves(item: Any, kind: type[T]) -> list[T]:
    found: list[T] = []
    map_leaves(item, kind, found.append)
    return found


def map_tensors(value: T, change: Callable[[Tensor], Tensor]) -> T:
    """A deep copy of what a model takes or gives, with ``change`` applied to every tensor."""
    changed = {id(tensor): change(tensor) for tensor in tensors_in(value)}
    return copy.deepcopy(value, changed)


def tensors_in(value: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[Tensor]:
    """Every tensor inside containers, dataclasses and plain objects, in a defined order."""
    found: list[Tensor] = []
    seen: set[int] = set()
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif not (id(item) in seen or isinstance(item, nn.Module | type) or skip(item)):
            if depth > MAX_NESTING:
                raise PrunusError(f"Inputs and outputs may be nested at most {MAX_NESTING} deep.")
            seen.add(id(item))
            pending += [(child, depth + 1) for child in reversed(list(_children(item)))]
    return found


def is_function(item: Any) -> bool:
    """Some batch classes can be called too, but only to list their fields."""
    if not callable(item):
        return False
    call = inspect.unwrap(type(item).__call__)
    if not inspect.isfunction(call):
        return True
    return not (inspect.isgeneratorfunction(call) or hasattr(type(item), "keys"))


def _children(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, list | tuple | deque | Set | ValuesView):
        return item
    if is_function(item) or inspect.ismodule(item):
        return ()
    slots = (
        each
        for cls in type(item).__mro__
        if "__slots__" in vars(cls)
        for each in vars(cls).values()
    )
    names = [slot.__name__ for slot in slots if inspect.ismemberdescriptor(slot)]
    return [*getattr(item, "__dict__", {}).values(), *(getattr(item, name, None) for name in names)]
