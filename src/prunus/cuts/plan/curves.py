"""Each group's scores, in the short form that reports show."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn

from prunus.base.state import named_tensors
from prunus.coupling.magnitude import magnitude
from prunus.coupling.structure import Group
from prunus.display.overview import Curve


def find_curves(
    model: nn.Module,
    groups: Sequence[Group],
    scores: Mapping[str, Tensor],
    keep: Mapping[str, Collection[int]],
) -> dict[str, Curve]:
    """From the scores that chose the units where there are any, and otherwise from the weights."""
    tensors, found = named_tensors(model), {}
    for group in groups:
        if group.name in scores:
            found[group.name] = Curve.of("Importance", scores[group.name], keep.get(group.name))
        elif all(m.tensor in tensors and not tensors[m.tensor].is_meta for m in group.members):
            values = magnitude(group, tensors)
            found[group.name] = Curve.of("Weight magnitude", values, keep.get(group.name))
    return found
