"""Keep attention's scores as sharp as they were when its heads get narrower.

The analysis sees that the scale follows the head size, and takes the law to be the inverse root.
Python's floats hide the law, and sometimes the dependence, so a run of the cut model confirms both.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunus.base.nested import leaves
from prunus.base.private import OpOverload
from prunus.base.running import Watcher, unfused
from prunus.coupling.structure import Structure
from prunus.surgery.checks import Check, CheckFailed
from prunus.surgery.transaction import Surgery

TOLERANCE = 0.01  # a scale may be rounded to half precision
_PRODUCTS = "matmul", "bmm", "einsum"
_LAYERS = "linear", "addmm", "conv", "layer_norm", "rms_norm"
_POWERS = "pow", "sqrt", "rsqrt", "square"


@contextmanager
def keeping_attention_scale(
    surgery: Surgery,
    structure: Structure,
    keep: Mapping[str, list[int]],
    earlier: Mapping[str, list[int]],
    checks: Sequence[Check],
) -> Iterator[None]:
    """Around the edits of a cut. Raises ``CheckFailed`` if ``checks`` show another scale."""
    is_narrowed = any(structure.by_name[name].kind == "head_dim" for name in keep)
    runs = [check for check in checks if is_narrowed and not check.training][:1]
    before = [scale for check in runs for scale in _scales(surgery, check, {})]
    rescaled = _rescale(surgery, structure, keep, earlier)
    yield
    after = [scale for check in runs for scale in _scales(surgery, check, rescaled)]
    for old, new in zip(before, after, strict=True) if len(before) == len(after) else ():
        if not math.isclose(old, new, rel_tol=TOLERANCE):
            raise CheckFailed(f"scales attention's scores by {new:.3g} in place of {old:.3g}.")


def _rescale(
    surgery: Surgery,
    structure: Structure,
    keep: Mapping[str, list[int]],
    earlier: Mapping[str, list[int]],
) -> dict[str, float]:
    """Returns the factor for each tensor that was multiplied."""
    counts, before = structure.counts(keep), structure.counts(earlier)
    present, factors = structure.kept_positions(earlier), {}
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
            factors[rescale.tensor] = factor
    return factors


def _scales(surgery: Surgery, check: Check, rescaled: Mapping[str, float]) -> list[float]:
    watcher = _Scales()
    for name, factor in rescaled.items():
        watcher.carried[surgery.tensor(name)] = _Carried(weights=factor)
    with unfused():
        Check.run(check, surgery.model, watcher)
    return watcher.found


class _Carried(NamedTuple):
    """What a tensor was multiplied with since the last layer."""

    numbers: float = 1.0
    weights: float = 1.0  # counted once, since a fused layer makes the keys too
    is_activation: bool = False  # as a mask or a constant is not


class _Scales(Watcher):
    """Finds the scale of each softmax's input."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []
        self.carried: Any = WeakIdKeyDictionary()

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tensors = func.overloadpacket.__name__.strip("_"), leaves(args, Tensor)
        is_fused = name.startswith("scaled_dot_product")
        own = [self._of(each) for each in (tensors[:2] if is_fused else tensors)]
        is_layer = name.startswith(_LAYERS) or _is_projection(name, tensors)
        passing = [each.weights for each in own if not (is_layer and each.is_activation)]
        weights = next((factor for factor in passing if factor != 1), 1.0)
        if is_fused or "softmax" in name:
            scale = (kwargs.get("scale") or args[0].shape[-1] ** -0.5) if is_fused else 1
            self.found.append(scale * weights * math.prod(each.numbers for each in own))
            carried = _Carried(is_activation=True)
        elif is_layer or any(each.is_activation for each in own):
            numbers = 1.0 if is_layer else self._numbers(name, args, kwargs, own)
            carried = _Carried(_usable(numbers), weights, is_activation=True)
        else:
            carried = _Carried(weights=weights)
        result = func(*args, **kwargs)
        self.carried.update((tensor, carried) for tensor in leaves(result, Tensor))
        return result

    def _numbers(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], own: list[_Carried]
    ) -> float:
        if name == "mul":
            return self._factor(args[0]) * self._factor(args[1])
        if name == "div":
            return self._factor(args[0]) / self._factor(args[1])
        if name == "baddbmm":
            return own[1].numbers * own[2].numbers * float(kwargs.get("alpha", 1))
        if name in _PRODUCTS:
            return math.prod(each.numbers for each in own)
        return next((e.numbers for e in own if e.numbers != 1 and name not in _POWERS), 1.0)

    def _of(self, tensor: Tensor) -> _Carried:
        found: _Carried = self.carried.get(tensor, _Carried())
        return found

    def _factor(self, operand: Any) -> float:
        if isinstance(operand, Tensor):
            carried = self._of(operand)
            if carried.is_activation or operand.dim() or operand.is_meta:
                return carried.numbers
        return _usable(abs(complex(operand)))


def _usable(factor: float) -> float:
    return factor if 0 < factor < math.inf else 1.0


def _is_projection(name: str, tensors: list[Tensor]) -> bool:
    is_product = name in ("mm", "matmul", "einsum")
    return is_product and any(x.dim() == 2 or isinstance(x, nn.Parameter) for x in tensors)
