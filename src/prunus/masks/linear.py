"""A linear layer or convolution on the tape, reduced to how its channels reach each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunus.coupling.matrices import LinearMap, is_transposed, linear_map
from prunus.tracing.algebra.axes import Axis
from prunus.tracing.tape import Node, Value


@dataclass(frozen=True, eq=False)
class Linear:
    """Vectors over its channels are on the CPU."""

    node: Node
    x: Value
    dim: int  # of the channels, in the input and in the output
    weight: Tensor  # groups x outputs x inputs x kernel
    bias: Tensor | None
    even: bool  # a constant input adds the same everywhere, which it does not beside zero padding

    @staticmethod
    def of(node: Node, exact: Callable[[Value], Tensor | None]) -> Linear | None:
        found, x = linear_map(node), node.activation
        if found is None or x is None or node.weight is None or found.weight_dims.stack:
            return None
        weight = exact(node.weight)
        bias = exact(node.bias) if node.bias else None
        if weight is None or not weight.is_floating_point() or not weight.numel():
            return None
        dim = found.input_dims.features[0] % len(x.shape)
        if node.name.startswith("conv"):
            weight, even = _kernels(node, weight)
        elif _keeps_the_channels_in_place(node, found) and node.argument("beta") in (None, 1):
            weight, even = found.weight_dims.as_matrix(weight)[None, ..., None], True
        else:
            return None
        if node.bias and (bias is None or bias.shape != node.outputs[0].shape[dim : dim + 1]):
            return None
        return Linear(node, x, dim, weight, bias, even)

    @property
    def inputs(self) -> Axis:
        return self.x.axes[self.dim]

    @property
    def outputs(self) -> Axis:
        return self.node.outputs[0].axes[self.dim]

    def fed_by(self, inputs: Tensor) -> Tensor:
        """The outputs with a weight other than zero from any of these inputs."""
        return self._linked(inputs, 2)

    def feeding(self, outputs: Tensor) -> Tensor:
        return self._linked(outputs, 1)

    def times(self, inputs: Tensor) -> Tensor:
        """What these constant inputs add to each output, away from any padding."""
        grouped = inputs.to(self.weight.device).view(len(self.weight), -1)
        used = grouped.any(0).nonzero().flatten()
        matrix = self.weight[:, :, used].sum(3, dtype=inputs.dtype)
        return torch.einsum("goi,gi->go", matrix, grouped[:, used]).flatten().cpu()

    def _linked(self, flags: Tensor, dim: int) -> Tensor:
        grouped = flags.to(self.weight.device).view(len(self.weight), -1, 1)
        grouped = grouped.movedim(1, dim)[..., None]
        # One flagged channel usually reaches everything, which saves reading the whole weight.
        first = int(flags.view(len(self.weight), -1).any(0).byte().argmax())
        for span in (slice(first, first + 1), slice(None)):
            index = (*[slice(None)] * dim, span)
            found = (self.weight[index].bool() & grouped[index]).any((dim, 3))
            if found.all():
                break
        return found.flatten().cpu()


def _keeps_the_channels_in_place(node: Node, found: LinearMap) -> bool:
    is_single = len(found.input_dims.features) == 1 and found.input_dims == found.output_dims
    return is_single and node.weight is not None and len(node.weight.shape) == 2


def _kernels(node: Node, weight: Tensor) -> tuple[Tensor, bool]:
    kernels = weight.flatten(2).unflatten(0, (node.argument("groups"), -1))
    padding, pointwise = node.argument("padding"), kernels.shape[3] == 1
    if is_transposed(node):
        plain = set(node.argument("stride")) <= {1} and not any(node.argument("output_padding"))
        return kernels.transpose(1, 2), pointwise and plain
    if isinstance(padding, str):
        return kernels, padding == "valid" or pointwise
    return kernels, not any(padding)
