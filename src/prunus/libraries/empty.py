"""Build a model without paying for its weights."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from prunus.errors import PrunusError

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
