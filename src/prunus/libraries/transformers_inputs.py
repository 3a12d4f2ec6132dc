"""transformers: example inputs, and raw data as a model's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.inputs import Inputs
from prunus.libraries.base import Preprocessing

EXAMPLE_TOKENS = 128
ANSWER_TOKENS = 64
PAIR_TASKS = ("Classification", "QuestionAnswering", "NextSentencePrediction", "PreTraining")
LENGTH_LIMITS = ("max_position_embeddings", "max_target_positions")


def is_causal(model: Any) -> bool:
    """Whether the model predicts the next token of a text."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder and takes_text(model)


def takes_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def has_decoder(model: Any) -> bool:
    """Whether it needs inputs. A classifier makes its decoder's from the encoder's."""
    if "decoder_input_ids" not in _arguments(model):
        return False
    return not type(model).__name__.endswith(PAIR_TASKS) or model.can_generate()


def max_tokens(model: Any, wanted: int) -> int:
    config = model.config.get_text_config()
    limits = (getattr(config, name, None) for name in LENGTH_LIMITS)
    # Some models spend two positions on an offset.
    return min([wanted, *(limit - 2 for limit in limits if isinstance(limit, int) and limit > 2)])


def example(model: Any) -> Inputs | None:
    config, takes, main = model.config, _arguments(model), model.main_input_name
    inputs: dict[str, Tensor] = {}
    if main == "input_ids":
        inputs["input_ids"] = _tokens(model, EXAMPLE_TOKENS)
    elif main == "input_values":
        inputs[main] = torch.randn(1, 16_000)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        if not hasattr(config, "num_mel_bins"):
            return None
        inputs[main] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        return None
    if main == "pixel_values" or ("pixel_values" in takes and not is_causal(model)):
        inputs["pixel_values"] = _pixels(config)
    if has_decoder(model):
        inputs["decoder_input_ids"] = _tokens(model, EXAMPLE_TOKENS // 4)
    return Inputs(**inputs)


def _arguments(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _tokens(model: Any, length: int) -> Tensor:
    size = model.config.get_text_config().vocab_size
    ids = torch.randint(min(3, size - 1), max(size // 2, min(4, size)), (1, length))
    ids = ids[:, : max_tokens(model, length)]
    # Some heads read the state at the end-of-text token.
    end = getattr(model.config.get_text_config(), "eos_token_id", None)
    if isinstance(end, int) and 0 <= end < size and not is_causal(model):
        ids[:, -1] = end
    return ids


def _pixels(config: Any) -> Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None) or 224
    frames = [vision.num_frames] if getattr(vision, "num_frames", None) else []
    sides = [size, size] if isinstance(size, int) else size
    return torch.randn(1, *frames, getattr(vision, "num_channels", 3), *sides)


def tokenize(model: Any, tokenizer: Any, texts: list[Any], length: int) -> Inputs:
    length = max_tokens(model, length)
    if tokenizer.pad_token is None:
        known = getattr(model.config, "pad_token_id", None)
        tokenizer.pad_token_id = tokenizer.eos_token_id if known is None else known
    batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return Inputs(**{key: value for key, value in batch.items() if key in _arguments(model)})


def token_windows(tokenizer: Any, text: str, length: int) -> Tensor:
    """The text in consecutive windows. Each starts as the tokenizer starts a text."""
    ids = tokenizer(text, verbose=False).input_ids
    start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
    body = torch.tensor(ids[len(start) :], dtype=torch.long)
    step = max(min(length - len(start), len(body)), 1)
    windows = body[: len(body) // step * step].view(-1, step)
    return torch.cat([torch.tensor(start, dtype=torch.long).expand(len(windows), -1), windows], 1)


@torch.no_grad()
def sample_tokens(model: Any, count: int, length: int, progress: Callable[[int], None]) -> Tensor:
    """Texts drawn from the model's own distribution, running on through end-of-text tokens."""
    config = model.config.get_text_config()
    marks = (getattr(config, f"{mark}_token_id", None) for mark in ("bos", "eos"))
    start = next((x for x in marks if isinstance(x, int) and 0 <= x < config.vocab_size), 0)
    ids = torch.full((count, 1), start, device=model.device)

    def watch(so_far: Tensor, scores: Tensor) -> Tensor:
        progress(so_far.shape[1] + 1)
        if scores.isnan().any():
            raise PrunusError("The model's output holds NaN. Check its weights and --dtype.")
        return scores

    neutral = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
    return torch.as_tensor(
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length - 1,
            do_sample=True,
            num_beams=1,
            eos_token_id=None,
            use_cache=True,
            return_dict_in_generate=False,
            logits_processor=require("transformers").LogitsProcessorList([watch]),
            **neutral,
        )
    )


@torch.no_grad()
def answered(model: Any, tokenizer: Any, chats: list[Any], length: int) -> list[Any]:
    """Each conversation with one more turn, which the model writes in at most ``length`` tokens."""
    options = {"add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(chat, **options) for chat in chats]
    rows = [torch.tensor(ids[length - max_tokens(model, 4 * length) :]) for ids in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
    with torch.random.fork_rng(devices=[] if model.device.type == "cpu" else None):
        torch.manual_seed(0)
        written = model.generate(
            ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=length,
            do_sample=True,  # greedy answers repeat themselves
            num_beams=1,
            use_cache=True,
            return_dict_in_generate=False,
        )
    answers = tokenizer.batch_decode(written[:, ids.shape[1] :], skip_special_tokens=True)
    turns = [{"role": "assistant", "content": answer} for answer in answers]
    return [[*chat, turn] for chat, turn in zip(chats, turns, strict=True)]


@torch.no_grad()
def with_own_answers(model: Any, inputs: Inputs) -> Inputs:
    """Add what the model answers as its decoder's input."""
    if not model.can_generate():
        if "input_ids" not in inputs.kwargs:
            raise PrunusError("This decoder needs inputs of its own. Pass --data file.py:function.")
        return Inputs(**inputs.kwargs, decoder_input_ids=inputs.kwargs["input_ids"])
    length = max_tokens(model, 2 * ANSWER_TOKENS) // 2  # leave room for a forced prompt
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    ids = model.generate(**inputs.kwargs, max_new_tokens=length, **options)["sequences"]
    answers = {"decoder_input_ids": ids}
    padding = model.generation_config.pad_token_id
    if padding is not None and "decoder_attention_mask" in _arguments(model):
        # An answer may also start with the padding token.
        answers["decoder_attention_mask"] = (ids != padding).long()
        answers["decoder_attention_mask"][:, 0] = 1
    return Inputs(**inputs.kwargs, **answers)


def preprocessing(model: Any, companions: list[Any]) -> Preprocessing:
    transformers, takes = require("transformers"), _arguments(model)
    names = (model.config.id2label or {}).items()
    found = Preprocessing(labels={str(name).lower(): index for index, name in names})

    def call(processor: Any, **options: Any) -> Any:
        def prepare(items: list[Any]) -> Inputs:
            batch = processor(items, return_tensors="pt", **options)
            return Inputs(**{key: value for key, value in batch.items() if key in takes})

        return prepare

    for companion in companions:
        audio = getattr(companion, "feature_extractor", companion)
        images = getattr(companion, "image_processor", companion)
        if isinstance(companion, transformers.PreTrainedTokenizerBase):
            found.tokenizer = companion
            found.texts = partial(tokenize, model, companion)
            found.pairs = type(model).__name__.endswith(PAIR_TASKS)
        elif isinstance(audio, transformers.SequenceFeatureExtractor):
            found.sampling_rate = audio.sampling_rate
            # An extractor with a fixed length pads to it by default.
            padding = {} if hasattr(audio, "n_samples") else {"padding": True}
            found.audio = call(audio, sampling_rate=audio.sampling_rate, **padding)
        elif isinstance(images, transformers.ImageProcessingMixin):
            found.images = call(images, do_convert_rgb=True)
    return found
