"""The forms that an example or a batch can take, and how each one calls a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.nested import is_function, map_tensors, tensors_in

Call = Callable[[nn.Module], Any]


class Inputs:
    """Positional and keyword arguments for one call of a model.

    Args:
        *args: The positional arguments.
        **kwargs: The keyword arguments.
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __call__(self, model: nn.Module) -> Any:
        # Models write into their arguments (caches, lists, in-place operators).
        return self.map(lambda tensor: tensor.detach().clone()).call_directly(model)

    def call_directly(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def map(self, change: Callable[[Tensor], Tensor]) -> Inputs:
        """A deep copy with ``change`` applied to every tensor."""
        args, kwargs = map_tensors((self.args, self.kwargs), change)
        return Inputs(*args, **kwargs)


def as_call(example: Any) -> Call:
    """Turn any accepted form of example into a function of the model."""
    if isinstance(example, Tensor):
        return Inputs(example)
    if isinstance(example, Mapping):
        if not all(isinstance(key, str) for key in example):
            raise PrunusError(
                "A dict gives keyword arguments. To pass it whole, use prunus.Inputs(it)."
            )
        return Inputs(**example)
    if isinstance(example, tuple | list):
        return Inputs(*example)
    if is_function(example) and not isinstance(example, nn.Module):
        return example  # type: ignore[no-any-return]
    if tensors_in(example):  # a batch object, such as a graph
        return Inputs(example)
    raise PrunusError(
        f"An example cannot be a {type(example).__name__}. Pass a tensor, a tuple of arguments, "
        "a dict of keyword arguments, an object that holds tensors, prunus.Inputs(...) "
        "or a function of the model."
    )


def as_calls(data: Iterable[Any], example: Call | None) -> Iterator[Call]:
    """Turn each batch into a call, less the trailing items (labels) that the example lacks."""
    arguments = example.args if isinstance(example, Inputs) else ()
    for batch in data:
        if _is_one(batch, arguments):
            yield Inputs(batch)
        elif arguments and isinstance(batch, tuple | list):
            yield Inputs(*batch[: len(arguments)])
        else:
            yield as_call(batch)


def _is_one(batch: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the batch is an object of the class that the example passes as its only argument."""
    is_plain = type(batch) in (tuple, list, dict)
    return len(arguments) == 1 and type(batch) is type(arguments[0]) and not is_plain


def is_collection(given: object) -> bool:
    """Whether this holds several examples or batches, rather than being one."""
    return isinstance(given, Iterable) and not isinstance(given, Tensor | Mapping | str)


def listed(more_examples: Iterable[Any]) -> list[Any]:
    if not is_collection(more_examples):
        raise PrunusError("more_examples is a list of examples, even if there is only one.")
    return list(more_examples)


def on_device(call: Call, device: torch.device) -> Call:
    return call.map(lambda tensor: tensor.to(device)) if isinstance(call, Inputs) else call
