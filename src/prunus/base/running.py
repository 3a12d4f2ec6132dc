"""Run a model and watch its operators, leaving no mark on it."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunus.base import attributes
from prunus.base.attributes import RECORD
from prunus.base.out_of_memory import note_if_out_of_memory
from prunus.base.precision import full_precision
from prunus.base.private import (
    BatchNorm,
    DispatchMode,
    OpOverload,
    below_autograd,
    schema,
    storage_id,
)
from prunus.base.state import Snapshot

# Buffers up to this size are backed up in advance, since BatchNorm writes them unannounced.
SMALL_BUFFER = 1 << 18


class Watcher(DispatchMode):
    """Sees each operator before autograd would take it apart. Override ``operate``."""

    def __init__(self) -> None:
        super().__init__()
        self._owned: dict[int, list[Tensor]] = {}
        self._backups: list[tuple[Tensor, Tensor]] = []

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def dispatch(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in written(func, args, kwargs):
            self._back_up(storage_id(tensor))
        try:
            return self.operate(func, args, kwargs)
        except RuntimeError as error:
            note_if_out_of_memory(error)
            raise

    def protect(self, snapshot: Snapshot) -> None:
        for tensor in (*snapshot.tensors.values(), *snapshot.unnamed):
            if not tensor.is_meta and tensor.layout == torch.strided:
                self._owned.setdefault(storage_id(tensor), []).append(tensor.detach())
        for tensor in snapshot.tensors.values():
            if not isinstance(tensor, nn.Parameter) and tensor.numel() <= SMALL_BUFFER:
                self._back_up(storage_id(tensor))

    def undo_writes(self) -> None:
        for tensor, backup in self._backups:
            if not torch.equal(tensor, backup):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(backup)
        self._owned, self._backups = {}, []

    def _back_up(self, storage: int) -> None:
        self._backups += [(tensor, tensor.clone()) for tensor in self._owned.pop(storage, ())]


def written(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an operator writes into."""
    found: list[Tensor] = []
    for index, name in _written_arguments(func):
        value = args[index] if index < len(args) else kwargs.get(name)
        items = value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Tensor)]
    return found


@cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(schema(func).arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


@contextmanager
def borrowed(model: nn.Module, watcher: Watcher, training: bool = False) -> Iterator[Snapshot]:
    """Set the model's mode, and afterwards undo all that was done to it under ``watcher``."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        snapshot = Snapshot(model)
        stack.callback(snapshot.restore)
        stack.callback(watcher.undo_writes)
        watcher.protect(snapshot)
        stack.enter_context(_fixed_randomness(snapshot))
        stack.enter_context(full_precision())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with _Unwatched(watcher):  # an overridden train() may merge weights in place
            drop_caches(model)
            model.train(training)
        for module in model.modules():
            if isinstance(module, BatchNorm):
                module.training = False  # a batch of one has no statistics
            elif isinstance(module, nn.RNNBase | nn.RNNCellBase) and RECORD in vars(module):
                module.register_forward_pre_hook(_fit_state, with_kwargs=True)
        yield snapshot


def map_states(
    args: Any, kwargs: dict[str, Any], change: Callable[[Tensor, int], Tensor]
) -> tuple[Any, dict[str, Any]]:
    """A recurrent layer's arguments, with ``change(state, its place in a pair)`` for each state."""

    def changed(given: Any) -> Any:
        if isinstance(given, tuple | list):
            return tuple(change(state, place) for place, state in enumerate(given))
        return change(given, 0) if isinstance(given, Tensor) else given

    named = {"hx": changed(kwargs["hx"])} if "hx" in kwargs else {}
    return (*args[:1], *map(changed, args[1:2]), *args[2:]), kwargs | named


def _fit_state(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Examples and data hold recurrent states of the width that the layer had before its cut."""
    slices = vars(layer)[RECORD].get("slices", {})
    suffix = "_l0" if isinstance(layer, nn.RNNBase) else ""

    def fit(state: Tensor, place: int) -> Tensor:
        weight = "weight_hr" if place and getattr(layer, "proj_size", 0) else "weight_hh"
        size, kept = slices.get((weight + suffix, 1), (0, ()))
        if not len(kept) < state.shape[-1] <= size:
            return state
        if state.shape[-1] < size:  # an earlier cut's width, whose units are no longer known
            return state[..., : len(kept)].contiguous()
        return state[..., list(kept)]

    return map_states(args, kwargs, fit)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show this thread's operators to ``watcher``. ``linear`` and its like arrive whole."""
    with torch.no_grad(), below_autograd(), watcher:
        yield


@contextmanager
def dry_run(
    model: nn.Module, watcher: Watcher | None = None, training: bool = False
) -> Iterator[None]:
    """Calls of the model in this block leave it, and the random generators, as they were."""
    watcher = watcher or Watcher()
    with borrowed(model, watcher, training), watching(watcher):
        yield


def all_finite(tensors: list[Tensor]) -> bool:
    dense = (
        t for t in tensors if t.is_floating_point() and t.numel() and t.layout == torch.strided
    )
    return all(t.is_meta or all(end.isfinite() for end in torch.aminmax(t)) for t in dense)


@contextmanager
def modes(model: nn.Module) -> Iterator[None]:
    """Afterwards, put each module back into the mode that it is in now."""
    before = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in before:
            module.training = training


def drop_caches(model: nn.Module) -> None:
    """Models that cache tensors derived from their weights forget them in ``train()``."""
    for module in model.modules():
        if type(module).train is not nn.Module.train and any(
            isinstance(item, Tensor)
            for _, field in attributes.entries(module)
            if isinstance(field, dict)
            for item in field.values()
        ):
            with modes(module):
                module.train()


class _Unwatched(Watcher):
    """Backs up for another watcher without showing it the operators."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._back_up = watcher._back_up  # type: ignore[method-assign]


@contextmanager
def _fixed_randomness(snapshot: Snapshot) -> Iterator[None]:
    devices = sorted({t.device.index for t in snapshot.tensors.values() if t.is_cuda})
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=devices):
            torch.default_generator.manual_seed(0)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def unfused() -> Iterator[None]:
    """torch's fused transformer kernels hide their steps, and add tests on sizes."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
