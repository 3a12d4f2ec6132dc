"""Arithmetic on the numbers of a call, kept as text so that a program can be stored.

An expression reads the list ``n``: the sizes of all tensors, and then the Python numbers.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_FUNCTIONS: dict[str, Any] = {
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "int": int,
    "floor": math.floor,
    "max": max,
    "min": min,
    "round": round,
    "sqrt": math.sqrt,
    "trunc": math.trunc,
}
_SYNTAX = (
    ast.BinOp,
    ast.BoolOp,
    ast.Call,
    ast.Compare,
    ast.Constant,
    ast.IfExp,
    ast.Load,
    ast.Name,
    ast.Subscript,
    ast.Tuple,
    ast.UnaryOp,
    ast.boolop,
    ast.cmpop,
    ast.operator,
    ast.unaryop,
)

Evaluate = Callable[[Sequence[Any]], Any]


def variable(position: int) -> str:
    return f"n[{position}]"


def values_of(expressions: Iterable[str]) -> Evaluate:
    """A function from a call's numbers to the tuple of these expressions."""
    return _function("(" + "".join(f"{text}, " for text in expressions) + ")")


def all_of(conditions: Iterable[str]) -> Evaluate:
    return _function(" and ".join(f"({text})" for text in conditions) or "True")


def _function(text: str) -> Evaluate:
    """The text may come from a file, so anything but arithmetic is refused."""
    for node in ast.walk(ast.parse(text, mode="eval").body):
        is_unknown_name = isinstance(node, ast.Name) and node.id not in ("n", *_FUNCTIONS)
        if is_unknown_name or not isinstance(node, _SYNTAX):
            raise ValueError(f"{ast.unparse(node)!r} is not arithmetic")
    function: Evaluate = eval(f"lambda n: {text}", {"__builtins__": {}, **_FUNCTIONS})
    return function
