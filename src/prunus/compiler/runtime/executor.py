"""Runs a whole listing in one call of C++, with no Python between its operators.

Streaming a layer's weights pushes the interpreter out of the cache, so each call from Python would
cost about as much as a small layer. cpp/executor.cpp reads the code that is written here.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from prunus.compiler import graphs, private
from prunus.compiler.kernels import native
from prunus.compiler.passes.prepare import WeightList
from prunus.compiler.steps import Listing, Step, StepInput

# In the order of Tag in cpp/executor.cpp.
NOTHING, REFERENCE, NUMBER, TEXT, LIST = range(5)

# As C++ numbers them.
_ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_OPERANDS = StepInput, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format


def can_run(listing: Listing) -> bool:
    operands: list[Any] = []
    for step in listing.steps:
        if step.target is not operator.getitem and not private.is_dispatched(step.target):
            return False
        fx.node.map_aggregate((step.args, step.kwargs), operands.append)
    return all(isinstance(item, _OPERANDS) or item is torch.strided for item in operands)


class Executor:
    def __init__(self, listing: Listing) -> None:
        self._code = [len(listing.sizes) + listing.tensors, len(listing.steps)]
        self._numbers: list[Any] = []
        self._texts: list[str] = []
        for step in listing.steps:
            self._add_step(step)
        self._add(listing.outputs)
        self._plan = native.plan(self._code, self._numbers, self._texts)

    def __call__(
        self, sizes: Sequence[Any], tensors: list[Tensor], weights: WeightList
    ) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = native.execute(self._plan, sizes, tensors, weights.held)
        return outputs

    def _add_step(self, step: Step) -> None:
        """An operator's name and overload, or two empty names for getitem, and its operands."""
        if step.target is operator.getitem:
            self._add(["", "", *step.args])
            return
        target, _ = private.OPAQUE.get(step.target, (step.target, None))
        schema = private.schema(target)
        operands = []
        for slot, item in zip(schema.arguments, graphs.arguments(step).values(), strict=True):
            stands_for_list = slot.N and isinstance(item, int | StepInput)  # as in stride=2
            operands.append([item] * slot.N if stands_for_list else item)
        self._add([schema.name, schema.overload_name, *operands])

    def _add(self, item: Any) -> None:
        if item is None:
            self._code += NOTHING, 0
        elif isinstance(item, StepInput):
            self._code += REFERENCE, item.place
        elif isinstance(item, str | torch.device):
            self._code += TEXT, len(self._texts)
            self._texts.append(str(item))
        elif isinstance(item, list | tuple):
            self._code += LIST, len(item)
            for part in item:
                self._add(part)
        else:
            self._code += NUMBER, len(self._numbers)
            self._numbers.append(_as_number(item))


def _as_number(item: Any) -> Any:
    if isinstance(item, torch.dtype):
        return torch.ops.prim.dtype(torch.empty(0, dtype=item, device="cpu"))
    return item if isinstance(item, int | float) else _ENUMS[item]
