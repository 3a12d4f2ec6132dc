"""Tries a native kernel before a model depends on it, as each user's own compiler builds it."""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from prunus.base.comparing import difference
from prunus.base.quantized import QuantizedParts, Scheme
from prunus.compiler.kernels import native, sequences, tuning
from prunus.compiler.kernels.backends import (
    Kernel,
    Native,
    Plain,
)
from prunus.compiler.kernels.integer_backends import NativeQuantized, QuantizedOperands
from prunus.compiler.kernels.layers import ACTIVATIONS, FusedLayer, Geometry
from prunus.compiler.kernels.tuning import noise

TOLERANCE = 1e-3  # of the largest output: far above rounding, and far below any real fault
HALF_TOLERANCE = 5e-2
OUTPUTS = 256  # whole panels beyond these run the same code again


def checked(kernel: Kernel, layer: FusedLayer) -> Kernel:
    """The kernel, or torch's own operator if the two disagree on a layer like this."""
    if not isinstance(kernel, Native):
        return kernel
    shape = tuple(tuning.cropped(layer.geometry, layer.example_shape()))
    shape = shape[-1:] if layer.geometry.is_linear else shape
    after = layer.activation, layer.residual is not None
    return kernel if layer_works(kernel, layer.geometry, shape, *after) else Plain()


@functools.lru_cache(maxsize=4096)
def layer_works(
    kernel: Native, geometry: Geometry, shape: tuple[int, ...], activation: str, residual: bool
) -> bool:
    case = f"a weight of shape {list(geometry.weight)}"
    outputs, *rest = geometry.weight
    if geometry.groups == 1:
        geometry = replace(geometry, weight=(min(outputs, OUTPUTS + outputs % OUTPUTS), *rest))
    # A linear layer may meet any number of rows, and has other code for a few.
    shapes = [(1, shape[-1]), (37, shape[-1])] if geometry.is_linear else [shape]
    for each in shapes:
        layer = tuning.example(geometry, each, activation, residual)
        got, wanted = tuning.result(kernel, layer), tuning.result(Plain(), layer)
        if not _agree(got, wanted, kernel.algorithm, case):
            return False
    return True


@functools.cache
def attention_works(depth: int, width: int, causal: bool, masked: bool) -> bool:
    """The lengths make several blocks of queries and panels of keys, each with a remainder."""
    query = noise(2, 4, 53, depth)
    others = noise(2, 2, 75, depth), noise(2, 2, 75, width).flip(2)
    mask = functional.threshold(noise(53, 75), -1, -math.inf) if masked else None
    wanted = functional.scaled_dot_product_attention(
        query, *others, mask, is_causal=causal, enable_gqa=True
    )
    for count in 1, 53:
        rows = None if mask is None else mask[:count]
        got = native.attend(query[:, :, :count], *others, rows, causal, depth**-0.5).transpose(1, 2)
        if not _agree(got, wanted[:, :, :count], "attention", f"heads of size {depth}"):
            return False
    return True


@functools.cache
def norm_works(width: int, centered: bool) -> bool:
    x = noise(3, width) + 1
    weight, bias = noise(2, width)
    got = native.normalize(x, weight, bias, 1e-5, centered)
    if centered:
        wanted = functional.layer_norm(x, [width], weight, bias, 1e-5)
    else:
        wanted = functional.rms_norm(x, [width], weight, 1e-5) + bias
    return _agree(got, wanted, "norm", f"{width} features")


@functools.cache
def rotation_works(width: int) -> bool:
    x = noise(2, 5, 3, width).transpose(1, 2)
    cos, sin = noise(2, 1, 1, 5, width)
    first, second = x.chunk(2, -1)
    wanted = x * cos + torch.cat([-second, first], -1) * sin
    return _agree(native.rotate(x, cos, sin), wanted, "rotary", f"heads of size {width}")


