"""``trim_vocabulary``: keep the tokens that some texts need."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from prunus.base.comparing import is_same
from prunus.base.errors import PrunusError
from prunus.base.inputs import Inputs, is_collection
from prunus.base.sampling import spread
from prunus.cuts.session import open_session
from prunus.libraries import transformers_inputs as hf
from prunus.libraries.base import explaining
from prunus.libraries.data.sources import is_pair
from prunus.libraries.given import given_samples
from prunus.libraries.registry import configured_parts, library_of
from prunus.libraries.stock.guard import guard_saving
from prunus.libraries.vocabulary import rows
from prunus.libraries.vocabulary.tokens import trim_tokenizer
from prunus.surgery import Surgery
from prunus.surgery.checks import outputs

MAX_TEXTS = 10_000_000
CHECKED_TEXTS, CHECKED_TOKENS = 8, 32
LINES_IN_A_PASSAGE = 100
CHAT = [{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]


def trim_vocabulary(
    model: Any, tokenizer: Any, texts: Iterable[Any] | str | os.PathLike[str]
) -> Any:
    """Remove the tokens that the texts do not need, in place, and return the new tokenizer.

    Special tokens stay, and so do the characters and bytes that spell any other text. Results on
    the given texts do not change, except that a language model no longer predicts what is gone.
    ``prunus.save`` writes the new tokenizer with the model. If anything fails, nothing changes.

    Args:
        model: A text model of transformers, or a pipeline or sentence-transformers model of one.
        tokenizer: The model's tokenizer, of WordPiece, BPE or Unigram. It is not changed.
        texts: Strings, pairs of them or conversations, or the path of a file or folder of them.
    """
    with open_session(model, None, needs_example=False) as session:
        text_model = _text_model(session.model)
        size = rows.vocabulary_size(text_model)
        given = _read(texts, tokenizer)
        prompts = [prompt for prompt in getattr(model, "prompts", {}).values() if prompt]
        prompted = [prompt + text for prompt in prompts for text in given]
        required = [n for n in rows.token_ids(text_model).values() if n < len(tokenizer)]
        with explaining("Could not trim the tokenizer"):
            trimmed, keep = trim_tokenizer(tokenizer, given + prompted, required)
        if keep[-1] >= size:
            raise PrunusError(f"The tokenizer has ids past the model's {size}. Pass its own.")
        # A config may also name one of the spare rows that no token has.
        keep += sorted(set(rows.token_ids(text_model).values()).difference(keep))
        checked = spread(given, CHECKED_TEXTS)
        checked = [text for text in checked if tokenizer(text, verbose=False).input_ids]
        before = _run(text_model, tokenizer, checked)
        with Surgery(text_model) as surgery:
            surgery.apply(rows.vocabulary_edits(text_model, keep))
        _require_same(_run(text_model, trimmed, checked), before, keep)
        guard_saving(session.model)
    for each in text_model, model:
        library_of(each).use_tokenizer(each, trimmed)
    return trimmed


def _text_model(model: nn.Module) -> nn.Module:
    found = [part for part in configured_parts(model).values() if hf.takes_text(part)]
    if len(found) != 1:
        raise PrunusError(
            f"{type(model).__name__} is no text model of transformers, and does not hold just one."
        )
    return found[0]


def _read(texts: Any, tokenizer: Any) -> list[str]:
    if not is_collection(texts) and not isinstance(texts, str | os.PathLike):
        raise PrunusError(f"texts is a list of strings or a path, not a {type(texts).__name__}.")
    samples = given_samples("text", texts, MAX_TEXTS)
    found: list[str] = []
    has_template = bool(getattr(tokenizer, "chat_template", None))
    items: list[Any] = [*samples.items, CHAT] if has_template else samples.items
    for item in items:
        if isinstance(item, str) or is_pair(item):
            found += [item] if isinstance(item, str) else item
        else:
            with explaining("Could not apply the chat template"):
                found.append(tokenizer.apply_chat_template(item, tokenize=False))
    if samples.running_text:  # tokens may span the ends of lines
        lines = iter(samples.items)
        while passage := list(itertools.islice(lines, LINES_IN_A_PASSAGE)):
            found.append("\n".join(passage))
    return [text for text in dict.fromkeys(found) if text]


def _run(model: Any, tokenizer: Any, texts: list[str]) -> list[Tensor]:
    found = []
    for text in texts:
        length = hf.max_tokens(model, CHECKED_TOKENS)
        batch = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
        ids = batch.input_ids.to(model.device)
        decoder = {"decoder_input_ids": ids} if hf.has_decoder(model) else {}
        with explaining("The model rejects the tokenizer's ids"):
            found.append(outputs(model, Inputs(input_ids=ids, **decoder))[0])
    return found


def _require_same(got: list[Tensor], before: list[Tensor], keep: list[int]) -> None:
    pairs = zip(got, before, strict=True)
    want = [old if old.shape == new.shape else old[..., keep] for new, old in pairs]
    if not is_same(got, want):
        raise PrunusError(
            "With fewer tokens the model gives other results, since its code depends on the ids "
            "themselves. Nothing was changed."
        )
