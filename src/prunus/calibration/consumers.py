"""Which layers use up each group's units, and so can make up for their loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from prunus.calibration.layers import Layer, find_layers
from prunus.coupling.findings import Findings
from prunus.coupling.groups import layer_name
from prunus.coupling.structure import Group

COMPUTED = "its weight is computed from other tensors"


class Consumers:
    def __init__(self, findings: Findings) -> None:
        by_atom = findings.structure.by_atom
        self.layers = find_layers(findings)
        self.groups: dict[str, list[Group]] = defaultdict(list)  # by the layer's name
        self._of: dict[str, list[Layer]] = defaultdict(list)
        self._stuck: dict[str, dict[str, str]] = defaultdict(dict)
        runs = (run for run in findings.tape.runs if run.finished and not run.training)
        for node in (node for run in runs for node in run.nodes if node.weight):
            tensor = node.weight.weight if node.weight else None
            layer = self.layers.get(tensor or "")
            for group in (by_atom[a] for a in findings.atoms.of(node.summed) if a in by_atom):
                if layer is None or layer.problem or layer.columns(group) is None:
                    self._stuck[group.name][layer_name(node)] = _why(layer, tensor)
                elif layer not in self._of[group.name]:
                    self._of[group.name].append(layer)
                    self.groups[layer.name].append(group)

    def of(self, groups: Iterable[Group]) -> dict[str, Layer]:
        """The layers that can be refitted, in the order in which they run."""
        names = {layer.name for group in groups for layer in self._of[group.name]}
        return {name: layer for name, layer in self.layers.items() if name in names}

    def stuck(self, groups: Iterable[Group]) -> dict[str, str]:
        """The layers that cannot, and why."""
        return {name: why for group in groups for name, why in self._stuck[group.name].items()}

    def tell_damage(self, group: Group) -> bool:
        """Whether the errors at these layers are all that removing units does.

        A head's size also enters the attention scores, and an expert changes the routing.
        """
        is_summed = group.kind not in ("head_dim", "experts") and bool(self._of[group.name])
        return is_summed and (group.kind == "residual" or not self._stuck[group.name])

    def is_local(self, group: Group) -> bool:
        """Whether one matrix consumes the group, so that its units can be chosen right there."""
        layers = self._of[group.name]
        is_alone = len(layers) == 1 and not self._stuck[group.name]
        return is_alone and layers[0].is_single and self.tell_damage(group)


def _why(layer: Layer | None, tensor: str | None) -> str:
    if tensor is None:
        return COMPUTED
    return (layer and layer.problem) or "it is no plain linear map or convolution"
