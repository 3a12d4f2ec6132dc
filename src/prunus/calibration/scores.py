"""Scores from data. Each estimates the damage to the model's output, so all groups compare."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunus.calibration import solver
from prunus.calibration.gradients import NoGradient, Sensitivity
from prunus.calibration.lockstep import Visit
from prunus.calibration.session import Calibration
from prunus.calibration.statistics import wide
from prunus.state import named_tensors
from prunus.structure import Group, Member

Scores = dict[str, Tensor]  # for each group, a float64 number for each unit


def _zeros(groups: Sequence[Group]) -> Scores:
    return {g.name: torch.zeros(g.size, dtype=torch.float64, device="cpu") for g in groups}


def layer_errors(calibration: Calibration, groups: Sequence[Group], full: bool = True) -> Scores:
    """The error that each unit's removal leaves at its consumers, weighted by their effect.

    With ``full``, the error is what remains after the refit. Without, after correcting the bias.
    """
    consumers, scores = calibration.consumers, _zeros(groups)
    layers = consumers.of(groups)
    try:
        if layers:
            calibration.sensitivity(layers)
    except NoGradient as error:
        calibration.note(f"Layers were compared by their relative errors. {error}")

    def visit(at: Visit) -> None:
        moments = at.statistics.moments(centred=at.layer.intercept is not None)
        inverse, weight = solver.inverse(moments), weighted(at, calibration.sensitivities)
        for group in (group for group in consumers.groups[at.layer.name] if group.name in scores):
            columns = at.layer.columns(group)
            assert columns is not None
            found = solver.eliminate(inverse, weight, columns, group.sections)
            scores[group.name] += found * _optimism(at, moments, weight, columns, found)

    calibration.lockstep("Ranking", layers, visit, full, hold_out=full)
    return scores


def _optimism(at: Visit, moments: Tensor, weight: Tensor, columns: Tensor, scores: Tensor) -> float:
    """How much larger the error of removing a third is on images that the refit has not seen.

    An image's patches are far from independent, so a wide layer on a small map fits them too well.
    """
    gone = scores.argsort()[: len(scores) // 3]
    expected = float(scores[gone].sum())
    if at.held_out is None or not at.held_out.count or not expected > 0:
        return 1
    kept = torch.ones(weight.shape[1], dtype=torch.bool, device=weight.device)
    kept[columns[gone].flatten()] = False
    change, unseen = weight - solver.refit(moments, weight, kept), at.held_out.moments(centred=True)
    offset = at.held_out.mean - at.statistics.mean * (at.layer.intercept is not None)
    spread = change @ unseen if unseen.dim() == 2 else change * unseen
    return max(1, float((spread * change).sum() + (change @ offset).square().sum()) / expected)


def weighted(at: Visit, sensitivity: Sensitivity) -> Tensor:
    """The weight, with each output scaled by how much the model's output depends on it."""
    if not sensitivity:
        energy = at.weight.square().sum(0) @ at.statistics.squares()
        return at.weight / energy.sqrt().clamp(min=1e-12)
    found = sensitivity.get((at.view, at.part), torch.zeros(1)).to(at.weight)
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
        change = wide(tensors[name]) * wide(gradient)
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
