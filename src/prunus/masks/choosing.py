"""Masks from scores, under all that a request can ask: pools, bounds, thresholds and links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from prunus.base.errors import PrunusError
from prunus.masks.patterns import block_means, keep_best, lowest, n_of_m, spread
from prunus.masks.requests import Request
from prunus.masks.weights import Weight


def mask_weights(
    requests: Mapping[Weight, Request], scores: Mapping[Weight, Tensor]
) -> dict[Weight, Tensor]:
    masks, means, forms = {}, {}, {}
    for weight, score in scores.items():
        request = requests[weight]
        if request.pattern.kind == "n:m":
            kept = n_of_m(weight.as_matrix(score), *request.pattern.sizes)
            masks[weight] = weight.from_matrix(kept)
            continue
        as_matrix = request.block is None and request.pattern.kind == "block"
        score = weight.as_matrix(score) if as_matrix else score
        block = request.pattern.sizes if as_matrix else request.block or ()
        means[weight], forms[weight] = block_means(score, block), (as_matrix, block, score.shape)
    for weight, kept in choose(requests, means).items():
        as_matrix, block, shape = forms[weight]
        mask = spread(kept, block, shape)
        masks[weight] = weight.from_matrix(mask) if as_matrix else mask
    return masks


Key = TypeVar("Key", bound=Hashable)


def choose(requests: Mapping[Key, Request], scores: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Which of each tensor's scores stay."""
    pools: dict[Hashable, dict[Key, Tensor]] = defaultdict(dict)
    for key, score in comparable(requests, scores).items():
        pool = requests[key].pool
        pools[(key,) if pool is None else pool][key] = _bounded(score, requests[key])
    result: dict[Key, Tensor] = {}
    for members in pools.values():
        (first, score), *_ = members.items()
        sparsity, threshold = requests[first].sparsity, requests[first].threshold
        if threshold is not None:
            sparsity = float((score < threshold).sum()) / score.numel()
        elif any(requests[key].sparsity != sparsity for key in members):
            raise PrunusError(f"The global group {requests[first].pool!r} has several ratios.")
        elif requests[first].pool is not None:
            _require_reachable(requests, members, sparsity)
        else:
            sparsity = min(max(sparsity, requests[first].least), requests[first].most)
        result.update(zip(members, keep_best(list(members.values()), sparsity), strict=True))
    return result


def comparable(requests: Mapping[Key, Request], scores: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Scores whose plain ranking gives linked tensors the same mask, and runs the same count."""
    linked: dict[Hashable, list[Key]] = defaultdict(list)
    for key in (key for key in scores if requests[key].together is not None):
        linked[requests[key].together].append(key)
    result = dict(scores)
    for name, keys in linked.items():
        if len({(scores[key].shape, requests[key].sparsity) for key in keys}) > 1:
            raise PrunusError(
                f"The dependency group {name!r} joins targets of different sizes or ratios, which "
                "cannot lose the same positions."
            )
        total = torch.stack([scores[key].cpu() for key in keys]).mean(0)
        result.update({key: total.to(scores[key].device) for key in keys})
    for key, score in result.items():
        run = requests[key].run
        if run:
            if score.numel() % run:
                raise PrunusError(
                    f"An internal_metric_block of {run} does not divide {score.numel()} positions."
                )
            result[key] = score.reshape(-1, run).argsort().argsort().view(score.shape).float()
    return result


def _bounded(score: Tensor, request: Request) -> Tensor:
    if (request.least, request.most) == (0, 1):
        return score
    going = lowest(score, round(request.least * score.numel()))
    staying = ~lowest(score, int(request.most * score.numel()))
    return score.masked_fill(going, -torch.inf).masked_fill(staying, torch.inf)


def _require_reachable(
    requests: Mapping[Key, Request], members: Mapping[Key, Tensor], sparsity: float
) -> None:
    total = sum(score.numel() for score in members.values())
    least = sum(int(score.isneginf().sum()) for score in members.values())
    most = total - sum(int(score.isposinf().sum()) for score in members.values())
    if not least <= round(sparsity * total) <= most:
        raise PrunusError(
            f"A total sparsity of {sparsity} cannot be reached: the bounds for each layer allow "
            f"from {least / total:.3g} to {most / total:.3g}."
        )
