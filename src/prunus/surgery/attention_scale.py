"""Keep attention's scores as sharp as they were when its heads get narrower.

The analysis sees that the scale follows the head size, and takes the law to be the inverse root.
Python's floats hide the law, and sometimes the dependence, so a run of the cut model confirms both.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunus.base.nested import leaves
from prunus.base.private import OpOverload
from prunus.base.running import Watcher
from prunus.coupling.structure import Structure
from prunus.surgery.checks import Check, CheckFailed
from prunus.surgery.transaction import Surgery

TOLERANCE = 0.01  # a scale may be rounded to half precision
_PRODUCTS = "mul", "matmul", "bmm", "einsum"
_LAYERS = "linear", "addmm", "conv", "layer_norm", "rms_norm"


@contextmanager
def keeping_attention_scale(
    surgery: Surgery,
    structure: Structure,
    keep: Mapping[str, list[int]],
    earlier: Mapping[str, list[int]],
    checks: Sequence[Check],
) -> Iterator[None]:
    """Around the edits of a cut. Raises ``CheckFailed`` if the scale changes in another way."""
    is_narrowed = any(structure.by_name[name].kind == "head_dim" for name in keep)
    runs = [check for check in checks if is_narrowed and not check.training][:1]
    before = [factor for check in runs for factor in _factors(surgery.model, check)]
    made_up_for = {1.0, *_rescale(surgery, structure, keep, earlier)}
    yield
    after = [factor for check in runs for factor in _factors(surgery.model, check)]
    for old, new in zip(before, after, strict=False):
        if not any(math.isclose(old, new * each, rel_tol=TOLERANCE) for each in made_up_for):
            raise CheckFailed(
                f"scales attention's scores by {new:.3g} in place of {old:.3g}, and no weight "
                "makes up for that."
            )


def _rescale(
    surgery: Surgery,
    structure: Structure,
    keep: Mapping[str, list[int]],
    earlier: Mapping[str, list[int]],
) -> list[float]:
    """Returns the factors that weights were multiplied with."""
    counts, before = structure.counts(keep), structure.counts(earlier)
    present, factors = structure.kept_positions(earlier), []
    for rescale in structure.rescales:
        factor = (rescale.width(counts) / rescale.width(before)) ** 0.5
        if factor != 1:
            value = surgery.tensor(rescale.tensor).clone()
            index = torch.tensor(rescale.positions, device="cpu")
            if (there := present.get((rescale.tensor, rescale.dim))) is not None:
                index = torch.isin(there, index).nonzero().flatten()
            index = index.to(value.device)
            value.index_copy_(rescale.dim, index, value.index_select(rescale.dim, index) * factor)
            surgery.set_value(rescale.tensor, value)
            factors.append(factor)
    return factors


def _factors(model: nn.Module, check: Check) -> list[float]:
    watcher = _Factors()
    Check.run(check, model, watcher)
    return watcher.found


class _Factors(Watcher):
    """For each softmax, the numbers that its input was multiplied with since the last layer."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []
        self._carried: Any = WeakIdKeyDictionary()

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tensors = func.overloadpacket.__name__.strip("_"), leaves(args, Tensor)
        factor = 1.0
        if "softmax" in name:
            self.found.append(self._of(args[0]))
        elif name.startswith("scaled_dot_product"):
            scale = kwargs.get("scale") or args[0].shape[-1] ** -0.5
            self.found.append(self._of(args[0]) * self._of(args[1]) * scale)
        elif not name.startswith(_LAYERS) and not _is_projection(name, tensors):
            factor = self._passed_on(name, args, kwargs, tensors)
        result = func(*args, **kwargs)
        for tensor in leaves(result, Tensor):
            self._carried[tensor] = factor
        return result

    def _passed_on(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> float:
        if name == "div":
            return self._of(args[0]) / self._of(args[1])
        if name == "baddbmm":
            return self._of(args[1]) * self._of(args[2]) * float(kwargs.get("alpha", 1))
        if name in _PRODUCTS:
            return math.prod(map(self._of, args if name == "mul" else tensors))
        carried = (self._carried.get(tensor, 1.0) for tensor in tensors)
        return next((factor for factor in carried if factor != 1), 1.0)

    def _of(self, operand: Any) -> float:
        if isinstance(operand, Tensor) and (operand.dim() or operand.is_meta):
            return float(self._carried.get(operand, 1.0))
        size = abs(complex(operand))
        return size if 0 < size < math.inf else 1.0


def _is_projection(name: str, tensors: list[Tensor]) -> bool:
    is_product = name in ("mm", "matmul", "einsum")
    return is_product and any(x.dim() == 2 or isinstance(x, nn.Parameter) for x in tensors)
