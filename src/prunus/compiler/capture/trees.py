"""Takes the tensors out of a call's arguments, and puts tensors back into its result."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.nested import MAX_NESTING, tensors_in
from prunus.compiler.capture.structure import SCALARS
from prunus.compiler.errors import Uncapturable


def flatten(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    """Collect the tensors, and return everything else about the value except their sizes."""
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter:
        if value.layout != torch.strided or value.is_nested:
            raise Uncapturable("an argument is a sparse or nested tensor")
        tensors.append(value)
        return value.dtype, value.device, value.ndim
    if depth > MAX_NESTING:
        raise Uncapturable(f"its arguments are nested more than {MAX_NESTING} deep")
    if isinstance(value, tuple | list):
        return kind, *[flatten(item, tensors, depth + 1) for item in value]
    if isinstance(value, dict):
        return kind, *[(key, flatten(item, tensors, depth + 1)) for key, item in value.items()]
    if isinstance(value, SCALARS):
        return kind, value
    if kind is torch.Generator:
        return kind
    raise Uncapturable(f"an argument is a {kind.__name__}, and not a tensor or a plain value")


def refill(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy of a value that `flatten` took, with other tensors in the same places."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, tuple | list):
        return sequence_like(value, [refill(item, tensors) for item in value])
    if isinstance(value, Mapping):
        result: Any = copy.copy(value)
        for key, item in value.items():
            result[key] = refill(item, tensors)
        return result
    return _Unusable() if isinstance(value, torch.Generator) else value


@contextmanager
def unchanged(arguments: Any) -> Iterator[None]:
    """Refuse a model that edits a list or dict of the caller's, since a graph would not."""
    before = list(_contents(arguments))
    yield
    after = list(_contents(arguments))
    if len(before) != len(after) or not all(map(operator.is_, before, after)):
        raise Uncapturable("it changes a list or dict among its arguments")


def _contents(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _contents(item)


class _Unusable:
    """For a generator, which many models take and ignore. One that uses it fails to trace."""


def sequence_like(original: Any, items: list[Any]) -> Any:
    return original._make(items) if hasattr(original, "_make") else type(original)(items)


class Template:
    """A model's result, of any class, with blanks where its tensors were."""

    def __init__(self, result: Any) -> None:
        traced = distinct_tensors(result)
        self._blanks = [torch.empty(0) for _ in traced]
        self._result = _substitute(result, traced, self._blanks)

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        if isinstance(self._result, Tensor):
            return tensors[0]
        return _substitute(self._result, self._blanks, tensors)


def distinct_tensors(value: Any) -> list[Tensor]:
    def refuse_symbols(item: Any) -> bool:
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Uncapturable("it returns a Python number that depends on its inputs")
        return False

    return list({id(tensor): tensor for tensor in tensors_in(value, refuse_symbols)}.values())


def _substitute(value: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    return copy.deepcopy(value, dict(zip(map(id, old), new, strict=True)))
