"""Say why zeros did not turn into a smaller model, and what would work instead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from prunus import display
from prunus.base.arguments import some
from prunus.coupling.groups import layer_name
from prunus.coupling.structure import Frozen, Group
from prunus.masks.removable import RemovableUnits
from prunus.masks.units import every
from prunus.masks.usage import Cause
from prunus.masks.weights import all_weights, is_looked_up

# Below this share of a weight, zeros are taken to be chance.
SCATTERED = 0.01


class ZeroWeights:
    """Where the parameters look masked. Biases and fresh tensors are often zero without a mask."""

    def __init__(self, model: nn.Module) -> None:
        self.slices: dict[tuple[str, int], Tensor] = {}
        self.scattered: dict[str, int] = {}
        for weight in all_weights(model):
            name, tensor = weight.name, weight.tensor
            live = int(tensor.count_nonzero())
            if 0 < live < tensor.numel() and not name.endswith("bias"):
                self._look_at(name, tensor.bool(), live)
            if is_looked_up(model, weight):
                self.slices.pop((name, 0), None)  # the padding token's row

    def _look_at(self, name: str, flags: Tensor, live: int) -> None:
        outside_slices = flags.numel()
        for dim, size in enumerate(flags.shape):
            zero = ~flags.movedim(dim, 0).reshape(size, -1).any(1).cpu()
            if zero.any():
                self.slices[name, dim] = zero
                outside_slices = outside_slices // size * int((~zero).sum())
        if outside_slices - live > SCATTERED * flags.numel():
            self.scattered[name] = outside_slices - live

    def units(self, group: Group) -> dict[str, Tensor]:
        """For each member with zeros, the units that are zero in it."""
        found = {}
        for member in group.members:
            if (zero := self.slices.get((member.tensor, member.dim))) is not None:
                found[member.tensor] = zero[member.positions].all(1)
        return found

    def anywhere(self, group: Group) -> Tensor:
        return torch.stack([every(group, False), *self.units(group).values()]).any(0)


def explain_groups(
    removable: RemovableUnits, zeros: ZeroWeights, keep: Mapping[str, list[int]]
) -> dict[str, str]:
    """For each group that keeps units which look masked, the reason."""
    staying = removable.structure.kept_positions(keep)
    reasons = {}
    for group in removable.structure.groups:
        # A unit also goes with the larger one that holds it, as a query with its key-value head.
        stays, suspect = every(group, True), removable.free[group.name].clone()
        for member in group.members:
            key, at = (member.tensor, member.dim), member.positions
            left = torch.isin(at, staying[key]) if key in staying else at >= 0
            stays &= left.any(1)
            if key in zeros.slices:
                suspect |= (zeros.slices[key][at] & left).any(1)
        if (stuck := stays & suspect).any() and (reason := _why(removable, zeros, group, stuck)):
            reasons[group.name] = reason
    return reasons


def _why(removable: RemovableUnits, zeros: ZeroWeights, group: Group, stuck: Tensor) -> str | None:
    free = removable.free[group.name]
    if group.kind == "state":
        return "it is a state that goes in or out. Cut it with prunus.prune and kinds='state'"
    if free.all():
        return "nothing in it reaches the output. Remove its whole block with prunus.drop_blocks"
    if (stuck & free).any():
        return _about_counts(group)
    if (masked := stuck & removable.masked(group)).any():
        found = [each for each in removable.obstacles[group.name] if (each.units & masked).any()]
        first = min(found, key=lambda each: list(Cause).index(each.cause))
        return f"its masked units cannot go exactly: {first}. exact=False removes them"
    holders = {n: units for n, units in zeros.units(group).items() if (units & stuck).any()}
    advice = "sparsify(model, example, pattern='channel') masks whole coupled units"
    if not holders:
        # Zeros across heads and head size are told once, for the heads.
        unit = "head" if "heads" in group.kind else "unit"
        return None if group.kind == "head_dim" else f"the masks cover parts of a {unit}. {advice}"
    name, units = next(iter(holders.items()))
    others = [
        layer_name(node)
        for node in removable.producers(group)
        if (units & stuck & ~removable.unfed(group, node)).any()
    ]
    reads = removable.obstacles[group.name]
    if len(others) == len(removable.producers(group)):
        others = [layer_name(o.node) for o in reads if o.node and (o.units & units & stuck).any()]
    other = next((each for each in others if not name.startswith(f"{each}.")), "another layer")
    return f"coupled layers disagree: {name} masks units that {other} keeps. {advice}"


def _about_counts(group: Group) -> str:
    if group.sections > 1:
        return f"its {group.sections} sections must keep as many units each. Mask them evenly"
    if group.tied_to:
        return f"its width is tied to {', '.join(group.tied_to[:3])}. Mask as much of each"
    return "its width is rounded up to a multiple that the code or round_to asks for"


def summarise(
    reasons: Mapping[str, str], zeros: ZeroWeights, frozen: Sequence[Frozen], freed: bool
) -> list[str]:
    """A sentence for each kind of zero that stays."""
    notes = [*_about_groups(reasons), *_about_frozen(zeros, frozen)]
    if zeros.scattered:
        notes.append(
            f"{display.quantity(sum(zeros.scattered.values()))} zeros in "
            f"{some(list(zeros.scattered))} are unstructured, and only whole channels can be "
            "removed. Use sparsify(pattern='channel') or prunus.prune. For 2:4 masks on a GPU, "
            "see prunus.to_semi_structured."
        )
    if not notes and not freed:
        notes.append(
            "No channel is masked. Pass masks=, or make some with sparsify(pattern='channel')."
        )
    return notes


def _about_groups(reasons: Mapping[str, str]) -> Iterator[str]:
    alike: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        alike[" ".join(reason.split()[:3])].append(name)
    for first, *others in alike.values():
        more = f" The like holds for {some(others)}." if others else ""
        yield f"{first}: {reasons[first]}.{more}"


def _about_frozen(zeros: ZeroWeights, frozen: Sequence[Frozen]) -> Iterator[str]:
    found = {f.tensor: f for f in frozen if (f.tensor, f.dim) in zeros.slices}
    if found:
        first = next(iter(found.values()))
        yield (
            f"Masked channels of {some(list(found))} are frozen. For the first, {first.reason}. "
            "Mask the groups that prunus.analyze lists."
        )
