"""Choose a weight's scales, and round it to the nearest integers."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from prunus.base.quantized import QuantizedParts, Scheme

CHUNK = 1 << 18  # elements searched at a time, which stay in the cache
# At 4 bits, a group's largest number is tried at each of these. Beyond -8 it is clipped.
PEAKS = (-8.0, -7.0, -7.5, -8.5, -9.0, -9.5, 7.0, 7.5)

Span = tuple[float, float]  # the least and the largest activation


def round_weight(weight: Tensor, scheme: Scheme, factors: Tensor | None = None) -> QuantizedParts:
    integers, scales = round_matrix(divided(scheme.matrix(weight.detach()), factors), scheme)
    return QuantizedParts.of(weight, scheme, integers, scales, factors)


def divided(matrix: Tensor, factors: Tensor | None) -> Tensor:
    """What the integers and scales of a weight with these factors stand for."""
    return matrix if factors is None else matrix / factors.to(matrix.device, torch.float32)


def multiplied(matrix: Tensor, factors: Tensor | None) -> Tensor:
    """The inverse of ``divided``."""
    return matrix if factors is None else matrix * factors.to(matrix)


def round_matrix(matrix: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The integers and the scales."""
    scales = choose_scales(matrix, scheme)
    integers = nearest(scheme.grouped(matrix.float()), scales[..., None], scheme)
    return integers.to(torch.int8).flatten(1)[:, : matrix.shape[1]], scales


def nearest(values: Tensor, scales: Tensor, scheme: Scheme) -> Tensor:
    return (values / scales).round_().clamp_(*scheme.limits)


def choose_scales(matrix: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Tensor:
    """As (rows, groups), and never 0. ``importance`` says how much an error in a column counts."""
    if scheme.bits == 8:
        scales = matrix.abs().amax(1, keepdim=True).float() / scheme.limits[1]
    else:
        counts = matrix.new_ones(matrix.shape[1]) if importance is None else importance
        counts = scheme.grouped(counts.float()[None])
        pieces = matrix.split(max(1, CHUNK // matrix.shape[1]))
        scales = torch.cat([_search(scheme.grouped(p.float()), counts, scheme) for p in pieces])
        scales = scales.bfloat16().float()
    tiny = torch.finfo(torch.float32).tiny
    return scales.where(scales.abs() > tiny, tiny)


def _search(groups: Tensor, counts: Tensor, scheme: Scheme) -> Tensor:
    """For each way to round a group, the scale by least squares; then the best of those."""
    low, high = groups.amin(-1), groups.amax(-1)
    peaks = high.where(high > -low, low)
    shares = (groups / peaks[..., None]).nan_to_num_()
    best, explained = torch.full_like(peaks, 1 / PEAKS[0]), torch.zeros_like(peaks)
    for peak in PEAKS:
        integers = (shares * peak).round_().clamp_(*scheme.limits)
        counted = integers * counts
        match = (counted * shares).sum(-1)
        scales = match / (counted * integers).sum(-1)
        is_better = scales * match > explained
        best = scales.where(is_better, best)
        explained = (scales * match).where(is_better, explained)
    return best * peaks


def activation_grid(span: Span, device: torch.device) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which int8 covers this span, and 0 exactly."""
    low, high = min(span[0], 0), max(span[1], 0)
    scale = (high - low) / 255
    return (
        torch.tensor(scale, dtype=torch.float32, device=device),
        torch.tensor(round(-low / scale) - 128, dtype=torch.int8, device=device),
    )


def with_span(parts: QuantizedParts, span: Span | None) -> QuantizedParts:
    """Give a weight with static activations their scale and zero point."""
    if span is None:
        return parts
    scale, zero_point = activation_grid(span, parts.qdata.device)
    return replace(parts, act_quant_scale=scale, act_quant_zero_point=zero_point)
