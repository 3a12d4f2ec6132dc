"""How much the model needs each expert."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.nested import leaves, tensors_in
from prunus.base.private import OpOverload, storage_id
from prunus.base.running import Watcher, dry_run
from prunus.base.state import named_tensors
from prunus.cuts.experts.finding import ExpertList
from prunus.cuts.session import Session

UNPICKED = 1e-3  # how much a gate counts for a token that went to other experts


def rank_experts(session: Session, lists: Sequence[ExpertList]) -> dict[str, Tensor]:
    """With data, the gate that an expert gets times the size of its output. Else its weights'."""
    model = session.model
    if session.batches is None:
        return {each.name: _magnitudes(model.get_submodule(each.name)) for each in lists}
    usage = _Routing(model, lists)
    with dry_run(model, usage):
        for each in lists:
            for index, expert in enumerate(model.get_submodule(each.name).children()):
                expert.register_forward_hook(partial(usage.add_output, each.name, index))
        for batch in session.batches:
            batch.run(model)
    scores = {}
    for name, (gates, squares, count) in session.ranks.add_up(usage.totals).items():
        sizes = (squares / count).sqrt()
        gates = gates if gates.any() else torch.ones_like(gates)  # a router that shows no logits
        scores[name] = gates * sizes.nan_to_num(float(sizes.nanmean().nan_to_num(1)))
    return scores


def _magnitudes(experts: nn.Module) -> Tensor:
    def norm(expert: nn.Module) -> float:
        return sum(float(upcast(tensor).square().sum()) for tensor in expert.parameters())

    return torch.tensor([norm(expert) for expert in experts.children()], device="cpu")


class _Routing(Watcher):
    """``totals`` has three rows for each list: gates, squared outputs and their number."""

    def __init__(self, model: nn.Module, lists: Sequence[ExpertList]) -> None:
        super().__init__()
        tensors = named_tensors(model)
        self._routers = {storage_id(tensors[each.router[0][0]]): each for each in lists}
        self._casts: list[Tensor] = []  # kept, so that no other tensor gets their storage
        self.totals = {each.name: torch.zeros(3, each.size, device="cpu") for each in lists}

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given = [storage_id(tensor) for tensor in leaves(args, Tensor)]
        for experts in filter(None, map(self._routers.get, given)):
            if len(given) == 1 and isinstance(result, Tensor):  # a cast or a view of the router
                self._routers[storage_id(result)] = experts
                self._casts.append(result)
            elif isinstance(result, Tensor) and result.shape[-1:] == (experts.size,):
                gates = upcast(result).reshape(-1, experts.size).softmax(1).cpu()
                if experts.active > 1:
                    is_picked = gates >= gates.topk(experts.active).values[:, -1:]
                    gates = torch.where(is_picked, gates, UNPICKED * gates)
                self.totals[experts.name][0] += gates.sum(0)
        return result

    def add_output(self, name: str, index: int, _: nn.Module, args: Any, result: Any) -> None:
        for output in tensors_in(result)[:1]:
            self.totals[name][1, index] += float(upcast(output).square().sum())
            self.totals[name][2, index] += output.numel()
