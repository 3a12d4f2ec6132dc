"""Lottery tickets: go back to an early point of training, optimizer state included."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from prunus.base.nested import map_leaves
from prunus.base.state import named_tensors
from prunus.training.parallel import full, local, placed_like


class Ticket:
    """Copies, on the CPU, of some of a model's tensors and of their state in each optimizer."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self.values: dict[str, Tensor] = {}
        self._states: list[dict[str, dict[str, Any]]] = []

    def take(self, names: Iterable[str]) -> None:
        tensors = named_tensors(self._model)
        self.values = {name: _stored(tensors[name]) for name in names}
        self._states = [
            {
                name: map_leaves(optimizer.state.get(tensors[name], {}), Tensor, _stored)
                for name in self.values
            }
            for optimizer in self._optimizers
        ]

    def restore_weights(self, values: Mapping[str, Tensor] | None = None) -> None:
        tensors = named_tensors(self._model)
        for name, value in (self.values if values is None else values).items():
            local(tensors[name]).copy_(local(placed_like(value, tensors[name])))

    def restore_optimizers(self) -> None:
        tensors = named_tensors(self._model)
        for optimizer, states in zip(self._optimizers, self._states, strict=True):
            for name, saved in states.items():
                now = optimizer.state.pop(tensors[name], {})
                if saved:
                    optimizer.state[tensors[name]] = {
                        key: _revived(value, now.get(key)) for key, value in saved.items()
                    }

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values, "states": self._states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values, self._states = dict(state["values"]), list(state["states"])


def _stored(tensor: Tensor) -> Tensor:
    return full(tensor).to("cpu", copy=True)


def _revived(value: Any, like: Any) -> Any:
    if not isinstance(value, Tensor):
        return map_leaves(value, Tensor, Tensor.clone)
    return placed_like(value.clone(), like if isinstance(like, Tensor) else value)
