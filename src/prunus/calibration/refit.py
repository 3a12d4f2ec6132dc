"""The pass that chooses units where they are consumed, and refits the consumers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from prunus.base.arguments import some
from prunus.base.stream.journal import Task
from prunus.calibration import solver
from prunus.calibration.lockstep import Update, Visit
from prunus.calibration.passes import Calibration
from prunus.calibration.scores import weighted
from prunus.coupling.magnitude import best_units
from prunus.coupling.structure import Group


def refit(
    calibration: Calibration,
    keep: dict[str, list[int]],
    undecided: Mapping[str, int],
    full: bool = True,
) -> dict[str, Tensor]:
    """New values, in the present shapes, for the tensors that make up for the removed units.

    The groups in ``undecided``, with the count for each section, are chosen on the way by Optimal
    Brain Surgeon and written into ``keep``. With ``full=False`` only biases change.
    """
    consumers, by_name = calibration.consumers, calibration.findings.structure.by_name
    pruned = [by_name[name] for name in {**keep, **undecided}]
    layers, visited = consumers.of(pruned), dict[str, bool]()

    def visit(at: Visit) -> Update:
        visited[at.layer.name] = True
        moments = at.statistics.moments(centred=at.layer.intercept is not None)
        kept = torch.ones(at.layer.width, dtype=torch.bool, device=moments.device)
        # What is decided goes first, then the coarse units, so that fine ones can make up for them.
        groups = [group for group in consumers.groups[at.layer.name] if group in pruned]
        for group in sorted(groups, key=lambda group: (group.name in undecided, group.size)):
            columns = at.layer.columns(group)
            assert columns is not None
            if group.name in undecided:
                count = undecided[group.name]
                is_known = (at.view, at.part) in calibration.sensitivity.outputs
                weight = weighted(at, calibration.sensitivity) if is_known else at.weight
                weight = weight if kept.all() else solver.refit(moments, weight, kept)
                inverse = solver.inverse(moments, kept)
                scores = solver.eliminate(inverse, weight, columns, group.sections, count)
                keep[group.name] = best_units(group, scores, count)
            kept[columns[_removed(group, keep[group.name])].flatten()] = False
        weight = solver.refit(moments, at.weight, kept, at.statistics.count)
        return Update(weight, (at.weight - weight) @ at.statistics.mean)

    task = Task(["refit", undecided], [keep, visited])
    values = calibration.lockstep("Calibrating", layers, visit, full, task)
    missed = {name.removesuffix(".weight"): "the data did not reach it" for name in layers}
    for name in visited:
        del missed[name.removesuffix(".weight")]
    _note_unfitted(calibration, consumers.stuck(pruned) | missed)
    return values


def _removed(group: Group, kept: list[int]) -> list[int]:
    return sorted(set(range(group.size)).difference(kept))


def _note_unfitted(calibration: Calibration, reasons: Mapping[str, str]) -> None:
    names: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, found in names.items():
        calibration.note(f"Sliced but not refitted, since {reason}: {some(found, 4)}.")
