"""Describe each branch as a block: its name, kind, layer and cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from torch import nn

from prunus.base.state import join
from prunus.coupling.findings import Findings
from prunus.coupling.structure import Block
from prunus.cuts.blocks.graph import Graph, common_scope
from prunus.cuts.blocks.residuals import Branch, is_heavy
from prunus.cuts.blocks.stubbing import Refusal, Stubbing, parents
from prunus.surgery.layers import layer_keys
from prunus.tracing.tape import Node, Scope


class Blocks:
    """A model's blocks, with the branch behind each."""

    def __init__(self, model: nn.Module, findings: Findings) -> None:
        self.model, self.findings, self.graph = model, findings, Graph(findings)
        self.stubbing = Stubbing(model, self.graph)
        self._sizes = {name: tensor.numel() for name, tensor in model.named_parameters()}
        self._groups: dict[str, list[str]] = {}  # by their first member
        for group in findings.structure.groups:
            self._groups.setdefault(group.members[0].tensor, []).append(group.name)
        branches = sorted(self.graph.branches, key=self._start)
        kinds = [self._kind(branch) for branch in branches]
        holders = [common_scope(filter(is_heavy, branch.core)).name for branch in branches]
        self.branches = dict(zip(_names(holders, kinds), branches, strict=True))
        self.holders = dict(zip(self.branches, holders, strict=True))  # of each block's layers
        self.by_name = {
            name: self._describe(name, kind)
            for name, kind in zip(self.branches, kinds, strict=True)
        }
        self.layers: dict[str, list[str]] = {}
        for block in self.by_name.values():
            if block.layer:
                self.layers.setdefault(block.layer, []).append(block.name)

    def within(self, units: Iterable[str]) -> list[str]:
        """The blocks of these blocks and layers."""
        names = ([unit] if unit in self.by_name else self.layers[unit] for unit in units)
        return list(dict.fromkeys(name for each in names for name in each))

    def groups_within(self, units: Iterable[str]) -> set[str]:
        """The groups that go with these blocks and layers."""
        return {group for name in self.within(units) for group in self.by_name[name].groups}

    def units(self, whole_layers: bool, among: Iterable[str] | None = None) -> list[str]:
        """The blocks or the layers. With ``among``, only those that consist of these blocks."""
        allowed = set(self.by_name if among is None else among)
        every = self.layers if whole_layers else {name: [name] for name in self.by_name}
        return [unit for unit, names in every.items() if allowed.issuperset(names)]

    def _start(self, branch: Branch) -> int:
        return min(self.graph.position[node] for node in branch.core if is_heavy(node))

    def _kind(self, branch: Branch) -> str:
        heavy = sorted(filter(is_heavy, branch.core), key=self.graph.position.__getitem__)
        if any(node in self.graph.attention for node in heavy):
            return "attention"
        # An MLP with a depthwise convolution in the middle is still an MLP.
        if any(map(_slides, heavy)) and "conv" in heavy[0].name + heavy[-1].name:
            return "convolution"
        return "feed_forward" if len(heavy) > 1 and all(n.weight for n in heavy) else "other"

    def _describe(self, name: str, kind: str) -> Block:
        branch, groups = self.branches[name], self.findings.structure.by_name
        region = self.graph.region([branch])
        nodes = sorted(region, key=self.graph.position.__getitem__)
        weights = dict.fromkeys(v.weight for node in nodes for v in node.inputs if v.weight)
        own = [
            group
            for weight in weights
            for group in self._groups.get(weight, ())
            if all(member.tensor in weights for member in groups[group].members)
        ]
        try:
            self.stubbing.for_branches([branch])
            reason = ""
        except Refusal as refusal:
            reason = str(refusal)
        return Block(
            name=name,
            kind=kind,
            layer=self._layer(common_scope(edge.node for edge in branch.edges).name),
            modules=tuple(dict.fromkeys(self._modules(self.graph.home(branch), region))),
            groups=tuple(own),
            params=sum(self._sizes.get(weight, 0) for weight in weights),
            macs=count_macs(nodes),
            droppable=not reason,
            reason=reason,
        )

    def _modules(self, scope: Scope, region: set[Node]) -> list[str]:
        found = []
        for child in self.graph.children[scope]:
            busy = [node for node in self.graph.nodes(child) if not self.graph.is_idle(node)]
            if busy and region.issuperset(busy):
                found.append(child.name)
            elif not region.isdisjoint(busy):
                found += self._modules(child, region)
        return found

    def _layer(self, name: str) -> str | None:
        """The innermost item of a list of layers, where the items are alike if any are."""
        items = []
        for item in (name, *parents(name))[:-1]:
            stack, _, key = item.rpartition(".")
            keys = layer_keys(self.stubbing.modules[stack])
            if key in keys and any(letter.isdigit() for letter in key):
                classes = [type(self.stubbing.modules.get(join(stack, each))) for each in keys]
                if len(keys) == 1 or classes.count(type(self.stubbing.modules[item])) > 1:
                    return item
                items.append(item)
        return items[0] if items else None


def count_macs(nodes: list[Node]) -> int:
    return sum(math.prod(axis.size for axis in axes) for node in nodes for axes in node.macs)


def _slides(node: Node) -> bool:
    return "conv" in node.name and node.weight is not None and math.prod(node.weight.shape[2:]) > 1


def _names(holders: list[str], kinds: list[str]) -> list[str]:
    """The module that holds its layers, with the kind and a number where it holds other blocks."""
    held = Counter(name for holder in holders for name in (holder, *parents(holder)))
    names, taken = [], Counter[str]()
    for holder, kind in zip(holders, kinds, strict=True):
        name = holder if holder and held[holder] == 1 else f"{holder}:{kind}".lstrip(":")
        taken[name] += 1
        names.append(name if taken[name] == 1 else f"{name}#{taken[name]}")
    return names
