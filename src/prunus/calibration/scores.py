"""Scores from data. Each estimates the damage to the model's output, so all groups compare."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.state import named_tensors
from prunus.calibration import solver
from prunus.calibration.lockstep import Visit
from prunus.calibration.passes import Calibration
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
    layers, factors = consumers.of(groups), list[float]()

    def usual() -> float:
        """What could not be tried is taken to be as far off as the rest."""
        return statistics.median([factor for factor in factors if 0 < factor < math.inf] or [1.0])

    def visit(at: Visit) -> None:
        moments = at.statistics.moments(centred=at.layer.intercept is not None)
        inverse, weight = solver.inverse(moments), weighted(at, calibration.sensitivity)
        for group in (group for group in consumers.groups[at.layer.name] if group.name in scores):
            columns, before = (
                at.layer.columns(group),
                scores[group.name] + tried[group.name] / usual(),
            )
            assert columns is not None
            total = solver.eliminate(inverse, weight, columns, group.sections, elsewhere=before)
            own, order = (total - before).clamp(min=0), total.argsort(stable=True)
            better = corrected(calibration, at, moments, columns[order], own[order])
            if better is None:
                scores[group.name] += own
            else:
                tried[group.name][order] += better
                factors.append(float(better.median() / own.median()))

    if layers:
        calibration.sensitivity.update(calibration.sense(layers, keep=True))
        calibration.lockstep("Ranking", layers, visit, full)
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
    """From the products of each weight and its gradient, over all members and batches.

    ``taylor`` adds up their sizes, ``fisher`` squares each unit's sum, and ``hessian`` adds up
    their squares.
    """
    tensors, scores = named_tensors(calibration.model), _zeros(groups)
    members: dict[str, list[tuple[Group, Member]]] = defaultdict(list)
    for group in groups:
        for member in group.members:
            if isinstance(tensors[member.tensor], nn.Parameter):
                members[member.tensor].append((group, member))

    def visit(name: str, gradient: Tensor) -> None:
        change = upcast(tensors[name]) * upcast(gradient)
        change = change.abs() if method == "taylor" else change
        change = change.square() if method == "hessian" else change
        for group, member in members[name]:
            sums = change.movedim(member.dim, 0).reshape(change.shape[member.dim], -1).sum(1)
            units = sums.cpu().double()[member.positions].sum(1)
            # Each unit shows twice, in the weights that make it and in those that use it.
            scores[group.name] += (units.square() if method == "fisher" else units) / 2

    if members:
        calibration.gradients(members, visit)
    return calibration.ranks.add_up(scores)
