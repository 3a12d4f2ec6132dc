"""Move what constant channels add to a layer's output into a bias, so that they can go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.coupling.shifts import Shifts
from prunus.masks.constants import Constants
from prunus.masks.linear import Linear
from prunus.masks.states import LIVE
from prunus.masks.units import Flags
from prunus.tracing.tape import Node


@dataclass(frozen=True)
class Fold:
    """``tensor`` shifts the layer's output by ``sign`` times itself, in every call of either."""

    layer: Linear
    tensor: str
    sign: int
    inputs: Tensor  # the constants that all those calls agree on


def find_folds(shifts: Shifts, constants: Constants) -> dict[Node, Fold]:
    calls: dict[tuple[str, int], list[Linear]] = defaultdict(list)
    for layer in constants.layers.values():
        if (shift := shifts.of(layer.node, layer.dim)) and shift[0] in constants.tensors:
            calls[shift].append(layer)
    folds: dict[Node, Fold] = {}
    for (name, sign), layers in calls.items():
        if shifts.calls[name] == len(layers) and all(_same(layers[0], each) for each in layers[1:]):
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


def _same(first: Linear, second: Linear) -> bool:
    ours, theirs = first.weight, second.weight
    return ours.is_set_to(theirs) or torch.equal(ours, theirs)
