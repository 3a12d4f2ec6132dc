"""Sums over batches, from which each measure of quality follows. Padding does not count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prunus.base.ranks import Ranks
from prunus.calibration.data import real_positions
from prunus.calibration.distances import ROWS, real_rows

NARROWEST_EMBEDDING = 32  # for a plain tensor, which has no name to go by
FEWEST_EMBEDDINGS, MOST_EMBEDDINGS = 4, 1024


class Tally:
    """Of one model. A measure is None if nothing was added for it."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.embeddings: list[Tensor] = []

    def add_answers(self, scores: Tensor, answers: Tensor, masks: list[Tensor]) -> None:
        """``answers`` has the dense model's class for each real row."""
        rows = real_rows(scores, masks)
        self.sums["same"] += int((rows.argmax(1).cpu() == answers.cpu()).sum())
        self.sums["predictions"] += len(rows)
        self.sums["by chance"] += len(rows) / rows.shape[1]

    def add_error(self, ours: Tensor, dense: Tensor, masks: list[Tensor]) -> None:
        folded = (each.flatten(2) if each.dim() > 3 else each for each in (ours, dense))
        pieces = (real_rows(each, masks).split(ROWS) for each in folded)
        for got, want in zip(*pieces, strict=True):
            got, want = got.cpu().double(), want.cpu().double()
            got = got.masked_fill(got.isinf() & want.isinf(), 0)  # as a class that is ruled out
            want = want.nan_to_num(0, 0, 0)
            error = got - want
            self.sums["error"] += float(error.square().sum())
            self.sums["energy"] += float(want.square().sum())

    def add_tokens(self, scores: Tensor, ids: Tensor, masks: list[Tensor]) -> None:
        real = real_tokens(ids, masks)
        self.sums["tokens"] += int((real[:, 1:] & real[:, :-1]).sum())
        for row, tokens, counts in zip(scores, ids, real, strict=True):
            following = tokens[1:].to(row.device, torch.int64)
            losses = F.cross_entropy(row[:-1].float(), following, reduction="none")
            self.sums["surprise"] += float(losses.cpu()[counts[1:] & counts[:-1]].sum())

    def add_embeddings(self, output: Any, masks: list[Tensor]) -> None:
        vectors = _embeddings_of(output, masks)
        self.embeddings += [] if vectors is None else [vectors]

    def merge(self, ranks: Ranks) -> None:
        everyones = ranks.gather((dict(self.sums), self.embeddings))
        self.sums, self.embeddings = defaultdict(float), []
        for sums, embeddings in everyones:
            self.embeddings += embeddings
            for key, value in sums.items():
                self.sums[key] += value

    def top1(self) -> float | None:
        return self._share("same", "predictions")

    def top1_by_chance(self) -> float | None:
        return self._share("by chance", "predictions")

    def perplexity(self) -> float | None:
        loss = self._share("surprise", "tokens")
        return None if loss is None else math.exp(min(finite(loss), 700))

    def relative_error(self) -> float:
        return finite(math.sqrt(self.sums["error"] / (self.sums["energy"] or 1)))

    def rank_correlation(self, dense: Tally) -> float | None:
        return _rank_correlation(dense.embeddings, self.embeddings)

    def _share(self, part: str, whole: str) -> float | None:
        return self.sums[part] / self.sums[whole] if self.sums[whole] else None


def finite(loss: float) -> float:
    """JSON has no infinity, and NaN is as bad as it gets."""
    return loss if math.isfinite(loss) else 1e300


def _embeddings_of(output: Any, masks: list[Tensor]) -> Tensor | None:
    """A vector for each sample, if the output is one that people compare samples by."""
    if isinstance(output, Tensor):
        is_wide = output.dim() == 2 and output.shape[1] >= NARROWEST_EMBEDDING
        return output.float().cpu() if is_wide and output.is_floating_point() else None
    items = output.items() if isinstance(output, Mapping) else ()
    named = {str(key): value for key, value in items if isinstance(value, Tensor)}
    for key, tensor in named.items():
        if tensor.dim() == 2 and key.endswith(("embedding", "embeddings", "embeds")):
            return tensor.float().cpu()
    states = named.get("last_hidden_state")
    if states is not None and states.dim() == 3:
        real = real_tokens(states, masks)[..., None]
        return states.float().cpu().masked_fill(~real, 0).sum(1) / real.sum(1).clamp(min=1)
    return named["pooler_output"].flatten(1).float().cpu() if "pooler_output" in named else None


def _rank_correlation(dense: list[Tensor], ours: list[Tensor]) -> float | None:
    """Spearman's, between the two models' cosine similarities of all pairs of samples."""
    if [each.shape for each in dense] != [each.shape for each in ours]:
        return None
    if sum(map(len, dense)) < FEWEST_EMBEDDINGS or len({each.shape[1] for each in dense}) > 1:
        return None
    theirs, mine = _similarity_ranks(dense), _similarity_ranks(ours)
    if not theirs.std() > 0:
        return None
    return float(torch.corrcoef(torch.stack([theirs, mine]))[0, 1].nan_to_num(0))


def _similarity_ranks(embeddings: list[Tensor]) -> Tensor:
    """Ties share their mean rank."""
    vectors = F.normalize(torch.cat(embeddings)[:MOST_EMBEDDINGS].double().nan_to_num(0, 0, 0))
    rows, columns = torch.triu_indices(len(vectors), len(vectors), 1, device="cpu")
    similarities = (vectors @ vectors.T)[rows, columns].round(decimals=12)
    _, places, counts = similarities.unique(return_inverse=True, return_counts=True)
    ranks: Tensor = counts.cumsum(0) - counts.double() / 2
    return ranks[places]


def real_tokens(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """For a tensor that starts with (batch, tokens), where it holds no padding."""
    shape = tuple(tensor.shape[:2])
    real = real_positions(masks, shape)
    return (
        torch.ones(shape, dtype=torch.bool, device="cpu")
        if real is None
        else real.view(shape).cpu()
    )
