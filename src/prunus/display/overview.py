"""Everything that the page and the graph show, as plain data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from prunus.coupling.structure import Structure
from prunus.display.rows import remarks
from prunus.tracing.algebra.polynomial import Polynomial

POINTS = 48  # of a curve


@dataclass(frozen=True)
class Curve:
    """A group's units from the most to the least important, in at most ``POINTS`` equal runs."""

    measure: str
    values: list[float]  # the mean of each run, as a share of the largest
    kept: list[float] = field(default_factory=list)  # the share of each run that stays

    @staticmethod
    def of(measure: str, scores: Tensor, keep: Collection[int] | None = None) -> Curve:
        ranked, order = scores.detach().cpu().double().nan_to_num(0, 0, 0).sort(descending=True)
        stays = torch.isin(order, torch.tensor(list(keep or ()), device="cpu")).double()
        runs = min(POINTS, len(ranked))
        values = torch.stack([run.mean() for run in ranked.tensor_split(runs)])
        values = values / (values.abs().max() or 1)
        kept = [round(float(run.mean()), 2) for run in stays.tensor_split(runs)] if keep else []
        return Curve(measure, [round(value, 3) for value in values.tolist()], kept)


def describe_groups(
    structure: Structure, keep: Mapping[str, Collection[int]], curves: Mapping[str, Curve]
) -> list[dict[str, Any]]:
    kept = structure.remaining(keep)
    params, macs = (_costs(total, structure) for total in (structure.params, structure.macs))
    return [
        {
            "name": group.name,
            "kind": group.kind,
            "size": group.size,
            "kept": kept[group.name],
            "params": params[group.atom],
            "macs": macs[group.atom],
            "remarks": remarks(vars(group)),
            "tied_to": group.tied_to,
            "members": [[m.tensor, m.dim, structure.shapes[m.tensor]] for m in group.members],
            "curve": vars(curves[group.name]) if group.name in curves else None,
        }
        for group in structure.groups
    ]


def _costs(total: Polynomial, structure: Structure) -> Counter[int]:
    """For each group, the part of the total that shrinks with it."""
    costs: Counter[int] = Counter()
    for monomial, factor in total.terms.items():
        value = int(factor * math.prod(structure.full[atom] ** power for atom, power in monomial))
        for atom, _ in monomial:
            costs[atom] += value
    return costs
