"""What a model holds, and how to put all of it back."""

from __future__ import annotations

import warnings
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunus.base import attributes
from prunus.base.parking import Kept
from prunus.base.private import can_share_data, registered_tensors, set_version, storage_id, version
from prunus.base.quantized import Quantized, stored_bytes

_MUTABLE = (dict, set, list, deque)

Shapes = dict[str, tuple[int, ...]]


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for store in (registered_tensors(module), vars(module)):
        yield from ((key, value) for key, value in store.items() if isinstance(value, Tensor))


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes by dotted name, shared ones once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, module in model.named_modules():
        for key, tensor in own_tensors(module):
            found.setdefault(id(tensor), (join(name, key), tensor))
    return dict(found.values())


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_bytes(model: nn.Module) -> int:
    """Of the parameters, as they are stored."""
    return sum(map(stored_bytes, model.parameters()))


def shapes_of(values: Mapping[str, Any]) -> Shapes:
    """A module's extra state, which is no tensor, has the empty shape."""
    return {name: tuple(getattr(value, "shape", ())) for name, value in values.items()}


def misfit(names: Iterable[str], own: Shapes, stored: Shapes) -> str | None:
    """The first of these tensors whose shape is not the stored one, as part of a sentence."""
    for name in names:
        here, there = own.get(name, "absent"), stored.get(name, "absent")
        if here != there:
            return f"{name} is {here} here and {there}"
    return None


def point_at(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor other storage and keep its identity, so that ties and optimizers hold.

    Assigning ``.data`` would break the next backward pass while an old loss is alive.
    """
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        Kept.park(tensor)
        if (tensor.dtype, tensor.device) == (values.dtype, values.device):
            tensor.set_(values)  # type: ignore[call-overload]
        elif can_share_data(tensor, values):
            tensor.data = values
        else:  # a backend from outside torch
            is_parameter = isinstance(tensor, nn.Parameter)
            other = nn.Parameter(values, tensor.requires_grad) if is_parameter else values.detach()
            vars(other).update(vars(tensor))
            torch.utils.swap_tensors(tensor, other)


class Snapshot:
    """Every module's class and fields, and which storage each tensor has. No values are copied."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self.attributes = list(attributes.walk(model))
        self.tensors = named_tensors(model)
        self._classes = [(module, type(module)) for module in modules]
        self._states = [_TensorState.of(tensor) for tensor in self.tensors.values()]
        fields = [value for module in modules for value in vars(module).values()]
        self._generators = [(g, g.get_state()) for g in fields if isinstance(g, torch.Generator)]
        containers: list[Any] = [*map(vars, modules), *fields]
        # Tensors in lists and dicts have no name, but the model may write into them.
        self.unnamed: list[Tensor] = []
        for _, holder in self.attributes:
            if not attributes.is_integer(holder):
                containers += [holder, getattr(holder, "__dict__", None)]
                self.unnamed += [t for _, t in attributes.entries(holder) if isinstance(t, Tensor)]
        mutable = {id(item): item for item in containers if isinstance(item, _MUTABLE)}
        self._empty = [item for item in mutable.values() if not item]  # mostly tables of hooks
        self._contents = [(item, contents_of(item)) for item in mutable.values() if item]

    def restore(self) -> None:
        try:
            self._restore()
        except KeyboardInterrupt:  # half restored is the one state that must not be left
            self._restore()
            raise
        stranded = [state for state in self._states if state.kept.is_parked]
        if stranded:
            warnings.warn(
                f"The device is full, so {len(stranded)} of the model's tensors are back on the "
                "CPU, with their old values. Free some memory, and move the model to the device.",
                stacklevel=2,
            )

    def _restore(self) -> None:
        for container in filter(None, self._empty):
            refill(container, [])
        for container, contents in self._contents:
            refill(container, contents)
        for module, cls in self._classes:
            if type(module) is not cls:
                module.__class__ = cls
        for state in self._states:
            state.make_room()
        for state in self._states:
            state.restore()
        for generator, saved in self._generators:
            generator.set_state(saved)


class _TensorState(NamedTuple):
    tensor: Tensor
    kept: Kept
    grad: Tensor | None
    requires_grad: bool
    version: int

    @staticmethod
    def of(tensor: Tensor) -> _TensorState:
        grad = tensor.grad if tensor.is_leaf else None
        return _TensorState(tensor, Kept.of(tensor), grad, tensor.requires_grad, version(tensor))

    def make_room(self) -> None:
        """The device may be full, so the new values go before any old ones return."""
        if self.kept.is_parked and not self.tensor.is_cpu:
            with suppress(torch.OutOfMemoryError):
                point_at(self.tensor, self.tensor.new_empty(0))

    def restore(self) -> None:
        tensor, alias = self.tensor, self.kept.get()
        moved = storage_id(tensor) != storage_id(alias) or tensor.shape != alias.shape
        if moved and tensor.layout == torch.strided and not isinstance(tensor, Quantized):
            point_at(tensor, alias)
            set_version(tensor, self.version)  # so that a loss from before can still go backward
        if tensor.is_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad
        if tensor.is_leaf and tensor.grad is not self.grad:
            tensor.grad = None if self.grad is None else self.grad.to(tensor.device)


def contents_of(container: Iterable[Any]) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def refill(container: Any, contents: list[Any]) -> None:
    # Base-class methods, because frozen configs forbid their own.
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in contents:
            base.__setitem__(container, key, value)
    elif isinstance(container, set):
        container.clear()
        container.update(contents)
    elif isinstance(container, deque):
        container.clear()
        container.extend(contents)
    else:
        list.__setitem__(container, slice(None), contents)
