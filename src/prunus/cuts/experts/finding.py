"""Find the lists of experts, each with the router that scores them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from prunus.base.comparing import is_same
from prunus.coupling.findings import Findings
from prunus.surgery.checks import outputs
from prunus.surgery.transaction import undone
from prunus.tracing.tape import Node


@dataclass(frozen=True)
class ExpertList:
    name: str
    size: int
    router: tuple[tuple[str, int], ...]  # tensors with an entry for each expert, and the dimension
    active: int  # how many a token uses, and so the fewest that may stay

    @property
    def holder(self) -> str:
        return self.name.rpartition(".")[0]


def find_expert_lists(model: nn.Module, findings: Findings) -> list[ExpertList]:
    """Those for which turning the list and its router together leaves the output as it was."""
    candidates = [each for each in _candidates(model, findings) if each.router]
    if not candidates or not findings.proven:
        return []
    call = findings.tape.runs[0].call
    want = outputs(model, call)

    def moves_the_output(experts: ExpertList, with_list: bool) -> bool:
        with undone(model) as surgery:
            for name, dim in experts.router:
                surgery.set_value(name, surgery.tensor(name).roll(1, dim))
            modules = model.get_submodule(experts.name)
            assert isinstance(modules, nn.ModuleList)
            for index, module in enumerate([modules[-1], *modules[:-1]] if with_list else []):
                modules[index] = module
            return not is_same(outputs(model, call), want)

    return [
        each
        for each in candidates
        if not moves_the_output(each, with_list=True) and moves_the_output(each, with_list=False)
    ]


def _candidates(model: nn.Module, findings: Findings) -> Iterator[ExpertList]:
    tape = findings.tape
    for name, modules in model.named_modules():
        if not isinstance(modules, nn.ModuleList) or len(modules) < 2:
            continue
        if len({tuple(key for key, _ in each.named_parameters()) for each in modules}) > 1:
            continue
        size, holder = len(modules), name.rpartition(".")[0]
        nodes = [node for node in tape.nodes if _is_beside(node, holder, name)]
        router: dict[tuple[str, int], None] = {}
        for node in nodes:
            tensor = node.weight.weight if node.weight else None
            if tensor and [axis.size for axis in node.made] == [size]:
                axes = enumerate(tape.weights[tensor].axes)
                router |= {(tensor, dim): None for dim, axis in axes if axis is node.made[0]}
        vectors = (value for node in nodes for value in node.inputs if value.shape == (size,))
        if router:
            router |= {(value.weight, 0): None for value in vectors if value.weight}
        picks = (node.outputs[0].shape[-1] for node in nodes if _picks_some(node, size))
        yield ExpertList(name, size, tuple(router), min(max(picks, default=1), size))


def _picks_some(node: Node, size: int) -> bool:
    """Whether it takes the best of this many scores, at once or as a slice of their order."""
    if not node.inputs or node.inputs[0].shape[-1:] != (size,):
        return False
    source = node.inputs[0].source
    is_sorted = source is not None and source.name in ("sort", "argsort")
    is_part = node.name in ("slice", "narrow") and node.outputs[0].shape[-1] < size
    return node.name == "topk" or (is_sorted and is_part)


def _is_beside(node: Node, holder: str, experts: str) -> bool:
    """Whether it runs within the module that holds the experts, but in none of them."""
    names = [scope.name for scope in node.scope.outward()]
    return holder in names and not any(name.startswith(f"{experts}.") for name in names)
