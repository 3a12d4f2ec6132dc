"""transformers: example inputs, tokenizers and processors."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from prunus.inputs import Inputs
from prunus.libraries.base import Preprocessing, require
from prunus.libraries.files import Location, read_json

EXAMPLE_TOKENS = 128
LENGTH_LIMITS = ("max_position_embeddings", "max_target_positions")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")


def is_causal(model: Any) -> bool:
    """Whether the model predicts the next token of a text."""
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder and takes_text(model)


def takes_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def has_decoder(model: Any) -> bool:
    return "decoder_input_ids" in _arguments(model)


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
    if model.device.type == "meta":
        inputs |= _ready_made_masks(model, inputs)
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


def _ready_made_masks(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers reads tensor values while it builds a mask, and meta tensors have none."""
    ids, name = inputs.get("decoder_input_ids"), "decoder_attention_mask"
    if ids is None and is_causal(model):
        ids, name = inputs["input_ids"], "attention_mask"
    if ids is None or not model._supports_sdpa or name not in _arguments(model):
        return {}
    return {name: torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).tril()}


def companions(location: Location) -> list[Any]:
    """The tokenizer and the processors that are stored with a model."""
    transformers, found = require("transformers"), []
    if not location.name:
        return []

    def load(auto: str) -> None:
        options = {"subfolder": location.subfolder} if location.subfolder else {}
        found.append(
            getattr(transformers, auto).from_pretrained(
                location.name,
                trust_remote_code=False,
                local_files_only=not location.download,
                **options,
            )
        )

    # Without its files, a tokenizer loads with an empty vocabulary instead of failing.
    if location.has(*TOKENIZER_FILES):
        load("AutoTokenizer")
    if location.has("processor_config.json"):
        load("AutoProcessor")
    elif path := location.file("preprocessor_config.json"):
        load("AutoFeatureExtractor" if "sampling_rate" in read_json(path) else "AutoImageProcessor")
    return found


def preprocessing(model: Any, location: Location) -> Preprocessing:
    transformers, takes = require("transformers"), _arguments(model)
    names = (model.config.id2label or {}).items()
    found = Preprocessing(labels={str(name).lower(): index for index, name in names})

    def call(processor: Any, **options: Any) -> Any:
        def prepare(items: list[Any]) -> Inputs:
            batch = processor(items, return_tensors="pt", **options)
            return Inputs(**{key: value for key, value in batch.items() if key in takes})

        return prepare

    for companion in companions(location):
        audio = getattr(companion, "feature_extractor", companion)
        images = getattr(companion, "image_processor", companion)
        if isinstance(companion, transformers.PreTrainedTokenizerBase):
            found.tokenizer = companion
        elif isinstance(audio, transformers.SequenceFeatureExtractor):
            found.sampling_rate = audio.sampling_rate
            # An extractor with a fixed length pads to it by default.
            padding = {} if hasattr(audio, "n_samples") else {"padding": True}
            found.audio = call(audio, sampling_rate=audio.sampling_rate, **padding)
        elif isinstance(images, transformers.ImageProcessingMixin):
            found.images = call(images, do_convert_rgb=True)
    return found
