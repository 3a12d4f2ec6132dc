"""Build a model without paying for its weights, and compare such models."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from prunus.base.errors import PrunusError
from prunus.base.state import join, named_tensors, own_tensors
from prunus.libraries.base import Library, Recipe

MAX_PARTS = 200_000


@contextmanager
def without_weights() -> Iterator[None]:
    """Put new parameters on the meta device. Buffers and other constants are computed as usual."""
    thread, parts = threading.get_ident(), 0

    def count(*_: object) -> None:
        nonlocal parts
        parts += threading.get_ident() == thread
        if parts > MAX_PARTS:
            raise PrunusError(
                f"The config describes more than the limit of {MAX_PARTS:,} modules. "
                "Check its layer counts."
            )

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and not parameter.is_meta:
            # Swapping keeps the object, and with it any tie.
            empty = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, empty)

    with (
        register_module_module_registration_hook(count),
        register_module_parameter_registration_hook(move),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def build_empty(library: Library, recipe: Recipe) -> nn.Module:
    """A model whose parameters are still to be filled in."""
    try:
        with without_weights():
            model: nn.Module = library.build(recipe)
    except (NotImplementedError, RuntimeError):  # its constructor reads its own weights
        with torch.random.fork_rng(devices=[]):
            model = library.build(recipe)
    return model.eval()


def skeleton(library: Library, recipe: Recipe) -> nn.Module:
    """A model of which only the classes, shapes and attributes matter."""
    try:
        with torch.device("meta"), without_weights():
            model: nn.Module = library.build(recipe)
    except (NotImplementedError, RuntimeError):  # its constructor reads a tensor
        return build_empty(library, recipe)
    return model.eval()


@dataclass(frozen=True)
class Blueprint:
    """What tells two models apart, short of their values."""

    classes: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    numbers: dict[tuple[str, str], int | float]
    """By module and attribute."""

    @staticmethod
    def of(model: nn.Module, prefix: str = "") -> Blueprint:
        """``prefix`` is the model's name inside a larger one."""
        modules, passing = dict(model.named_modules(prefix=prefix)), transient_tensors(model)
        tensors = named_tensors(model).items()
        return Blueprint(
            {name: type(module).__name__ for name, module in modules.items()},
            {join(prefix, name): tuple(x.shape) for name, x in tensors if name not in passing},
            {
                (name, key): value
                for name, module in modules.items()
                for key, value in vars(module).items()
                if type(value) in (int, float)
            },
        )


@contextmanager
def standing_in(model: nn.Module, name: str, other: nn.Module) -> Iterator[nn.Module]:
    """Yield the model with another module in the place of one. That may be the whole."""
    if not name:
        yield other
        return
    own = model.get_submodule(name)
    model.set_submodule(name, other)
    try:
        yield model
    finally:
        model.set_submodule(name, own)


def transient_tensors(model: nn.Module) -> set[str]:
    """Tensors outside the state dict. They may be caches, which come and go as the model runs."""
    return {
        join(name, key)
        for name, module in model.named_modules()
        for key, _ in own_tensors(module)
        if key in module._non_persistent_buffers_set or key in vars(module)
    }
