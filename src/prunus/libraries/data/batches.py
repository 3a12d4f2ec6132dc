"""Turn samples into the batches that a model takes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs, as_calls
from prunus.base.nested import tensors_in
from prunus.base.sampling import spread
from prunus.libraries import transformers_inputs as hf
from prunus.libraries.base import explaining
from prunus.libraries.data.media import read_audio, read_image, standard_images
from prunus.libraries.data.sources import DataSource, Medium, Samples, is_pair, read_samples
from prunus.libraries.factories import call_factory, is_factory
from prunus.libraries.opening import Opened

WINDOWS = 32
PROMPTS = 16
DEFAULT_SAMPLES = {"text": 256, "image": 256, "audio": 64}
CHARACTERS_TO_TOKENIZE = 4_000_000
FACTORY_BATCHES = 256
SAMPLING_BATCH = 32
USE_A_FACTORY = "Pass the model's own batches as the data. With --data, name a file.py:function."


@dataclass
class LabelledBatch:
    call: Call
    labels: list[Any] | None = None
    """One for each sample, as the data spells it."""


def read_data(
    opened: Opened, example: Call, options: DataSource, label_column: str | None = None
) -> list[LabelledBatch]:
    """The batches that ``options.path`` holds, ready for the model."""
    assert options.path is not None
    with explaining(f"Could not prepare {options.path} for {opened.name}"):
        if is_factory(options.path):
            return from_factory(opened, call_factory(options.path), example, options)
        samples = read_samples(media(opened, example), options)
        samples.label(label_column)
        return prepare(opened, example, samples, options)


def media(opened: Opened, example: Call) -> Medium:
    """What the model's data consists of."""
    tools, arguments = opened.preprocessing, getattr(example, "kwargs", {})
    hears_or_sees = tools.audio or tools.images  # its tokenizer is for what it writes
    if hf.takes_text(opened.model) and "pixel_values" in arguments:
        raise PrunusError(f"{opened.name} takes both text and images. {USE_A_FACTORY}")
    if (tools.texts or tools.prompts) and (hf.takes_text(opened.model) or not hears_or_sees):
        return "text"
    if hf.takes_text(opened.model):
        raise PrunusError(f"{opened.name} has no tokenizer beside it. {USE_A_FACTORY}")
    if tools.audio:
        return "audio"
    if tools.images or _image_shape(example):
        return "image"
    raise PrunusError(f"{opened.name} does not say how its data is prepared. {USE_A_FACTORY}")


def prepare(
    opened: Opened, example: Call, samples: Samples, options: DataSource
) -> list[LabelledBatch]:
    medium, tools = media(opened, example), opened.preprocessing
    if medium == "text":
        samples = as_texts(opened, _with_answers(opened, samples, options))
    if medium == "text" and hf.is_causal(opened.model):
        return _windows(opened, samples, options)
    filled = [i for i, item in enumerate(samples.items) if medium != "text" or _length(item)]
    if tools.prompts:
        chosen = spread(filled, options.samples or PROMPTS)
        calls = (tools.prompts([samples.items[index].strip()]) for index in chosen)
        return [LabelledBatch(call) for steps in calls for call in steps]
    chosen = spread(filled, options.samples or DEFAULT_SAMPLES[medium])
    if medium == "text":
        chosen.sort(key=lambda index: _length(samples.items[index]))  # less padding
        read: Any = _stripped
        collate: Any = partial(_tokenized, tools.texts, options.length)
    elif medium == "audio":
        read, collate = partial(read_audio, rate=tools.sampling_rate), tools.audio
    else:
        read, collate = read_image, tools.images or _standard_transform(example)
    labels = _indexed_folders(samples, opened) if samples.folder_labels else samples.labels
    batches = []
    for start in range(0, len(chosen), options.batch_size):
        part = chosen[start : start + options.batch_size]
        items = [read(samples.items[index]) for index in part]
        inputs: Any = opened.place(collate(items))
        if hf.has_decoder(opened.model):
            inputs = hf.with_own_answers(opened.model, inputs)
        batches.append(LabelledBatch(inputs, labels and [labels[index] for index in part]))
    return batches


def _with_answers(opened: Opened, samples: Samples, options: DataSource) -> Samples:
    """A chat model is pruned for what it writes, so bare requests get its own answers."""
    tokenizer = opened.preprocessing.tokenizer
    is_chat_model = hf.is_causal(opened.model) and getattr(tokenizer, "chat_template", None)
    if not is_chat_model or opened.on_meta or not all(map(_is_request, samples.items)):
        return samples
    length = hf.max_tokens(opened.model, options.length) // 2
    requests = spread(samples.items, 2 * (options.samples or WINDOWS))  # two fill a window
    chats = []
    for start in range(0, len(requests), SAMPLING_BATCH):
        part = requests[start : start + SAMPLING_BATCH]
        chats += hf.answered(opened.model, tokenizer, part, length)
    return replace(samples, items=chats, labels=None)


