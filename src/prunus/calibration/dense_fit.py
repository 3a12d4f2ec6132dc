"""Refit a model that is already cut, so that its layers compute what the dense model's do.

Where a norm, a softmax or a routing depends on a width, zeros do not behave as the cut does. So
the dense and the cut model run side by side, and each consumer is fitted to the dense one's output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.stream.journal import Journal, Task
from prunus.calibration import solver
from prunus.calibration.layers import Layer
from prunus.calibration.lockstep import Lockstep, Update, gather, sample
from prunus.calibration.passes import Calibration
from prunus.calibration.watching import View

STAGE = "Refitting the cut model"


def fit_to_dense(
    calibration: Calibration, dense: nn.Module, keep: Mapping[str, list[int]]
) -> dict[str, Tensor]:
    """New values for the tensors of ``calibration.model``, which was cut to ``keep``."""
    structure, ranks = calibration.findings.structure, calibration.ranks
    rescaled = {rescale.tensor for rescale in structure.rescales}
    kept = structure.kept_positions(keep)
    layers = {
        name: layer
        for name, layer in calibration.consumers.of(structure.by_name[n] for n in keep).items()
        if layer.groups == 1 and not layer.weight_dims.stack
        if name not in rescaled or not any(structure.by_name[n].kind == "head_dim" for n in keep)
    }
    batches, journal = calibration.fitting(share=0.5), Journal(Task([STAGE, keep]))
    with (
        Lockstep.of(dense, batches, layers, ranks, calibration.widest) as teacher,
        Lockstep.of(calibration.model, batches, layers, ranks, calibration.widest) as student,
    ):
        # Past a point where the two take different paths, nothing can be compared.
        while (ours := student.next()) and (theirs := teacher.next()) and ours.name == theirs.name:
            calibration.progress(STAGE, list(layers).index(ours.name), len(layers))
            if layers[ours.name].uses == 1 or not _is_routed(calibration):
                _fit(layers[ours.name], student, ours, teacher, theirs, kept, journal)
            student.release(ours)
            teacher.release(theirs)
    calibration.progress(STAGE, len(layers), len(layers))
    return ranks.broadcast(student.weights.values)


def _is_routed(calibration: Calibration) -> bool:
    """The two models' routers may send different rows to an expert."""
    return any(node.chosen for node in calibration.findings.tape.runs[0].nodes)


def _fit(
    layer: Layer,
    student: Lockstep,
    ours: View,
    teacher: Lockstep,
    theirs: View,
    kept: Mapping[tuple[str, int], Tensor],
    journal: Journal,
) -> None:
    rows, width = _surviving(layer, theirs, teacher.weights.current(layer.name), kept)
    narrow = layer.narrowed(width)
    weight = student.matrix(narrow, ours, 0)
    target = teacher.matrix(layer, theirs, 0)[rows]

    def with_errors() -> Iterator[tuple[Tensor, None]]:
        for mine, other in zip(student.threads, teacher.threads, strict=True):
            if not (mine.is_at(ours) and other.is_at(theirs)):
                continue
            (x, shape), (y, their_shape) = mine.inputs(0), other.inputs(0)
            for index in sample(mine, shape, len(student.threads)) if shape == their_shape else ():
                inputs = upcast(gather(x, shape, index))
                errors = upcast(gather(y, shape, index)) @ target.T - inputs @ weight.T
                yield torch.cat([inputs, errors], dim=1), None

    def regress() -> tuple[Tensor, Tensor, int]:
        statistics = student.statistics(narrow, with_errors, weight, targets=len(weight))
        return *solver.regress(statistics, width, layer.intercept is not None), statistics.count

    change, shift, count = journal.step(
        lambda: (student.state(ours), teacher.state(theirs)), regress
    )
    if layer.intercept and count:
        name, sign = layer.intercept
        shift += sign * (teacher.weights.current(name)[rows] - student.weights.current(name))
    student.store(narrow, ours, 0, Update(weight + change, shift))


def _surviving(
    layer: Layer, view: View, tensor: Tensor, kept: Mapping[tuple[str, int], Tensor]
) -> tuple[Tensor, int]:
    """Which rows of the dense matrix the cut one still has, and how many columns."""
    mask = tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=torch.bool).fill_(True)
    for dim, size in enumerate(tensor.shape):
        if (layer.name, dim) in kept:
            along = torch.isin(torch.arange(size, device="cpu"), kept[layer.name, dim])
            mask.movedim(dim, -1).logical_and_(along.to(mask.device))
    matrix = layer.parts(view.of(mask))[0].reshape(math.prod(view.shape) // layer.width, -1)
    return matrix.any(1), int(matrix.any(0).sum())
