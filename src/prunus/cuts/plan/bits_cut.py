"""The cut that stores weights in fewer bits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.base.quantized import QuantizedParts, Scheme
from prunus.base.rounding import Span, round_weight, with_span
from prunus.base.state import named_tensors
from prunus.coupling.magnitude import require_finite_weights
from prunus.cuts.plan.cut import Cut, Totals
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Quantize, Surgery
from prunus.surgery.checks import Check

MAX_EXPONENT = 12
REPLAYED = (
    "A plan holds no values, so weights were rounded to the nearest integers with no correction. "
    "prunus.quantize with data does better."
)


@dataclass(frozen=True)
class Precision:
    """What becomes of one weight. With no scheme, it stays in floating point."""

    shape: tuple[int, ...]
    itemsize: int  # in floating point
    scheme: Scheme | None
    reason: str = ""  # why it, or its activation, has a higher precision than was asked for
    span: Span | None = None  # of a static activation
    exponents: tuple[int, ...] | None = None  # of the factors of a balanced weight

    @property
    def factors(self) -> Tensor | None:
        if self.exponents is None:
            return None
        return torch.tensor(self.exponents, dtype=torch.float32, device="cpu").exp2()

    @property
    def nbytes(self) -> int:
        return self.scheme.nbytes(self.shape) if self.scheme else self.dense_bytes

    @property
    def dense_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @staticmethod
    def from_json(data: dict[str, Any]) -> Precision:
        shape = tuple(map(int, data["shape"]))
        scheme = data["scheme"] and Scheme.from_json(data["scheme"], shape)
        span = None
        if scheme and scheme.activations == "static":
            low, high = span = float(data["span"][0]), float(data["span"][1])
            if not -math.inf < low < high < math.inf:
                raise ValueError(f"{span} is no range of activations")
        exponents = None
        if scheme and scheme.is_balanced:
            found = _exponents(data["exponents"])
            if found.shape != (shape[scheme.inputs[0]],):
                raise ValueError(f"a weight of the shape {shape} has other inputs")
            exponents = tuple(found.tolist())
        return Precision(shape, int(data["itemsize"]), scheme, str(data["reason"]), span, exponents)


@dataclass(frozen=True, eq=False)
class BitsCut(Cut):
    """First moves outliers, by multiplying tensors with powers of two. Then rounds the weights."""

    weights: dict[str, Precision] = field(repr=False)
    exponents: dict[str, Tensor] = field(repr=False)  # each broadcasts to its tensor
    whole: Totals = field(repr=False)
    dense_bytes: int = field(repr=False)  # of all the parameters
    # The weights that calibration has rounded already. Other cuts store no values either.
    rounded: Mapping[str, QuantizedParts] | None = field(default=None, repr=False)

    type = "bits"

    @property
    def before(self) -> Totals:
        return self.whole

    @property
    def after(self) -> Totals:
        return self.whole

    @property
    def nbytes(self) -> int:
        """Of all the parameters, once the cut is applied."""
        return self.dense_bytes - sum(w.dense_bytes - w.nbytes for w in self.weights.values())

    def apply(self, surgery: Surgery, checks: Sequence[Check]) -> list[str]:
        self._require_fit(named_tensors(surgery.model))
        require_finite_weights(surgery.model)
        move_outliers(surgery, self.exponents)
        surgery.apply(self._edits(surgery))
        guard_saving(surgery.model)
        return [REPLAYED] if self.rounded is None else []

    def _edits(self, surgery: Surgery) -> Iterator[Quantize]:
        for name, weight in self.weights.items():
            if weight.scheme is not None:
                parts = (self.rounded or {}).get(name)
                parts = parts or round_weight(surgery.tensor(name), weight.scheme, weight.factors)
                yield Quantize(name, with_span(parts, weight.span))

    def _require_fit(self, tensors: Mapping[str, Tensor]) -> None:
        if any(tensor.is_meta for name, tensor in tensors.items() if name in self.weights):
            raise PrunusError("A model on the meta device has no weights to round. Load them.")
        for name in self.weights | self.exponents:
            shape = tuple(tensors[name].shape) if name in tensors else None
            fits = name not in self.weights or shape == self.weights[name].shape
            if shape is None or not fits or not _broadcasts(self.exponents.get(name), shape):
                raise PrunusError(f"This was made for another model: {name} is {shape} here.")

    def describe(self) -> dict[str, Any]:
        weights = [
            {
                "name": name,
                "bits": weight.scheme.bits if weight.scheme else 8 * weight.itemsize,
                "activations": weight.scheme.activations if weight.scheme else "float",
                "reason": weight.reason,
            }
            for name, weight in self.weights.items()
        ]
        sizes = {"bytes_before": self.dense_bytes, "bytes_after": self.nbytes}
        return {**sizes, "quantized": weights}

    def to_json(self) -> dict[str, Any]:
        return {
            "weights": {name: asdict(weight) for name, weight in self.weights.items()},
            "exponents": {name: each.tolist() for name, each in self.exponents.items()},
            "before": self.whole,
            "bytes": self.dense_bytes,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        weights = {name: Precision.from_json(each) for name, each in dict(data["weights"]).items()}
        exponents = {name: _exponents(each) for name, each in dict(data["exponents"]).items()}
        return cls(weights, exponents, Totals(*map(int, data["before"])), int(data["bytes"]))


def move_outliers(surgery: Surgery, exponents: Mapping[str, Tensor]) -> None:
    for name, exponent in exponents.items():
        tensor = surgery.tensor(name)
        surgery.set_value(name, tensor * torch.exp2(exponent.to(tensor)))


def _exponents(numbers: Any) -> Tensor:
    found = torch.from_numpy(np.array(numbers, dtype=np.int64))
    if not found.numel() or found.abs().max() > MAX_EXPONENT:
        raise ValueError("an exponent is out of range")
    return found


def _broadcasts(tensor: Tensor | None, shape: tuple[int, ...]) -> bool:
    if tensor is None:
        return True
    pairs = zip(tensor.shape, shape, strict=False)
    return tensor.dim() == len(shape) and all(own in (1, size) for own, size in pairs)
