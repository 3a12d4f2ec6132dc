"""Each group as the page and the graph show it, in plain data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from prunus.coupling.structure import Counts, Member, Structure
from prunus.display.rows import remarks
from prunus.tracing.algebra.polynomial import Polynomial

MAX_RUNS = 48  # of a curve


@dataclass(frozen=True)
class Curve:
    """A group's units from the most to the least important, in at most ``MAX_RUNS`` runs."""

    measure: str
    values: list[float]  # the mean of each run, as a share of the largest
    kept: list[float] = field(default_factory=list)  # the share of each run that stays
    lengths: list[int] = field(default_factory=list)  # the number of units in each run

    @staticmethod
    def of(measure: str, scores: Tensor, keep: Collection[int] | None = None) -> Curve:
        scores = scores.detach().cpu().double().nan_to_num(0, 0, 0)
        stays = torch.zeros_like(scores)
        stays[list(keep or ())] = 1
        # Among equal scores those that stay come first, so that ties do not blur the cut.
        order = stays.argsort(descending=True, stable=True)
        order = order[scores[order].argsort(descending=True, stable=True)]
        runs = order.tensor_split(min(MAX_RUNS, len(order)))

        means = [float(scores[run].mean()) for run in runs]
        largest = max(map(abs, means)) or 1
        values = [round(mean / largest, 3) for mean in means]
        kept = [round(float(stays[run].mean()), 6) for run in runs] if keep else []
        return Curve(measure, values, kept, [len(run) for run in runs])


def describe_groups(
    structure: Structure, keep: Mapping[str, Collection[int]], curves: Mapping[str, Curve]
) -> list[dict[str, Any]]:
    """Figures that end in ``_after`` follow ``keep``, and know nothing of dropped blocks."""
    kept = structure.remaining(keep)
    counts = structure.counts(keep)
    costs = {
        "params": _costs(structure.params, structure.full),
        "macs": _costs(structure.macs, structure.full),
        "params_after": _costs(structure.params, counts),
        "macs_after": _costs(structure.macs, counts),
    }
    shapes_after = structure.shapes_after(keep)

    def describe(member: Member) -> dict[str, Any]:
        shapes = {"shape": structure.shapes[member.tensor], "after": shapes_after[member.tensor]}
        return {"tensor": member.tensor, "dim": member.dim, **shapes}

    return [
        {
            "name": group.name,
            "kind": group.kind,
            "size": group.size,
            "kept": kept[group.name],
            **{key: by_atom[group.atom] for key, by_atom in costs.items()},
            "remarks": remarks(vars(group)),
            "tied_to": group.tied_to,
            "members": [describe(member) for member in group.members],
            "curve": vars(curves[group.name]) if group.name in curves else None,
        }
        for group in structure.groups
    ]


def _costs(total: Polynomial, counts: Counts) -> Counter[int]:
    """For each group's atom, the part of the total that shrinks with it."""
    costs: Counter[int] = Counter()
    for monomial, factor in total.terms.items():
        value = int(factor * math.prod(counts[atom] ** power for atom, power in monomial))
        for atom, _ in monomial:
            costs[atom] += value
    return costs
