"""The ways to rank a group's units: by name, or by a function of the group."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from prunus.base.arguments import did_you_mean, some
from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.state import named_tensors
from prunus.calibration.gradients import NoGradient
from prunus.calibration.passes import Calibration
from prunus.calibration.scores import Scores, from_gradients, layer_errors
from prunus.coupling.magnitude import magnitude
from prunus.coupling.structure import Group
from prunus.cuts.width.budgets import channels_per_unit

FromWeights = Literal["l1", "l2", "lamp", "fpgm", "bn_scale", "random"]
FromData = Literal["activation", "taylor", "fisher", "hessian", "obs"]
Importance = str | Callable[[Group], Any]
UnitImportance = FromWeights | FromData | Literal["magnitude"] | Callable[[Group], Any]
Tensors = Mapping[str, Tensor]

FROM_WEIGHTS: tuple[str, ...] = get_args(FromWeights)
FROM_DATA: tuple[str, ...] = get_args(FromData)
# Their scores are estimates of the damage to the model's output.
DAMAGES = ("activation", "fisher", "hessian", "obs")
# Their scores have a scale of its own in each group.
RELATIVE = ("l1", "l2", "fpgm", "random")


def resolve(importance: Importance | None, has_data: bool) -> Importance:
    if importance is None:
        return "obs" if has_data else "l2"
    if callable(importance):
        return importance
    names, name = FROM_WEIGHTS + FROM_DATA, str(importance).strip().lower().replace("-", "_")
    name = "l2" if name == "magnitude" else name
    if name not in names:
        raise PrunusError(
            f"There is no importance {importance!r}.{did_you_mean(name, names)} "
            f"Pass a function of a group, or one of {', '.join(names)}."
        )
    if name in FROM_DATA and not has_data:
        raise PrunusError(f"The importance {name!r} needs data. Pass some batches of inputs.")
    return name


def rank(
    importance: Importance,
    groups: Sequence[Group],
    model: nn.Module,
    calibration: Calibration | None = None,
) -> Scores:
    """A score for each unit of each group. The higher, the more it is needed."""
    if callable(importance):
        return {group.name: _checked(importance(group), group) for group in groups}
    if importance in FROM_WEIGHTS:
        return _from_weights(importance, groups, named_tensors(model))
    assert calibration
    return _with_unseen(_from_data(importance, groups, calibration), groups, calibration)


def _with_unseen(scores: Scores, groups: Sequence[Group], calibration: Calibration) -> Scores:
    """A group of which the data says nothing is ranked by its weights, and priced as usual."""
    unseen = [group for group in groups if not scores[group.name].any()]
    if not unseen:
        return scores
    names = some([group.name for group in unseen])
    calibration.note(f"Ranked by magnitude, as the data shows no effect: {names}.")
    usual = statistics.median([float(s.sum()) for s in scores.values() if s.any()] or [1.0])
    found = _from_weights("lamp", unseen, named_tensors(calibration.model))
    return scores | {name: usual * s / s.sum().clamp(min=1e-300) for name, s in found.items()}


def _from_data(importance: str, groups: Sequence[Group], calibration: Calibration) -> Scores:
    if importance not in ("obs", "activation"):
        return from_gradients(calibration, groups, importance)
    told = [group for group in groups if calibration.consumers.tell_damage(group)]
    scores, usual = layer_errors(calibration, told, full=importance == "obs")
    rest = [group for group in groups if group.name not in scores]
    try:
        found = from_gradients(calibration, rest, "hessian")
        return scores | {name: usual * each for name, each in found.items()}
    except NoGradient:
        return scores | {group.name: torch.zeros(group.size, device="cpu") for group in rest}


def _from_weights(name: str, groups: Sequence[Group], tensors: Tensors) -> Scores:
    methods: dict[str, Callable[[Group, Tensors], Tensor]] = {
        "l1": lambda group, tensors: magnitude(group, tensors, 1),
        "l2": magnitude,
        "lamp": lambda group, tensors: lamp(magnitude(group, tensors)),
        "fpgm": _distance_from_the_rest,
        "bn_scale": _norm_scale,
        "random": lambda group, _: torch.rand(group.size, dtype=torch.float64, device="cpu"),
    }
    return {group.name: methods[name](group, tensors) for group in groups}


def lamp(scores: Tensor) -> Tensor:
    """Each square as a share of all that are at least as large (Lee et al., 2021)."""
    squares, order = scores.square().sort(stable=True)
    shares = squares / squares.flip(0).cumsum(0).flip(0).clamp(min=1e-300)
    return torch.empty_like(shares).scatter_(0, order, shares)


def as_damage(scores: Scores) -> Scores:
    """For a budget, from scores that say nothing of the model's output."""
    return {name: lamp(s - s.min().clamp(max=0)) for name, s in scores.items()}


def steepened(scores: Scores, groups: Sequence[Group]) -> Scores:
    """Each score divided by the share of its section that is left when the unit goes.

    The estimates hold for small errors, and fall ever further short as a group runs out.
    """

    def left(group: Group) -> Tensor:
        order = scores[group.name].view(group.sections, -1).argsort(dim=1, stable=True)
        return 1 - order.argsort(dim=1).flatten().double() / group.section_size

    return {group.name: scores[group.name] / left(group) for group in groups}


def per_channel(importance: Importance, scores: Scores, groups: Sequence[Group]) -> Scores:
    """The importance's own scores, for one ranking of all the units by score per channel."""
    if importance in RELATIVE:
        scores = {name: s / s.mean().clamp(min=1e-300) for name, s in scores.items()}
    elif importance != "bn_scale" and not callable(importance):
        return scores
    lowest = min([0.0, *(float(s.min()) for s in scores.values())])
    return {g.name: (scores[g.name] - lowest) * channels_per_unit(g) for g in groups}


def _distance_from_the_rest(group: Group, tensors: Tensors) -> Tensor:
    """A unit near its section's geometric median is the easiest to replace (He et al., 2019)."""
    size = group.section_size
    products = torch.zeros(group.sections, size, size, dtype=torch.float64, device="cpu")
    for member in group.members:
        tensor = tensors[member.tensor]
        if isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and not tensor.is_meta:
            rows = upcast(tensor).movedim(member.dim, 0)[member.positions]
            rows = rows.reshape(group.sections, size, -1)
            products += (rows @ rows.mT).cpu()
    squares = products.diagonal(dim1=1, dim2=2)
    distances = (squares[:, :, None] + squares[:, None] - 2 * products).clamp(min=0).sqrt()
    return distances.sum(2).flatten()


def _norm_scale(group: Group, tensors: Tensors) -> Tensor:
    """The mean size of the norm layers' scales (Liu et al., 2017)."""
    scales = [
        tensor.detach().abs().cpu().double()[member.positions].mean(1)
        for member in group.members
        if (tensor := tensors[member.tensor]).dim() == 1
        and member.tensor.endswith("weight")
        and not tensor.is_meta
    ]
    if not scales:
        raise PrunusError(
            f"The importance 'bn_scale' needs a norm layer with a scale, and {group.name} passes "
            "through none. Leave that group out with ignore=, or choose another importance."
        )
    return torch.stack(scales).mean(0)


def _checked(result: Any, group: Group) -> Tensor:
    try:
        scores = torch.as_tensor(result).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        scores = None
    if scores is None or scores.shape != (group.size,) or not scores.isfinite().all():
        raise PrunusError(
            f"The importance function must return {group.size} finite numbers for {group.name}, "
            "one for each unit."
        )
    return scores
