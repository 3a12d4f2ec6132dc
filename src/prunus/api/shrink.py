"""``shrink``: from masks, or from zeros, to a smaller model."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from prunus.cuts.plan.plan import Report
from prunus.cuts.session import open_session
from prunus.masks.formats import MaskSource, read_masks, require_something_left, take_torch_masks
from prunus.masks.shrinking import apply_masks, cut_zeros
from prunus.masks.weights import require_values


def shrink(
    model: Any,
    example: Any = None,
    *,
    masks: MaskSource | None = None,
    exact: bool = True,
    round_to: int | None = 1,
    more_examples: Iterable[Any] = (),
) -> Report:
    """Remove, in place, every unit that the masks or the model's own zeros make useless.

    If anything fails, the model stays exactly as it was.

    Args:
        model: A model with zeros, or with the masks of ``torch.nn.utils.prune``.
        example: One input: a tensor, a tuple of arguments, a dict of keyword arguments,
            ``prunus.Inputs`` or a function of the model. A library's model needs none.
        masks: More masks to apply first, in NNI's format, or the path of a mask file.
        exact: Whether the result must equal the masked model in eval mode. With False, masked
            units also go where that moves the output.
        round_to: Round the widths up to multiples of this or, with None, to those of ``prune``.
        more_examples: Further inputs, which reach code that the example does not.
    """
    with open_session(model, example, more_examples) as session:
        require_values(session.model)
        live = take_torch_masks(session.model)
        for name, mask in live.items():
            require_something_left(name, mask)
        given = {} if masks is None else read_masks(session.model, masks)
        apply_masks(session.surgery, given)
        advice: list[str] = []

        def cut() -> Report:
            analysis = session.analyze()
            analysis.require_sound()
            masked = {*live, *given}
            report, advice[:] = cut_zeros(session.surgery, analysis, masked, exact, round_to)
            return report

        report = session.sparing_broken_groups(cut)
    if live:
        report = report.noting("The masks of torch.nn.utils.prune are now part of the weights.")
    if advice:
        outcome = "less than they seem to" if report.plan.keep else "nothing"
        warnings.warn("\n  ".join([f"The masks free {outcome}.", *advice]), stacklevel=2)
    return report
