"""Move what constant channels add to a layer's output into a bias, so that they can go."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.masks.constants import Constants
from prunus.masks.linear import Linear
from prunus.masks.states import LIVE
from prunus.masks.units import Flags
from prunus.tracing.tape import Node, Role, Run, Value


@dataclass(frozen=True)
class Fold:
    """``tensor`` shifts the layer's output by ``sign`` times itself, in every call of either."""

    layer: Linear
    tensor: str
    sign: int
    inputs: Tensor  # the constants that all those calls agree on


def find_folds(runs: Sequence[Run], constants: Constants) -> dict[Node, Fold]:
    users: dict[Value, list[Node | None]] = defaultdict(list)
    reads: Counter[str | None] = Counter()
    for run in runs:
        for node in run.nodes:
            for value in node.inputs:
                users[value].append(node)
                reads[value.weight] += not (node.outputs and node.outputs[0].weight)
        for value in run.outputs:
            users[value].append(None)
    calls: dict[tuple[str, int], list[Linear]] = defaultdict(list)
    for layer in constants.layers.values():
        shift, sign = _shift(layer, users)
        tensor = constants.tensors.get(shift.weight or "") if shift else None
        if shift and shift.weight and tensor is not None and tensor.shape == (layer.outputs.size,):
            calls[shift.weight, sign].append(layer)
    folds: dict[Node, Fold] = {}
    for (name, sign), layers in calls.items():
        if reads[name] == len(layers) and all(_same(layers[0], each) for each in layers[1:]):
            seen = torch.stack([constants.vector(layer.x, layer.dim) for layer in layers])
            fold = Fold(layers[0], name, sign, torch.where((seen == seen[0]).all(0), seen[0], LIVE))
            folds.update({layer.node: fold for layer in layers})
    return folds


def folded(folds: Mapping[Node, Fold], constants: Constants, kept: Flags) -> dict[str, Tensor]:
    """New values for the tensors that take in the units which are not kept."""
    values = {}
    for fold in {fold.tensor: fold for fold in folds.values()}.values():
        staying = constants.units.at_positions(fold.layer.inputs, kept)
        inputs = fold.inputs.nan_to_num(0).masked_fill(staying, 0)
        if inputs.any():
            tensor = constants.tensors[fold.tensor]
            values[fold.tensor] = tensor + fold.sign * fold.layer.times(inputs).to(tensor.device)
    return values


def _shift(layer: Linear, users: Mapping[Value, list[Node | None]]) -> tuple[Value | None, int]:
    """The layer's bias, else that of an addition, or the mean of a BatchNorm, right behind it."""
    if layer.node.bias:
        return layer.node.bias, 1
    out = layer.node.outputs[0]
    user, *others = users.get(out) or [None]
    if user is None or others:
        return None, 0
    if user.name == "batch_norm" and not user.mixed and layer.dim == 1:
        return user.argument("running_mean"), -1
    if user.name == "add" and user.role is Role.POINTWISE and user.argument("alpha") == 1:
        other = next((value for value in user.inputs if value is not out), None)
        if other and other.shape == (layer.outputs.size, *[1] * (len(out.shape) - layer.dim - 1)):
            return other, 1
    return None, 0


def _same(first: Linear, second: Linear) -> bool:
    ours, theirs = first.weight, second.weight
    return ours.is_set_to(theirs) or torch.equal(ours, theirs)
