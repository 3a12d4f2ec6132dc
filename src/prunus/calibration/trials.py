"""Try cuts at a layer on batches that its refit has not seen, and correct its scores.

The scores count errors on the very rows that were fitted, as if each output and position erred
independently. But a wide layer fits few samples too well, and errors that point the same way add
up, as they do before a pooling. An error's product with the gradient shows both.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from prunus.base.comparing import upcast
from prunus.calibration import solver
from prunus.calibration.lockstep import CHUNK, Visit, gather
from prunus.calibration.passes import Calibration
from prunus.calibration.wide import Moments, WideMoments

SHARES = (0.25, 0.6)  # of the units
POWERS = 2 ** torch.linspace(-1, 1, 21, dtype=torch.float64, device="cpu")
DRAWS = 32  # with this many samples and probes, half of what adds up within a sample is believed


def corrected(
    calibration: Calibration, at: Visit, moments: Moments, columns: Tensor, scores: Tensor
) -> Tensor | None:
    """The multiple of a power of the scores that adds up to the measured damage of each trial.

    The units come in the order of their removal.
    """
    if not at.layer.is_single or isinstance(moments, WideMoments):
        return None
    counts, changes = [math.ceil(share * (len(scores) - 1)) for share in SHARES], []
    for count in counts if at.held_out else ():
        kept = torch.ones(at.layer.width, dtype=torch.bool, device=moments.device)
        kept[columns[:count].flatten()] = False
        changes.append(solver.refit(moments, at.weight, kept) - at.weight)
    damage = _damage(calibration, at, changes)
    if damage is None or not (damage[-1] > 0 and scores[: counts[-1]].any()):
        return None
    options = (scores / scores.mean()) ** POWERS[:, None]
    sums = torch.stack([options[:, :count].sum(1) for count in counts])
    misfit = (sums[0] / sums[-1] - damage[0] / damage[-1]).abs() + 1e-6 * POWERS.log().abs()
    best = int(misfit.argmin())
    result = options[best] * (damage[-1] / sums[-1, best])
    return result if result.isfinite().all() else None


def _damage(calibration: Calibration, at: Visit, changes: list[Tensor]) -> Tensor | None:
    """For each change of the weight, the damage over all the data. Every rank must call this."""
    sensitivity, totals = calibration.sensitivity, dict[str, Tensor]()
    centre = at.statistics.mean * (at.layer.intercept is not None)
    for thread in at.held_out:
        x, shape = thread.inputs(at.part)
        gradients = sensitivity.gradients[thread.batch.number, at.view]
        if gradients[0].shape != (*shape, len(at.weight)):  # as for a transposed convolution
            continue
        effects = _effects(x, shape, centre, torch.stack(changes), gradients).cpu().double()
        by_sample = effects.view(*effects.shape[:2], shape[0], -1).sum(-1)
        found = {
            "apart": effects.square().sum((1, 2)),
            "together": by_sample.square().sum((1, 2)),
            "draws": effects.new_tensor(by_sample[0].numel()),
            "energy": torch.stack([upcast(each).norm() for each in gradients]).square().sum(),
        }
        totals = {key: value + totals.get(key, 0) for key, value in found.items()}
    totals = calibration.ranks.add_up(totals)
    if not totals or not totals["energy"] > 0:
        return None
    trust = totals["draws"] / (totals["draws"] + DRAWS)
    mean = totals["together"] ** trust * totals["apart"] ** (1 - trust) / totals["energy"]
    return mean * sensitivity.outputs[at.view, at.part].sum()


def _effects(
    x: Tensor, shape: tuple[int, ...], centre: Tensor, changes: Tensor, gradients: list[Tensor]
) -> Tensor:
    """How each change moves each probe of the model's output, as (changes, probes, positions)."""
    found, step = [], max(1, CHUNK // max(changes.shape[1:]))
    for index in torch.arange(math.prod(shape), device="cpu").split(step):
        errors = (gather(x, shape, index).to(centre) - centre) @ changes.mT
        rows = (each.flatten(0, -2)[index].to(errors) for each in gradients)
        found.append(torch.stack([(errors * each).sum(-1) for each in rows], dim=1))
    return torch.cat(found, dim=-1)
