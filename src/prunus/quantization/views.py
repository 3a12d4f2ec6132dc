"""Which part of one of the model's tensors a value on the tape is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from prunus.base.private import storage_id
from prunus.calibration.watching import View
from prunus.tracing.tape import Node, Trait, Value


def view_of(value: Value, tensors: Mapping[str, Tensor]) -> View | None:
    """None unless the value is a view or a cast of one of these tensors."""
    if value.weight is None or value.weight not in tensors:
        return None
    whole = tensors[value.weight]
    root = torch.empty_strided(whole.shape, whole.stride(), device="meta")

    def follow(each: Value) -> Tensor:
        node = each.source
        if node is None:
            return root
        if Trait.SAME_VALUES in node.traits and each.shape == node.inputs[0].shape:
            return follow(node.inputs[0])
        return replay(node, follow)[node.outputs.index(each)]

    found = follow(value)
    if storage_id(found) != storage_id(root):
        return None
    return View(value.weight, int(found.storage_offset()), tuple(found.shape), found.stride())


def replay(node: Node, stand_in: Callable[[Value], Tensor]) -> list[Tensor]:
    """The outputs of an operator that only moves values, for other values."""
    if Trait.SAME_VALUES in node.traits:
        return [stand_in(node.inputs[0]).reshape(node.outputs[0].shape)]
    args, kwargs = node.arguments(stand_in)
    result: Any = node.func(*args, **kwargs)
    return [result] if isinstance(result, Tensor) else list(result)


def is_view(node: Node) -> bool:
    return bool(node.outputs) and all(value.weight for value in node.outputs)


def filled_like(tensor: Tensor, fill: int) -> Tensor:
    """Integers on the CPU with the tensor's strides, so that a view of the tensor applies."""
    options: dict[str, Any] = {"dtype": torch.int32, "device": "cpu"}
    return torch.empty_strided(tensor.shape, tensor.stride(), **options).fill_(fill)
