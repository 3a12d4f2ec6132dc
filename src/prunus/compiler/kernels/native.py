"""Builds and declares the float32 CPU operators whose source is in cpp/."""

from __future__ import annotations

import ctypes
import functools
import platform
import warnings
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from prunus.compiler import private
from prunus.compiler.errors import summary
from prunus.compiler.kernels import layers

ALGORITHMS = ("direct", "depthwise", "winograd2", "winograd4")
ACTIVATIONS = ("none", *layers.ACTIVATIONS)

_FILES = (
    "vectors",
    "memory",
    "output",
    "product",
    "convolution",
    "depthwise",
    "winograd",
    "layers",
    "attention",
    "group_norm",
    "sequence",
    "fingerprint",
)
_LAYER = "Tensor x, Tensor packed, Tensor? bias, Tensor? residual"


def _declare(name: str, arguments: str, result: Any = None, *, dense: bool = True) -> Any:
    """Define an operator. ``result`` gives an empty tensor of its result's shape, for tracing."""
    tag = torch.Tag.needs_contiguous_strides if dense else torch.Tag.flexible_layout
    torch.library.define(f"prunus::{name}", f"({arguments}) -> Tensor", tags=[tag])
    if result:
        torch.library.register_fake(f"prunus::{name}", result)
    return getattr(torch.ops.prunus, name).default


def _convolved(x: Tensor, *operands: Any) -> Tensor:
    sizes, settings = [], operands[-1]
    for axis in range(2):
        window, stride, padding, dilation = settings[3 + axis :: 2]
        sizes.append((x.shape[1 + axis] + 2 * padding - dilation * (window - 1) - 1) // stride + 1)
    return x.new_empty(x.shape[0], *sizes, settings[2])


pack = _declare("pack", "Tensor weight, int algorithm")
convolve = _declare("convolve", f"{_LAYER}, int[] settings", _convolved)
linear = _declare(
    "linear",
    f"{_LAYER}, int activation, int features",
    lambda x, *operands: x.new_empty(*x.shape[:-1], operands[-1]),
)
interleave = _declare(
    "interleave", "Tensor x", lambda x: x.new_empty(x.shape[0], *x.shape[2:], x.shape[1])
)
attend = _declare(
    "attend",
    "Tensor query, Tensor key, Tensor value, Tensor? bias, bool causal, float scale",
    lambda q, k, v, *_: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]),
    dense=False,
)
group_norm = _declare(
    "group_norm",
    "Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, int activation",
    lambda x, *_: x.new_empty(x.shape),
)
average = _declare("average", "Tensor x", lambda x: x.new_empty(x.shape[0], 1, 1, x.shape[3]))
gate = _declare("gate", "Tensor x, Tensor factors", lambda x, _: x.new_empty(x.shape))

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


sequence = _declare("sequence", "Tensor[] operands, int[] plan", _sequenced)

fingerprint: Callable[[list[Tensor]], int] | None = None
"""Once the kernels are loaded: a hash of the tensors' memory, shapes and copy-on-write marks."""


def source() -> str:
    folder = resources.files(__package__) / "cpp"
    return "\n".join((folder / f"{name}.cpp").read_text() for name in _FILES)


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def available() -> bool:
    """Whether the kernels run here. The first call on a machine builds them."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        library = private.load_cpp(source())
    except (RuntimeError, OSError) as error:
        warnings.warn(f"prunus could not build its kernels: {summary(error)}", stacklevel=2)
        return False
    global fingerprint
    signature = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.py_object)
    fingerprint = signature(("prunus_fingerprint", library))
    return True
