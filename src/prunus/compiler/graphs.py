"""Questions about, and small edits of, a captured graph."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from prunus.compiler import private

Emit = Callable[..., Any]
"""Takes an operator and its arguments, and either adds a node to a graph or runs it at once."""

_VARYING = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}


def value(node: fx.Node) -> Any:
    """The fake tensor that the trace saw here."""
    return node.meta["val"]


def outputs(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def is_input(node: fx.Node) -> bool:
    return node.op == "placeholder" and not node.meta.keys() & {"weight", "constant"}


def arguments(node: Any) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults filled in."""
    slots = private.schema(node.target).arguments
    found = {slot.name: slot.default_value for slot in slots}
    found.update(zip(list(found), node.args, strict=False))
    found.update(node.kwargs)
    return found


def ancestors(node: fx.Node, *, through_sizes: bool = True) -> list[fx.Node]:
    """The node and all that it needs, in the graph's order."""
    found, waiting = {node}, [node]
    while waiting:
        current = waiting.pop()
        if through_sizes or current.target != torch.ops.aten.sym_size.int:
            fresh = [source for source in current.all_input_nodes if source not in found]
            found.update(fresh)
            waiting += fresh
    return sorted(found)


def identity(node: Any) -> str | None:
    """A name for a value that no call's inputs affect, and None for any other.

    Equal names mean equal values, in this graph and in the model's other graphs.
    """
    return node.meta.get("identity") if isinstance(node, fx.Node) else None


def identify(node: fx.Node) -> None:
    """Give the node its identity. The nodes that it reads already have theirs."""
    if "weight" in node.meta:
        text = f"{node.meta['weight']} {node.meta.get('part')}"
    elif node.meta.get("literal"):
        literal = node.meta["constant"]
        text = f"{literal.dtype} {literal.device} {literal.shape} {literal.tolist()}"
    elif "constant" in node.meta:
        text = str(id(node.meta["constant"]))
    elif is_pure(node) and all(map(identity, node.all_input_nodes)):
        text = f"{node.target}{fx.map_arg((node.args, node.kwargs), identity)}"
    else:
        return
    node.meta["identity"] = hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def emitting_before(node: fx.Node) -> Iterator[Emit]:
    def emit(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        new = node.graph.call_function(target, args, kwargs)
        identify(new)
        return new

    with node.graph.inserting_before(node):
        yield emit


def replace(old: fx.Node, new: fx.Node) -> None:
    if new.meta.get("val") is None:
        new.meta["val"] = old.meta.get("val")
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_chain(chain: list[fx.Node], new: fx.Node) -> None:
    """Put one node in the place of several, each of which only the next one reads."""
    replace(chain[-1], new)
    for old in reversed(chain[:-1]):
        old.graph.erase_node(old)


def is_pure(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return True
    tags = getattr(node.target, "tags", None)
    return tags is not None and not _VARYING.intersection(tags) and not node.is_impure()


def is_global(node: fx.Node) -> bool:
    """A tensor in use that is neither the model's nor an argument, and may be edited."""
    return "constant" in node.meta and not node.meta["literal"] and bool(node.users)


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    settings = arguments(node)  # attention and recurrent layers have the tag for their dropout
    return bool(settings.get("dropout_p", True) and settings.get("train", True))


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def same_sizes(left: Any, right: Any) -> bool:
    """Whether two sizes or shapes are always equal. Comparing as text adds no guard."""
    if isinstance(left, tuple | list):
        return list(map(str, left)) == list(map(str, right))
    return str(left) == str(right)
