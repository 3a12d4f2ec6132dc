"""Apply edits to a model, and take all of them back if anything goes wrong."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from prunus.base import attributes
from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.out_of_memory import release_frames
from prunus.base.private import rebuild_buckets
from prunus.base.quantized import quantized_parts
from prunus.base.running import drop_caches
from prunus.base.state import Snapshot, own_tensors, point_at
from prunus.base.support import wrappers
from prunus.surgery.edits import (
    RESTRUCTURINGS,
    Edit,
    Quantize,
    Restructure,
    SetAttribute,
    SetValue,
    Slice,
)


class Surgery:
    """A context in which edits apply at once, and which any exception or interrupt rolls back.

    Each module keeps a record of the edits to it, in its original indices. So the record follows
    a deep copy, adds up over several prunings, and holds when only a part of a model is pruned.
    """

    def __init__(self, model: nn.Module, keeps_values: bool = False) -> None:
        """Without ``keeps_values``, ``edits`` holds no second copy of a new value."""
        self._keeps_values = keeps_values
        *self._wrappers, self.model = wrappers(model)
        self.edits: list[Edit] = []
        self._copied: dict[int, Any] = {}
        self._holders: dict[int, list[tuple[nn.Module, str]]] | None = None  # by a tensor's id

    def __enter__(self) -> Surgery:
        self._snapshot = Snapshot(self.model)
        self._modes = ExitStack()
        self._modes.enter_context(torch.inference_mode(False))
        self._modes.enter_context(torch.no_grad())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with self._modes:
            done = False
            try:
                if kind is None:
                    self._finish()
                    done = True
                elif error is not None:
                    release_frames(error)
            finally:
                if not done:
                    self._snapshot.restore()
                del self._snapshot

    def apply(self, edits: Iterable[Edit]) -> None:
        self._holders = None
        for edit in edits:
            try:
                match edit:
                    case Slice():
                        self._slice(edit)
                    case SetValue():
                        self._set_value(edit)
                    case Quantize():
                        self._quantize(edit)
                    case SetAttribute():
                        self._set_attribute(edit)
                    case Restructure():
                        self._restructure(edit)
            except (LookupError, ValueError, AttributeError, TypeError) as error:
                raise PrunusError(f"This was made for another model: {error}") from error
            if isinstance(edit, SetValue) and not self._keeps_values:
                self.edits.append(SetValue(edit.tensor, torch.empty(0)))
            else:
                self.edits.append(edit)

    def set_value(self, name: str, value: Tensor) -> None:
        self.apply([SetValue(name, value)])

    def tensor(self, name: str) -> Tensor:
        module, key = self._owner(name)
        found = dict(own_tensors(module)).get(key)
        if found is None:
            raise ValueError(f"it has no tensor {name}")
        return found

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        module, _, key = name.rpartition(".")
        return self.model.get_submodule(module), key

    def _slice(self, edit: Slice) -> None:
        tensor = self.tensor(edit.tensor)
        if tensor.shape[edit.dim : edit.dim + 1] != (edit.size,):
            found = tuple(tensor.shape)
            raise ValueError(
                f"{edit.tensor} is {found}, not {edit.size} long in dimension {edit.dim}"
            )
        module, key = self._owner(edit.tensor)
        grad = tensor.grad if tensor.is_leaf else None
        if tensor.is_leaf:
            point_at(tensor, select(tensor, edit.dim, edit.keep))
        else:
            vars(module)[key] = select(tensor, edit.dim, edit.keep)
        if grad is not None:
            tensor.grad = select(grad, edit.dim, edit.keep)
        size, earlier = _record(module, "slices").get(
            (key, edit.dim), (edit.size, range(edit.size))
        )
        _note(module, "slices", (key, edit.dim), (size, tuple(earlier[i] for i in edit.keep)))

    def _set_value(self, edit: SetValue) -> None:
        if parts := quantized_parts(edit.value):
            self._quantize(Quantize(edit.tensor, parts.map(torch.clone)))
            return
        tensor = self.tensor(edit.tensor)
        if tensor.shape != edit.value.shape:
            raise ValueError(
                f"{edit.tensor} is {tuple(tensor.shape)}, not {tuple(edit.value.shape)}"
            )
        point_at(tensor, torch.empty_like(tensor).copy_(edit.value))

    def _quantize(self, edit: Quantize) -> None:
        require("torchao")
        from prunus.surgery.quantized_tensors import as_tensor

        old, parts = self.tensor(edit.tensor), edit.parts
        if not isinstance(old, nn.Parameter) or old.shape != parts.shape:
            raise ValueError(f"{edit.tensor} is no parameter of the shape {parts.shape}")
        if not old.is_meta:
            parts = parts.map(lambda tensor: tensor.to(old.device))
        new = nn.Parameter(as_tensor(parts), requires_grad=False)
        # Libraries mark their parameters, as transformers does those that need no initialising.
        vars(new).update(vars(old) | vars(new))
        if self._holders is None:
            self._holders = defaultdict(list)
            for module in self.model.modules():
                for key, tensor in own_tensors(module):
                    self._holders[id(tensor)].append((module, key))
        for module, key in self._holders[id(old)]:
            setattr(module, key, new)

    def _set_attribute(self, edit: SetAttribute) -> None:
        module, path = self.model.get_submodule(edit.attribute.module), edit.attribute.path
        self._copy_settings(module, path)
        found = attributes.read(module, path)
        if found != edit.old:
            raise ValueError(f"{edit.attribute} is {found!r}, not {edit.old!r}")
        attributes.write(module, path, edit.new)
        original, _ = _record(module, "attributes").get(path, (edit.old, None))
        _note(module, "attributes", path, (original, edit.new))

    def _restructure(self, edit: Restructure) -> None:
        module = self.model.get_submodule(edit.module)
        if isinstance(path := edit.options.get("path"), list):
            self._copy_settings(module, tuple(path))
        RESTRUCTURINGS[edit.how](module, **edit.options)
        _note(
            module,
            "restructurings",
            len(_record(module, "restructurings")),
            (edit.how, edit.options),
        )

    def _copy_settings(self, module: nn.Module, path: attributes.Path) -> None:
        """Copy what lies on the path, since another model may be built from the same config."""
        along = [attributes.read(module, path[:length]) for length in range(1, len(path))]
        shared = {id(h) for h in along if id(h) not in self._copied and not isinstance(h, tuple)}
        if not shared:
            return
        holders = {id(v) for _, v in attributes.walk(self.model) if not attributes.is_integer(v)}
        copies: dict[int, Any] = {}

        def own(value: Any) -> Any:
            if id(value) in holders and id(value) not in copies:
                copies[id(value)] = value
                inside = [(key, item, own(item)) for key, item in attributes.entries(value)]
                changes = [(key, new) for key, old, new in inside if new is not old]
                if changes or id(value) in shared:
                    result = _shallow_copy(value)
                    for key, new in changes:
                        result = attributes.write(result, (key,), new)
                    copies[id(value)] = self._copied[id(result)] = result
            return copies.get(id(value), value)

        for each in self.model.modules():
            vars(each).update({str(key): own(value) for key, value in attributes.entries(each)})

    def _finish(self) -> None:
        if not self.edits:
            return
        drop_caches(self.model)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        for wrapper in self._wrappers:
            if isinstance(wrapper, DistributedDataParallel):
                rebuild_buckets(wrapper)


class _Undo(Exception):
    """Makes a surgery roll back although nothing went wrong."""


@contextmanager
def undone(model: nn.Module) -> Iterator[Surgery]:
    """A surgery that is always taken back."""
    with suppress(_Undo), Surgery(model) as surgery:
        yield surgery
        raise _Undo


def select(tensor: Tensor, dim: int, keep: tuple[int, ...]) -> Tensor:
    """A slice in new storage, in the tensor's own memory format."""
    result = tensor.detach().index_select(dim, torch.tensor(keep, device=tensor.device))
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if layout and tensor.stride(1) == 1 and tensor.stride(-1) != 1:
        return torch.empty_like(result, memory_format=layout).copy_(result)
    return result if result.is_sparse else result.contiguous()


def _shallow_copy(holder: Any) -> Any:
    if type(holder) in (list, dict) or not hasattr(holder, "__dict__"):
        return copy.copy(holder)
    cls: Any = type(holder)
    clone = cls.__new__(cls)
    for key, item in holder.items() if isinstance(holder, dict) else ():
        attributes.write(clone, (key,), item)
    if isinstance(holder, list):
        clone.extend(holder)
    vars(clone).update(vars(holder))
    return clone


def _record(module: nn.Module, part: str) -> dict[Any, Any]:
    return dict(vars(module).get(attributes.RECORD, {}).get(part, {}))


def _note(module: nn.Module, part: str, key: Any, entry: Any) -> None:
    # Always a new dict, so that the snapshot still holds the old one.
    record = vars(module).get(attributes.RECORD, {})
    vars(module)[attributes.RECORD] = {**record, part: {**_record(module, part), key: entry}}