@functools.cache
def quantized_works(scheme: Scheme) -> bool:
    """With remainders of rows, columns and outputs, for a few rows and for many."""
    cpu = torch.float32, torch.device("cpu")
    geometry = Geometry((70, 150), *cpu)
    shapes: list[tuple[int, ...]] = [(1, 150), (37, 150)]
    if scheme.activations == "static":
        geometry = Geometry((70, 19, 3, 3), *cpu, (1, 1), (1, 1), (1, 1))
        shapes = [(1, 19, 1, 2), (2, 19, 7, 5)]
    for shape in shapes:
        layer = tuning.example(geometry, shape, "none", residual=True)
        parts = tuning.rounded_weight(layer, scheme)
        got = quantized_result(parts, layer)
        plain = replace(layer, x=parts.rounded_input(layer.x), weight=parts.dequantize())
        if not _agree(got, tuning.result(Plain(), plain), "quantised", f"{scheme.bits} bits"):
            return False
    return True


def quantized_result(parts: QuantizedParts, layer: FusedLayer) -> Tensor:
    """What the native kernel gives for the layer, with these parts in place of its weight."""
    kernel = NativeQuantized(parts.scheme, QuantizedOperands.of(parts))
    return tuning.result(kernel, replace(layer, weight=torch.ones(parts.shape[0], device="cpu")))


@functools.cache
def group_norm_works(channels: int, groups: int, activation: str) -> bool:
    x = noise(2, 13, 11, channels) + 1
    weight, bias = noise(2, channels)
    got = native.group_norm(x, weight, bias, groups, 1e-5, native.ACTIVATIONS.index(activation))
    wanted = functional.group_norm(x.permute(0, 3, 1, 2), groups, weight, bias, 1e-5)
    if activation != "none":
        target, settings = ACTIVATIONS[activation]
        wanted = target(wanted, **settings)
    return _agree(got.permute(0, 3, 1, 2), wanted, "group norm", f"{channels} channels")


@functools.cache
def pooling_works() -> bool:
    x = noise(2, 19, 7, 6)
    got = native.max_pool(x.permute(0, 2, 3, 1), [3, 3, 2, 2, 1, 1, 1, 1]).permute(0, 3, 1, 2)
    return _agree(got, functional.max_pool2d(x, 3, 2, 1), "pooling", "windows of 3 by 3")


@functools.cache
def sequences_work() -> bool:
    """Every kind of step in one call, on an image that is large enough to run in bands."""
    wide = 131
    cpu = torch.float32, torch.device("cpu")
    geometries = {
        "direct": Geometry((wide, 3, 1, 1), *cpu, (1, 1), (0, 0), (1, 1)),
        "depthwise": Geometry((wide, 1, 3, 3), *cpu, (1, 1), (1, 1), (1, 1), wide),
    }
    graph = fx.Graph()

    def emit(target: Any, *args: Any) -> fx.Node:
        return graph.call_function(target, args)

    node, *weights = map(graph.placeholder, ["x", *geometries])
    wanted = noise(2, 3, 37, 29)
    operands = [wanted]
    for (algorithm, geometry), weight in zip(geometries.items(), weights, strict=True):
        layer = FusedLayer(geometry, wanted, noise(*geometry.weight), activation="relu")
        operands.append(Native(algorithm).pack(tuning.run, layer))
        node = Native(algorithm).apply(emit, replace(layer, x=node), weight)
        wanted = tuning.result(Plain(), layer)
    graph.output(emit(native.gate, node.args[0], emit(native.average, node.args[0])))
    sequences.join(graph)
    got = fx.GraphModule(nn.Module(), graph).forward(*operands).permute(0, 3, 1, 2)
    wanted = wanted * wanted.mean((2, 3), keepdim=True)
    return _agree(got, wanted, "sequence", "a run of convolutions")


def is_near(got: Tensor, wanted: Tensor) -> bool:
    tolerance = TOLERANCE if got.dtype == torch.float32 else HALF_TOLERANCE
    return difference([got.float()], [wanted.float()], least=1) <= tolerance


def _agree(got: Tensor, wanted: Tensor, kernel: str, case: str) -> bool:
    if is_near(got, wanted):
        return True
    warnings.warn(
        f"prunus's {kernel} kernel, as this machine's C++ compiler built it, gives wrong results "
        f"for {case}, and is left out there.",
        stacklevel=2,
    )
    return False
