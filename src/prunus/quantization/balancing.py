"""Turn down the loud input channels of a linear layer, where no layer before it can.

A norm whose output also goes into a residual is such a place, and so is a GELU. The layer then
multiplies its input by a factor for each channel, and its integers make up for that.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from prunus.calibration.passes import Calibration
from prunus.cuts.plan.bits_cut import MAX_EXPONENT, Precision
from prunus.quantization.activations import measure_sizes
from prunus.quantization.damage import Damage, measure_damage

UNCORRECTED = 0.5  # about so much of a weight's damage is left once its errors are corrected
NOTICEABLE = 0.25  # of the mean damage that is left. A smaller gain is not worth a multiplication.


def balance(
    calibration: Calibration, weights: Mapping[str, Precision], damage: Damage, spare_bytes: float
) -> tuple[dict[str, Precision], Damage]:
    """The weights that measure better once balanced, and the damage with those."""
    names = [name for name in damage.activations if _can_balance(weights[name])]
    if sum(damage.activations[name] for name in names) <= 1:
        return {}, damage
    peaks = measure_sizes(calibration, names).peaks
    tried = {name: found for name in peaks if (found := _balanced(weights[name], peaks[name]))}
    if not tried:
        return {}, damage
    after = calibration.ranks.agree(measure_damage(calibration, {**weights, **tried}))
    if after is None:
        return {}, damage
    gains = {name: _left(damage, name) - _left(after, name) for name in tried}
    best = sum(_left(damage, name) - max(gains.get(name, 0), 0) for name in names)
    least = NOTICEABLE * best / len(names)
    kept = {}
    for name in sorted(gains, key=lambda name: -gains[name]):
        spare_bytes -= tried[name].nbytes - weights[name].nbytes
        if gains[name] > least and spare_bytes >= 0:
            kept[name] = tried[name]
    return kept, Damage(
        damage.weights | {name: after.weights[name] for name in kept if name in after.weights},
        damage.activations | {name: after.activations[name] for name in kept},
    )


def _can_balance(weight: Precision) -> bool:
    return bool(weight.scheme and weight.scheme.activations == "dynamic" and len(weight.shape) == 2)


def _balanced(weight: Precision, peaks: Tensor) -> Precision | None:
    """A channel above the median hands half of its excess, in bits, to the weight."""
    assert weight.scheme
    if len(peaks) != weight.shape[weight.scheme.inputs[0]] or not peaks.any():
        return None
    excess = (peaks / peaks[peaks > 0].median()).log2().clamp(0, MAX_EXPONENT)
    exponents = -(excess / 2).round().long()
    if not exponents.any():
        return None
    scheme = replace(weight.scheme, is_balanced=True)
    return replace(weight, scheme=scheme, exponents=tuple(exponents.tolist()))


def _left(damage: Damage, name: str) -> float:
    return damage.activations[name] + UNCORRECTED * damage.weights.get(name, 0)
