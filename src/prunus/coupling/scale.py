"""Keep attention's scale when the head size changes.

Where the code divides the scores by the root of the current head size, a smaller head would
sharpen them. The weights that the queries last pass through make up for that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from prunus.coupling.kinds import attention_products
from prunus.coupling.structure import Rescale
from prunus.tracing.algebra.axes import Axis, Reason, find
from prunus.tracing.algebra.layout import Atoms
from prunus.tracing.algebra.polynomial import Polynomial
from prunus.tracing.tape import Node, Role, Tape, Trait, Value, ancestors

Route = tuple[tuple[Node, Value], ...]  # operators in order, each with the output that goes on
WeightRows = frozenset[tuple[str, int, int]]  # tensor, dimension and position


def find_rescales(
    tape: Tape, atoms: Atoms, kinds: Mapping[int, str], scales: Collection[int]
) -> tuple[list[Rescale], dict[int, Reason]]:
    """What to multiply by the root of new size over old, and the atoms where nothing will do."""
    rescales: list[Rescale] = []
    stuck: dict[int, Reason] = {}
    scaled: set[tuple[str, int, int]] = set()
    spared: set[tuple[str, int, int]] = set()
    for node, is_scores in attention_products(tape, atoms).items():
        size = {atom for atom in atoms.of(node.summed) if kinds.get(atom) == "head_dim"}
        follows = node.scaled or size.intersection(scales)
        if not size or not follows or not (is_scores or node.role is Role.ATTENTION):
            continue
        # Each product of the scores needs exactly one of its two operands scaled.
        operands = [value for value in node.inputs if size & atoms.of(value.axes).keys()]
        first, second = (
            _last_weights(value, size, atoms) for value in (operands[0], operands[:2][-1])
        )
        for rows, others in ((first, second), (second, first)):
            if rows and rows.isdisjoint(others) and not (rows & spared or others & scaled):
                rescales += _as_rescales(rows - scaled, atoms.volume(node.summed))
                scaled |= rows
                spared |= others
                break
        else:
            text = "attention's scale follows it, and no weight can make up for that"
            stuck.update(dict.fromkeys(sorted(size), Reason(text, node.place)))
    return rescales, stuck


def _as_rescales(rows: WeightRows, width: Polynomial) -> list[Rescale]:
    by_dim = itertools.groupby(sorted(rows), key=lambda row: row[:2])
    return [Rescale(width, name, dim, tuple(row[2] for row in at)) for (name, dim), at in by_dim]


def _last_weights(operand: Value, size: set[int], atoms: Atoms) -> WeightRows:
    """The weights that an operand is proportional to, or none.

    Walks back through what is linear in it, such as rotary positions.
    """
    rows: set[tuple[str, int, int]] = set()
    seen: set[tuple[Value, tuple[Value, ...]]] = set()
    pending: list[tuple[Value, Route]] = [(operand, ())]
    ends: set[Node] = set()
    factors: list[Value] = []
    while pending:
        value, path = pending.pop()
        node, pieces = value.source, tuple(out for step, out in path if Trait.PIECE in step.traits)
        if node is None:
            return frozenset()
        if (value, pieces) in seen:
            continue
        seen.add((value, pieces))
        carriers = [each for each in node.inputs if size & atoms.of(each.axes).keys()]
        learned = [each for each in carriers if each.weight]
        if node.activation or (learned and node.name in ("mul", "layer_norm", "rms_norm")):
            weights = [each for each in (node.weight, node.bias) if each] or learned
            axis = node.made[0] if node.made else learned[0].axes[-1]
            found = [_rows_of(each, axis, _used(value, axis, path)) for each in weights]
            if not all(found):
                return frozenset()
            rows.update(*found)
            ends.add(node)
        elif node.role is Role.MOVEMENT or _passes_a_factor_on(node, carriers):
            pending += [(each, ((node, value), *path)) for each in carriers]
        elif node.name in ("mul", "div") and carriers:
            # Rotary tables hold the head size too, but never the heads.
            main = max(carriers, key=lambda each: math.prod(each.shape))
            others = list(node.inputs)
            others.remove(main)
            is_divisor = node.name == "div" and node.args[0] is not main
            if is_divisor or any(_is_norm(each, size, atoms) for each in others):
                return frozenset()
            factors += others
            pending.append((main, ((node, value), *path)))
        else:
            return frozenset()
    # In ``q * sigmoid(q)``, scaled weights would change the other factor too.
    return frozenset(rows) if ancestors(factors).isdisjoint(ends) else frozenset()


def _passes_a_factor_on(node: Node, carriers: list[Value]) -> bool:
    """Whether scaling these inputs of a pointwise operator scales its output alike."""
    if Trait.ADDS in node.traits:
        return len(carriers) == 2
    return Trait.SAME_VALUES in node.traits or node.name == "neg"


def _is_norm(factor: Value, size: set[int], atoms: Atoms) -> bool:
    """Whether a factor comes from a sum over the head, and so would undo any scaling before it."""
    node = factor.source
    while node and node.inputs and not node.macs:
        if size & atoms.of(node.summed + node.mixed).keys():
            return True
        node = node.inputs[0].source
    return False


def _dims_of(value: Value, axis: Axis) -> list[int]:
    return [dim for dim, each in enumerate(value.axes) if find(each) is find(axis)]


def _used(value: Value, axis: Axis, path: Route) -> list[int]:
    """Which of a layer's outputs become the operand: a fused layer makes keys and values too."""
    last = max(
        (index for index, (node, _) in enumerate(path) if Trait.PIECE in node.traits), default=-1
    )
    if last < 0:
        return list(range(axis.size))
    return (
        _follow(value, _dims_of(value, axis)[-1], path[: last + 1]) if _dims_of(value, axis) else []
    )


def _rows_of(weight: Value, axis: Axis, used: list[int]) -> WeightRows:
    """The same positions in the model's own tensor, of which the layer may see only a piece."""
    tensor = weight
    path: Route = ()
    while (node := tensor.source) and tensor.weight:
        tensor, path = node.inputs[0], ((node, tensor), *path)
    dims = _dims_of(tensor, axis)
    if not dims and len(tensor.shape) == len(weight.shape):
        dims = [dim for dim, size in enumerate(tensor.shape) if size != weight.shape[dim]]
        piece = _follow(tensor, dims[0], path) if len(dims) == 1 else []
        used = [piece[position] for position in used] if len(piece) == axis.size else []
    if tensor.weight is None or len(dims) != 1:
        return frozenset()
    return frozenset((tensor.weight, dims[0], position) for position in used)


def _follow(start: Value, dim: int, path: Route) -> list[int]:
    """The indices along ``dim`` that are left after a path of movements."""
    indices = torch.arange(start.shape[dim], dtype=torch.int32, device="cpu")
    tensor = indices.view(-1, *[1] * (len(start.shape) - dim - 1)).expand(start.shape)
    for node, out in path:
        if node.inputs[0].shape == out.shape and node.name not in ("permute", "transpose"):
            continue
        if len(node.inputs) > 1:
            break
        tensor = _move(node, out, tensor)
    # Whatever was broadcast is still a view, and need not be looked at more than once.
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    return distinct.flatten().bincount().nonzero().flatten().tolist()


def _move(node: Node, out: Value, tensor: Tensor) -> Tensor:
    if node.name in ("view", "_unsafe_view"):
        return tensor.reshape(out.shape)
    args, kwargs = node.arguments(lambda _: tensor)
    result = node.func(*args, **kwargs)
    return result if isinstance(result, Tensor) else result[node.outputs.index(out)]
