"""What a drop must equal: the dense model, with zeros put in at the branches' additions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import difference, rounding
from prunus.base.inputs import Inputs
from prunus.base.private import OpOverload, schema
from prunus.base.running import Watcher, dry_run, unfused
from prunus.cuts.blocks.residuals import Edge
from prunus.cuts.blocks.stubbing import Refusal, Replacement
from prunus.surgery.stub import Stub
from prunus.tracing.recorder import source_line
from prunus.tracing.rules.lookup import rule_for
from prunus.tracing.tape import Run, operator_name
from prunus.tracing.trace import _run_traced
from prunus.tracing.variants import outputs_of

_SUMS = ("add", "addcmul")

# A module, a line, and which of that line's additions in one call of the module.
Site = tuple[str, tuple[str, int], int]


def sites_of(run: Run, edges: Sequence[Edge]) -> dict[Site, list[int]]:
    """Which arguments to zero, in terms that hold for other inputs too."""
    seen: Counter[Any] = Counter()
    sites = {}
    for node in (node for node in run.nodes if node.name in _SUMS):
        sites[node] = node.scope.name, node.line, seen[node.scope, node.line]
        seen[node.scope, node.line] += 1
    found: dict[Site, list[int]] = {}
    for edge in edges:
        found.setdefault(sites[edge.node], []).append(edge.node.args.index(edge.operand))
    return found


class _Zeroing(Watcher):
    def __init__(self, sites: dict[Site, list[int]]) -> None:
        super().__init__()
        self.sites = sites
        self.calls: list[tuple[str, Counter[Any]]] = [("", Counter())]

    def follow(self, name: str, module: nn.Module) -> None:
        def leave(*_: Any) -> None:
            self.calls.pop()

        module.register_forward_pre_hook(
            lambda *_: self.calls.append((name, Counter())), prepend=True
        )
        module.register_forward_hook(leave, always_call=True)

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if rule_for(func) is None:  # as the trace does, so that both count the same additions
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if operator_name(func) in _SUMS:
            (name, seen), line = self.calls[-1], source_line()
            zeroed = self.sites.get((name, line, seen[line]), ())
            seen[line] += 1
            if 0 in zeroed and schema(func).is_mutable:  # `branch += shortcut`
                args[0].zero_()
                zeroed = [index for index in zeroed if index]
            args = tuple(torch.zeros_like(a) if i in zeroed else a for i, a in enumerate(args))
        return func(*args, **kwargs)


def zeroed_outputs(
    model: nn.Module, run: Run, sites: dict[Site, list[int]], skipped: Sequence[Replacement]
) -> list[Tensor]:
    """Skipped layers still run, so that they fill their caches, but their results go unused."""
    watcher = _Zeroing(sites)
    with dry_run(model, watcher), unfused():
        for name, module in model.named_modules():
            watcher.follow(name, module)
        for each in skipped:
            _bypass(model.get_submodule(each.module), each)
        return outputs_of(_run_traced(model, run))


def generation(model: nn.Module, example: Run) -> list[Run]:
    """Two steps of an encoder-decoder's ``generate``, which sizes its cache from the config."""
    call, config = example.call, getattr(model, "config", None)
    if not isinstance(call, Inputs) or not getattr(config, "is_encoder_decoder", False):
        return []
    given = {k: v for k, v in call.kwargs.items() if not k.startswith(("decoder_", "labels"))}
    given |= {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1, "use_cache": True}
    given |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return [Run(lambda model: model.generate(*call.args[:1], **given).logits)]  # type: ignore[operator]


def require_equal(got: list[Tensor], want: list[Tensor]) -> None:
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in want]:
        raise Refusal("the model's outputs would change in number or shape")
    if difference(got, want) > rounding(want, least=2e-5):
        raise Refusal(
            "the result would differ from the dense model's with that branch zeroed, so the "
            "model's code depends on it in another way, such as by its layer's number"
        )


def _bypass(module: nn.Module, replacement: Replacement) -> None:
    stub, kept = Stub(module, replacement.results, replacement.single), []

    def copy(item: Any) -> Any:
        return item.clone() if isinstance(item, Tensor) else item

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        kept.append(stub.forward(*map(copy, args), **{k: copy(v) for k, v in kwargs.items()}))

    module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(lambda *_: kept.pop(), prepend=True)
