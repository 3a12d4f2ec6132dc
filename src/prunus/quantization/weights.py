"""Which of a model's weights can be quantised, and along which dimensions."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from prunus.base.private import schema, storage_id
from prunus.base.quantized import Activations
from prunus.base.state import join, named_tensors
from prunus.coupling.findings import Findings
from prunus.coupling.kinds import find_additions
from prunus.coupling.matrices import is_transposed, linear_map
from prunus.coupling.selection import Selectors, as_list, matching
from prunus.quantization.views import is_view, view_of
from prunus.tracing.tape import Node, Value

Read = tuple[Node, Value]

_TRANSPOSES = ("t", "numpy_T", "transpose", "permute")


@dataclass(frozen=True)
class Candidate:
    """The weight of a linear layer, a convolution or an embedding."""

    inputs: tuple[int, ...]
    activations: Activations = "float"  # what suits every operator that reads it
    macs: int = 0


@dataclass(frozen=True)
class QuantizableWeights:
    found: dict[str, Candidate]
    refused: dict[str, str]  # the other matrices, each with its reason
    ignored: set[str]  # parameters of any shape that must keep their values
    has_adapters: bool


def find_candidates(
    model: nn.Module, findings: Findings, only: Selectors | None, ignore: Selectors | None
) -> QuantizableWeights:
    parameters = dict(model.named_parameters())
    ignored = _selected(model, ignore)
    if only is not None:
        ignored |= parameters.keys() - _selected(model, only)
    reads, adapters = _reads(findings), _adapters(model, findings)
    macs = Counter[str]()
    for node in findings.tape.runs[0].nodes:
        if node.weight and node.weight.weight:
            macs[node.weight.weight] += sum(math.prod(a.size for a in axes) for axes in node.macs)
    aliased = _aliased(named_tensors(model))
    found, refused = {}, {}
    for name, parameter in parameters.items():
        if parameter.dim() < 2 or not parameter.is_floating_point() or not parameter.numel():
            continue
        inputs = _inputs(reads[name], parameters)
        if not reads[name] and name in findings.tape.weights and _is_linear(model, name):
            inputs = (1,)  # such as an expert that no token of the example chose
        if name in ignored:
            refused[name] = "it is not selected"
        elif name in adapters:
            refused[name] = "it belongs to an adapter"
        elif name in aliased:
            refused[name] = "another tensor shares its memory"
        elif any(map(_writes, reads[name])):
            refused[name] = "the model writes into it"
        elif inputs is not None:
            found[name] = Candidate(inputs, _activations(reads[name]), macs[name])
        elif sum(size > 1 for size in parameter.shape) > 1:
            unused = "it is no plain weight of a linear layer, convolution or embedding"
            refused[name] = unused if reads[name] else "no example reaches it"
    return QuantizableWeights(found, refused, ignored, bool(adapters))


def _selected(model: nn.Module, selectors: Selectors | None) -> set[str]:
    """The parameters that are named, or lie in a named module, under any of their names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for selector in as_list(selectors):
        for name in matching(selector, modules, parameters, "weight"):
            inside = modules[name].parameters() if name in modules else [parameters[name]]
            chosen.update(map(id, inside))
    return {name for name, parameter in model.named_parameters() if id(parameter) in chosen}


def _reads(findings: Findings) -> dict[str, list[Read]]:
    reads: dict[str, list[Read]] = defaultdict(list)
    runs = (run for run in findings.tape.runs if not run.training)
    for node in (node for run in runs for node in run.nodes if not is_view(node)):
        for value in node.inputs:
            if value.weight:
                reads[value.weight].append((node, value))
    return reads


def _adapters(model: nn.Module, findings: Findings) -> set[str]:
    """The weights of low-rank detours, and all that peft names, which need not be active."""
    ranks = find_additions(findings.tape, findings.atoms).ranks.keys()
    weights = findings.tape.weights.items()
    found = {name for name, value in weights if ranks & findings.atoms.of(value.axes).keys()}
    named = tuple(
        f"{join(name, part)}."
        for name, module in model.named_modules()
        for part in getattr(type(module), "adapter_layer_names", ())
    )
    return found | {name for name, _ in model.named_parameters() if name.startswith(named)}


def _aliased(tensors: Mapping[str, Tensor]) -> set[str]:
    """Tensors whose memory overlaps. Those from one mapped file share only their storage."""
    spans = sorted(
        (storage_id(tensor), tensor.storage_offset() * tensor.itemsize, tensor.nbytes, name)
        for name, tensor in tensors.items()
        if not tensor.is_sparse and tensor.numel()
    )
    found: set[str] = set()
    for (storage, start, size, name), later in itertools.pairwise(spans):
        if storage == later[0] and later[1] < start + size:
            found |= {name, later[3]}
    return found


def _is_linear(model: nn.Module, name: str) -> bool:
    return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear)


def _writes(read: Read) -> bool:
    node, value = read
    return schema(node.func).is_mutable and node.args[0] is value


def _inputs(reads: list[Read], tensors: Mapping[str, Tensor]) -> tuple[int, ...] | None:
    """The dimensions of the tensor itself that its first layer sums over."""
    for node, value in reads:
        found = linear_map(node) if value is node.weight else None
        if found is None:
            continue
        whole, view = tensors[str(value.weight)], view_of(value, tensors)
        features = [dim % len(value.shape) for dim in found.weight_dims.features]
        if value.source is None:
            return tuple(sorted(features))
        steps = {(view.shape[dim], view.stride[dim]) for dim in features} if view else set()
        pairs = enumerate(zip(whole.shape, whole.stride(), strict=True))
        return tuple(dim for dim, step in pairs if step in steps) or (whole.dim() - 1,)
    is_table = any(node.name in ("embedding", "embedding_bag") for node, _ in reads)
    return (1,) if is_table else None


def _activations(reads: list[Read]) -> Activations:
    """A range for each token suits a linear layer. Patches overlap, so they need a common one."""
    if not reads or any(value is not node.weight for node, value in reads):
        return "float"
    if all(_is_plain_convolution(node, value) for node, value in reads):
        return "static"
    dims = {_summed_dim(node, value) for node, value in reads}
    return "dynamic" if len(dims) == 1 and None not in dims else "float"


def _is_plain_convolution(node: Node, weight: Value) -> bool:
    """One in groups sums few products, so rounding its input would cost more than it saves."""
    found = linear_map(node) if node.name.startswith("conv") else None
    is_dense = found is not None and found.groups == 1
    return is_dense and not is_transposed(node) and _swaps(weight) == 0


def _summed_dim(node: Node, weight: Value) -> int | None:
    """Of the model's own matrix, if the operator multiplies the rows of an activation with it."""
    swaps = _swaps(weight)
    if swaps is None or len(weight.shape) != 2 or not linear_map(node):
        return None
    if node.name == "linear":
        return (swaps + 1) % 2
    is_product = node.name in ("matmul", "mm", "addmm") and node.argument("beta") in (None, 1)
    return swaps % 2 if is_product and node.inputs[-1] is weight else None


def _swaps(value: Value) -> int | None:
    """How often the model's tensor was transposed. None if more was done to it than casts."""
    swaps = 0
    while node := value.source:
        before = node.inputs[0]
        if node.name in _TRANSPOSES and value.axes == before.axes[::-1]:
            swaps += 1
        elif node.name not in ("to", "_to_copy", "type_as", "contiguous", "detach"):
            return None
        value = before
    return swaps
