"""Masks of whole units, in every tensor that their groups couple."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from prunus.base.arguments import some
from prunus.base.errors import PrunusError
from prunus.calibration.refit import refit
from prunus.coupling.magnitude import best_units
from prunus.coupling.structure import Group, Structure
from prunus.cuts.analysis import Analysis
from prunus.cuts.width.importance import Importance, rank
from prunus.cuts.width.method import PruningStep
from prunus.masks.choosing import choose, comparable
from prunus.masks.requests import Request, Requests
from prunus.masks.weights import Weight

# What each way of ranking single weights comes to for whole units.
FOR_UNITS: dict[Importance, str] = {"magnitude": "l2", "wanda": "activation", "sparsegpt": "obs"}
CONFIG_KINDS = ("hidden", "residual", "heads", "kv_heads")
# Weight norm divides by the length of these, so its scale is masked and they are not.
_DIRECTIONS = ("weight_v", "original1")


def unit_masks(
    structure: Structure, keep: Mapping[str, list[int]], parameters: Collection[str]
) -> dict[str, Tensor]:
    """False at every weight of the units that are not kept. They are on the CPU."""
    masks: dict[str, Tensor] = {}
    for (name, dim), kept in structure.kept_positions(keep).items():
        if name in parameters and not name.endswith(_DIRECTIONS):
            mask = torch.zeros(structure.shapes[name], dtype=torch.bool, device="cpu")
            masks[name] = mask.index_fill_(dim, kept, True) & masks.get(name, True)
    return masks


def choose_channels(
    step: PruningStep, requests: Mapping[str, Request], round_to: int | None
) -> tuple[dict[str, list[int]], dict[str, Tensor]]:
    """The units that a config's ``requests``, by group, leave, and the refitted values."""
    analysis, calibration = step.analysis, step.calibration
    groups = [analysis.structure.by_name[name] for name in requests]
    scores = step.ranks.agree(rank(step.method.importance, groups, analysis.model, calibration))
    for name in (name for name, request in requests.items() if request.pool is not None):
        scores[name] = scores[name] / scores[name].mean().clamp(min=1e-300)
    ratios = {
        name: 1 - float(kept.double().mean()) for name, kept in choose(requests, scores).items()
    }
    ratios |= {name: each.sparsity for name, each in requests.items() if _is_fixed(each)}
    counts, scores = analysis.counts_for(ratios, round_to), comparable(requests, scores)
    keep = {
        group.name: best_units(group, scores[group.name], counts[group.atom])
        for group in groups
        if counts[group.atom] < group.section_size
    }
    return keep, refit(calibration, keep, {}) if calibration and step.method.refit else {}


def _is_fixed(request: Request) -> bool:
    return (request.pool, request.threshold, request.least, request.most) == (None, None, 0, 1)


def by_group(
    analysis: Analysis, requests: Requests, kinds: str | Iterable[str] | None, notes: list[str]
) -> dict[str, Request]:
    """A group is masked if all the layers that make it are selected, at their lowest ratio."""
    selected = {weight.name: weight for weight in requests}
    asked: dict[str, Request] = {}
    honoured: set[Weight] = set()
    why: dict[Weight, str] = {}
    for name in analysis.selection.choose(CONFIG_KINDS if kinds is None else kinds):
        group = analysis.structure.by_name[name]
        sides: dict[bool, list[Weight]] = defaultdict(list)
        for member in (member for member in group.members if member.tensor in selected):
            weight = selected[member.tensor]
            if _is_input(weight, member.dim) == requests[weight].inputs:
                sides[requests[weight].inputs].append(weight)
        for inputs, asking in sides.items():
            coupled = _layers(analysis, group, inputs)
            missing = [each for each in coupled if not _covers(asking, each)]
            if missing and any(weight.tensor.dim() > 1 for weight in asking):
                text = (
                    f"its channels are coupled with those of {some(missing)}, which is not selected"
                )
                why |= dict.fromkeys(asking, text)
                continue
            honoured.update(asking)
            lowest = min((requests[weight] for weight in asking), key=lambda each: each.sparsity)
            asked[name] = replace(lowest, inputs=False)
    _tell_skipped(analysis, {w: r for w, r in requests.items() if w not in honoured}, why, notes)
    return asked


def _is_input(weight: Weight, dim: int) -> bool:
    return weight.inputs[-1:] == (dim,)


def _layers(analysis: Analysis, group: Group, inputs: bool) -> list[str]:
    """The weights that read the group's units, or those that make them."""
    findings = analysis.findings
    nodes = findings.producers[group.atom]
    if inputs:
        nodes = [n for n in findings.tape.nodes if group.atom in findings.atoms.of(n.summed)]
    return list({node.weight.weight or node.scope.name: None for node in nodes if node.weight})


def _covers(weights: list[Weight], layer: str) -> bool:
    """A computed weight goes by the name of its module."""
    return any(weight.name == layer or weight.name.startswith(f"{layer}.") for weight in weights)


def _tell_skipped(
    analysis: Analysis, skipped: Requests, why: Mapping[Weight, str], notes: list[str]
) -> None:
    frozen = {(each.tensor, each.dim): each.reason for each in analysis.frozen}
    names: dict[str, list[str]] = defaultdict(list)
    for weight, request in skipped.items():
        dims = (d for d in range(weight.tensor.dim()) if _is_input(weight, d) == request.inputs)
        fixed = next((frozen[weight.name, d] for d in dims if (weight.name, d) in frozen), None)
        reason = why.get(weight) or f"its width is fixed: {fixed or 'no selected group holds it'}"
        if request.named:
            raise PrunusError(
                f"The config names {weight.name}, but {reason}. Change op_names, or see "
                "prunus.analyze for the groups."
            )
        names[reason].append(weight.name)
    notes += [f"Not masked: {some(found)}, since {reason}." for reason, found in names.items()]
