"""What the source of a model's ``forward`` methods does with attributes, reached or not."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

from torch import nn

from prunus.base.attributes import Attribute

# Functions whose integer arguments are sizes.
_SHAPING = frozenset(
    """view reshape unflatten expand repeat split chunk narrow zeros ones empty full rand randn
    new_zeros new_ones new_empty new_full layer_norm rms_norm group_norm""".split()  # noqa: SIM905
)
_NUMERIC = ("float", "sqrt", "log")


class Mention(NamedTuple):
    how: Literal["size", "number", "written"]
    place: str


Source = Mapping[Attribute, list[Mention]]


def mentions(model: nn.Module) -> Source:
    """torch's own layers are known, and code with no source says nothing."""
    found: dict[Attribute, list[Mention]] = {}
    for name, module in model.named_modules():
        cls: type = type(module)
        for path, mention in _in_class(cls):
            found.setdefault(Attribute(name, path), []).append(mention)
    return found


@cache
def _in_class(cls: type) -> list[tuple[tuple[str, ...], Mention]]:
    """In ``forward``, and in the methods that it may call."""
    found, methods = [], ["forward"]
    for method in methods:
        for owner in cls.__mro__:
            function = vars(owner).get(method)
            if not inspect.isfunction(function) or owner.__module__.startswith("torch."):
                continue
            for path, how, place in _in_function(function):
                if how:
                    found.append((path, Mention(how, place)))
                if path[0] not in methods and path[0] != "__init__":
                    methods.append(path[0])
    return found


@cache
def _in_function(function: Any) -> list[tuple[tuple[str, ...], Any, str]]:
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return []
    file = inspect.unwrap(function).__code__.co_filename
    return [(path, how, f"{file}:{first + line - 1}") for path, how, line in _visit(tree, None)]


def _visit(node: ast.AST, how: str | None) -> Iterator[tuple[tuple[str, ...], str | None, int]]:
    """Each ``self.a.b``, with what the expression around it makes of it."""
    match node:
        case ast.Raise() | ast.Assert() | ast.JoinedStr():
            return
        case ast.Attribute() if path := _path(node):
            yield path, "written" if isinstance(node.ctx, ast.Store) else how, node.lineno
            return
        case ast.Call(
            func=ast.Attribute(attr="register_buffer"), args=[ast.Constant(str(name)), *_]
        ):
            yield (name,), "written", node.lineno
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            yield from _visit(node.func, None)
            if name not in ("int", "round"):
                how = "size" if name in _SHAPING else "number" if name in _NUMERIC else None
            for argument in (*node.args, *node.keywords):
                yield from _visit(argument, how)
            return
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Tuple()) if "shape" in name:
            how = "size"
        case ast.Slice():
            how = "size"
        case ast.BinOp(op=ast.Div() | ast.Pow()):
            how = "number"
        case ast.BinOp(left=ast.Constant(float())) | ast.BinOp(right=ast.Constant(float())):
            how = "number"
    for child in ast.iter_child_nodes(node):
        yield from _visit(child, how)


def _path(node: ast.expr) -> tuple[str, ...]:
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return tuple(names) if isinstance(node, ast.Name) and node.id == "self" else ()
