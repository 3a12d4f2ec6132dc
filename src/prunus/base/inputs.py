"""The forms that an example or a batch can take, and how each one calls a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.nested import map_tensors

Call = Callable[[nn.Module], Any]


class Inputs:
    """Positional and keyword arguments for one call of a model."""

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
    if callable(example) and not isinstance(example, nn.Module):
        return example  # type: ignore[no-any-return]
    raise PrunusError(
        f"An example cannot be a {type(example).__name__}. Pass a tensor, a tuple of arguments, "
        "a dict of keyword arguments, prunus.Inputs(...) or a function of the model."
    )


def as_calls(data: Iterable[Any], example: Call | None) -> Iterator[Call]:
    """Turn each batch into a call, less the trailing items (labels) that the example lacks."""
    for batch in data:
        call = as_call(batch)
        if isinstance(batch, tuple | list) and isinstance(example, Inputs) and example.args:
            call = Inputs(*batch[: len(example.args)])
        yield call


def is_collection(given: object) -> bool:
    """Whether this holds several examples or batches, rather than being one."""
    return isinstance(given, Iterable) and not isinstance(given, Tensor | Mapping | str)


def listed(more_examples: Iterable[Any]) -> list[Any]:
    if not is_collection(more_examples):
        raise PrunusError("more_examples is a list of examples, even if there is only one.")
    return list(more_examples)
