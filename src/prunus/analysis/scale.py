"""Keep attention's scale when the head size changes.

Where the code divides the scores by the root of the current head size, a smaller head would
sharpen them. The weights that the queries last pass through make up for that.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from prunus.algebra.axes import Axis, Reason, find
from prunus.algebra.layout import Atoms
from prunus.analysis.kinds import attention_products
from prunus.structure import Rescale
from prunus.tracing.tape import Node, Origin, Role, Tape, Value

_PIECES = ("split", "split_with_sizes", "chunk", "unbind", "slice", "select", "narrow")


class _NotLinear(Exception):
    """The queries are not proportional to any of the model's weights."""


def find_rescales(
    tape: Tape, atoms: Atoms, kinds: Mapping[int, str], scales: Collection[int]
) -> tuple[list[Rescale], dict[int, Reason]]:
    """What to multiply by the root of (new size / old size), and the atoms where nothing will do."""
    rescales: dict[Rescale, None] = {}
    stuck: dict[int, Reason] = {}
    for node, is_scores in attention_products(tape, atoms).items():
        size = [atom for atom in atoms.of(node.summed) if kinds.get(atom) == "head_dim"]
        follows = node.scaled or any(atom in scales for atom in size)
        if not size or not follows or not (is_scores or node.role is Role.ATTENTION):
            continue
        query = next(value for value in node.inputs if size[0] in atoms.of(value.axes))
        try:
            for tensor, dim, positions in _last_weights(query, set(size), atoms):
                rescales[Rescale(atoms.volume(node.summed), tensor, dim, positions)] = None
        except _NotLinear:
            text = "attention's scale follows it, and no weight can make up for that"
            stuck.update(dict.fromkeys(size, Reason(text, node.place)))
    return list(rescales), stuck


Part = tuple[str, int, tuple[int, ...]]  # positions along a dimension of a tensor


def _last_weights(query: Value, size: set[int], atoms: Atoms) -> list[Part]:
    """Walk back from the queries through what is linear in them, such as rotary positions."""
    parts: dict[Part, None] = {}
    seen: set[tuple[Value, Value | None]] = set()
    pending: list[tuple[Value, tuple[tuple[Node, Value], ...]]] = [(query, ())]
    while pending:
        value, path = pending.pop()
        node = value.source
        if node is None:
            raise _NotLinear
        piece = next((out for step, out in path if step.name in _PIECES), None)
        if (value, piece) in seen:
            continue
        seen.add((value, piece))
        carriers = [each for each in node.inputs if size & atoms.of(each.axes).keys()]
        learned = [each for each in carriers if each.origin is Origin.WEIGHT]
        if node.activation or (learned and node.name in ("mul", "layer_norm", "rms_norm")):
            axis = node.made[0] if node.activation else learned[0].axes[-1]
            positions = _used_positions(value, axis, path, size, atoms)
            parts.update(dict.fromkeys(_part(each, axis, positions) for each in learned))
        elif node.role is Role.MOVEMENT or node.name in ("add", "sub", "neg", "dropout"):
            if learned:
                raise _NotLinear
            pending += [(each, ((node, value), *path)) for each in carriers]
        elif node.name in ("mul", "div") and carriers:
            # Rotary tables hold the head size too, but never the heads or the batch.
            pending.append((max(carriers, key=_elements), ((node, value), *path)))
        else:
            raise _NotLinear
    merged: dict[tuple[str, int], set[int]] = {}
    for tensor, dim, positions in parts:
        merged.setdefault((tensor, dim), set()).update(positions)
    return [(tensor, dim, tuple(sorted(positions))) for (tensor, dim), positions in merged.items()]


def _elements(value: Value) -> int:
    return torch.Size(value.shape).numel()


def _dim_of(value: Value, axis: Axis) -> int:
    dims = [dim for dim, each in enumerate(value.axes) if find(each) is find(axis)]
    if len(dims) != 1:
        raise _NotLinear
    return dims[0]


def _part(value: Value, axis: Axis, positions: tuple[int, ...]) -> Part:
    tensor = value
    while tensor.source and tensor.weight:
        tensor = tensor.source.inputs[0]
    if tensor.weight is None:
        raise _NotLinear
    if not any(find(each) is find(axis) for each in tensor.axes):  # the layer uses a piece of it
        dim = next(
            d for d, (a, b) in enumerate(zip(tensor.shape, value.shape, strict=False)) if a != b
        )
        steps, out = [], value
        while out.source:
            steps.insert(0, (out.source, out))
            out = out.source.inputs[0]
        rows = _replay(tensor, dim, tuple(steps))
        return tensor.weight, dim, tuple(rows.unique()[list(positions)].tolist())
    return tensor.weight, _dim_of(tensor, axis), positions


def _used_positions(
    value: Value, axis: Axis, path: tuple[tuple[Node, Value], ...], size: set[int], atoms: Atoms
) -> tuple[int, ...]:
    """Which of a layer's outputs become queries: a fused layer also makes keys and values."""
    last = max((i for i, (node, _) in enumerate(path) if node.name in _PIECES), default=-1)
    if last < 0 or value.device.type == "meta":
        return tuple(range(axis.size))
    return tuple(_replay(value, _dim_of(value, axis), path[: last + 1]).unique().tolist())


def _replay(start: Value, dim: int, path: tuple[tuple[Node, Value], ...]) -> Tensor:
    """Send the indices along ``dim`` down a path of movements."""
    indices = torch.arange(start.shape[dim], dtype=torch.int32, device="cpu")
    tensor = indices.view(-1, *[1] * (len(start.shape) - dim - 1)).expand(start.shape)
    for node, out in path:
        if node.inputs[0].shape == out.shape and node.name not in ("permute", "transpose"):
            continue
        if len(node.inputs) > 1:
            break
        args, kwargs = node.arguments(lambda _, given=tensor.contiguous(): given)  # type: ignore[misc]
        result = node.func(*args, **kwargs)
        tensor = result if isinstance(result, Tensor) else result[node.outputs.index(out)]
    return tensor
