"""Halve one model with each tool, and judge the result from outside."""

import copy

import identities
import torch
from torch import nn

import prunus
from prunus.base.state import count_parameters


def with_prunus(model, calls):
    analysis = prunus.analyze(model, calls[0])
    facts = {"operators": sorted({f.operator for f in analysis.frozen if f.operator})}
    pruned = copy.deepcopy(model)
    try:
        analysis.plan(ratio=0.5, kinds=identities.WIDTHS).apply(pruned)
    except prunus.PrunusError as error:
        return facts | {"verdict": "refused", "why": str(error)}
    identities.check_abilities(model, pruned, calls)
    try:
        _check_identities(model, analysis, calls[0])
    except AssertionError:
        # Random deep networks amplify rounding, which double precision tells from a fault.
        call = calls[0].map(lambda t: t.double() if t.is_floating_point() else t)
        _check_identities(model.double(), analysis, call)
    return facts | {"verdict": "pruned", "kept": count_parameters(pruned) / count_parameters(model)}


def _check_identities(model, analysis, call):
    identities.check_permutation(model, analysis.groups, call)
    identities.check_zeroing(model, analysis, call)


_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")


def with_torch_pruning(model, calls):
    """With the hints that can be given without reading each model: output layers and head counts.

    An exception from the tool counts as a refusal. Only shapes and abilities are checked.
    """
    import torch_pruning as tp

    dense, heads = copy.deepcopy(model), {}
    for module in model.modules():
        count = next((n for key in _HEAD_COUNTS if type(n := getattr(module, key, None)) is int), 0)
        for name, layer in module.named_children() if count else ():
            if name in ("qkv", "q", "k", "v", "query", "key", "value") or name[-6:] in _PROJECTIONS:
                heads[layer] = count
    try:
        tp.pruner.BasePruner(
            model,
            example_inputs=calls[0],
            forward_fn=lambda m, call: identities.outputs(m, call),
            importance=tp.importance.GroupMagnitudeImportance(),
            pruning_ratio=0.5,
            ignored_layers=_output_layers(model, calls[0]),
            num_heads=heads,
        ).step()
    except Exception as error:
        return {"verdict": "refused", "why": repr(error)}
    for module in model.modules():
        layer = next((child for child in module.children() if child in heads), None)
        if layer is not None and hasattr(layer, "out_features"):
            width = layer.out_features // (3 if layer is getattr(module, "qkv", None) else 1)
            sizes = dict.fromkeys(("head_dim", "attention_head_size"), width // heads[layer])
            sizes |= dict.fromkeys(("all_head_size", "attn_dim", "inner_dim"), width)
            vars(module).update({key: size for key, size in sizes.items() if key in vars(module)})
    kept = count_parameters(model) / count_parameters(dense)
    if kept == 1:
        return {"verdict": "refused", "why": "nothing was removed"}
    identities.check_abilities(dense, model, calls)
    return {"verdict": "pruned", "kept": kept}


_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "to_q", "to_k", "to_v")


def _output_layers(model, call):
    """The layers from which an output is reached without passing another linear or convolution."""
    made_by = {}

    def note(layer, _, output):
        made_by[output.grad_fn] = layer

    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.enable_grad():
        pending = [tensor.grad_fn for tensor in identities.outputs(model, call)]
    for hook in hooks:
        hook.remove()
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [] if node in made_by else [parent for parent, _ in node.next_functions]
    return [layer for node, layer in made_by.items() if node in seen]


TOOLS = {"prunus": with_prunus, "Torch-Pruning": with_torch_pruning}
