"""Replaces layers, attention and group norms in a graph by the kernels that run them fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from prunus.compiler import graphs
from prunus.compiler.graphs import value
from prunus.compiler.kernels import checking, layers, native, sequences, tuning
from prunus.compiler.kernels.backends import Kernel

aten = torch.ops.aten


def lower(graph: fx.Graph, chosen: dict[object, Kernel], *, use_native: bool) -> None:
    """``chosen`` holds each layer's kernel for all input sizes, so that it is packed only once."""
    for node in list(graph.nodes):
        if not node.users or graphs.identity(node):
            continue
        if layer := layers.match(node):
            _lower_layer(layer, chosen, use_native)
        elif node.target == aten.scaled_dot_product_attention.default and use_native:
            _lower_attention(node)
        elif node.target == aten.group_norm.default and use_native:
            _lower_group_norm(node)
        elif _is_average(node) and _is_native_result(node.args[0]):
            _lower_pixels(node, native.average, node.args[:1])
        elif operands := _gated(node):
            _lower_pixels(node, native.gate, operands)
    graph.eliminate_dead_code()


def join_steps(graph: fx.Graph) -> None:
    """Make one call of each run of native operators, once the weights are out of the graph."""
    if any(node.target in native.STEPS for node in graph.nodes) and checking.sequences_work():
        sequences.join(graph)


def _lower_layer(layer: layers.FusedLayer, chosen: dict[object, Kernel], use_native: bool) -> None:
    key = graphs.identity(layer.weight), layer.geometry, value(layer.x).ndim
    if key not in chosen:
        chosen[key] = tuning.choose(layer, use_native=use_native)
    kernel = checking.checked(chosen[key], layer)  # another size runs other parts of its code
    with graphs.emitting_before(layer.nodes[-1]) as emit:
        result = kernel.apply(emit, layer, kernel.pack(emit, layer))
    graphs.replace_chain(layer.nodes, result)


def _lower_attention(node: fx.Node) -> None:
    query, key, values, mask, dropout, causal, scale, _ = graphs.arguments(node).values()
    q, k, v = value(query), value(key), value(values)
    plain = all(map(_is_native_image, (q, k, v))) and not dropout
    if not plain or str(k.shape[:3]) != str(v.shape[:3]) or str(q.shape[0]) != str(k.shape[0]):
        return
    heads, features = (q.shape[1], k.shape[1]), (q.shape[3], v.shape[3])
    if not all(isinstance(count, int) for count in heads + features) or heads[0] % heads[1]:
        return
    if isinstance(scale, fx.Node) or isinstance(causal, fx.Node) or (causal and mask is not None):
        return
    if not checking.attention_works(*features, causal, mask is not None):
        return
    with graphs.emitting_before(node) as emit:
        if mask is not None and value(mask).dtype == torch.bool:
            mask = emit(aten.where.Scalar, mask, 0.0, -math.inf)
        if mask is not None:
            mask = emit(aten.to.dtype, mask, torch.float32)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        result = emit(native.attend, query, key, values, mask, causal, scale)
        result = emit(aten.transpose.int, result, 1, 2)
    graphs.replace(node, result)


def _lower_group_norm(node: fx.Node) -> None:
    x, groups, weight, bias, eps, _ = graphs.arguments(node).values()
    if not _is_native_image(value(x)) or not isinstance(value(x).shape[1], int):
        return
    user, *others = node.users
    activation = "none" if others else layers.activation_of(user)
    if not checking.group_norm_works(value(x).shape[1], groups, activation):
        return
    nodes = [node] if activation == "none" else [node, user]
    with graphs.emitting_before(nodes[-1]) as emit:
        weight, bias = (part and emit(aten.contiguous.default, part) for part in (weight, bias))
        x = emit(aten.permute.default, x, [0, 2, 3, 1])
        code = native.ACTIVATIONS.index(activation)
        result = emit(native.group_norm, x, weight, bias, groups, eps, code)
        result = emit(aten.permute.default, result, [0, 3, 1, 2])
    graphs.replace_chain(nodes, result)


def _is_native_result(node: Any) -> bool:
    """Small operators are left to Inductor, unless they would interrupt a run of native ones."""
    is_permuted = getattr(node, "target", None) == aten.permute.default
    return is_permuted and node.args[0].target in native.STEPS and node.args[1] == [0, 3, 1, 2]


def _is_average(node: fx.Node) -> bool:
    if node.target == aten.mean.dim:
        _, dims, keep, dtype = graphs.arguments(node).values()
        return bool(keep) and dtype is None and sorted(dim % 4 for dim in dims or ()) == [2, 3]
    return node.target == aten.adaptive_avg_pool2d.default and bool(node.args[1] == [1, 1])


def _gated(node: fx.Node) -> list[Any]:
    """An image and a factor for each channel, whose product only convolutions read."""
    is_product = node.target == aten.mul.Tensor and all(map(_is_native_result, node.args))
    if is_product and all(user.target == aten.conv2d.default for user in node.users):
        for image, factors in itertools.permutations(node.all_input_nodes, 2):
            if str([*value(factors).shape]) == str([*value(image).shape[:2], 1, 1]):
                return [image, factors]
    return []


def _lower_pixels(node: fx.Node, target: Any, images: Sequence[Any]) -> None:
    if not checking.sequences_work():
        return
    with graphs.emitting_before(node) as emit:
        result = emit(target, *(image.args[0] for image in images))
        result = emit(aten.permute.default, result, [0, 3, 1, 2])
    graphs.replace(node, result)


def _is_native_image(tensor: torch.Tensor) -> bool:
    filled = not any(isinstance(size, int) and size == 0 for size in tensor.shape)
    is_float = tensor.is_cpu and tensor.dtype == torch.float32
    return tensor.ndim == 4 and is_float and filled and native.available()
