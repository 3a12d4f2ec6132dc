"""A weight seen as matrices: which of its numbers multiply which rows of an activation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from prunus.base.dims import Dims
from prunus.tracing.algebra.axes import Axis, find
from prunus.tracing.tape import Node, Role, Value


@dataclass(frozen=True)
class Window:
    """How a convolution slides."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # as F.pad takes it

    def patches(self, x: Tensor) -> Tensor:
        """A view with the dimensions (batch, *positions, channel, *kernel)."""
        x = F.pad(x if x.dim() == len(self.kernel) + 2 else x[None], self.padding)
        for dim, (size, step, gap) in enumerate(
            zip(self.kernel, self.stride, self.dilation, strict=True), start=2
        ):
            x = x.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
        return x.movedim(1, len(self.kernel) + 1)


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A grouped convolution or a stack of experts has several parts, each a matrix of its own."""

    weight_dims: Dims
    input_dims: Dims
    output_dims: Dims
    groups: int = 1
    window: Window | None = None

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel) if self.window else 1

    def parts(self, weight: Tensor) -> list[Tensor]:
        """Views of the weight, each of which reshapes to (outputs, ``width``)."""
        views = [self.weight_dims.arrange(piece) for piece in weight.chunk(self.groups)]
        for _ in self.weight_dims.stack:
            views = [each for view in views for each in view.unbind()]
        return views

    def inputs(self, x: Tensor, ends: Tensor | None) -> tuple[list[Tensor], tuple[int, ...]]:
        """For each part a view that is (*positions, *features), and the shape of the positions."""
        if self.window:
            x, count = self.window.patches(x), len(self.window.kernel) + 1
            return list(x.chunk(self.groups, -count)), tuple(x.shape[:-count])
        return self._split(x, self.input_dims, ends)

    def outputs(self, y: Tensor, ends: Tensor | None) -> tuple[list[Tensor], tuple[int, ...]]:
        return self._split(y, self.output_dims, ends)

    def _split(
        self, tensor: Tensor, dims: Dims, ends: Tensor | None
    ) -> tuple[list[Tensor], tuple[int, ...]]:
        if ends is not None:  # rows that are sorted by expert
            return list(tensor.tensor_split(ends.tolist())[:-1]), (-1,)
        views = list(dims.arrange(tensor).chunk(self.groups, -1))
        for _ in dims.stack:
            views = [each for view in views for each in view.unbind()]
        return views, tuple(views[0].shape[: -len(dims.features)])


def linear_map(node: Node) -> LinearMap | None:
    """How this operator applies its weight to its activation, if it does so linearly."""
    if node.role is not Role.CONTRACTION or not (node.weight and node.activation and node.summed):
        return None
    if node.name.startswith("conv"):
        return _convolution(node)
    if len(node.weight.shape) < 2 or node.argument("alpha") not in (None, 1):
        return None
    last, rank = Dims((), (-1,)), len(node.activation.shape)
    if node.name == "linear":
        return LinearMap(last, last, last)
    if "grouped_mm" in node.name:
        rows = Dims((0,) * (rank - 2), (-1,))
        return LinearMap(Dims((0,), (1,)), rows, rows)
    if len(node.weight.shape) == 2 and node.name not in ("einsum", "tensordot"):
        if node.inputs[-1] is node.weight:
            return LinearMap(Dims((), (-2,)), last, last)
        rows = Dims((), (-min(2, rank),))
        return LinearMap(last, rows, rows)
    made = [axis for axis in node.weight.axes if any(find(axis) is find(m) for m in node.made)]
    try:
        weight = Dims(_find(node.weight, node.batched), _find(node.weight, node.summed))
        inputs = Dims(_find(node.activation, node.batched), _find(node.activation, node.summed))
        outputs = Dims(_find(node.outputs[0], node.batched), _find(node.outputs[0], made))
    except ValueError:
        return None
    return LinearMap(weight, inputs, outputs) if made else None


def is_transposed(node: Node) -> bool:
    return "transpose" in node.name or bool(node.argument("transposed"))


def _find(value: Value, axes: Sequence[Axis]) -> tuple[int, ...]:
    """Raises ``ValueError`` unless the value has each axis exactly once."""
    dims = []
    for axis in axes:
        (dim,) = (dim for dim, each in enumerate(value.axes) if find(each) is find(axis))
        dims.append(dim - len(value.axes))
    return tuple(dims)


def _convolution(node: Node) -> LinearMap:
    assert node.weight
    kernel, groups = node.weight.shape[2:], int(node.argument("groups"))
    channels = Dims((), (-1 - len(kernel),))
    if is_transposed(node):  # each pixel times a matrix whose outputs include the kernel
        return LinearMap(Dims((), (0,)), channels, channels, groups)

    def each(option: str) -> tuple[int, ...]:
        given = node.argument(option)
        numbers = tuple(map(int, given if isinstance(given, list) else [given]))
        return (numbers * len(kernel))[: len(kernel)]

    mode = node.argument("padding")
    if isinstance(mode, str):
        spans = [(k - 1) * d * (mode == "same") for k, d in zip(kernel, each("dilation"))]  # noqa: B905
    else:
        spans = [2 * side for side in each("padding")]
    padding = tuple(side for span in spans[::-1] for side in (span // 2, span - span // 2))
    window = Window(kernel, each("stride"), each("dilation"), padding)
    columns = Dims((), tuple(range(1, 2 + len(kernel))))
    return LinearMap(columns, channels, channels, groups, window)
