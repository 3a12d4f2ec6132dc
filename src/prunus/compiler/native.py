"""Builds and declares the operators of kernels.cpp."""

from __future__ import annotations

import functools
import platform
import warnings
from importlib import resources

import torch
from torch import Tensor

from prunus.compiler import private

ALGORITHMS = ("direct", "depthwise", "winograd2", "winograd4")
ACTIVATIONS = ("none", "relu", "relu6", "hardswish", "silu", "gelu", "gelu_tanh")

torch.library.define("prunus::pack", "(Tensor weight, int algorithm) -> Tensor")
torch.library.define(
    "prunus::convolve",
    "(Tensor x, Tensor packed, Tensor? bias, Tensor? residual, int[] settings) -> Tensor",
    tags=[torch.Tag.needs_contiguous_strides],
)
torch.library.define(
    "prunus::linear",
    "(Tensor x, Tensor packed, Tensor? bias, Tensor? residual, int activation, int features)"
    " -> Tensor",
    tags=[torch.Tag.needs_contiguous_strides],
)


@torch.library.register_fake("prunus::linear")
def _linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: int,
    features: int,
) -> Tensor:
    return x.new_empty(*x.shape[:-1], features)


@torch.library.register_fake("prunus::convolve")
def _convolve(
    x: Tensor, packed: Tensor, bias: Tensor | None, residual: Tensor | None, settings: list[int]
) -> Tensor:
    sizes = []
    for axis in range(2):
        window, stride, padding, dilation = settings[3 + axis :: 2]
        sizes.append((x.shape[1 + axis] + 2 * padding - dilation * (window - 1) - 1) // stride + 1)
    return x.new_empty(x.shape[0], *sizes, settings[2])


def source() -> str:
    return resources.files(__package__).joinpath("kernels.cpp").read_text()


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def available() -> bool:
    """Whether the kernels run here. The first call on a machine builds them."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        private.load_cpp(source())
    except (RuntimeError, OSError) as error:
        summary = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"prunus could not build its kernels and uses torch's: {summary}", stacklevel=2
        )
        return False
    return True
