"""``shrink``: from masks, or from zeros, to a smaller model."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.support import require_supported, unwrap
from prunus.cuts.analysis import Analysis, analyze
from prunus.cuts.plan.report import Report
from prunus.masks.comparing import Reference
from prunus.masks.explaining import ZeroWeights, explain_groups, summarise
from prunus.masks.formats import MaskSource, read_masks, require_something_left, take_torch_masks
from prunus.masks.removable import RemovableUnits
from prunus.masks.units import Flags
from prunus.masks.weights import require_values
from prunus.surgery import Surgery


def shrink(
    model: nn.Module,
    example: Any,
    *,
    masks: MaskSource | None = None,
    exact: bool = True,
    round_to: int | None = 1,
    more_examples: Iterable[Any] = (),
) -> Report:
    """Remove, in place, every unit that the masks or the model's own zeros make useless.

    The result equals the masked model in eval mode. With ``exact=False``, masked units also go
    where that moves the output. If anything fails, the model stays exactly as it was.

    The masks decide the widths, unless ``round_to`` rounds them up: to its multiples or, if it is
    None, to those that ``prune`` uses by default.
    """
    inner = unwrap(model)
    require_supported(inner)
    require_values(inner)
    with Surgery(model) as surgery:
        live = take_torch_masks(inner)
        for name, mask in live.items():
            require_something_left(name, mask)
        given = {} if masks is None else read_masks(inner, masks)
        _apply_masks(surgery, given)
        analysis = analyze(inner, example, more_examples=more_examples)
        analysis.require_sound()
        report, advice = _cut(analysis, {*live, *given}, exact, round_to)
        surgery.edits += report.edits
    if live:
        note = "The masks of torch.nn.utils.prune are now part of the weights."
        report = replace(report, notes=(*report.notes, note))
    if advice:
        outcome = "less than they seem to" if report.plan.keep else "nothing"
        warnings.warn("\n  ".join([f"The masks free {outcome}.", *advice]), stacklevel=2)
    return report


def _apply_masks(surgery: Surgery, masks: Mapping[str, Tensor]) -> None:
    for name, mask in masks.items():
        tensor = surgery.tensor(name)
        if not mask.all():
            surgery.set_value(name, tensor.masked_fill(~mask, 0))


def _cut(
    analysis: Analysis, masked: Collection[str], exact: bool, round_to: int | None
) -> tuple[Report, list[str]]:
    reference = Reference(analysis.model, analysis.findings.tape)
    removable = RemovableUnits(analysis.findings, reference.steady, exact)
    zeros = ZeroWeights(analysis.model)
    keep = removable.keep(_short_of_empty(removable, zeros, masked), round_to)
    reasons = explain_groups(removable, zeros, keep)
    plan = analysis.plan_for(keep, ())
    plan.checks = reference.checks(plan.checks, exact)
    report = plan.apply_with(analysis.model, removable.new_values(keep))
    plan.checks = analysis.plan_for(keep, ()).checks  # another model has other outputs
    if keep:
        zeros = ZeroWeights(analysis.model)
    advice = summarise(reasons, zeros, analysis.frozen, bool(keep))
    moved = f"The output moved by {reference.change:.2g} of its largest value."
    notes = (*report.notes, *advice, moved)
    return replace(report, left_alone=reasons, notes=notes, output_change=reference.change), advice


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
