"""Give each weight, and the activation that it multiplies, a precision."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.base.quantized import MAX_GROUP_SIZE, Activations, Scheme, is_group_size
from prunus.base.rounding import Span
from prunus.cuts.plan.bits_cut import Precision
from prunus.quantization.damage import Damage
from prunus.quantization.weights import Candidate, QuantizableWeights

GROUP_SIZE = 32
SENSITIVE = 3  # times the mean damage for its cost
# The shares of the weights that may get more bits, by the bits that were asked for.
MOST_RAISED = {8: 0.04, 4: 0.25}
# Activations cost no bytes, so beyond this damage they stay in floating point whatever it takes.
UNBEARABLE = 5

Inputs = Literal["auto", "dynamic", "float"]


@dataclass(frozen=True)
class Bits:
    """What the user asked for."""

    bits: int
    group_size: int | None
    activations: Inputs
    most_bytes: float = math.inf  # of all the parameters

    @staticmethod
    def of(bits: object, group_size: int | None, activations: Inputs) -> Bits:
        if type(bits) is not int or bits not in (4, 8):
            raise PrunusError(f"bits is 8 or 4, not {bits!r}.")
        choice("activations", activations, ("auto", "dynamic", "float"), exact=True)
        if bits == 8 and group_size is not None:
            raise PrunusError("At 8 bits each channel has one scale. Leave out group_size.")
        if bits == 4 and activations == "dynamic":
            raise PrunusError(
                "At 4 bits activations stay in floating point. Leave that option out."
            )
        if group_size is not None and not is_group_size(group_size):
            raise PrunusError(
                f"group_size is an even number from 2 to {MAX_GROUP_SIZE}, not {group_size!r}."
            )
        return Bits(bits, group_size or (GROUP_SIZE if bits == 4 else None), activations)

    def activations_of(self, candidate: Candidate, has_data: bool) -> Activations:
        if self.bits == 8 and self.activations == "auto" and has_data:
            return candidate.activations
        is_asked = self.activations == candidate.activations == "dynamic"
        return "dynamic" if is_asked else "float"


def as_asked(
    asked: Bits,
    candidates: QuantizableWeights,
    tensors: Mapping[str, Tensor],
    spans: Mapping[str, Span] | None,
) -> dict[str, Precision]:
    """For every matrix of the model, in its order. Without data there are no ``spans``."""
    weights = {}
    for name, tensor in tensors.items():
        dense = Precision(tuple(tensor.shape), tensor.itemsize, None)
        if name in candidates.refused:
            weights[name] = replace(dense, reason=candidates.refused[name])
        elif candidate := candidates.found.get(name):
            activations = asked.activations_of(candidate, spans is not None)
            scheme = Scheme(asked.bits, candidate.inputs, asked.group_size, activations)
            weights[name] = _fitting(replace(dense, scheme=scheme), (spans or {}).get(name))
    return weights


def _fitting(weight: Precision, span: Span | None) -> Precision:
    assert weight.scheme
    if weight.scheme.activations == "static":
        blind = _with_float_activations(weight, "the data gives its input no range")
        weight = replace(weight, span=span) if span else blind
    while weight.scheme:
        higher = _raised(weight, "its rows are too short to be smaller in fewer bits")
        if weight.nbytes < higher.nbytes:
            break
        weight = higher
    return weight


def spare_activations(
    weights: Mapping[str, Precision], damage: Damage, found: Mapping[str, Candidate]
) -> dict[str, Precision]:
    """The layers whose input does the most damage for the time that its rounding saves."""
    macs = {name: max(found[name].macs, 1) for name in damage.activations}
    spared = {}
    for name in _sensitive(damage.activations, macs, UNBEARABLE):
        reason = _blame("its input", damage.activations[name], damage)
        spared[name] = _with_float_activations(weights[name], reason)
    return spared


def spare_weights(
    asked: Bits,
    weights: Mapping[str, Precision],
    damage: Damage,
    found: Mapping[str, Candidate],
    spare_bytes: float,
) -> dict[str, Precision]:
    """The weights that do the most damage for the bytes and the integer products they bring."""
    sizes = {name: math.prod(weights[name].shape) for name in damage.weights}
    macs = {name: found[name].macs for name in sizes if name in damage.activations}
    size, work = max(sum(sizes.values()), 1), max(sum(macs.values()), 1)
    costs = {name: sizes[name] / size + macs.get(name, 0) / work for name in sizes}
    # A budget of bytes is best spent in full, but at 8 bits the next step would cost much speed.
    spends_all = asked.bits == 4 and asked.most_bytes < math.inf
    spared, room = {}, math.inf if spends_all else MOST_RAISED[asked.bits] * size
    for name in _sensitive(damage.weights, costs, 0 if spends_all else math.inf):
        raised = _raised(weights[name], _blame("it", damage.weights[name], damage))
        more = raised.nbytes - weights[name].nbytes
        if sizes[name] <= room and more <= spare_bytes:
            room, spare_bytes = room - sizes[name], spare_bytes - more
            spared[name] = raised
    return spared


def _blame(what: str, amount: float, damage: Damage) -> str:
    return f"rounding {what} would do {max(amount / damage.total, 0.01):.0%} of the damage"


def _sensitive(
    damage: Mapping[str, float], costs: Mapping[str, float], unbearable: float = math.inf
) -> Iterator[str]:
    """The worst first, until the rest is harmless or nothing stands out from it."""
    left = sum(damage.values())
    mean = left / (sum(costs.values()) or 1)
    for name in sorted(damage, key=lambda name: -damage[name] / costs[name]):
        stands_out = damage[name] > SENSITIVE * mean * costs[name]
        if left <= 1 or not (stands_out or left > unbearable):
            return
        left -= damage[name]
        yield name


def _raised(weight: Precision, reason: str) -> Precision:
    assert weight.scheme
    scheme = Scheme(8, weight.scheme.inputs) if weight.scheme.bits == 4 else None
    return replace(weight, scheme=scheme, reason=reason, span=None, exponents=None)


def _with_float_activations(weight: Precision, reason: str) -> Precision:
    assert weight.scheme
    scheme = replace(weight.scheme, activations="float", is_balanced=False)
    return replace(weight, scheme=scheme, reason=reason, span=None, exponents=None)
