"""The batches that calibration runs, and which of their positions are padding."""

from __future__ import annotations

import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs, as_call, as_calls, is_collection, on_device
from prunus.base.nested import is_function, map_tensors, tensors_in
from prunus.base.running import dry_run

MAX_BATCHES, MAX_LOADED_BYTES = 512, 2 << 30

Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The progress callback that shows nothing."""


@dataclass(frozen=True)
class Batch:
    call: Call
    raw: Any  # as the user gave it, labels included
    number: int

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in tensors_in(self.raw))

    def holding(self, raw: Any, example: Call) -> Batch:
        """With other contents. A piece of good data may be blank, so nothing is checked."""
        (call,) = as_calls([raw], example)
        return Batch(_placed(call, example), raw, self.number)

    def run(self, model: nn.Module) -> Any:
        try:
            return self.call(model)
        except Exception as error:
            raise self.rejected(error) from error

    def rejected(self, error: BaseException) -> PrunusError:
        if isinstance(error, PrunusError):
            return error
        return PrunusError(
            f"The model rejects batch {self.number} of the data: {type(error).__name__}: {error}\n"
            "Each batch must have the form of the example."
        )


def require_batches(data: object) -> None:
    if not is_collection(data):
        raise PrunusError(
            f"data is a list or a loader of batches, not a {type(data).__name__}. "
            "For a single batch, pass data=[batch]."
        )


def read_batches(
    data: Iterable[Any], example: Call | None, model: nn.Module | None = None
) -> list[Batch]:
    """Only the first batches, so that a whole training set or an endless stream works too.

    Without an example, they go to the device of ``model``.
    """
    require_batches(data)
    raw, loaded = [], 0
    for item in itertools.islice(data, MAX_BATCHES):
        raw.append(item if isinstance(data, list | tuple) else _copied(item))
        loaded += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(item))
        if loaded > MAX_LOADED_BYTES and not isinstance(data, Sequence):
            break
    pairs = enumerate(zip(as_calls(raw, example), raw, strict=True))
    like = example
    if example is None and model is not None and raw:
        like = beside(model, as_call(raw[0]))
    batches = [Batch(_placed(call, like), item, number) for number, (call, item) in pairs]
    if all(_is_empty(batch.call) for batch in batches):
        raise PrunusError("The data is empty. Pass at least one batch, or leave data out.")
    batches = [batch for batch in batches if not _is_empty(batch.call)]
    if _is_blank([_tensors(as_given) for as_given in as_calls(raw, example)]):
        raise PrunusError(
            "The data is blank: each input holds one value, the same in every batch. Check how it "
            "was read, or leave data out."
        )
    return batches


def _copied(item: Any) -> Any:
    """An iterator may refill the same buffer, or the same dict, for its next batch."""
    if isinstance(item, Inputs):
        return item.map(torch.clone)
    return item if is_function(item) else map_tensors(item, lambda each: each.detach().clone())


def _is_blank(batches: list[list[Tensor]]) -> bool:
    values: dict[int, set[float]] = defaultdict(set)
    for tensors in batches:
        if not tensors:  # a function of the model, whose inputs are out of sight
            return False
        for place, tensor in enumerate(tensors):
            if tensor.is_meta or tensor.is_complex() or tensor.layout != torch.strided:
                return False
            values[place].update(tensor.unique()[:2].tolist())
            if len(values[place]) > 1:
                return False
    return True


def _tensors(call: Call | None) -> list[Tensor]:
    return tensors_in((call.args, call.kwargs)) if isinstance(call, Inputs) else []


def _is_empty(call: Call) -> bool:
    return bool(tensors := _tensors(call)) and not tensors[0].numel()


def _placed(call: Call, example: Call | None) -> Call:
    """A loader's batches are on the CPU. Each moves to the example's devices as it runs."""
    own, devices = ([tensor.device for tensor in _tensors(each)] for each in (call, example))
    if len(set(devices)) == 1:
        devices = devices[:1] * len(own)
    if len(devices) != len(own) or devices == own:
        return call

    def placed(model: nn.Module) -> Any:
        assert isinstance(call, Inputs)
        wanted = dict(zip(map(id, _tensors(call)), devices, strict=True))
        return call.map(lambda tensor: tensor.to(wanted.get(id(tensor))))(model)

    return placed


def beside(model: nn.Module, example: Call) -> Call:
    """An example on one other device moves to the model's, unless the model takes it there."""
    device = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
    own = {tensor.device for tensor in _tensors(example)}
    if len(own) != 1 or device in own or torch.device("meta") in (device, *own):
        return example
    with suppress(RuntimeError), dry_run(model):
        example(model)
        return example
    return on_device(example, device)


@contextmanager
def reporting_padding(model: nn.Module, report: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Tell ``report`` the masks of real positions that each call of the model is given."""
    names = list(inspect.signature(model.forward).parameters)

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if args and isinstance(args[0], dict):  # all the features in one argument
            given |= {str(name): value for name, value in args[0].items()}
        masks = {k: v for k, v in given.items() if isinstance(v, Tensor) and v.dim() == 2}
        report(
            [mask != 0 for name, mask in masks.items() if name.endswith("attention_mask")]
            + [mask == 0 for name, mask in masks.items() if name.endswith("key_padding_mask")]
        )

    with model.register_forward_pre_hook(enter, with_kwargs=True):
        yield


def real_positions(masks: list[Tensor], shape: tuple[int, ...]) -> Tensor | None:
    """Which of an activation's positions are not padding, flattened. None if no mask fits."""
    fitting = [m for m in masks if shape in (m.shape, (math.prod(m.shape),))]
    fitting = fitting or [m.T for m in masks if shape == m.shape[::-1]]
    if not fitting:
        return None
    real = fitting[0].flatten()
    for other in fitting[1:]:  # an encoder and a decoder of one length cannot be told apart
        real = real & other.flatten()
    return real
