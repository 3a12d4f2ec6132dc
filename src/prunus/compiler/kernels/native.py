"""Declares the CPU operators whose source is in cpp/."""

from __future__ import annotations

import platform
import sys
from typing import Any

import torch
from torch import Tensor

from prunus.compiler.kernels import layers
from prunus.compiler.kernels.libraries import NativeLibrary

ALGORITHMS = ("direct", "depthwise", "winograd2", "winograd4")
ACTIVATIONS = ("none", *layers.ACTIVATIONS)

DTYPES = torch.float32, torch.bfloat16, torch.float16
"""What linear layers, attention and norms take. Convolutions take float32."""

_PANELS = "dtypes", "panels", "spans", "dots", "tiles"
_RUNNING = "shortcuts", "executor", "fingerprint"
CORE = NativeLibrary("core", (*_PANELS, "convolution", "linear", "rows", "attention", *_RUNNING))
IMAGES = NativeLibrary(
    "images", ("convolution", "depthwise", "winograd", "layers", "group_norm", "sequence")
)
QUANTIZED = NativeLibrary(
    "quantized", (*_PANELS, "convolution", "formats", "integers", "quantized")
)
LIBRARIES = CORE, IMAGES, QUANTIZED
LIBRARY_OF: dict[Any, NativeLibrary] = {}

_LAYER = "Tensor x, Tensor packed, Tensor? bias, Tensor? residual"


def _declare(
    library: NativeLibrary,
    name: str,
    arguments: str,
    result: Any = None,
    *,
    returns: str = "Tensor",
    dense: bool = True,
) -> Any:
    """Define an operator. ``result`` gives an empty tensor of its result's shape, for tracing."""
    tag = torch.Tag.needs_contiguous_strides if dense else torch.Tag.flexible_layout
    torch.library.define(f"prunus::{name}", f"({arguments}) -> {returns}", tags=[tag])
    if result:
        torch.library.register_fake(f"prunus::{name}", result)
    target = getattr(torch.ops.prunus, name).default
    LIBRARY_OF[target] = library
    return target


def _same_shape(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _windowed(x: Tensor, window: list[int]) -> list[int]:
    """The batch, height and width that are left of channels-last images."""
    sizes = [x.shape[0]]
    for axis in range(2):
        size, stride, padding, dilation = window[axis::2]
        sizes.append((x.shape[1 + axis] + 2 * padding - dilation * (size - 1) - 1) // stride + 1)
    return sizes


def _convolved(x: Tensor, *operands: Any) -> Tensor:
    _, _, channels, *window = operands[-1]
    return x.new_empty(*_windowed(x, window), channels)


def _rounded(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(x.shape[0])


def _convolved_and_rounded(x: Tensor, scales: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    *_, next_grid, keeps_floats, settings = operands
    batch, *rest = _convolved(x, settings).shape
    floats = scales.new_empty(batch if keeps_floats else 0, *rest)
    return floats, *_rounded(scales.new_empty(0 if next_grid is None else batch, *rest))


pack = _declare(IMAGES, "pack", "Tensor weight, int algorithm")
convolve = _declare(IMAGES, "convolve", f"{_LAYER}, int[] settings", _convolved)
pack_linear = _declare(CORE, "pack_linear", "Tensor weight")
linear = _declare(
    CORE,
    "linear",
    f"{_LAYER}, int activation, int features",
    lambda x, *operands: x.new_empty(*x.shape[:-1], operands[-1]),
)
interleave = _declare(
    IMAGES, "interleave", "Tensor x", lambda x: x.new_empty(x.shape[0], *x.shape[2:], x.shape[1])
)
attend = _declare(
    CORE,
    "attend",
    "Tensor query, Tensor key, Tensor value, Tensor? bias, bool causal, float scale",
    lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]),
    dense=False,
)
normalize = _declare(
    CORE,
    "normalize",
    "Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered",
    _same_shape,
)
rotate = _declare(CORE, "rotate", "Tensor x, Tensor cos, Tensor sin", _same_shape, dense=False)
append = _declare(CORE, "append", "Tensor? past, Tensor fresh")
group_norm = _declare(
    IMAGES,
    "group_norm",
    "Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, int activation",
    _same_shape,
)
pack_quantized = _declare(
    QUANTIZED, "pack_quantized", "Tensor integers, Tensor scales, Tensor factors, int group"
)
linear_quantized = _declare(
    QUANTIZED,
    "linear_quantized",
    f"{_LAYER}, Tensor down, Tensor up, int activation, int features, int bits, bool rounds_input",
    lambda x, *operands: x.new_empty(*x.shape[:-1], operands[-3]),
)
round_rows = _declare(QUANTIZED, "round_rows", "Tensor x", returns="(Tensor, Tensor)")
add_low_rank = _declare(QUANTIZED, "add_low_rank", "Tensor sum, Tensor x, Tensor down, Tensor up")
round_images = _declare(
    QUANTIZED, "round_images", "Tensor x, Tensor grid", _rounded, returns="(Tensor, Tensor)"
)
convolve_quantized = _declare(
    QUANTIZED,
    "convolve_quantized",
    "Tensor x, Tensor scales, Tensor grid, Tensor packed, Tensor? bias, Tensor? residual, "
    "Tensor? next_grid, bool keeps_floats, int[] settings",
    _convolved_and_rounded,
    returns="(Tensor, Tensor, Tensor)",
)
max_pool = _declare(
    IMAGES,
    "max_pool",
    "Tensor x, int[] window",
    lambda x, window: x.new_empty(*_windowed(x, window), x.shape[3]),
)
average = _declare(
    IMAGES, "average", "Tensor x", lambda x: x.new_empty(x.shape[0], 1, 1, x.shape[3])
)
gate = _declare(IMAGES, "gate", "Tensor x, Tensor factors", _same_shape)

# A step of a plan is the operator's place here, its operands, and convolve's settings, filled up
# with -1. An operand is a place among the sequence's own operands and then the steps' results.
STEPS = convolve, interleave, average, gate
OPERANDS, STEP_LENGTH = 4, 16


def _sequenced(operands: list[Tensor], plan: list[int]) -> Tensor:
    values = list(operands)
    for at in range(0, len(plan), STEP_LENGTH):
        code, *rest = plan[at : at + STEP_LENGTH]
        step, slots, settings = STEPS[code], rest[:OPERANDS], rest[OPERANDS:]
        if step is convolve:
            values.append(_convolved(values[slots[0]], settings))
        else:
            values.append(step(*(values[slot] for slot in slots if slot >= 0)))
    return values[-1]


sequence = _declare(IMAGES, "sequence", "Tensor[] operands, int[] plan", _sequenced)

plan = _declare(CORE, "plan", "int[] code, Scalar[] numbers, str[] texts")
hold = _declare(CORE, "hold", "Tensor[] weights")
execute = _declare(
    CORE,
    "execute",
    "Tensor plan, Scalar[] sizes, Tensor[] tensors, Tensor held",
    returns="Tensor[]",
)
fingerprint = _declare(CORE, "fingerprint", "Tensor[] tensors", returns="int")
"""A hash of the tensors' memory, shapes, versions and copy-on-write marks."""


def is_x86() -> bool:
    """With Linux, whose calls the kernels use."""
    return platform.machine() == "x86_64" and sys.platform == "linux"
