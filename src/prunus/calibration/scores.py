"""Scores from data. Each estimates the damage to the model's output, so all groups compare."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from prunus.base.state import named_tensors
from prunus.base.stream.journal import Task
from prunus.calibration import solver
from prunus.calibration.lockstep import Visit
from prunus.calibration.passes import Calibration
from prunus.calibration.saliency import unit_saliency
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.trials import corrected
from prunus.coupling.structure import Group, Member

Scores = dict[str, Tensor]  # for each group, a float64 number for each unit


def _zeros(groups: Sequence[Group]) -> Scores:
    return {g.name: torch.zeros(g.size, dtype=torch.float64, device="cpu") for g in groups}


def layer_errors(
    calibration: Calibration, groups: Sequence[Group], full: bool
) -> tuple[Scores, float]:
    """The error that each unit's removal leaves at its consumers, weighted by their effect.

    With ``full``, the error is what remains after the refit. Without, after correcting the bias.
    Also returns the factor by which trials usually found more damage than was estimated.
    """
    consumers, scores, tried = calibration.consumers, _zeros(groups), _zeros(groups)
    layers, factors = consumers.of(groups), dict[int, float]()

    def usual() -> float:
        """What could not be tried is taken to be as far off as the rest."""
        return statistics.median(
            [each for each in factors.values() if 0 < each < math.inf] or [1.0]
        )

    def visit(at: Visit) -> None:
        moments = at.statistics.moments(centred=at.layer.intercept is not None)
        inverse, weight = solver.inverse(moments), weighted(at, calibration.sensitivity)
        for group in (group for group in consumers.groups[at.layer.name] if group.name in scores):
            columns = at.layer.columns(group)
            before = scores[group.name] + tried[group.name] / usual()
            assert columns is not None
            total = solver.eliminate(inverse, weight, columns, group.sections, elsewhere=before)
            own, order = (total - before).clamp(min=0), total.argsort(stable=True)
            better = corrected(calibration, at, moments, columns[order], own[order])
            if better is None:
                scores[group.name] = scores[group.name] + own
            else:
                tried[group.name] = tried[group.name].index_add(0, order, better)
                factors[len(factors)] = float(better.median() / own.median())

    if layers:
        # Local groups choose their units during the refit, so these scores only set their counts.
        if all(map(consumers.is_local, groups)):
            calibration = calibration.on(calibration.enough(layers))
        calibration.sensitivity.update(calibration.sense(layers, keep=True))
        calibration.lockstep("Ranking", layers, visit, full, Task("rank", [scores, tried, factors]))
        calibration.sensitivity.gradients.clear()
    return {name: usual() * found + tried[name] for name, found in scores.items()}, usual()


def weighted(at: Visit, sensitivity: Sensitivity) -> Tensor:
    """The weight, with each output scaled by how much the model's output depends on it."""
    if not sensitivity.outputs:
        energy = at.weight.square().sum(0) @ at.statistics.squares()
        return at.weight / energy.sqrt().clamp(min=1e-12)
    found = sensitivity.outputs.get((at.view, at.part), torch.zeros(1)).to(at.weight)
    # A transposed convolution's matrix has a row for each tap of each output.
    return at.weight * found.sqrt().repeat_interleave(len(at.weight) // len(found))[:, None]


def from_gradients(calibration: Calibration, groups: Sequence[Group], method: str) -> Scores:
    """The saliency of each unit, over all members and batches."""
    tensors, scores = named_tensors(calibration.model), _zeros(groups)
    members: dict[str, list[tuple[Group, Member]]] = defaultdict(list)
    for group in groups:
        for member in group.members:
            if isinstance(tensors[member.tensor], nn.Parameter):
                members[member.tensor].append((group, member))

    def visit(name: str, gradient: Tensor) -> None:
        for group, member in members[name]:
            found = unit_saliency(method, tensors[name], gradient, partial(_by_unit, member))
            # Each unit shows twice, in the weights that make it and in those that use it.
            scores[group.name] += found / 2

    if members:
        calibration.gradients(members, visit)
    return calibration.ranks.add_up(scores)


def _by_unit(member: Member, values: Tensor) -> Tensor:
    sums = values.movedim(member.dim, 0).reshape(values.shape[member.dim], -1).sum(1)
    return sums.cpu().double()[member.positions].sum(1)
