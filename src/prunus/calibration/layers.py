"""A model's layers as matrices: which weights multiply which rows of which activations."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from prunus.coupling.findings import Findings
from prunus.coupling.matrices import LinearMap, is_transposed, linear_map
from prunus.coupling.shifts import Shifts
from prunus.coupling.structure import Group
from prunus.tracing.algebra.axes import product
from prunus.tracing.algebra.layout import FIXED, Box, Factor, Layout, positions
from prunus.tracing.tape import Node

SHARED = "its weight is also used elsewhere"


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer(LinearMap):
    """One of the model's tensors, as the weight of a linear map."""

    name: str
    node: Node
    layout: Layout  # of one part's input channels
    uses: int = 1
    intercept: tuple[str, int] | None = None  # a tensor that adds to the output, and its sign
    problem: str | None = None  # why the weight cannot be refitted

    @property
    def width(self) -> int:
        """The number of columns of a part."""
        return sum(box.size for box in self.layout) * self.taps

    @property
    def rows(self) -> float:
        """How many the example gives each part. Only a single matrix is sure to get any."""
        shape = self.node.outputs[0].shape
        features = math.prod(shape[dim] for dim in self.output_dims.features) if shape else 1
        return max(math.prod(shape) / max(features, 1), 1) if self.is_single else 1

    @property
    def is_single(self) -> bool:
        return self.uses == self.groups == 1 and not self.weight_dims.stack

    def narrowed(self, width: int) -> Layer:
        """As it is in a cut model, where a part has ``width`` columns."""
        return replace(self, layout=(Box(0, (Factor(FIXED, width // self.taps, 1),)),))

    def columns(self, group: Group) -> Tensor | None:
        """Row ``u`` holds the columns of unit ``u``. None if the layer does not sum over them."""
        atoms = group.members[0].atoms
        boxes = [box.atoms for box in self.layout if group.atom in box.atoms]
        if not boxes or any(atom not in box for box in boxes for atom in atoms):
            return None
        channels = positions(self.layout, atoms)
        return (channels[..., None] * self.taps + torch.arange(self.taps, device="cpu")).flatten(1)


def find_layers(findings: Findings) -> dict[str, Layer]:
    """By the name of the weight, in the order in which they run."""
    layers: dict[str, Layer] = {}
    for run in (run for run in findings.tape.runs if run.finished and not run.training):
        usage = Shifts(findings.tape, [run])
        for node in run.nodes:
            name = node.weight.weight if node.weight and node.activation else None
            if name and name not in layers and (layer := _describe(name, node, findings)):
                is_shared = usage.elements[name] > math.prod(findings.tape.weights[name].shape)
                layer = replace(
                    layer, uses=usage.calls[name], problem=SHARED if is_shared else None
                )
                layers[name] = replace(layer, intercept=_intercept(layer, usage))
    return layers


def _intercept(layer: Layer, shifts: Shifts) -> tuple[str, int] | None:
    dims = layer.output_dims.features
    if layer.uses > 1 or layer.weight_dims.stack or is_transposed(layer.node) or len(dims) > 1:
        return None
    found = shifts.of(layer.node, dims[0]) if layer.node.outputs[0].shape else None
    return found if found and shifts.calls[found[0]] == 1 else None


def _describe(name: str, node: Node, findings: Findings) -> Layer | None:
    found = linear_map(node)
    if found is None or not (node.weight and node.weight.dtype.is_floating_point):
        return None
    summed = product(node.summed) if node.summed[1:] else node.summed[0]
    return Layer(**vars(found), name=name, node=node, layout=findings.atoms.layout(summed))
