"""A rough estimate of where a graph spends its time on a CPU, to tell if Inductor can help.

Inductor takes from ten seconds to minutes for a graph. All that it can speed up are the pointwise
operators and reductions that no kernel has taken over.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from prunus.compiler import graphs, private
from prunus.compiler.kernels import native, portable
from prunus.compiler.kernels.layers import CONVOLUTIONS, PRODUCTS

aten = torch.ops.aten

MACS_A_SECOND = 4e10
BYTES_A_SECOND = 1e10
MIN_SHARE = 0.15
"""The least time in such operators that is worth it, as a share of the time in layers."""
MIN_SECONDS = 1e-3

_LAYERS = *CONVOLUTIONS, *PRODUCTS, aten.bmm.default
_FUSIBLE = {torch.Tag.pointwise, torch.Tag.reduction}


def layer_seconds(graph: fx.Graph) -> float:
    """The time in products and convolutions. Ask before they are lowered."""
    macs = weight_bytes = 0
    for node in graph.nodes:
        if graphs.identity(node) or node.target not in _LAYERS:
            continue
        x, weight = node.args[1:3] if node.target == aten.addmm.default else node.args[:2]
        depth = math.prod(_shape(weight)[1:]) if node.target in CONVOLUTIONS else _shape(x)[-1]
        macs += math.prod(_shape(node)) * depth
        weight_bytes += _bytes(weight)
    return macs / MACS_A_SECOND + weight_bytes / BYTES_A_SECOND


def is_worth_fusing(graph: fx.Graph, layer_seconds: float) -> bool:
    # Inductor would copy a cache that grows in place, and fix the rank of LoRAs.
    unfit = native.append, native.linear_quantized, native.add_low_rank, portable.add_lora
    if any(node.target in unfit for node in graph.nodes):
        return False
    moved = 0
    for node in graph.nodes:
        if _FUSIBLE.intersection(getattr(node.target, "tags", ())) and not graphs.identity(node):
            is_output_copy = node.target == aten.clone.default
            moved += 0 if is_output_copy else sum(map(_bytes, [node, *node.all_input_nodes]))
    return moved / BYTES_A_SECOND >= max(MIN_SHARE * layer_seconds, MIN_SECONDS)


def _shape(node: Any) -> list[int]:
    return [private.example_size(size) or 1 for size in graphs.value(node).shape]


def _bytes(node: Any) -> int:
    if not graphs.is_tensor(node):
        return 0
    return int(math.prod(_shape(node)) * graphs.value(node).element_size())
