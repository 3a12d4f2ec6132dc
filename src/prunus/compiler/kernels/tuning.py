"""Chooses each layer's kernel by timing them all on this machine, and remembers the choice."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from prunus.base.quantized import QuantizedParts, Scheme
from prunus.base.rounding import round_weight, with_span
from prunus.base.writing import write_cached
from prunus.compiler import graphs, private
from prunus.compiler.graphs import value
from prunus.compiler.kernels import backends, native
from prunus.compiler.kernels.backends import Kernel
from prunus.compiler.kernels.integer_backends import (
    NativeQuantized,
    OneDnnQuantized,
    QuantizedOperands,
)
from prunus.compiler.kernels.layers import FusedLayer, Geometry

FIRST_ROUNDS, ROUNDS = 3, 12
"""All candidates run the first rounds, and only those that are still near the best run the rest."""
NEAR = 1.25
MARGIN = 1.05
"""How much faster a kernel must be to displace one that needs less memory or less set-up."""
FOREIGN_MARGIN = 1.12
"""The same for oneDNN, which takes a call of its own from Python."""
MIN_MACS = 200_000
"""Below this, the cost of a call decides, and the first candidate has the lowest."""
MAX_PIXELS = 8192
EVICTION_BYTES = 64 << 20

Rivals = Callable[[FusedLayer], tuple[Sequence[Kernel | None], FusedLayer]]
"""Takes a layer of random values, and gives the kernels to race and the layer as they take it.

None holds the place of a kernel that cannot run it.
"""


def choose(layer: FusedLayer, *, use_native: bool) -> Kernel:
    geometry, shape = layer.geometry, layer.example_shape()
    options = backends.candidates(geometry, shape, use_native=use_native)
    if geometry.is_linear and isinstance(options[0], backends.Native):
        return options[0]  # it has a way for each number of rows, and oneDNN packs for one
    if len(options) == 1:
        return options[0]
    return options[fastest(layer, len(options), lambda sample: (options, sample))]


def choose_quantized(layer: FusedLayer, scheme: Scheme, operands: QuantizedOperands) -> Kernel:
    """oneDNN packs for one shape, so it races only where that is fixed."""
    ours, shape = NativeQuantized(scheme, operands), layer.example_shape()
    is_fixed = graphs.same_sizes(value(layer.x).shape, shape) and len(shape) > 1
    if not is_fixed or not OneDnnQuantized.supports(scheme, layer.geometry):
        return ours

    def rivals(sample: FusedLayer) -> tuple[list[Kernel], FusedLayer]:
        parts, plain = rounded_weight(sample, scheme), replace(sample, weight=sample.bias.cos())
        given = QuantizedOperands.of(parts)
        return [NativeQuantized(parts.scheme, given), OneDnnQuantized(sample.x.shape, given)], plain

    return OneDnnQuantized(tuple(shape), operands) if fastest(layer, scheme, rivals) else ours


def rounded_weight(sample: FusedLayer, scheme: Scheme) -> QuantizedParts:
    """The weight of a layer from `example`, with a range that holds its input."""
    scheme = replace(scheme, inputs=tuple(range(1, sample.weight.ndim)))
    span = (-2.0, 2.0) if scheme.activations == "static" else None
    return with_span(round_weight(sample.weight, scheme), span)


def fastest(layer: FusedLayer, race: object, rivals: Rivals) -> int:
    """The winner's place. ``race`` tells this race from others on the same layer."""
    geometry = layer.geometry
    shape = cropped(geometry, layer.example_shape())
    pixels = math.prod(shape) // shape[-1 if geometry.is_linear else 1]
    if pixels * math.prod(geometry.weight) < MIN_MACS:
        return 0
    after = layer.activation, layer.residual is not None
    with _undisturbed_threads():
        described = geometry, shape, after, race, torch.get_num_threads(), _machine()
        note = private.cache_folder() / hashlib.sha256(repr(described).encode()).hexdigest()[:32]
        with suppress(OSError, ValueError):
            return int(note.read_text())
        with torch.device("cpu"):
            options, sample = rivals(example(geometry, shape, *after))
            times = _measure(options, sample)
    best = 0
    for index, seconds in enumerate(times):
        margin = MARGIN if isinstance(options[index], backends.Native) else FOREIGN_MARGIN
        best = index if seconds * margin < times[best] else best
    write_cached(note, str(best).encode())
    return best


def run(target: Any, *args: Any, **kwargs: Any) -> Any:
    """The `Emit` that computes at once."""
    return target(*args, **kwargs)


def result(kernel: Kernel, layer: FusedLayer) -> Tensor:
    return kernel.apply(run, layer, kernel.pack(run, layer))  # type: ignore[no-any-return]


def noise(*shape: int) -> Tensor:
    """Random values that leave the user's generator alone. Each shape has its own."""
    generator = torch.Generator().manual_seed(hash(shape))
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    return values.uniform_(-2, 2, generator=generator)


def example(
    geometry: Geometry, shape: Sequence[int], activation: str, residual: bool
) -> FusedLayer:
    """A layer of random values, laid out as in a model."""
    outputs, *rest = geometry.weight
    x, weight = noise(*shape), noise(outputs, *rest).div_(math.prod(rest) ** 0.5)
    x = x if geometry.is_linear else x.contiguous(memory_format=torch.channels_last)
    x, weight, bias = (part.to(geometry.dtype) for part in (x, weight, noise(outputs)))
    layer = FusedLayer(geometry, x, weight, bias)
    layer.residual = result(backends.Plain(), layer).cos() if residual else None
    layer.activation = activation
    return layer


@contextmanager
def _undisturbed_threads() -> Iterator[None]:
    """On a busy machine threads wait for each other at random, so only one gives true times."""
    threads = torch.get_num_threads()
    load = os.getloadavg()[0] if hasattr(os, "getloadavg") else 0  # Windows has none
    if threads == 1 or load <= (os.cpu_count() or 1):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _machine() -> str:
    return native.IMAGES.key() + native.QUANTIZED.key()


def cropped(geometry: Geometry, shape: list[int]) -> list[int]:
    """Beyond some size the ranking stays the same, and only the measuring takes longer."""
    if geometry.is_linear:
        return [min(math.prod(shape[:-1]), 256), shape[-1]]
    batch, channels, *sizes = shape
    if len(sizes) != 2:
        return shape
    reach = geometry.dilation[0] * geometry.weight[2]
    height = min(sizes[0], max(MAX_PIXELS // sizes[1], 16, reach))
    return [min(batch, max(MAX_PIXELS // (height * sizes[1]), 1)), channels, height, sizes[1]]


def _measure(options: Sequence[Kernel | None], layer: FusedLayer) -> list[float]:
    """The best time of each, with a fresh input and weights out of the cache, as in a model."""
    running = {index: option for index, option in enumerate(options) if option is not None}
    packed = {index: option.pack(run, layer) for index, option in running.items()}
    filler = torch.ones(EVICTION_BYTES // 4)
    best = [math.inf] * len(options)
    for done in range(ROUNDS):
        if done >= FIRST_ROUNDS:
            running = {i: option for i, option in running.items() if best[i] < NEAR * min(best)}
        if len(running) < 2 or (done >= FIRST_ROUNDS and best[0] == min(best)):
            break
        for index, option in running.items():
            filler.sum()
            layer.x.fill_(1)
            start = time.perf_counter()
            option.apply(run, layer, packed[index])
            best[index] = min(best[index], time.perf_counter() - start)
    return best
