"""A program as JSON. Decoding calls no constructor but those listed here, and imports nothing."""

from __future__ import annotations

import base64
import dataclasses
import enum
import math
import operator
import sys
from typing import Any

import torch
from torch import Tensor

from prunus.compiler import private
from prunus.compiler.kernels import native
from prunus.compiler.passes.prepare import Derivation
from prunus.compiler.runtime.program import GeneratedCode, ProgramSpec
from prunus.compiler.steps import Listing, Step, StepInput

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (ProgramSpec, Derivation, GeneratedCode, Listing, StepInput, Step)
}
_TORCH_NAMES = torch.dtype, torch.layout, torch.memory_format
_ARITHMETIC = "getitem", "add", "sub", "mul", "floordiv", "mod", "neg", "eq", "ne", "ge", "gt", "le"
_FUNCTIONS = {name: getattr(operator, name) for name in (*_ARITHMETIC, "lt")}


class Unencodable(Exception):
    """The value means nothing to another process."""


def encode(value: Any) -> Any:
    """Plain values stay as they are. Any other becomes a list that starts with its kind."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return ["float", repr(value)]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(encode, value)]
    if isinstance(value, dict):
        return ["dict", *map(encode, value.items())]
    if _RECORDS.get(kind.__name__) is kind:
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [kind.__name__, *map(encode, fields)]
    if isinstance(value, _TORCH_NAMES):
        return ["torch", str(value).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", str(value)]
    if kind is Tensor:
        data = value.cpu().flatten().view(torch.uint8).tolist() if value.numel() else []
        described = map(encode, (list(value.shape), value.dtype, value.device))
        return ["tensor", base64.b64encode(bytes(data)).decode(), *described]
    if isinstance(value, enum.Enum):
        return ["enum", encode(kind), value.name]
    if isinstance(value, type) and _find_class(value.__module__, value.__qualname__) is value:
        return ["class", value.__module__, value.__qualname__]
    if kind is type and value is type(None):
        return ["none type"]
    if private.schema(value) is not None:
        if value in private.OPAQUE:
            return ["opaque", *map(encode, private.OPAQUE[value])]
        return ["operator", str(value)]
    name = getattr(value, "__name__", "")
    if _FUNCTIONS.get(name) is value:
        return ["function", name]
    raise Unencodable(kind.__name__)


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, *encoded = data
    parts = [decode(part) for part in encoded]
    if kind == "list":
        return parts
    if kind == "tuple":
        return tuple(parts)
    if kind == "dict":
        return dict(parts)
    return (_RECORDS.get(kind) or _DECODERS[kind])(*parts)


def _find_class(module: str, name: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _class(module: str, name: str) -> type:
    found = _find_class(module, name)
    if found is None:
        raise LookupError(f"{module}.{name}")
    return found


def _torch_name(name: str) -> Any:
    found = vars(torch)[name]
    if not isinstance(found, _TORCH_NAMES):
        raise LookupError(name)
    return found


def _operator(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    found = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if private.schema(found) is None:
        raise LookupError(name)
    if found in native.LIBRARY_OF and not native.LIBRARY_OF[found].available():
        raise LookupError(name)
    return found


def _tensor(text: str, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    data = list(base64.b64decode(text))
    if not data:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.tensor(data, dtype=torch.uint8).view(dtype).reshape(shape).to(device).clone()


_DECODERS: dict[str, Any] = {
    "class": _class,
    "device": torch.device,
    "enum": lambda kind, name: kind.__members__[name],
    "float": float,
    "function": _FUNCTIONS.__getitem__,
    "none type": lambda: type(None),
    "opaque": private.opaque,
    "operator": _operator,
    "tensor": _tensor,
    "torch": _torch_name,
}
