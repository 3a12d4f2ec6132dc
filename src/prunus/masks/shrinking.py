"""Cut the units that zeros have made useless, and check the result against the masked model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.cuts.analysis import Analysis
from prunus.cuts.plan.plan import Report
from prunus.masks.comparing import Reference
from prunus.masks.explaining import ZeroWeights, explain_groups, summarise
from prunus.masks.removable import RemovableUnits
from prunus.masks.units import Flags
from prunus.surgery import Surgery
from prunus.surgery.blame import Keep, blame
from prunus.surgery.checks import CheckFailed


def apply_masks(surgery: Surgery, masks: Mapping[str, Tensor]) -> None:
    for name, mask in masks.items():
        tensor = surgery.tensor(name)
        if not mask.all():
            surgery.set_value(name, tensor.masked_fill(~mask, 0))


def cut_zeros(
    surgery: Surgery, analysis: Analysis, masked: Collection[str], exact: bool, round_to: int | None
) -> tuple[Report, list[str]]:
    reference = Reference(analysis.model, analysis.findings.tape)
    removable = RemovableUnits(analysis.findings, reference.steady, exact)
    zeros = ZeroWeights(analysis.model)
    keep = removable.keep(_short_of_empty(removable, zeros, masked), round_to)
    reasons = explain_groups(removable, zeros, keep)

    def attempt(surgery: Surgery, keep: Keep) -> Report:
        plan = analysis.plan_for(dict(keep), ())
        checks = plan.checks
        plan.checks = reference.checks(checks, exact)
        report = plan.apply_in(surgery, removable.new_values(keep))
        plan.checks = checks  # another model has other outputs
        return report

    try:
        report = attempt(surgery, keep)
    except CheckFailed as error:  # the outputs also follow the new biases, which a plan lacks
        culprits = blame(analysis.model, analysis.structure, keep, attempt)
        if culprits is None or len(culprits.names) == len(keep):
            raise
        raise culprits from error
    if keep:
        zeros = ZeroWeights(analysis.model)
    advice = summarise(reasons, zeros, analysis.frozen, bool(keep))
    moved = f"The output moved by {reference.change:.2g} of its largest value."
    report = report.noting(*advice, moved)
    return replace(report, left_alone=reasons, output_change=reference.change), advice


def _short_of_empty(
    removable: RemovableUnits, zeros: ZeroWeights, masked: Collection[str]
) -> Flags:
    """A branch that ends in zeros, as a fresh one may, loses only the units that look masked."""
    free = dict(removable.free)
    for group in (group for group in removable.structure.groups if free[group.name].all()):
        free[group.name] = zeros.anywhere(group)
        if free[group.name].all():
            if names := [name for name in zeros.units(group) if name in masked]:
                raise PrunusError(
                    f"The masks of {', '.join(names)} would empty {group.name}: between them they "
                    "remove every unit. Let them keep the same units."
                )
            free[group.name] = ~free[group.name]
    return free
