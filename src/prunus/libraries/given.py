"""What a user passes to a verb, as the module, the example and the batches that it works on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs, as_call
from prunus.base.running import modes
from prunus.base.support import unwrap
from prunus.libraries.base import Preprocessing, explaining
from prunus.libraries.data import batches
from prunus.libraries.data.sources import (
    DataSource,
    Medium,
    Samples,
    as_item,
    is_pair,
    read_samples,
)
from prunus.libraries.examples import automatic_example
from prunus.libraries.opening import Opened
from prunus.libraries.registry import library_of, network_of

MAX_SAMPLES = 20_000


def understand(
    model: Any, example: Any, data: Any, needs_example: bool = True
) -> tuple[nn.Module, Any, Any]:
    """A module, an example and batches come back as they are."""
    opened = opened_as_given(model)
    first, data = _peek(data)
    is_raw = data is not None and _is_raw(opened, first)
    if isinstance(example, str | os.PathLike) and opened.preprocessing != Preprocessing():
        example = _batches(opened, [example], None)[0]
    if example is None and (needs_example or is_raw):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            example = automatic_example(opened)
        example = example and opened.place(example)
    if is_raw:
        data = _batches(opened, data, example)
        # Only a run of the pipeline shows all that its denoiser is given.
        example = data[0] if example is None or opened.preprocessing.prompts else example
    if example is None and needs_example:
        raise PrunusError(f"{opened.name} does not say what input it takes. Pass an example.")
    return network_of(model), example, data


def opened_as_given(model: Any) -> Opened:
    if isinstance(model, str | os.PathLike):
        raise PrunusError(f"Models are changed in place. Pass prunus.load({os.fspath(model)!r}).")
    network = unwrap(network_of(model))
    holder = model if network_of(model) is not model else network
    return Opened(type(holder).__name__, network, holder=lambda: holder)


def given_samples(medium: Medium, data: Any, most: int = MAX_SAMPLES) -> Samples:
    """From a path as ``--data`` takes it, or from the samples themselves."""
    if isinstance(data, str | os.PathLike):
        return read_samples(medium, DataSource(os.fspath(data), samples=most))
    items: list[Any] = []
    for index, value in enumerate(itertools.islice(data, most)):
        if isinstance(value, os.PathLike):
            items += read_samples(medium, DataSource(os.fspath(value))).items
        elif medium == "image" and _is_image(value):
            items.append(value)
        else:
            items.append(as_item(value, Path(), medium))
        if items[-1] is None:
            raise PrunusError(f"The model takes {medium}, and item {index} of the data is none.")
    if not any(items):
        raise PrunusError(f"The data is empty: it holds no {medium}.")
    return Samples("The data", items)


def _batches(opened: Opened, data: Any, example: Any) -> list[Call]:
    call = Inputs() if example is None else as_call(example)
    with modes(opened.model):
        opened.model.eval()  # a decoder answers, and a pipeline runs
        with explaining(f"Could not prepare the data for {opened.name}"):
            samples = given_samples(batches.media(opened, call), data)
            return [batch.call for batch in batches.prepare(opened, call, samples, DataSource())]


def _peek(data: Any) -> tuple[Any, Any]:
    """The first item if reading it costs nothing, and the data with that item still in it."""
    if isinstance(data, str | os.PathLike):
        return data, data
    if isinstance(data, Iterator):
        head = list(itertools.islice(data, 1))
        return next(iter(head), None), itertools.chain(head, data)
    is_column = hasattr(data, "tolist") and not isinstance(data, Tensor)  # of numpy or pandas
    return next(iter(data), None) if isinstance(data, Sequence) or is_column else None, data


def _is_raw(opened: Opened, item: Any) -> bool:
    if isinstance(item, str | os.PathLike) or _is_image(item):
        return True
    # Another model may take two strings as its arguments.
    is_chat = isinstance(item, list) and bool(item) and as_item(item, Path(), "text") is not None
    return (is_pair(item) or is_chat) and library_of(opened.model).owns(opened.model)


def _is_image(item: Any) -> bool:
    return type(item).__module__.startswith("PIL.")
