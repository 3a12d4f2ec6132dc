"""What stands in for a dropped module, so that the code around it runs unchanged."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base import attributes
from prunus.coupling.structure import MAX_WIDTH

# One result of a stub, as JSON: None; the name of an argument to hand back; or zeros, as
# {"like": argument, "shape": [...]}. A dimension is a width, or [argument, dim, stride, rounding].
Result = Any


class Stub(nn.Module):
    """Returns zeros, or its own input, in the form in which the dropped module returned them."""

    def __init__(self, module: nn.Module, results: list[Result], single: bool) -> None:
        script = _Script(module, results, single)
        training = module.training
        super().__init__()
        self.training, self.script = training, script
        # Plain integers, which a later analysis follows and a later pruning rewrites.
        dims = (dim for result in results if isinstance(result, dict) for dim in result["shape"])
        self.widths = [dim for dim in dims if isinstance(dim, int)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self.script.bind(args, kwargs)
        widths = iter(self.widths)
        results: list[Any] = []
        for result in self.script.results:
            if isinstance(result, dict):
                shape = [
                    next(widths) if isinstance(dim, int) else _size(given, *dim)
                    for dim in result["shape"]
                ]
                results.append(_zeros(given[result["like"]], shape))
            else:
                results.append(given.get(result))
        return results[0] if self.script.single else tuple(results)

    def __getattr__(self, name: str) -> Any:
        """The code around a module often reads its settings."""
        settings = getattr(vars(self).get("script"), "settings", {})
        return settings[name] if name in settings else super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"dropped {self.script.was}"


class _Script:
    """A plain object, so that no analysis takes the numbers in it for widths."""

    def __init__(self, module: nn.Module, results: list[Result], single: bool) -> None:
        self.results, self.single = results, single
        self.parameters = positional_names(module)
        self.was = type(module).__name__
        self.settings: dict[Any, Any] = dict.fromkeys(module._parameters)
        for key, value in attributes.entries(module):
            if isinstance(value, bool | int | float | str | None):
                self.settings[key] = value
        if isinstance(module, Stub):
            self.was, self.settings = module.script.was, module.script.settings

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {argument_name(self.parameters, i): arg for i, arg in enumerate(args)} | dict(kwargs)


def positional_names(module: nn.Module) -> list[str]:
    if isinstance(module, Stub):
        return module.script.parameters
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def argument_name(names: list[str], key: int | str) -> str:
    """One name for an argument, whether a caller passes it by position or by keyword."""
    return names[key] if isinstance(key, int) and key < len(names) else str(key)


def _size(given: Mapping[str, Tensor], argument: str, dim: int, stride: int, rounding: str) -> int:
    size = given[argument].shape[dim]
    return size if stride == 1 else (size + (stride - 1) * (rounding == "up")) // stride


def _zeros(like: Tensor, shape: list[int]) -> Tensor:
    zeros = like.new_zeros(shape)
    if like.requires_grad and torch.is_grad_enabled():
        # Gradient checkpointing and DDP both fail on a result that is cut off from its input.
        return zeros + like[..., :0].sum()
    return zeros


def make_stub(module: nn.Module, results: Any = None, single: Any = None) -> None:
    """Turn the module into a stub in place, which lets go of its weights and children."""
    if not isinstance(results, list) or type(single) is not bool or (single and len(results) != 1):
        raise ValueError("the results of a stub are not a list")
    if not all(map(_is_result, results)):
        raise ValueError("a stub's result is neither an argument nor zeros")
    stub = Stub(module, results, single)
    vars(module).clear()
    module.__class__ = Stub
    vars(module).update(vars(stub))


def _is_result(result: Any) -> bool:
    match result:
        case None | str():
            return True
        case {"like": str(), "shape": list(shape)}:
            return all(map(_is_dimension, shape))
    return False


def _is_dimension(dim: Any) -> bool:
    match dim:
        case int():
            return 0 <= dim <= MAX_WIDTH
        case [str(), int(), int(stride), "up" | "down"]:
            return stride > 0
    return False
