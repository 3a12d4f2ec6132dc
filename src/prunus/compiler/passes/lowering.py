"""Replaces layers, attention and norms in a graph by the kernels that run them fastest."""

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
from prunus.compiler.kernels.backends import Kernel, as_float_vector
from prunus.compiler.passes import patterns, quantized, rewrite

aten = torch.ops.aten


def lower(graph: fx.Graph, chosen: dict[object, Kernel], *, use_native: bool) -> None:
    """``chosen`` holds each layer's kernel for all input sizes, so that it is packed only once."""
    for node in list(graph.nodes):
        if node.users and not graphs.identity(node):
            layer = layers.match(node)
            if layer is not None:
                _lower_layer(layer, chosen, use_native)
            elif use_native:
                _lower_between_layers(node)
    graph.eliminate_dead_code()
    rewrite.merge_repeats(graph)


def _lower_between_layers(node: fx.Node) -> None:
    if node.target == aten.scaled_dot_product_attention.default:
        _lower_attention(node)
    elif node.target == aten.group_norm.default:
        _lower_group_norm(node)
    elif node.meta.get("state"):
        _lower_cache_growth(node)
    elif _is_average(node) and _is_native_result(node.args[0]):
        _lower_pixels(node, native.average, node.args[:1])
    elif node.target == aten.max_pool2d.default and _is_native_result(node.args[0]):
        _lower_max_pool(node)
    elif norm := patterns.find_norm(node):
        _lower_norm(norm)
    elif rotation := patterns.find_rotation(node):
        _lower_rotation(node, *rotation)
    elif operands := _gated(node):
        _lower_pixels(node, native.gate, operands)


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
    shared = patterns.without_repeated_heads(key), patterns.without_repeated_heads(values)
    if graphs.same_sizes(value(shared[0]).shape[:3], value(shared[1]).shape[:3]):
        key, values = shared
    q, k, v = value(query), value(key), value(values)
    if dropout or not all(_is_native(each) and each.ndim == 4 for each in (q, k, v)):
        return
    if not graphs.same_sizes(k.shape[:3], v.shape[:3]) or not graphs.same_sizes(
        q.shape[0], k.shape[0]
    ):
        return
    heads = q.shape[1], k.shape[1]
    features = q.shape[3], v.shape[3]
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


def _lower_norm(norm: patterns.Norm) -> None:
    x = value(norm.x)
    is_fixed = all(part is None or graphs.identity(part) for part in (norm.weight, norm.bias))
    if not is_fixed or not _is_native(x) or not isinstance(x.shape[-1], int):
        return
    if isinstance(norm.eps, fx.Node) or not checking.norm_works(x.shape[-1], norm.centered):
        return
    with graphs.emitting_before(norm.result) as emit:
        weight, bias = as_float_vector(emit, norm.weight), as_float_vector(emit, norm.bias)
        result = emit(native.normalize, norm.x, weight, bias, norm.eps, norm.centered)
    graphs.replace(norm.result, result)


def _lower_rotation(node: fx.Node, x: fx.Node, cos: fx.Node, sin: fx.Node) -> None:
    if _is_native(value(x)) and checking.rotation_works(value(x).shape[3]):
        with graphs.emitting_before(node) as emit:
            graphs.replace(node, emit(native.rotate, x, cos, sin))


def _lower_cache_growth(node: fx.Node) -> None:
    """New keys or values are written behind the old ones, which stay where they are."""
    parts, dim = graphs.arguments(node).values()
    if (
        len(parts) != 2
        or value(node).ndim != 4
        or dim not in (2, -2)
        or not _is_native(value(node))
    ):
        return
    past, fresh = parts
    if value(fresh).ndim != 4 or value(past).dtype != value(fresh).dtype:
        return
    is_empty = value(past).ndim == 1  # which cat allows for a tensor with no values
    with graphs.emitting_before(node) as emit:
        graphs.replace(node, emit(native.append, None if is_empty else past, fresh))


def _lower_group_norm(node: fx.Node) -> None:
    x, groups, weight, bias, eps, _ = graphs.arguments(node).values()
    is_image = value(x).ndim == 4 and value(x).dtype == torch.float32 and _is_native(value(x))
    if not is_image or not isinstance(value(x).shape[1], int) or not native.IMAGES.available():
        return
    user, *others = node.users
    activation = "none" if others else layers.activation_of(user)
    if not checking.group_norm_works(value(x).shape[1], groups, activation):
        return
    nodes = [node] if activation == "none" else [node, user]
    with graphs.emitting_before(nodes[-1]) as emit:
        weight, bias = as_float_vector(emit, weight), as_float_vector(emit, bias)
        x = emit(aten.permute.default, x, [0, 2, 3, 1])
        code = native.ACTIVATIONS.index(activation)
        result = emit(native.group_norm, x, weight, bias, groups, eps, code)
        result = emit(aten.permute.default, result, [0, 3, 1, 2])
    graphs.replace_chain(nodes, result)


def _is_native_result(node: Any) -> bool:
    """Small operators are left to Inductor, unless they would interrupt a run of native ones."""
    is_permuted = getattr(node, "target", None) == aten.permute.default
    if not is_permuted or node.args[1] != [0, 3, 1, 2]:
        return False
    return node.args[0].target in native.STEPS or quantized.maker_of(node.args[0]) is not None


def _is_average(node: fx.Node) -> bool:
    if node.target == aten.mean.dim:
        _, dims, keep, dtype = graphs.arguments(node).values()
        return bool(keep) and dtype is None and sorted(dim % 4 for dim in dims or ()) == [2, 3]
    return node.target == aten.adaptive_avg_pool2d.default and bool(node.args[1] == [1, 1])


def _gated(node: fx.Node) -> list[Any]:
    """An image and a factor for each channel, whose product only convolutions read."""
    is_product = node.target == aten.mul.Tensor and all(map(_is_native_result, node.args))
    if is_product and all(map(_is_convolution, node.users)):
        for image, factors in itertools.permutations(node.all_input_nodes, 2):
            if graphs.same_sizes(value(factors).shape, [*value(image).shape[:2], 1, 1]):
                return [image, factors]
    return []


def _is_convolution(node: fx.Node) -> bool:
    """An integer one has been lowered already, and starts by rounding the pixels."""
    if node.target == aten.permute.default:
        return all(user.target == native.round_images for user in node.users)
    return bool(node.target == aten.conv2d.default)


def _lower_max_pool(node: fx.Node) -> None:
    x, size, stride, padding, dilation, rounds_up = graphs.arguments(node).values()
    settings = size, stride or size, padding, dilation
    window = [number for pair in settings for number in (*pair, *pair)[:2]]
    is_fixed = all(isinstance(number, int) for number in window)
    if is_fixed and not rounds_up and checking.pooling_works():
        with graphs.emitting_before(node) as emit:
            result = emit(native.max_pool, x.args[0], window)
            graphs.replace(node, emit(aten.permute.default, result, [0, 3, 1, 2]))


def _lower_pixels(node: fx.Node, target: Any, images: Sequence[Any]) -> None:
    if not checking.sequences_work():
        return
    with graphs.emitting_before(node) as emit:
        result = emit(target, *(image.args[0] for image in images))
        result = emit(aten.permute.default, result, [0, 3, 1, 2])
    graphs.replace(node, result)


def _is_native(tensor: torch.Tensor) -> bool:
    is_empty = any(isinstance(size, int) and size == 0 for size in tensor.shape)
    return tensor.is_cpu and tensor.dtype in native.DTYPES and tensor.ndim > 0 and not is_empty
