"""Conventions of sequence models: padding masks, and caches that are state rather than output."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.inputs import Call, Inputs
from prunus.base.nested import tensors_in

MASK, USE_CACHE, CACHE = "attention_mask", "use_cache", "past_key_values"
CACHE_KEYWORDS = (CACHE, "cache_params", "cache")  # transformers 5 moved to the last


def outputs_of(result: Any) -> list[Tensor]:
    """The tensors whose shapes must stay."""
    cache = dict.get(result, CACHE) if isinstance(result, dict) else None
    return tensors_in(result, skip=lambda item: item is cache or _is_cache(item))


def _is_cache(item: Any) -> bool:
    return any(cls.__name__.endswith("Cache") for cls in type(item).__mro__)


def variants(model: nn.Module, example: Call) -> list[Call]:
    """A padded call and a step of cached decoding, which read sizes that a plain call does not."""
    if not isinstance(example, Inputs) or len(example.args) > 1:
        return []
    accepted = _keywords(model)
    key = None if example.args else next(iter(example.kwargs), None)
    key = "input_ids" if "input_ids" in example.kwargs else key
    ids = example.args[0] if example.args else example.kwargs.get(key or "")
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_meta or ids.dim() != 2:
        return []
    kwargs = dict(example.kwargs)
    mask = kwargs.get(MASK)
    if MASK in accepted and ids.shape[1] > 1 and (mask is None or _is_all_ones(mask)):
        kwargs[MASK] = torch.ones_like(ids) if mask is None else mask.clone()
        kwargs[MASK][-1, -1] = 0
    keyword = next((word for word in CACHE_KEYWORDS if word in accepted), None)
    given = any(kwargs.get(word) is not None for word in CACHE_KEYWORDS)
    if keyword is None or given or (keyword != CACHE and USE_CACHE not in accepted):
        return [Inputs(*example.args, **kwargs)] if kwargs.get(MASK) is not mask else []
    first = Inputs(*example.args, **{**kwargs, USE_CACHE: True})
    if set(kwargs) - {key, MASK, USE_CACHE, "labels", "token_type_ids"}:
        return [first]

    def decode(model: nn.Module) -> Any:
        result = first(model)
        cache = getattr(result, keyword, None)
        if cache is None:
            return result
        step = {keyword: cache, USE_CACHE: True}
        return result, (model(**{key: ids[:, -1:]}, **step) if key else model(ids[:, -1:], **step))

    return [decode]


def _keywords(model: nn.Module) -> set[str]:
    """Adapter wrappers pass ``**kwargs`` on to the model inside."""
    names = set(inspect.signature(model.forward).parameters)
    if hasattr(model, "get_base_model"):
        names |= set(inspect.signature(model.get_base_model().forward).parameters)  # type: ignore[operator]
    return names


def _is_all_ones(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2 and bool((mask == 1).all())
