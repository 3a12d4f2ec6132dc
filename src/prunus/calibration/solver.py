"""Structured Optimal Brain Surgeon: which columns of a linear map the others can best replace."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.calibration.statistics import Statistics
from prunus.calibration.wide import Moments, WideMoments, among, diagonal_of, is_diagonal

DAMPING = 0.01  # of the mean diagonal
SHRINKAGE = 2  # tuned on calibration text and photos, where 1.5 to 4 do about as well
ROUNDS = 24  # the whole inverse is updated about this many times for all the units
ITERATIONS = 8  # of conjugate gradients, for a layer that is solved in blocks


def damping(moments: Moments) -> float:
    """What is added to the diagonal, so that dead and duplicated inputs leave it invertible."""
    return DAMPING * float(diagonal_of(moments).mean()) or 1.0


def cholesky(moments: Tensor, ridge: float) -> Tensor:
    """Of the damped matrix. Rounding can leave it indefinite, which more damping cures."""
    while True:
        damped = moments.clone()
        damped.diagonal().add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return factor  # type: ignore[no-any-return]
        ridge *= 10


def solve(moments: Moments, right: Tensor, ridge: float, swelling: Tensor | float = 0) -> Tensor:
    """With the diagonal raised by the share ``swelling``, and then by ``ridge``."""

    def factor(block: Tensor) -> Tensor:
        block.diagonal().mul_(1 + swelling)
        return cholesky(block, ridge)

    if isinstance(moments, Tensor):
        return torch.cholesky_solve(right, factor(moments.clone() if swelling else moments))
    factors = [(span, factor(moments.among(span).dense())) for span in moments.spans(together=True)]

    def by_blocks(matrix: Tensor) -> Tensor:
        return torch.cat([torch.cholesky_solve(matrix[span], each) for span, each in factors])

    if len(factors) == 1:
        return by_blocks(right)
    added = (moments.diagonal() * swelling + ridge)[:, None]
    return _conjugate_gradients(lambda x: moments @ x + added * x, by_blocks, right)


def _conjugate_gradients(
    times: Callable[[Tensor], Tensor], precondition: Callable[[Tensor], Tensor], right: Tensor
) -> Tensor:
    """Each column is a problem of its own."""
    found, residual = torch.zeros_like(right), right.clone()
    direction, earlier = torch.zeros_like(right), right.new_ones(right.shape[1])
    for _ in range(ITERATIONS):
        guess = precondition(residual)
        size = (guess * residual).sum(0)
        direction = guess.addcmul_(direction, (size / earlier).nan_to_num(0, 0, 0))
        image, earlier = times(direction), size
        step = (size / (direction * image).sum(0)).nan_to_num(0, 0, 0)
        found.addcmul_(direction, step)
        residual.addcmul_(image, step, value=-1)
    return found


def refit(moments: Moments, weight: Tensor, kept: Tensor, rows: float = math.inf) -> Tensor:
    """The weight that is zero outside the mask ``kept`` and changes the output least.

    What the kept inputs cannot explain is noise, which a fit to few ``rows`` would follow. So the
    change shrinks with the share of that noise and with the inputs for each row.
    """
    result = weight * kept
    if is_diagonal(moments) or not kept.any():
        return result
    removed, ridge = weight[:, ~kept].T, damping(moments)
    if isinstance(moments, Tensor):
        effect = moments[:, ~kept] @ removed
    else:
        effect = moments @ (weight - result).T
    own, lost = among(moments, kept), effect[kept]
    change = solve(own, lost, ridge)
    if rows < math.inf and (total := (effect[~kept] * removed).sum()) > 0:
        noise = (1 - (change * lost).sum() / total).clamp(0, 1)
        change = solve(own, lost, ridge, SHRINKAGE * noise * min(len(own) / rows, 1))
    result[:, kept] += change.T
    return result


def regress(
    statistics: Statistics, width: int, has_intercept: bool, share: float = DAMPING
) -> tuple[Tensor, Tensor]:
    """The weight and intercept that best give a row's later columns from its first ``width``.

    ``share`` of the mean diagonal pulls the weight towards zero.
    """
    moments = statistics.moments(centred=has_intercept)
    if isinstance(moments, Tensor):
        across = moments[:width, width:]
    else:
        later = statistics.mean.new_zeros(len(moments), len(moments) - width)
        later[width:].diagonal().fill_(1)
        across = (moments @ later)[:width]
    own = among(moments, slice(width))
    weight = solve(own, across, damping(own) * (share / DAMPING)).T
    return weight, statistics.mean[width:] - weight @ statistics.mean[:width]


@dataclass(frozen=True)
class WideInverse:
    """Taken block by block, once it is known which columns compete."""

    moments: WideMoments
    kept: Tensor | None


def inverse(moments: Moments, kept: Tensor | None = None) -> Tensor | WideInverse:
    """Of the damped moments. Columns outside ``kept`` stand alone, so that nothing uses them."""
    if isinstance(moments, WideMoments):
        return WideInverse(moments, kept)
    return _inverse(moments, kept, damping(moments))


def _inverse(moments: Tensor, kept: Tensor | None, ridge: float) -> Tensor:
    # The damping puts a price on every column. One that never varies must still go first.
    discount = torch.where(diagonal_of(moments) > ridge * 1e-8, 1.0, 1e6)
    if moments.dim() == 1:
        return discount / (moments + ridge)
    if kept is not None and not kept.all():
        moments = moments * kept * kept[:, None]
    result = torch.cholesky_inverse(cholesky(moments, ridge))
    result.diagonal().mul_(discount)
    return result


def eliminate(
    inverse: Tensor | WideInverse,
    weight: Tensor,
    columns: Tensor,
    sections: int = 1,
    keep: int = 0,
    elsewhere: Tensor | None = None,
) -> Tensor:
    """Remove the cheapest unit again and again, until each section is down to ``keep``.

    Returns each unit's score: the squared error that its removal added, raised where needed so that
    scores rise in the order of removal. Units that stay score infinity. ``columns`` has a row for
    each unit. Sections take turns, so that any count has a consistent choice. ``elsewhere`` is
    what each unit costs at other layers. It is added, so that all give up the same of two twins.
    """
    columns = columns.to(weight.device)
    extra = weight.new_zeros(len(columns)) if elsewhere is None else elsewhere.to(weight)
    if isinstance(inverse, WideInverse):
        return _in_blocks(inverse, weight, columns, sections, extra)
    if inverse.dim() == 1:
        own = (weight.square().sum(0) / inverse)[columns].sum(1)
        return own.cpu().double() + extra.cpu().double()
    units = torch.arange(len(columns), device=weight.device).view(sections, -1)
    scores = torch.full((len(columns),), torch.inf, dtype=torch.float64, device="cpu")
    floor = torch.zeros(sections, dtype=torch.float64, device="cpu")
    pace = -(-units.shape[1] // ROUNDS)
    while units.shape[1] > keep:
        # The cheapest few compete exactly, which keeps one of two duplicates.
        steps = min(pace, units.shape[1] - keep)
        costs = _costs(inverse, weight, columns[units]) + extra[units]
        pool = units.gather(1, costs.argsort(dim=1, stable=True)[:, : 2 * steps])
        at = columns[pool.flatten()].flatten()
        for section, index, cost in _greedy(inverse[at][:, at], weight[:, at], extra[pool], steps):
            floor[section] = max(cost, float(floor[section]) * (1 + 1e-9))
            scores[int(pool[section, index])] = floor[section]
        stays = scores.isinf().to(units.device)[units]
        gone, units = columns[units[~stays]].flatten(), units[stays].view(sections, -1)
        if units.shape[1] > keep:
            inverse, weight, renumbered = _without(inverse, weight, gone)
            columns = renumbered[columns]
    return scores


def _in_blocks(
    inverse: WideInverse, weight: Tensor, columns: Tensor, sections: int, extra: Tensor
) -> Tensor:
    """All units are scored. Only those of its own block can make up for one."""
    moments, scores = inverse.moments, torch.empty(len(columns), dtype=torch.float64, device="cpu")
    units = torch.arange(len(columns), device=weight.device).view(sections, -1)
    count = len(moments.among(columns.flatten()).spans())
    for block in (each.flatten() for each in units.chunk(count, dim=1)):
        at, renumbered = columns[block].unique(return_inverse=True)
        kept = None if inverse.kept is None else inverse.kept[at]
        own = _inverse(moments.among(at).dense(), kept, damping(moments))
        scores[block.cpu()] = eliminate(own, weight[:, at], renumbered, sections, 0, extra[block])
    return scores


def _costs(inverse: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    if columns.shape[-1] == 1:
        costs = (weight.square().sum(0) / inverse.diagonal().clamp(min=1e-30))[columns[..., 0]]
    else:
        blocks, parts = inverse[columns[..., None], columns[..., None, :]], weight.T[columns]
        solved = torch.linalg.solve_ex(blocks, parts @ parts.mT)[0]
        costs = solved.diagonal(dim1=-2, dim2=-1).sum(-1)
    largest = torch.finfo(costs.dtype).max
    return costs.nan_to_num(largest).clamp(0, largest)


def _greedy(
    inverse: Tensor, weight: Tensor, extra: Tensor, steps: int
) -> list[tuple[int, int, float]]:
    """The section, index and cost of each removal from a pool, whose columns are in its order."""
    columns = torch.arange(len(inverse), device=inverse.device).view(*extra.shape, -1)
    is_gone = torch.zeros_like(extra, dtype=torch.bool)
    removals = []
    for section in [*range(len(extra))] * steps:
        costs = _costs(inverse, weight, columns[section]) + extra[section]
        costs = costs.nan_to_num().masked_fill(is_gone[section], torch.inf)
        index = int(costs.argmin())
        removals.append((section, index, float(costs[index])))
        is_gone[section, index], at = True, columns[section, index]
        share = torch.linalg.solve_ex(inverse[at][:, at], inverse[at])[0]
        weight.addmm_(weight[:, at], share, alpha=-1)
        inverse.addmm_(inverse[:, at], share, alpha=-1)
        inverse[at, at] = 1
    return removals


def _without(inverse: Tensor, weight: Tensor, gone: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The problem once these columns are gone, and the new number of each old column."""
    stays = torch.ones(len(inverse), dtype=torch.bool, device=inverse.device)
    stays[gone] = False
    rest, rows = stays.nonzero()[:, 0], inverse[gone]
    across = rows.index_select(1, rest)
    share = torch.linalg.solve_ex(rows[:, gone], across)[0]
    weight = weight.index_select(1, rest).addmm_(weight[:, gone], share, alpha=-1)
    inverse = inverse.index_select(0, rest).index_select(1, rest).addmm_(across.T, share, alpha=-1)
    return inverse, weight, (stays.cumsum(0) - 1).clamp(min=0)
