"""The forms that an example or a batch can take, and how each one calls a model."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any

from torch import Tensor, nn

from prunus.base.errors import PrunusError

MAX_NESTING = 64

Call = Callable[[nn.Module], Any]


class Inputs:
    """Positional and keyword arguments for one call of a model."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __call__(self, model: nn.Module) -> Any:
        # Models write into their arguments (caches, lists, in-place operators).
        return self.map(lambda tensor: tensor.detach().clone()).call_directly(model)

    def call_directly(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def map(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        """A deep copy with ``change`` applied to every tensor."""
        parts = self.args, self.kwargs
        changed = {id(tensor): change(tensor) for tensor in tensors_in(parts)}
        args, kwargs = copy.deepcopy(parts, changed)
        return Inputs(*args, **kwargs)


def as_call(example: Any) -> Call:
    """Turn any accepted form of example into a function of the model."""
    if isinstance(example, Tensor):
        return Inputs(example)
    if isinstance(example, Mapping):
        if not all(isinstance(key, str) for key in example):
            raise PrunusError(
                "A dict gives keyword arguments. To pass it whole, use prunus.Inputs(it)."
            )
        return Inputs(**example)
    if isinstance(example, tuple | list):
        return Inputs(*example)
    if callable(example) and not isinstance(example, nn.Module):
        return example  # type: ignore[no-any-return]
    raise PrunusError(
        f"An example cannot be a {type(example).__name__}. Pass a tensor, a tuple of arguments, "
        "a dict of keyword arguments, prunus.Inputs(...) or a function of the model."
    )


def as_calls(data: Iterable[Any], example: Call) -> Iterator[Call]:
    """Turn each batch into a call, less the trailing items (labels) that the example lacks."""
    for batch in data:
        call = as_call(batch)
        if isinstance(batch, tuple | list) and isinstance(example, Inputs) and example.args:
            call = Inputs(*batch[: len(example.args)])
        yield call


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


def _children(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, list | tuple | deque | Set | ValuesView):
        return item
    if callable(item) or inspect.ismodule(item):
        return ()
    slots = (
        each
        for cls in type(item).__mro__
        if "__slots__" in vars(cls)
        for each in vars(cls).values()
    )
    names = [slot.__name__ for slot in slots if inspect.ismemberdescriptor(slot)]
    return [*getattr(item, "__dict__", {}).values(), *(getattr(item, name, None) for name in names)]
