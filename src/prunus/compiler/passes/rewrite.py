"""Graph rewrites that hold for any kernel: no-ops go, and batch norms become a scale and shift."""

from __future__ import annotations

import sys
from collections import defaultdict
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from prunus.compiler import graphs, private
from prunus.compiler.errors import Uncapturable
from prunus.compiler.graphs import identity, value
from prunus.compiler.passes import patterns
from prunus.compiler.passes.prepare import Derivation

aten = torch.ops.aten

_DROPOUTS = aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default
_COPIES = (
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
)
_CASTS = aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default
_STRIDED = aten.as_strided.default, aten.as_strided_scatter.default
_REINTERPRETED = aten.view_as_complex.default, aten.view.dtype
_INDICES = "index", "indices", "target"


def simplify(graph: fx.Graph, state_outputs: int = 0) -> None:
    """The first ``state_outputs`` results go into a cache of the caller's."""
    layouts = [value(node) for node in graphs.outputs(graph)]
    for node in list(graph.nodes):
        _keep_strides(node)
    for node in list(graph.nodes):
        if node.target in _CASTS:
            _spell_cast(node)
        graphs.identify(node)
        if node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif _changes_nothing(node):
            graphs.replace(node, node.args[0])
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # the layouts are about to change
        elif node.target == aten.view_as.default:
            node.target = aten.reshape_as.default
        elif node.target == aten._native_batch_norm_legit_no_training.default:
            _split_batch_norm(node)
        elif node.target == aten.scaled_dot_product_attention.default:
            _drop_open_mask(node)
        elif node.target == aten.mul.Tensor:
            patterns.join_gelu(node)
    _restore_output_layouts(graph, layouts, state_outputs)
    graph.eliminate_dead_code()
    merge_repeats(graph)


def merge_repeats(graph: fx.Graph) -> None:
    """Compute once what several layers compute alike, such as a mask or a table of angles."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        # A custom operator may do more than its result shows.
        if _namespace(node) == "aten" and graphs.is_pure(node) and not _is_wanted_copy(node):
            earlier = first.setdefault(f"{node.target}{node.args}{node.kwargs}", node)
            if earlier is not node:
                graphs.replace(node, earlier)


def _is_wanted_copy(node: fx.Node) -> bool:
    """Two results must not share memory."""
    return node.target == aten.clone.default or bool(node.meta.get("state"))


def _spell_cast(node: fx.Node) -> None:
    """Give every change of dtype or device one spelling, which later passes look for."""
    source: Any = node.args[0]
    changes = {
        name: getattr(value(node), name)
        for name in ("dtype", "device")
        if getattr(value(node), name) != getattr(value(source), name)
    }
    node.target = aten._to_copy.default if changes else aten.alias.default
    node.args, node.kwargs = (source,), changes


def join_linears(graph: fx.Graph) -> None:
    """Run the linear layers that read one tensor as a single, wider product."""
    siblings = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, bias = graphs.arguments(node).values()
        is_fixed = identity(weight) and (bias is None or identity(bias))
        if is_fixed and not identity(x) and value(weight).ndim == 2:
            siblings[x, bias is None].append(node)
    for (_, unbiased), nodes in siblings.items():
        if len(nodes) < 2:
            continue
        inputs, weights, biases = zip(*(graphs.arguments(n).values() for n in nodes), strict=True)
        if any(part.op != "placeholder" for part in weights + (() if unbiased else biases)):
            continue
        with graphs.emitting_before(nodes[0]) as emit:
            bias = None if unbiased else emit(aten.cat.default, list(biases))
            weight = emit(aten.cat.default, list(weights))
            joined = emit(aten.linear.default, inputs[0], weight, bias)
            widths = [value(part).shape[0] for part in weights]
            parts = emit(aten.split_with_sizes.default, joined, widths, -1)
            results = [emit(getitem, parts, index) for index in range(len(nodes))]
        with value(inputs[0]).fake_mode:
            weight.meta["val"] = torch.cat([value(part) for part in weights])
            joined.meta["val"] = torch.cat([value(node) for node in nodes], -1)
        for node, result in zip(nodes, results, strict=True):
            graphs.replace(node, result)


def keep_index_checks(graph: fx.Graph) -> None:
    """Leave lookups to torch. On several threads, Inductor's end the process at a bad index."""
    for node in graph.nodes:
        if _namespace(node) == "aten" and not identity(node) and graphs.is_tensor(node):
            indices: list[fx.Node] = []
            fx.map_arg([graphs.arguments(node).get(name) for name in _INDICES], indices.append)
            dtypes = {value(index).dtype for index in indices if graphs.is_tensor(index)}
            if dtypes and dtypes <= {torch.int32, torch.int64}:
                node.target = private.opaque(node.target, torch.contiguous_format)


