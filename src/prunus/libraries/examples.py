"""The example input: from --input, from a factory, or from what the model says about itself."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs, as_call
from prunus.libraries.factories import call_factory, is_factory
from prunus.libraries.opening import Opened, parse_dtype
from prunus.libraries.registry import library_of

MAX_ELEMENTS = 2**31
SPEC = re.compile(r"(?:(?P<name>[A-Za-z_][\w.]*)\s*=)?(?P<shape>[^:=]*)(?::(?P<dtype>.+))?")
FORM = "such as --input 1x3x224x224, or --input input_ids=1x128:int64 for a named one"


def make_example(opened: Opened, specs: Sequence[str] | None = None) -> Call:
    """The example for a model. Named ``specs`` replace or add to the automatic one's arguments."""
    torch.default_generator.manual_seed(0)
    if specs and any(map(is_factory, specs)):
        if len(specs) > 1:
            raise PrunusError("--input file.py:function gives the whole example. Give it alone.")
        example = as_call(call_factory(specs[0]))
    elif specs:
        example = _from_specs(opened, specs)
    elif (automatic := automatic_example(opened)) is not None:
        example = automatic
    else:
        arguments = ", ".join(inspect.signature(opened.model.forward).parameters)
        raise PrunusError(
            f"{opened.name} does not say what input it takes. Give its arguments ({arguments}) "
            f"with --input, {FORM}."
        )
    return opened.place(example)


def automatic_example(opened: Opened) -> Call | None:
    if opened.own_example is not None:
        return as_call(opened.own_example)
    try:
        return library_of(opened.model).example(opened.model)
    except (AttributeError, KeyError, TypeError, ValueError):  # a config unlike the usual ones
        return None


def _from_specs(opened: Opened, specs: Sequence[str]) -> Inputs:
    parsed = [_parse(spec) for spec in specs]
    args = [_tensor(opened, *spec) for spec in parsed if not spec[0]]
    automatic = None if args else automatic_example(opened)
    kwargs: dict[str, Any] = dict(automatic.kwargs) if isinstance(automatic, Inputs) else {}
    for name, shape, dtype in parsed:
        if name:
            *parents, last = name.split(".")
            owner = kwargs
            for parent in parents:
                owner = owner.setdefault(parent, {})
            owner[last] = _tensor(opened, name, shape, dtype)
    return Inputs(*args, **kwargs)


def _parse(spec: str) -> tuple[str, list[int], torch.dtype | None]:
    match = SPEC.fullmatch(spec.strip())
    sizes = re.split(r"[xX\u00d7*,\s]+", match["shape"].strip("()[], ")) if match else [""]
    if not match or not all(size.isdecimal() and len(size) < 12 and int(size) for size in sizes):
        raise PrunusError(f"Cannot read --input {spec!r}. Give positive sizes, {FORM}.")
    shape = [int(size) for size in sizes]
    if math.prod(shape) > MAX_ELEMENTS:
        raise PrunusError(f"--input {spec} is over the limit of {MAX_ELEMENTS:,} elements.")
    return match["name"] or "", shape, parse_dtype(match["dtype"]) if match["dtype"] else None


def _tensor(opened: Opened, name: str, shape: list[int], dtype: torch.dtype | None) -> Tensor:
    meaning = name or getattr(opened.model, "main_input_name", "")
    if "mask" in meaning:
        return torch.ones(shape, dtype=dtype or torch.long)
    dtype = dtype or (torch.long if meaning.endswith(("input_ids", "labels")) else torch.float)
    # 0 and 1 are valid indices of nearly any embedding.
    return torch.randn(shape) if dtype.is_floating_point else torch.randint(2, shape).to(dtype)
