"""Measure BatchNorm's statistics again."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.private import BatchNorm
from prunus.base.running import dry_run
from prunus.base.state import join
from prunus.base.widening import Widening
from prunus.calibration.passes import Calibration
from prunus.calibration.statistics import Statistics

STAGE = "Measuring BatchNorm statistics"


def reestimate(calibration: Calibration) -> dict[str, Tensor]:
    """New running means and variances, from a pass in which each batch is normalised by its own."""
    model, batches = calibration.model, calibration.batches
    found: dict[nn.Module, Statistics] = {}
    norms = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BatchNorm) and module.running_mean is not None
    }
    for module in norms.values():
        assert module.running_mean is not None
        found[module] = Statistics(len(module.running_mean), module.running_mean, full=False)

    def enter(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows = upcast(args[0]).movedim(1, -1).flatten(0, -2)
        found[module].add(rows)
        if len(rows) > 1:
            variance, mean = (
                t.to(module.get_buffer("running_mean")) for t in torch.var_mean(rows, 0)
            )
            module.running_mean, module.running_var = mean, variance

    with dry_run(model, Widening()):
        for module in norms.values():
            module.register_forward_pre_hook(enter)
        for done, batch in enumerate(batches if norms else ()):
            calibration.progress(STAGE, done, len(batches))
            batch.run(model)
    calibration.progress(STAGE, len(batches), len(batches))
    values = {}
    for name, module in norms.items():
        statistics = found[module]
        statistics.merge(calibration.ranks)
        statistics.require_finite(name)
        if statistics.count > 1:
            values[join(name, "running_mean")] = statistics.mean
            values[join(name, "running_var")] = statistics.squares(centred=True)
    if not values:
        calibration.note("The data reached no BatchNorm layer, so there was none to re-estimate.")
    return values
