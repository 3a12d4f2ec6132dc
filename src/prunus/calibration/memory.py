"""Keep calibration under a memory cap."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from prunus.base.memory import LiveBytes
from prunus.base.private import OpOverload
from prunus.base.running import dry_run
from prunus.base.stream.state import current_stream
from prunus.calibration.data import Batch
from prunus.calibration.layers import Layer
from prunus.calibration.watching import is_product
from prunus.tracing.tape import operator_name

MAX_MEMORY = 8 << 30
SOLVER_BYTES = 5 * 4  # for each entry of the statistics: they, their factor, inverse and so on
SOLVER_SHARE = 0.75
GRADIENT_SHARE = 0.25  # of what the solver leaves, while gradients are kept
# Each paused batch has a thread. On a GPU that holds a workspace for its matrix products.
THREAD_BYTES, DEVICE_THREAD_BYTES = 1 << 20, 32 << 20
THREAD_SHARE, FEWEST_THREADS = 0.25, 16
MAX_THREADS = 8192  # with those of each one's own pool


def most_threads(model: nn.Module, max_memory: int) -> int:
    on_cpu = all(tensor.is_cpu for tensor in model.parameters())
    if stream := current_stream():
        on_cpu &= stream.device.type == "cpu"
    fit = int(max_memory * THREAD_SHARE) // (THREAD_BYTES if on_cpu else DEVICE_THREAD_BYTES)
    return min(max(fit, FEWEST_THREADS), MAX_THREADS // torch.get_num_threads())


def widest_solvable(max_memory: int) -> int:
    """A layer with more inputs is solved in blocks."""
    return math.isqrt(int(max_memory * SOLVER_SHARE) // SOLVER_BYTES)


def beside_solver(layers: Iterable[Layer], max_memory: int) -> int:
    """The bytes that the widest layer's solver leaves."""
    widest = min(max((layer.width for layer in layers), default=0), widest_solvable(max_memory))
    return max_memory - SOLVER_BYTES * widest**2


def batches_that_fit(model: nn.Module, batches: list[Batch], room: int) -> int:
    """Paused batches all hold their activations, so the largest one is measured."""
    largest = max(batches, key=lambda batch: batch.elements)
    meter = _Meter()
    with dry_run(model, meter):
        largest.run(model)
    return max(1, room // max(meter.paused, 1))


class _Meter(LiveBytes):
    """``paused`` is the most bytes of activations that are alive before any layer."""

    paused = 0

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_product(operator_name(func)):
            self.paused = max(self.paused, self.live)
        return super().operate(func, args, kwargs)