def _is_request(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and item[-1]["role"] == "user"


def as_texts(opened: Opened, samples: Samples) -> Samples:
    """Conversations become texts. So do the halves of pairs, unless the model reads pairs."""
    items = [_as_text(opened, item) for item in samples.items]
    if opened.preprocessing.pairs or not any(map(is_pair, items)):
        return replace(samples, items=items)
    halves = [text for item in items for text in (item if is_pair(item) else [item])]
    return replace(samples, items=halves, labels=None)


def _length(item: Any) -> int:
    return len("".join(item).strip())


def _stripped(item: Any) -> Any:
    return item.strip() if isinstance(item, str) else item


def _tokenized(texts: Any, length: int, items: list[Any]) -> Any:
    return texts(items, length)


def _as_text(opened: Opened, item: Any) -> Any:
    if isinstance(item, str | tuple):
        return item
    if not getattr(opened.preprocessing.tokenizer, "chat_template", None):
        raise PrunusError(
            f"The data holds conversations, and {opened.name} has no chat template. Give it text."
        )
    return opened.preprocessing.tokenizer.apply_chat_template(item, tokenize=False)


def _image_shape(example: Call) -> list[int]:
    values = [*example.args, *example.kwargs.values()] if isinstance(example, Inputs) else []
    if len(values) != 1 or not isinstance(x := values[0], Tensor):
        return []
    return list(x.shape[1:]) if x.dim() == 4 and x.shape[1] in (1, 3) else []


def _standard_transform(example: Call) -> Any:
    channels, height, width = _image_shape(example)
    warnings.warn(
        f"The model has no image transform, so images are cropped to {height}x{width} and "
        + ("scaled to 0..1. " if channels == 1 else "normalised as for ImageNet. ")
        + "For another, pass batches, or --data file.py:function.",
        stacklevel=2,
    )
    return partial(standard_images, channels=channels, height=height, width=width)


def _indexed_folders(samples: Samples, opened: Opened) -> list[Any]:
    """Folders that the model has no names for count in sorted order, as in torchvision."""
    labels = samples.labels or []
    names = sorted(set(labels))
    if all(name.lower() in opened.preprocessing.labels or name.isdecimal() for name in names):
        return labels
    places = {name: FolderClass(index, len(names)) for index, name in enumerate(names)}
    return [places[name] for name in labels]


@dataclass(frozen=True)
class FolderClass:
    """A class index that holds only if the model has as many classes as there are folders."""

    index: int
    folders: int


def _windows(opened: Opened, samples: Samples, options: DataSource) -> list[LabelledBatch]:
    count, length = options.samples or WINDOWS, hf.max_tokens(opened.model, options.length)
    text = ("\n" if samples.running_text else "\n\n").join(samples.items).strip()
    # Of a long text, tokenize only some stretches that are far longer than a window.
    stretch = max(CHARACTERS_TO_TOKENIZE // count, 32 * length)
    parts = spread(range(0, len(text), stretch), count)
    text = "".join(text[start : start + stretch] for start in parts)
    ids = hf.token_windows(opened.preprocessing.tokenizer, text, length)
    if ids.shape[1] < 2:
        raise PrunusError(f"{samples.name} holds a single token. Give more text.")
    return _token_batches(opened, torch.stack(spread(list(ids), count)), options)


def sampled_text(
    opened: Opened, options: DataSource, progress: Callable[[str, int, int], None]
) -> list[LabelledBatch]:
    count, length = options.samples or WINDOWS, hf.max_tokens(opened.model, options.length)
    rounds, parts = math.ceil(count / SAMPLING_BATCH), []
    torch.manual_seed(0)
    for done in range(rounds):
        size = min(SAMPLING_BATCH, count - done * SAMPLING_BATCH)

        def report(tokens: int, before: int = done * length) -> None:
            progress("Writing calibration text", before + tokens, rounds * length)

        with explaining(f"{opened.name} could not write text, so it needs --data"):
            parts.append(hf.sample_tokens(opened.model, size, length, report))
    return _token_batches(opened, torch.cat(parts), options)


def _token_batches(opened: Opened, ids: Tensor, options: DataSource) -> list[LabelledBatch]:
    return [
        LabelledBatch(opened.place(Inputs(input_ids=part)))
        for part in ids.split(options.batch_size)
    ]


def from_factory(
    opened: Opened, made: Any, example: Call, options: DataSource
) -> list[LabelledBatch]:
    """Batches as the user's function made them. An item past the model's arguments is the label."""
    if not isinstance(made, Iterable) or isinstance(made, Tensor | Mapping | str):
        raise PrunusError(f"{options.path} must return batches, such as a list or a DataLoader.")
    # Arguments by position suit an example that names them, too.
    shape = Inputs(*example.args, *example.kwargs) if isinstance(example, Inputs) else example
    batches, samples = [], 0
    for raw in islice(made, options.samples or FACTORY_BATCHES):
        call, labels = next(as_calls([raw], shape)), None
        if isinstance(call, Inputs) and isinstance(raw, tuple | list) and len(raw) > len(call.args):
            labels = (
                raw[-1].tolist() if isinstance(raw[-1], Tensor) and raw[-1].dim() == 1 else None
            )
        batches.append(LabelledBatch(opened.place(call), labels))
        samples += next((len(each) for each in tensors_in(raw) if each.dim()), options.batch_size)
        if options.samples and samples >= options.samples:
            break
    if not batches:
        raise PrunusError(f"{options.path} is empty: it returned no batches.")
    return batches
