"""Tries a native kernel before a model depends on it, as each user's own compiler builds it."""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from prunus.compiler import tuning
from prunus.compiler.kernels import Kernel, Native, Plain
from prunus.compiler.layers import Geometry, Layer

TOLERANCE = 1e-3  # of the largest output: far above rounding, and far below any real fault
OUTPUTS = 256  # whole panels beyond these run the same code again


def checked(kernel: Kernel, layer: Layer) -> Kernel:
    """The kernel, or torch's own operator if the two disagree on a layer like this."""
    geometry = layer.geometry
    shape = tuple(tuning.cropped(geometry, layer.example_shape()))
    after = layer.activation, layer.residual is not None
    if not isinstance(kernel, Native) or _agrees(kernel, geometry, shape, *after):
        return kernel
    warnings.warn(
        f"prunus's {kernel.algorithm} kernel, as this machine's C++ compiler built it, gives wrong "
        f"results for a weight of shape {list(geometry.weight)}. That layer uses torch's instead.",
        stacklevel=2,
    )
    return Plain()


@functools.lru_cache(maxsize=4096)
def _agrees(
    kernel: Kernel, geometry: Geometry, shape: tuple[int, ...], activation: str, residual: bool
) -> bool:
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")

    outputs, *rest = geometry.weight
    if geometry.groups == 1:
        outputs = min(outputs, OUTPUTS + outputs % OUTPUTS)
        geometry = replace(geometry, weight=(outputs, *rest))
    weight = noise(outputs, *rest) / torch.Size(rest).numel() ** 0.5
    layer = Layer(geometry, noise(*shape), weight, noise(outputs))

    def result(of: Kernel) -> Tensor:
        return of.apply(tuning.run, layer, of.pack(tuning.run, layer))  # type: ignore[no-any-return]

    layer.residual = noise(*result(kernel).shape) if residual else None
    layer.activation = activation
    wanted = result(Plain())
    return bool(
        (result(kernel) - wanted).abs().max() <= TOLERANCE * wanted.abs().max().clamp(min=1)
    )
