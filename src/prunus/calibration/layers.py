"""A model's layers as matrices: which weights multiply which rows of which activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.coupling.findings import Findings
from prunus.coupling.shifts import Shifts
from prunus.coupling.structure import Group
from prunus.tracing.algebra.axes import Axis, find, product
from prunus.tracing.algebra.layout import Layout, positions
from prunus.tracing.tape import Node, Role, Value

SHARED = "its weight is also used elsewhere"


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


@dataclass(frozen=True)
class Dims:
    """Where a tensor has its stack of separate matrices, and its features."""

    stack: tuple[int, ...]
    features: tuple[int, ...]

    def arrange(self, tensor: Tensor) -> Tensor:
        """A view with the stack first and the features last."""
        front, back = range(len(self.stack)), range(-len(self.features), 0)
        return tensor.movedim((*self.stack, *self.features), (*front, *back))


@dataclass(frozen=True, eq=False)
class Layer:
    """One of the model's tensors, as the weight of a linear map.

    A grouped convolution or a stack of experts has several parts, each a matrix of its own.
    """

    name: str
    node: Node
    layout: Layout  # of one part's input channels
    weight_dims: Dims
    input_dims: Dims
    output_dims: Dims
    groups: int = 1
    window: Window | None = None
    uses: int = 1
    intercept: tuple[str, int] | None = None  # a tensor that adds to the output, and its sign
    problem: str | None = None  # why the weight cannot be refitted

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel) if self.window else 1

    @property
    def width(self) -> int:
        """The number of columns of a part."""
        return sum(box.size for box in self.layout) * self.taps

    @property
    def is_single(self) -> bool:
        return self.uses == self.groups == 1 and not self.weight_dims.stack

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
    if layer.uses > 1 or layer.weight_dims.stack or _is_transposed(layer.node) or len(dims) > 1:
        return None
    found = shifts.of(layer.node, dims[0]) if layer.node.outputs[0].shape else None
    return found if found and shifts.calls[found[0]] == 1 else None


def _is_transposed(node: Node) -> bool:
    return "transpose" in node.name or bool(node.argument("transposed"))


def _describe(name: str, node: Node, findings: Findings) -> Layer | None:
    assert node.weight and node.activation
    if (
        node.role is not Role.CONTRACTION
        or not node.summed
        or not node.weight.dtype.is_floating_point
    ):
        return None
    layout = findings.atoms.layout(product(node.summed) if node.summed[1:] else node.summed[0])
    last = Dims((), (-1,))
    if node.name.startswith("conv"):
        return _convolution(name, node, layout)
    if len(node.weight.shape) < 2 or node.argument("alpha") not in (None, 1):
        return None
    if node.name == "linear":
        return Layer(name, node, layout, last, last, last)
    if "grouped_mm" in node.name:
        rows = Dims((0,) * (len(node.activation.shape) - 2), (-1,))
        return Layer(name, node, layout, Dims((0,), (1,)), rows, rows)
    if len(node.weight.shape) == 2 and node.name not in ("einsum", "tensordot"):
        if node.inputs[-1] is node.weight:
            return Layer(name, node, layout, Dims((), (-2,)), last, last)
        rows = Dims((), (-min(2, len(node.activation.shape)),))
        return Layer(name, node, layout, last, rows, rows)
    try:
        weight = Dims(_find(node.weight, node.batched), _find(node.weight, node.summed))
        inputs = Dims(_find(node.activation, node.batched), _find(node.activation, node.summed))
        made = [axis for axis in node.weight.axes if any(find(axis) is find(m) for m in node.made)]
        outputs = Dims(_find(node.outputs[0], node.batched), _find(node.outputs[0], made))
    except ValueError:
        return None
    return Layer(name, node, layout, weight, inputs, outputs) if made else None


def _find(value: Value, axes: Sequence[Axis]) -> tuple[int, ...]:
    """Raises ``ValueError`` unless the value has each axis exactly once."""
    dims = []
    for axis in axes:
        (dim,) = (dim for dim, each in enumerate(value.axes) if find(each) is find(axis))
        dims.append(dim - len(value.axes))
    return tuple(dims)


def _convolution(name: str, node: Node, layout: Layout) -> Layer:
    assert node.weight
    kernel, groups = node.weight.shape[2:], int(node.argument("groups"))
    channels = Dims((), (-1 - len(kernel),))
    if _is_transposed(node):  # each pixel times a matrix whose outputs include the kernel
        return Layer(name, node, layout, Dims((), (0,)), channels, channels, groups)

    def each(option: str) -> tuple[int, ...]:
        given = node.argument(option)
        return (tuple(map(int, given if isinstance(given, list) else [given])) * len(kernel))[
            : len(kernel)
        ]

    if isinstance(mode := node.argument("padding"), str):
        spans = [(k - 1) * d * (mode == "same") for k, d in zip(kernel, each("dilation"))]  # noqa: B905
    else:
        spans = [2 * side for side in each("padding")]
    padding = tuple(side for span in spans[::-1] for side in (span // 2, span - span // 2))
    window = Window(kernel, each("stride"), each("dilation"), padding)
    columns = Dims((), tuple(range(1, 2 + len(kernel))))
    return Layer(name, node, layout, columns, channels, channels, groups, window)
