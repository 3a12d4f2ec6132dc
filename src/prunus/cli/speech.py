"""The word error rate of models that transcribe speech."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from prunus.base.errors import PrunusError
from prunus.cli.output import OnProgress
from prunus.libraries.data.batches import LabelledBatch
from prunus.libraries.opening import Opened
from prunus.libraries.transformers_inputs import has_decoder


def transcribes(opened: Opened) -> bool:
    tools = opened.preprocessing
    writes = has_decoder(opened.model) and hasattr(opened.model, "generate")
    is_recogniser = writes or type(opened.model).__name__.endswith("ForCTC")
    return is_recogniser and tools.audio is not None and tools.tokenizer is not None


@torch.no_grad()
def word_error_rates(
    dense: Opened, pruned: Opened, batches: Sequence[LabelledBatch], progress: OnProgress
) -> dict[str, float]:
    """Of each model against the labels, and as ``agreement`` of one against the other."""
    heard: dict[str, list[str]] = {"dense": [], "pruned": []}
    labels: list[Any] = []
    for done, batch in enumerate(batches, 1):
        for side, opened in (("dense", dense), ("pruned", pruned)):
            heard[side] += _transcripts(opened, dense.preprocessing.tokenizer, batch)
        labels += batch.labels or []
        progress("Transcribing", done, len(batches))
    rates = {"agreement": word_error_rate(heard["dense"], heard["pruned"])}
    if len(labels) == len(heard["dense"]) and all(isinstance(label, str) for label in labels):
        rates |= {side: word_error_rate(labels, texts) for side, texts in heard.items()}
    return {key: rate for key, rate in rates.items() if rate is not None}


def _transcripts(opened: Opened, tokenizer: Any, batch: LabelledBatch) -> list[str]:
    model: Any = opened.model
    call: Any = opened.place(batch.call)
    try:
        if not has_decoder(model):
            # A CTC tokenizer needs the blanks, which keep double letters apart.
            return list(tokenizer.batch_decode(call(model).logits.argmax(-1)))
        audio = {key: value for key, value in call.kwargs.items() if not key.startswith("decoder_")}
        tokens = model.generate(*call.args[:1], **audio, do_sample=False, num_beams=1)
        return list(tokenizer.batch_decode(tokens, skip_special_tokens=True))
    except Exception as error:
        raise PrunusError(f"{opened.name} cannot transcribe the data: {error}") from error


def word_error_rate(said: Sequence[str], heard: Sequence[str]) -> float | None:
    """Words replaced, left out or added, for each one said. Case and punctuation do not count."""
    pairs = [(_words(want), _words(got)) for want, got in zip(said, heard, strict=True)]
    total = sum(len(want) for want, _ in pairs)
    return sum(_edits(want, got) for want, got in pairs) / total if total else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)*", text.casefold())


def _edits(want: list[str], got: list[str]) -> int:
    row = list(range(len(got) + 1))
    for count, word in enumerate(want, 1):
        above, row = row, [count]
        for index, other in enumerate(got):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1]
