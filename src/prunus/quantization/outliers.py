"""Even out activations and weights, as SmoothQuant and AWQ do, along the free channels.

Rounding either side of a product adds noise in proportion to the energy of the activations times
that of the weights. That is least when each channel is as large on one side as on the other.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.cuts.plan.bits_cut import MAX_EXPONENT
from prunus.quantization.activations import Sizes
from prunus.quantization.channels import Channels
from prunus.quantization.weights import Candidate

FLOOR = 0.01  # of the mean energy. The data may not have shown all of a quiet channel.
WORTHWHILE = 0.8  # of the noise, at most, must be left


def choose_exponents(
    channels: Channels,
    sizes: Sizes,
    candidates: Mapping[str, Candidate],
    tensors: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """For each tensor that changes, the powers of two to multiply it with. Those are exact."""
    inputs, weights, peaks = (torch.zeros(len(channels.is_free), device="cpu") for _ in range(3))
    for name, numbers in channels.users.items():
        order = channels.inputs[name].long()
        if name not in candidates or len(sizes.energies.get(name, ())) != len(order):
            continue
        inputs[order], peaks[order] = sizes.energies[name].float(), sizes.peaks[name].float()
        # Each row has a scale of its own.
        rows = F.normalize(upcast(tensors[name]), dim=candidates[name].inputs)  # type: ignore[arg-type]
        energy = rows.square().sum_to_size(numbers.shape).float().cpu()
        weights.index_add_(0, numbers.flatten(), energy.flatten())
    exponents = torch.zeros(len(inputs), dtype=torch.int64, device="cpu")
    for source in channels.sources:
        own = torch.arange(source.start, source.stop, device="cpu")
        own = own[channels.is_free[own]]
        if inputs[own].sum() > 0 and weights[own].sum() > 0:
            exponents[own] = _balance(inputs[own], weights[own], peaks[own])
    found = {name: exponents[numbers] for name, numbers in channels.makers.items()}
    for name, numbers in channels.users.items():
        found[name] = found.get(name, 0) - exponents[numbers]
    return {name: exponent for name, exponent in found.items() if exponent.any()}


def _balance(inputs: Tensor, weights: Tensor, peaks: Tensor) -> Tensor:
    inputs, weights = (energy / energy.mean() + FLOOR for energy in (inputs, weights))
    factors = (weights / inputs) ** 0.25
    # The largest activation stays as it is, so nothing overflows and static ranges still hold.
    factors *= peaks.max() / (peaks * factors).max()
    exponents = factors.log2().round().clamp(-MAX_EXPONENT // 2, MAX_EXPONENT // 2)
    gains = 4**exponents
    noise = (inputs * gains).sum() * (weights / gains).sum()
    return exponents.long() * (noise < WORTHWHILE * inputs.sum() * weights.sum())
