"""Joins runs of native operators into single calls.

Each kernel pushes Python's own code out of the cache, so a call from there costs about as much as
a small layer does.
"""

from __future__ import annotations

import itertools

import torch
from torch import fx

from prunus.compiler.kernels import native

_PERMUTE = torch.ops.aten.permute.default


def join(graph: fx.Graph) -> None:
    cancel_permutes(graph)
    runs = itertools.groupby(graph.nodes, key=lambda node: node.target in native.STEPS)
    for run in [list(nodes) for is_native, nodes in runs if is_native]:
        while run:
            start = _start_of_last_piece(run)
            if len(run) - start > 1:
                _replace(run[start:])
            del run[start:]


def cancel_permutes(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_PERMUTE):
        inner = node.args[0]
        if inner.target == _PERMUTE:
            order = [inner.args[1][dim] for dim in node.args[1]]
            if order == list(range(len(order))):
                node.replace_all_uses_with(inner.args[0])
    graph.eliminate_dead_code()


def _start_of_last_piece(run: list[fx.Node]) -> int:
    """A sequence has one result, so nothing after it may read any but its last node."""
    start, inside = len(run) - 1, {run[-1]}
    while start and inside.issuperset(run[start - 1].users):
        start -= 1
        inside.add(run[start])
    return start


def _replace(nodes: list[fx.Node]) -> None:
    graph, last = nodes[0].graph, nodes[-1]
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    operands = [source for source in read if source not in nodes]
    slots = {node: slot for slot, node in enumerate(operands + nodes)}
    plan = []
    for node in nodes:
        tensors = [slots.get(part, -1) for part in node.args[: native.OPERANDS]]  # type: ignore[arg-type]
        settings = node.args[native.OPERANDS] if node.target == native.convolve else ()
        step = [native.STEPS.index(node.target), *tensors, *settings]  # type: ignore[misc]
        plan += step + [-1] * (native.STEP_LENGTH - len(step))
    with graph.inserting_before(last):
        last.replace_all_uses_with(graph.call_function(native.sequence, (operands, plan)))
    for node in reversed(nodes):
        graph.erase_node(node)