def _namespace(node: fx.Node) -> str | None:
    return getattr(node.target, "namespace", None)


def _keep_strides(node: fx.Node) -> None:
    """Compiling changes layouts, so an operator that depends on one gets a copy that has it."""
    if node.target in _STRIDED + _REINTERPRETED:
        source = node.all_input_nodes[0]
        is_view = not value(source).is_contiguous() or value(source).storage_offset()
        if node.target in _STRIDED and is_view:
            raise Uncapturable("it calls as_strided on a view, whose layout compiling changes")
        _lay_out(node, source, torch.contiguous_format)
    elif _namespace(node) not in (None, "aten"):  # a custom operator may assume anything
        for source in filter(graphs.is_tensor, node.all_input_nodes):
            for layout in torch.contiguous_format, torch.channels_last:
                if value(source).is_contiguous(memory_format=layout):
                    _lay_out(node, source, layout)
                    break


def _lay_out(node: fx.Node, source: fx.Node, layout: torch.memory_format) -> None:
    with graphs.emitting_before(node) as emit:
        copy = emit(aten.clone.default, source, memory_format=layout)
    copy.meta["keep"] = True
    node.replace_input_with(source, copy)


def _changes_nothing(node: fx.Node) -> bool:
    if node.target in _COPIES:
        return not node.meta.get("keep")
    if node.target in _DROPOUTS:
        settings = graphs.arguments(node)
        return not settings["train"] or settings["p"] == 0
    if node.target in (aten.mul.Tensor, aten.div.Tensor) and isinstance(node.args[1], int | float):
        return node.args[1] == 1 and value(node).dtype == value(node.all_input_nodes[0]).dtype
    if node.target == aten.slice.Tensor:
        _, _, start, end, step = graphs.arguments(node).values()
        return start in (0, None) and end in (sys.maxsize, None) and step == 1
    if node.target in (aten.view.default, aten.reshape.default):
        source = node.all_input_nodes[0]
        return graphs.is_tensor(source) and graphs.same_sizes(
            value(source).shape, value(node).shape
        )
    return False


def _split_batch_norm(node: fx.Node) -> None:
    x, weight, bias, mean, variance, _, eps = graphs.arguments(node).values()
    statistics = [part for part in (weight, bias, mean, variance) if part is not None]
    if not all(map(identity, statistics)) or any(user.args[1] != 0 for user in node.users):
        return
    dtype = value(x).dtype
    precise = torch.promote_types(dtype, torch.float32)
    shape = [value(mean).shape[0]] + [1] * (value(x).ndim - 2)
    with graphs.emitting_before(node) as emit:
        variance = emit(aten._to_copy.default, variance, dtype=precise)
        scale = emit(aten.rsqrt.default, emit(aten.add.Tensor, variance, eps))
        if weight is not None:
            scale = emit(aten.mul.Tensor, scale, weight)
        shift = emit(aten.neg.default, emit(aten.mul.Tensor, scale, mean))
        if bias is not None:
            shift = emit(aten.add.Tensor, shift, bias)
        result = x
        for operation, operand in (aten.mul.Tensor, scale), (aten.add.Tensor, shift):
            operand = emit(aten.reshape.default, operand, shape)
            with value(x).fake_mode:
                operand.meta["val"] = value(x).new_empty(shape, dtype=precise)
            result = emit(operation, result, operand)
            result.meta["val"] = value(x)
        if dtype != precise:
            result = emit(aten._to_copy.default, result, dtype=dtype)
    for user in list(node.users):
        graphs.replace(user, result)
    node.graph.erase_node(node)


def _drop_open_mask(node: fx.Node) -> None:
    """While tracing, libraries build the mask that hides nothing, which they otherwise skip."""
    mask = graphs.arguments(node)["attn_mask"]
    if not identity(mask):
        return
    derivation = Derivation.of(mask)
    if derivation.weights or any(map(graphs.is_global, graphs.ancestors(mask))):
        return
    values = derivation.evaluate({})
    hidden = ~values if values.dtype == torch.bool else values
    if not hidden.any():
        node.args = tuple(None if argument is mask else argument for argument in node.args)


def _restore_output_layouts(graph: fx.Graph, layouts: list[Tensor], state_outputs: int) -> None:
    """Results are the caller's to view and to change: never a packed layout, never a weight."""
    output = graph.output_node()
    results = []
    for place, (node, traced) in enumerate(zip(graphs.outputs(graph), layouts, strict=True)):
        is_grown = node.target == aten.cat.default and not identity(node) and node not in results
        if place < state_outputs and is_grown:
            node.meta["state"] = True
            results.append(node)
            continue
        layout = torch.contiguous_format if traced.is_contiguous() else torch.preserve_format
        with graph.inserting_before(output):
            copy = graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
        results.append(copy)
    output.args = (tuple(results),)
