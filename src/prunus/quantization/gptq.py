"""Round each layer in the lockstep pass, where later columns make up for earlier ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.base.quantized import QuantizedParts, Scheme
from prunus.base.rounding import choose_scales, divided, multiplied, nearest, round_matrix
from prunus.base.state import named_tensors
from prunus.base.stream.journal import Task
from prunus.calibration import solver
from prunus.calibration.columns import settle_columns
from prunus.calibration.layers import Layer
from prunus.calibration.lockstep import Update, Visit
from prunus.calibration.passes import Calibration
from prunus.calibration.wide import Moments, among, is_diagonal
from prunus.cuts.plan.bits_cut import Precision
from prunus.quantization.damage import rounding_noise
from prunus.quantization.views import filled_like

MAX_GROUPS = 32  # a convolution with more, such as a depthwise one, has too few columns to gain


@dataclass(frozen=True)
class Corrected:
    """All by the name of a weight that the data reached."""

    parts: dict[str, QuantizedParts]
    errors: dict[str, float]  # as a share of what rounding to the nearest integers leaves
    biases: dict[str, tuple[str, Tensor]]  # the tensor that takes in the mean error, and its value


def round_with_data(calibration: Calibration, weights: Mapping[str, Precision]) -> Corrected:
    schemes = {name: weight.scheme for name, weight in weights.items() if weight.scheme}
    tensors, ranks = named_tensors(calibration.model), calibration.ranks
    layers = calibration.consumers.layers
    layers = {name: each for name, each in layers.items() if name in schemes and _gains(each)}
    rounded: dict[str, _Rows] = {}
    shares: dict[str, list[float]] = {}

    def visit(at: Visit) -> Update | None:
        name, scheme = at.layer.name, schemes[at.layer.name]
        rows = _rows(at, tensors[name], scheme)
        if rows is None:
            return None
        moments = at.statistics.moments(centred=at.layer.intercept is not None)
        factors = weights[name].factors
        integers, scales = gptq(at.weight, moments, scheme, factors)
        rounded[name] = [*rounded.get(name, ()), (rows, integers.to(torch.int8), scales)]
        weight = (scheme.grouped(integers) * scales[..., None]).flatten(1)[:, : at.layer.width]
        weight = multiplied(weight, factors)
        share = _share_left(at, at.weight - weight, moments, scheme, factors)
        shares[name] = [*shares.get(name, ()), share]
        return Update(weight, (at.weight - weight) @ at.statistics.mean)

    options = {name: (scheme, weights[name].exponents) for name, scheme in schemes.items()}
    values = calibration.lockstep("Rounding", layers, visit, task=Task(options, [rounded, shares]))
    parts = {
        name: _joined(tensors[name], schemes[name], weights[name].factors, rows)
        for name, rows in rounded.items()
    }
    intercepts = {name: found[0] for name in parts if (found := layers[name].intercept)}
    # Rank 0's, in case the ranks' hardware rounds differently.
    return Corrected(
        {name: each.map(ranks.first) for name, each in parts.items()},
        ranks.agree({name: sum(own) / len(own) for name, own in shares.items()}),
        {name: (bias, ranks.first(values[bias])) for name, bias in intercepts.items()},
    )


def _share_left(
    at: Visit, error: Tensor, moments: Moments, scheme: Scheme, factors: Tensor | None
) -> float:
    """With the damping, since the data has not shown every direction."""
    weighted = error * moments if is_diagonal(moments) else (moments @ error.T).T
    left = ((weighted + solver.damping(moments) * error) * error).sum(1)
    squares = at.statistics.squares()
    squares = squares if factors is None else squares * factors.to(squares).square()
    energy = scheme.grouped(squares[None]).sum(-1)
    plain = (rounding_noise(divided(at.weight, factors), scheme) * energy).sum(1)
    return float((left / plain).nan_to_num(0).clamp(0, 1).mean())


def gptq(
    weight: Tensor, moments: Moments, scheme: Scheme, factors: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The integers and the scales. Zeros stay zeros, so that masks hold."""
    if is_diagonal(moments):
        return round_matrix(divided(weight, factors), scheme)
    energy = moments.diagonal() + solver.damping(moments)
    scales = choose_scales(divided(weight, factors), scheme, energy / energy.mean())
    # The columns that matter most go first, while the most others can still make up for them.
    order = energy.argsort(descending=True, stable=True)
    groups = order // (scheme.group_size or len(order))
    steps = scales.T.to(weight)[groups]
    if factors is not None:
        steps *= factors.to(steps)[order, None]
    kept = (weight != 0).T[order]

    def round_column(j: int, columns: Tensor, pivots: Tensor) -> Tensor:
        return nearest(columns[j], steps[j], scheme).mul_(steps[j]).mul_(kept[j])

    settled = settle_columns(weight[:, order], among(moments, order), round_column)
    return nearest(settled, steps.T, scheme)[:, order.argsort()], scales


def _gains(layer: Layer) -> bool:
    """A correction for one use of a shared weight would harm its other uses."""
    return layer.problem is None and layer.groups <= MAX_GROUPS


# Some rows of a weight's matrix: their numbers, integers and scales.
_Rows = list[tuple[Tensor, Tensor, Tensor]]


def _rows(at: Visit, weight: Tensor, scheme: Scheme) -> Tensor | None:
    """Which rows of the weight's matrix this part is. None if it cuts across them."""
    count, columns = scheme.matrix(weight.to("meta")).shape
    if columns != at.layer.width:
        return None

    def seen(numbers: Tensor) -> Tensor:
        """The part, of a tensor whose matrix these numbers broadcast to."""
        whole = scheme.unfolded(numbers.expand(count, columns), weight.shape)
        whole = filled_like(weight, 0).copy_(whole)
        return at.layer.parts(at.view.of(whole))[at.part].reshape(-1, columns)

    rows = seen(torch.arange(count, device="cpu")[:, None])
    order = torch.arange(columns, device="cpu")
    is_whole = (rows == rows[:, :1]).all() and (seen(order) == order).all()
    return rows[:, 0].long().to(weight.device) if is_whole else None


def _joined(weight: Tensor, scheme: Scheme, factors: Tensor | None, parts: _Rows) -> QuantizedParts:
    """Rows that the data did not reach, as of an idle expert, go to the nearest integers."""
    matrix = scheme.matrix(weight.detach())
    is_idle = torch.ones(len(matrix), dtype=torch.bool, device=matrix.device)
    for rows, _, _ in parts:
        is_idle[rows] = False
    if is_idle.any():
        plain = round_matrix(divided(matrix[is_idle], factors), scheme)
        parts = [*parts, (is_idle.nonzero()[:, 0], *plain)]
    rows, integers, scales = (torch.cat(each) for each in zip(*parts, strict=True))
    order = rows.argsort()
    return QuantizedParts.of(weight, scheme, integers[order], scales[order], factors)
