"""Copies of a model in training, such as moving averages, which follow its masks and cuts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.nested import leaves
from prunus.base.private import storage_id
from prunus.base.state import join, named_tensors
from prunus.base.support import unwrap
from prunus.libraries.registry import in_use
from prunus.libraries.stock.guard import guard_saving
from prunus.surgery import Surgery, history
from prunus.training.parallel import full, local, placed_like
from prunus.training.restoring import remainder

DEPTH = 2  # of holders around a copy: a callback, and the averaging class in it


def is_average(item: object) -> bool:
    """A plain copy says nothing of its purpose: it may be a teacher, which must stay whole."""
    modules = [cls.__module__ for cls in type(item).__mro__]
    return isinstance(item, AveragedModel) or "timm.utils.model_ema" in modules


def as_holders(given: Any) -> Iterable[Any]:
    """One or several, as something that can be read again and again."""
    if isinstance(given, nn.Module | str) or not isinstance(given, Iterable):
        return [] if given is None else [given]
    return list(given) if isinstance(given, Iterator) else given


@dataclass(frozen=True)
class _Follower:
    """``copy`` is a copy of ``part``, the module that the model calls ``prefix``."""

    holder: Any
    copy: nn.Module
    part: nn.Module
    prefix: str

    def tensors(self, names: Collection[str]) -> Iterator[tuple[str, str, Tensor]]:
        """Of these tensors of the model: the name there, the name in the copy, and the copy's."""
        for own, tensor in named_tensors(self.copy).items():
            if join(self.prefix, own) in names:
                yield join(self.prefix, own), own, tensor

    def aliases(self) -> list[tuple[Tensor, Tensor]]:
        """A holder may cache views of the weights, which a cut would leave on the old storage."""
        cached = leaves(list(vars(self.holder).values()), Tensor)
        weights = (each for m in (self.part, self.copy) for each in named_tensors(m).values())
        owners = {(storage_id(weight), weight.shape): weight for weight in weights}
        found = ((alias, owners.get((storage_id(alias), alias.shape))) for alias in cached)
        return [(alias, weight) for alias, weight in found if weight is not None]

    @contextmanager
    def resized(self, factors: Mapping[str, Tensor]) -> Iterator[None]:
        with Surgery(self.copy) as surgery:
            for name, own, tensor in self.tensors(factors):
                surgery.set_value(own, tensor * factors[name].to(tensor.device))
            with remainder(history(self.part), history(self.copy)).replay(self.copy):
                if _shapes(self.copy) != _shapes(self.part):
                    raise PrunusError(
                        f"The {type(self.holder).__name__} in copies has other shapes than the "
                        "model. Make it from this model, with copy.deepcopy or an averaging class."
                    )
                guard_saving(self.copy)
                yield


class Copies:
    """Those that were given, and the averages among the model's own modules.

    They are looked up anew for each event, since an average may be made during the run.
    """

    def __init__(self, model: nn.Module, given: Any, required: bool = True) -> None:
        """Before training starts, a holder is not ``required`` to have made its copy."""
        self._model, self._given, self._required = model, as_holders(given), required
        # A library's trainer makes its average before it calls any callback.
        self._of_trainers = [each for library in in_use() for each in library.averages(model)]

    def inside(self) -> list[nn.Module]:
        """The copies that are modules of the model. They are not pruned by their own scores."""
        own = set(self._model.modules())
        return [each.copy for each in self._followers() if each.copy in own]

    def resize(self) -> None:
        """Give each copy the cuts that it lacks."""
        with self.cutting():
            pass

    @contextmanager
    def cutting(self) -> Iterator[dict[str, Tensor]]:
        """Around a cut of the model. Either all the copies follow it, or none does.

        Where the cut scales a tensor, put the factors into the dict, by the tensor's name.
        """
        followers = self._followers()
        aliases = [pair for each in followers for pair in each.aliases()]
        factors: dict[str, Tensor] = {}
        yield factors
        with ExitStack() as transactions:
            for each in followers:
                transactions.enter_context(each.resized(factors))
        for alias, weight in aliases:
            alias.data = weight.data

    def mask(self, masks: Mapping[str, Tensor]) -> None:
        """Once is enough, since an average of zeros stays zero."""
        for each in self._followers():
            for name, _, tensor in each.tensors(masks):
                local(tensor).mul_(local(placed_like(masks[name].to(tensor.dtype), tensor)))

    def restart(self, names: Collection[str]) -> None:
        """Take the model's values, since an average across a rewinding means nothing."""
        values = named_tensors(self._model)
        for each in self._followers():
            for name, _, tensor in each.tensors(names):
                local(tensor).copy_(local(placed_like(full(values[name]), tensor)))

    def _followers(self) -> list[_Follower]:
        averages = [module for module in self._model.modules() if is_average(module)]
        found: dict[int, _Follower] = {}
        for holder in (*self._given, *self._of_trainers, *averages):
            held = self._held_by(holder, DEPTH)
            if self._required and not held and not is_average(holder):
                raise PrunusError(
                    f"The {type(holder).__name__} in copies is no copy of this model or of a part "
                    "of it, and holds none. Pass a deep copy, or an object such as AveragedModel."
                )
            found |= {id(each.copy): each for each in held}
        return list(found.values())

    def _held_by(self, holder: Any, depth: int, outer: Any = None) -> list[_Follower]:
        if isinstance(holder, nn.Module):
            copy = unwrap(holder)
            prefix = self._original(copy)
            if prefix is not None:
                part = self._model.get_submodule(prefix)
                return [_Follower(copy if outer is None else outer, copy, part, prefix)]
            inner = list(copy.children()) if is_average(copy) else []
        else:
            inner = list(getattr(holder, "__dict__", {}).values())
        inner = [each for each in inner if isinstance(each, nn.Module) or is_average(each)]
        if not depth:
            return []
        return [found for each in inner for found in self._held_by(each, depth - 1, holder)]

    def _original(self, copy: nn.Module) -> str | None:
        """The name of the module that has the copy's parameters, in tensors of its own."""
        shapes, own = _shapes(copy), set(map(id, copy.parameters()))
        averaged = {m for each in self._model.modules() if is_average(each) for m in each.modules()}
        parts = {
            name: part
            for name, part in self._model.named_modules()
            if shapes and part not in averaged and _shapes(part).keys() == shapes.keys()
            if own.isdisjoint(map(id, part.parameters()))
        }
        if len(parts) > 1:
            parts = {name: part for name, part in parts.items() if _is_source(part, copy)}
        if len(parts) > 1:
            raise PrunusError(
                f"A copy could be one of {' or '.join(parts)}, which are alike and are all "
                "trained. Keep a copy of a module that holds them all."
            )
        return next(iter(parts), None)


def scaling(old: Tensor, new: Tensor) -> Tensor:
    return torch.where(old != 0, upcast(new) / upcast(old), 1)


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def _is_source(part: nn.Module, copy: nn.Module) -> bool:
    is_trained = any(parameter.requires_grad for parameter in part.parameters())
    return is_trained and _dense_shapes(part) == _dense_shapes(copy)


def _dense_shapes(module: nn.Module) -> dict[str, list[int]]:
    shapes = {name: list(shape) for name, shape in _shapes(module).items()}
    for edit in history(module).slices:
        if edit.tensor in shapes:
            shapes[edit.tensor][edit.dim] = edit.size
    return shapes
