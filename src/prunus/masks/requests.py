"""What is asked of each weight, whether by ``sparsify``'s options or by a config."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.state import join
from prunus.calibration.layers import find_layers
from prunus.coupling.findings import Findings
from prunus.coupling.selection import Ratio, Selector, Selectors, as_list, matching
from prunus.masks.patterns import Pattern
from prunus.masks.weights import Weight, all_weights, is_looked_up, maskable
from prunus.tracing.algebra.axes import find


@dataclass(frozen=True)
class Request:
    pattern: Pattern
    sparsity: float = 0.0
    threshold: float | None = None  # cut at this score instead
    pool: Hashable = None  # those with one pool share a ranking and a sparsity
    least: float = 0.0  # bounds on one member of a pool, or under a threshold
    most: float = 1.0
    together: Hashable = None  # those with one value lose the same positions
    run: int | None = None  # each run of this many loses the same number
    block: tuple[int, ...] | None = None  # over the tensor's own dimensions
    inputs: bool = False  # for channels: those that the layer reads
    named: bool = False  # by its exact name, so that skipping it is an error

    @property
    def is_plain(self) -> bool:
        """Whether each row of the weight can be masked by itself."""
        plain = Request(self.pattern, self.sparsity, named=self.named)
        return self == plain and self.pattern.kind in ("unstructured", "n:m")


Requests = dict[Weight, Request]


class MaskableWeights:
    """A model's parameters. An analysis corrects what their classes and names suggest."""

    def __init__(self, model: nn.Module, findings: Findings | None) -> None:
        self.model = model
        self.all = {weight.name: weight for weight in all_weights(model)}
        self.default = {weight.name for weight in maskable(model)}
        if findings:
            self._learn_from(findings)

    def _learn_from(self, findings: Findings) -> None:
        layers, tape = find_layers(findings), findings.tape
        multiplied = {value.weight for node in tape.nodes if node.macs for value in node.inputs}
        for name in tape.weights.keys() & self.default - multiplied:
            if not self.all[name].owners[0][1].startswith(("weight", "original")):
                self.default.remove(name)
        for name in (name for name in layers if name in self.all):
            layer, weight = layers[name], self.all[name]
            if not is_looked_up(self.model, weight):
                self.default.add(name)
            assert layer.node.weight
            summed = [find(layer.node.weight.axes[dim]) for dim in layer.weight_dims.features]
            own = [find(axis) for axis in tape.weights[name].axes]
            if not layer.node.name.startswith("conv") and all(own.count(a) == 1 for a in summed):
                self.all[name] = replace(weight, inputs=tuple(map(own.index, summed)))

    def requests(
        self,
        pattern: Pattern,
        sparsity: Ratio | None,
        pooled: bool,
        only: Selectors | None,
        ignore: Selectors | None,
    ) -> Requests:
        """In a mapping of selectors to shares, later entries win."""
        shares: Mapping[str, object]
        if isinstance(sparsity, Mapping):
            shares = {n: share for key, share in sparsity.items() for n in self._select([key])}
        else:
            shares = dict.fromkeys(self.default if only is None else self.all, sparsity)
        chosen = shares.keys() - self._select(as_list(ignore))
        if only is not None:
            chosen &= self._select(as_list(only))
        if not chosen:
            raise PrunusError(
                "No weight is selected. By default that is every matrix and kernel of a layer, "
                "except embeddings and what is tied to them. Check only and ignore."
            )
        result = {}
        for name in (name for name in self.all if name in chosen):
            share = pattern.sparsity(shares[name])
            result[self.all[name]] = Request(pattern, share, pool=share if pooled else None)
        return result

    def _select(self, selectors: Sequence[Selector]) -> set[str]:
        return set().union(*map(self._resolve, selectors))

    def _resolve(self, selector: Selector) -> set[str]:
        """The default weights in the modules that match, and any matrix that is named outright."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        paths = {join(*owner): name for name, each in self.all.items() for owner in each.owners}
        matched = matching(selector, modules, paths, "parameter")
        inside = {id(p) for name in matched & modules.keys() for p in modules[name].parameters()}
        names = {name for name, weight in self.all.items() if id(weight.tensor) in inside}
        names = names.union(paths[path] for path in matched & paths.keys()) & self.default
        for name, weight in self.all.items():
            is_owner = any(selector in (module, modules[module]) for module, _ in weight.owners)
            if is_owner and is_looked_up(self.model, weight):
                names.add(name)
        return names | {name for path, name in paths.items() if path == selector}
