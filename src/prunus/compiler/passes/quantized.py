"""Gives the layers of a quantised model their meaning, and their kernels.

A model is traced with a floating-point tensor in place of each quantised weight, and any operator
may read that value. Where it is a layer's weight, an integer kernel takes over. Without one, the
layer stays in floating point, and its input is rounded as the eager model rounds it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import fx

from prunus.base.quantized import Scheme, quantized_parts
from prunus.compiler import graphs
from prunus.compiler.capture.weights import AdaptedWeight, Part
from prunus.compiler.graphs import value
from prunus.compiler.kernels import checking, layers, native, portable, sequences, tuning
from prunus.compiler.kernels.integer_backends import (
    NativeQuantized,
    QuantizedOperands,
    can_run_in_integers,
)
from prunus.compiler.kernels.rounding import rounded

aten = torch.ops.aten

# With all their overloads, since inputs are rounded also where no kernel takes the layer.
_CONVOLUTIONS = *(each.overloadpacket for each in layers.CONVOLUTIONS), aten.convolution
_PRODUCTS = tuple(each.overloadpacket for each in layers.PRODUCTS)
_TRANSPOSES = aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute


@dataclass(frozen=True)
class WeightUse:
    """A quantised weight that a product or a convolution sums over in the scheme's dimensions."""

    path: str
    scheme: Scheme  # as kernels see it, which know nothing of balancing
    has_lora: bool
    is_balanced: bool

    @staticmethod
    def of(source: fx.Node, weights: Mapping[str, AdaptedWeight]) -> WeightUse | None:
        weight = weights.get(source.meta.get("weight", ""))
        parts = None if weight is None else quantized_parts(weight.tensor)
        if weight is None or parts is None:
            return None
        scheme = replace(parts.scheme, is_balanced=False)
        path, is_balanced = source.meta["weight"], parts.scheme.is_balanced
        return WeightUse(path, scheme, has_lora=bool(weight.updates), is_balanced=is_balanced)


def mark_layers(graph: fx.Graph, weights: Mapping[str, AdaptedWeight]) -> None:
    """Note in each such node's meta which weight it uses, and multiply a balanced one's input."""
    for node in graph.nodes:
        kind = _kind(node)
        if kind not in _CONVOLUTIONS + _PRODUCTS:
            continue
        source, is_transposed = _source(node.args[_input_place(node) + 1])
        use = WeightUse.of(source, weights)
        if use is None:
            continue
        if kind in _CONVOLUTIONS:
            fits = use.scheme.activations == "static"
        else:
            summed = 1 if is_transposed != (kind == aten.linear) else 0
            fits = value(source).ndim == 2 and use.scheme.inputs == (summed,)
        if fits:
            node.meta["quantized"] = use
        if fits and use.is_balanced:
            _apply_factors(node, use, aten.mul.Tensor)


def _apply_factors(node: fx.Node, use: WeightUse, operator: Any) -> None:
    place = _input_place(node)
    x: Any = node.args[place]
    with graphs.emitting_before(node) as emit:
        factors = emit(
            aten._to_copy.default, part(node.graph, use, "factors"), dtype=value(x).dtype
        )
        result = emit(operator, x, factors)
    factors.meta["val"] = value(x).new_empty(value(x).shape[-1])
    result.meta["val"] = value(x)
    node.update_arg(place, result)


def lower(graph: fx.Graph, *, use_native: bool) -> None:
    for node in [node for node in graph.nodes if "quantized" in node.meta]:
        use = node.meta["quantized"]
        layer = layers.bare_layer(node)
        if layer is None or not can_run_in_integers(use.scheme, layer.geometry):
            continue
        geometry = layer.geometry
        if use.has_lora and not geometry.is_linear:
            continue
        make: portable.MakeKernel | None = None
        if not use_native:
            make = portable.choose(layer, use.scheme)
        elif NativeQuantized.supports(geometry) and checking.quantized_works(use.scheme):
            make = partial(tuning.choose_quantized, layer, use.scheme)
        if make is None:
            continue
        names: list[Part] = ["down", "up"] if geometry.is_linear else ["grid"]
        parts = {name: part(graph, use, name) for name in ("integers", "scales", *names)}
        shape = [geometry.weight[0]] + [1] * (len(geometry.weight) - 1)
        with graphs.emitting_before(node) as emit:
            ones = emit(aten.new_ones.default, parts["scales"], shape)
        layer.weight = ones  # into which scales after the layer are folded
        layers.fuse(layer)
        kernel = make(QuantizedOperands(**parts))
        with graphs.emitting_before(layer.nodes[-1]) as emit:
            result = kernel.apply(emit, layer, kernel.pack(emit, layer))
        graphs.replace_chain(layer.nodes, result)
    graph.eliminate_dead_code()


def pass_integers(graph: fx.Graph) -> None:
    """A convolution rounds its result for the next one, and keeps floats only if they are read."""
    roundings = graph.find_nodes(op="call_function", target=native.round_images)
    if roundings:
        sequences.cancel_permutes(graph)
    for rounding in roundings:
        floats, grid = rounding.args
        maker = maker_of(floats)
        if maker is None or graphs.arguments(maker)["next_grid"] is not None:
            continue
        for item in list(rounding.users):
            item.args = maker, item.args[1] + 1
        graph.erase_node(rounding)
        changes = {"next_grid": grid, "keeps_floats": bool(floats.users)}
        maker.args = tuple((graphs.arguments(maker) | changes).values())


def maker_of(pixels: Any) -> fx.Node | None:
    """The integer convolution whose floating-point result this is."""
    is_made = pixels.target is getitem and pixels.args[0].target == native.convolve_quantized
    return pixels.args[0] if is_made else None


def round_inputs(graph: fx.Graph) -> None:
    """For the marked layers that are left."""
    for node in graph.nodes:
        use = node.meta.get("quantized")
        if use is None or use.scheme.activations == "float":
            continue
        place = _input_place(node)
        x = node.args[place]
        grid = part(graph, use, "grid") if use.scheme.activations == "static" else None
        with graphs.emitting_before(node) as emit:
            result = rounded(emit, x, grid, value(x).dtype)
        result.meta["val"] = value(x)
        node.update_arg(place, result)
        if use.is_balanced:
            _apply_factors(node, use, aten.div.Tensor)  # the weight's value has them too


def _kind(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _input_place(node: fx.Node) -> int:
    return 1 if _kind(node) == aten.addmm else 0


def _source(node: Any) -> tuple[fx.Node, bool]:
    """What an operand is a cast or a transpose of, and whether it is transposed."""
    is_transposed = False
    while _kind(node) in (*_TRANSPOSES, aten._to_copy):
        if _kind(node) in _TRANSPOSES:
            if value(node).ndim != 2:
                break
            swapped = node.target(torch.empty(1, 2, device="meta"), *node.args[1:])
            is_transposed ^= swapped.shape == (2, 1)
        node = node.args[0]
    return node, is_transposed


def part(graph: fx.Graph, use: WeightUse, name: Part) -> fx.Node:
    with graph.inserting_before(next(iter(graph.nodes))):
        node = graph.placeholder(name)
    node.meta.update(weight=use.path, part=name)
    graphs.identify(node)
    return node
