"""A model as a function of named tensors, and which of their sizes it lets vary."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Inputs
from prunus.base.nested import map_leaves, tensors_in

# By the number of dimensions, the names of those after the batch and the channels.
SIDES = {3: ("length",), 4: ("height", "width"), 5: ("depth", "height", "width")}
STRIDE = 32  # by which a picture grows, as most models that halve it can take


class Flat(nn.Module):
    """Takes the example's tensors in order, and returns the result's in order."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        takes = inspect.signature(model.forward).parameters
        no_cache = {"use_cache": False} if "use_cache" in takes else {}
        kwargs = no_cache | example.kwargs
        named = {**dict(zip(takes, example.args, strict=False)), **kwargs}
        names = dict(_named(named, ""))
        self.model = model
        self.tensors: list[Tensor] = []
        self._template = map_leaves((example.args, kwargs), Tensor, self._take)
        if len(self.tensors) != len(tensors_in((example.args, kwargs))) or not self.tensors:
            raise PrunusError(
                "An exported model takes tensors, which may lie in tuples, lists and dicts. "
                "Wrap the model in a module that takes those."
            )
        by_id = {id(tensor): name for name, tensor in names.items()}
        found = [by_id.get(id(tensor), "") for tensor in self.tensors]
        is_clear = all(found) and len(set(found)) == len(found)
        self.names = found if is_clear else [f"input_{n}" for n in range(len(found))]

    def _take(self, tensor: Tensor) -> _Slot:
        self.tensors.append(tensor)
        return _Slot(len(self.tensors) - 1)

    def results(self, *tensors: Tensor) -> dict[str, Tensor]:
        args, kwargs = map_leaves(self._template, _Slot, lambda slot: tensors[slot.index])
        output = self.model(*args, **kwargs)
        found = dict(_named(output, ""))
        if len(found) < len(list(_named(output, ""))):  # several dicts have the same key
            found = dict(_named(output, "", by_path=True))
        # Some models hand their inputs on.
        found = {name: x for name, x in found.items() if not any(x is own for own in tensors)}
        return {
            f"output_{name}".strip("_") if not name[:1].isalpha() or name in self.names else name: x
            for name, x in found.items()
        }

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.results(*tensors).values())


@dataclass(frozen=True)
class _Slot:
    index: int


def _named(value: Any, name: str, by_path: bool = False) -> Iterator[tuple[str, Tensor]]:
    """A tensor in a dict is known by its key, and one in a list by its place."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, f"{name}_{key}" if name and by_path else str(key), by_path)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _named(item, f"{name}_{index}" if name else str(index), by_path)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _named(vars(value), name, by_path)


@dataclass(frozen=True)
class DynamicAxis:
    """Dimensions of the inputs that change together."""

    name: str
    places: tuple[tuple[int, int], ...]  # the input and its dimension
    step: int

    def grown(self, tensors: list[Tensor]) -> list[Tensor]:
        """With the first entries once more, so that every value is still a valid one."""
        grown = list(tensors)
        for index, dim in self.places:
            size = grown[index].shape[dim]
            picked = torch.arange(size + self.step, device=grown[index].device) % size
            grown[index] = grown[index].index_select(dim, picked)
        return grown

    def size(self, tensors: list[Tensor]) -> int:
        index, dim = self.places[0]
        return tensors[index].shape[dim]


def free_axes(flat: Flat) -> list[DynamicAxis]:
    """The batch, lengths of sequences and sides of pictures, where the model runs on others."""
    return [axis for axis in _candidates(flat) if _runs(flat, axis.grown(flat.tensors))]


def _candidates(flat: Flat) -> Iterator[DynamicAxis]:
    tensors = list(enumerate(flat.tensors))
    batch = next((len(x) for _, x in tensors if x.dim()), None)
    if batch is not None:
        yield DynamicAxis("batch", tuple((n, 0) for n, x in tensors if x.shape[:1] == (batch,)), 1)
    places: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for index, tensor in tensors:
        if tensor.dim() in (2, 3):
            is_decoders = flat.names[index].startswith("decoder")
            name = "decoder_sequence" if is_decoders else "sequence"
            places.setdefault((name, tensor.shape[1]), []).append((index, 1))
        for dim, name in enumerate(SIDES.get(tensor.dim(), ()), 2):
            places.setdefault((name, tensor.shape[dim]), []).append((index, dim))
    seen: list[str] = []
    for (name, _), found in places.items():
        step = STRIDE if name in ("height", "width") else 1
        yield DynamicAxis(
            f"{name}_{seen.count(name) + 1}" if name in seen else name, tuple(found), step
        )
        seen.append(name)


def _runs(flat: Flat, tensors: list[Tensor]) -> bool:
    try:
        flat(*(tensor.clone() for tensor in tensors))
    except Exception:
        return False
    return True
