"""What a change cost, by the measure that this kind of model's users know."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.nested import leaves, map_leaves
from prunus.base.ranks import ALONE, Ranks
from prunus.calibration.baseline import Baseline, Seen, run, running
from prunus.calibration.data import Batch, Progress, real_positions, silent
from prunus.calibration.distances import Logits, compared, real_rows

Measure = Literal["top-1 agreement", "perplexity", "rank correlation", "relative error"]

STAGE = "Measuring quality"
NARROWEST_EMBEDDING = 32  # for a plain tensor, which has no name to go by
FEWEST_EMBEDDINGS, MOST_EMBEDDINGS = 4, 1024
# Past these, a model is ruined. So is a classifier that is nearer to chance than to the dense one.
PERPLEXITY_FACTOR, LEAST_CORRELATION, LARGEST_ERROR = 2.0, 0.7, 0.5


@dataclass(frozen=True)
class Quality:
    """``before`` is the dense model's figure, and ``after`` the changed one's."""

    measure: Measure
    before: float
    after: float
    samples: int
    ruined: bool
    agreement: float  # at most 1: the same top prediction, the correlation, or 1 less the error
    held_out: bool = True  # False if there was too little data to keep some out of the fit
    distance: float = field(default=0.0, repr=False)  # smooth, to choose between two models

    def is_no_worse_than(self, other: Quality) -> bool:
        """A model can come nearer to the dense one and still predict text less well.

        That only counts while the other model predicts it less well than the dense one does.
        """
        is_perplexed = self.measure == "perplexity" and self.after > other.after > other.before
        return self.distance <= other.distance and not is_perplexed

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "distance"}


class DenseAnswers:
    """The dense model's answers on some batches. Make it before the model changes."""

    def __init__(
        self,
        model: nn.Module,
        batches: list[Batch],
        logits: Logits,
        ranks: Ranks = ALONE,
        progress: Progress = silent,
        held_out: bool = True,
    ) -> None:
        self.batches, self.logits, self.ranks = batches, logits, ranks
        self.progress, self.held_out = progress, held_out
        self._baselines: list[Baseline] = []
        self._tokens: list[Tensor | None] = []
        self._dense = _Tally()
        is_causal = None
        for batch in self._announced():
            seen, ids = _run_noting_tokens(model, batch)
            if is_causal is None:
                is_causal = ids is not None and _is_causal(model, batch, seen, ids)
            if is_causal and ids is not None:  # they are logits, whether named so or not
                self.logits = logits | {next(iter(compared(seen.output)))}
            self._baselines.append(Baseline(seen, self.logits))
            self._tokens.append(ids if is_causal else None)
            self._dense.add(seen, self._baselines[-1], self._tokens[-1])
        self._dense.merge(ranks)

    def measure(self, model: nn.Module) -> Quality | None:
        """None for a model without floating-point outputs. Every rank must call this."""
        tally = _Tally()
        for index, batch in enumerate(self._announced()):
            tally.add(run(model, batch), self._baselines[index], self._tokens[index])
        tally.merge(self.ranks)
        if not self._dense.sums["samples"]:
            return None
        measure, before, after, agreement, ruined = _verdict(self._dense, tally)
        samples = int(self._dense.sums["samples"])
        distance = _finite(tally.sums["distance"] / tally.sums["batches"])
        return Quality(measure, before, after, samples, ruined, agreement, self.held_out, distance)

    def _announced(self) -> Iterator[Batch]:
        for done, batch in enumerate(self.batches):
            self.progress(STAGE, done, len(self.batches))
            yield batch
        if self.batches:
            self.progress(STAGE, len(self.batches), len(self.batches))


class _Tally:
    """Sums over the batches, for all the measures that the outputs allow."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.embeddings: list[Tensor] = []

    def add(self, seen: Seen, baseline: Baseline, ids: Tensor | None) -> None:
        sums, outputs = self.sums, compared(seen.output)
        sums["batches"] += 1
        sums["distance"] += float(baseline.distance(seen.output))
        for shape in list(baseline.shapes.values())[:1]:
            sums["samples"] += shape[0] if shape else 1
        for key, want in baseline.values.items():
            got = outputs.get(key)
            if got is None or got.shape != baseline.shapes[key]:
                got = torch.zeros(baseline.shapes[key], device="cpu")
            got = real_rows(got, baseline.masks)
            if key in baseline.classes:
                sums["same"] += int((got.argmax(1).cpu() == baseline.answers[key]).sum())
                sums["predictions"] += len(got)
                sums["by chance"] += len(got) / got.shape[1]
            else:
                want = real_rows(want, baseline.masks).double().nan_to_num(0, 0, 0)
                error = got.cpu().double().nan_to_num(math.nan, 0, 0) - want
                sums["error"] += float(error.square().sum())
                sums["energy"] += float(want.square().sum())
        if ids is not None:
            self._add_tokens(next(iter(outputs.values())), ids, baseline.masks)
        elif not baseline.classes:
            vectors = embeddings_of(seen.output, baseline.masks)
            self.embeddings += [] if vectors is None else [vectors]

    def _add_tokens(self, scores: Tensor, ids: Tensor, masks: list[Tensor]) -> None:
        real = _real(ids, masks)
        self.sums["tokens"] += int((real[:, 1:] & real[:, :-1]).sum())
        for row, tokens, counts in zip(scores, ids, real, strict=True):
            losses = F.cross_entropy(row[:-1].float(), tokens[1:].to(row.device), reduction="none")
            self.sums["surprise"] += float(losses.cpu()[counts[1:] & counts[:-1]].sum())

    def merge(self, ranks: Ranks) -> None:
        everyones = ranks.gather((dict(self.sums), self.embeddings))
        self.sums, self.embeddings = defaultdict(float), []
        for sums, embeddings in everyones:
            self.embeddings += embeddings
            for key, value in sums.items():
                self.sums[key] += value

    def perplexity(self) -> float:
        return math.exp(min(_finite(self.sums["surprise"] / self.sums["tokens"]), 700))


def _verdict(dense: _Tally, ours: _Tally) -> tuple[Measure, float, float, float, bool]:
    """The measure, its value before and after, the agreement, and whether the model is ruined."""
    sums = ours.sums
    if sums["predictions"]:
        same, by_chance = (sums[key] / sums["predictions"] for key in ("same", "by chance"))
        if not sums["tokens"]:
            return "top-1 agreement", 1.0, same, same, same < (1 + by_chance) / 2
        before, after = dense.perplexity(), ours.perplexity()
        return "perplexity", before, after, same, after > PERPLEXITY_FACTOR * before
    correlation = rank_correlation(dense.embeddings, ours.embeddings)
    if correlation is not None:
        return "rank correlation", 1.0, correlation, correlation, correlation < LEAST_CORRELATION
    error = _finite(math.sqrt(sums["error"] / (sums["energy"] or 1)))
    return "relative error", 0.0, error, max(1 - error, 0.0), error > LARGEST_ERROR


def _finite(loss: float) -> float:
    """JSON has no infinity, and NaN is as bad as it gets."""
    return loss if math.isfinite(loss) else 1e300


def embeddings_of(output: Any, masks: list[Tensor]) -> Tensor | None:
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
        real = _real(states, masks)[..., None]
        return states.float().cpu().masked_fill(~real, 0).sum(1) / real.sum(1).clamp(min=1)
    return named["pooler_output"].flatten(1).float().cpu() if "pooler_output" in named else None


def rank_correlation(dense: list[Tensor], ours: list[Tensor]) -> float | None:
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


def _real(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """For a tensor that starts with (batch, tokens), where it holds no padding."""
    shape = tuple(tensor.shape[:2])
    real = real_positions(masks, shape)
    return (
        torch.ones(shape, dtype=torch.bool, device="cpu")
        if real is None
        else real.view(shape).cpu()
    )


def _token_ids(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    given = leaves((kwargs.get("input_ids"), args, kwargs), Tensor)
    is_text = bool(given) and given[0].dim() == 2 and given[0].dtype in (torch.int32, torch.int64)
    return given[0] if is_text else None


def _run_noting_tokens(model: nn.Module, batch: Batch) -> tuple[Seen, Tensor | None]:
    """Also the model's input, if that is tokens and the first output scores tokens for each."""
    calls: list[Tensor | None] = []
    with running(model, batch) as seen:
        model.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append(_token_ids(args, kwargs)), with_kwargs=True
        )
    ids = calls[0] if len(calls) == 1 else None
    scores = next(iter(compared(seen.output).values()), None)
    if ids is None or scores is None or scores.shape[:-1] != ids.shape:
        return seen, None
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    is_vocabulary = any(len(table.weight) == scores.shape[-1] for table in tables)
    is_scored = is_vocabulary and ids.min() >= 0 and ids.max() < scores.shape[-1]
    return seen, ids.long().cpu() if is_scored else None


def _is_causal(model: nn.Module, batch: Batch, seen: Seen, ids: Tensor) -> bool:
    """Only then is there a perplexity: another last token leaves the earlier scores alone."""
    real, before = _real(ids, seen.masks), next(iter(compared(seen.output).values()))
    row = int(real.sum(1).argmax())
    positions = real[row].nonzero()[:, 0].tolist()
    if len(positions) < 2:
        return False
    earlier, last = positions[-2:]

    def change(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _token_ids(args, kwargs)
        assert given is not None
        changed = given.clone()
        changed[row, last] = (given[row, last] + 1) % before.shape[-1]
        return map_leaves((args, kwargs), Tensor, lambda each: changed if each is given else each)

    try:
        with running(model, batch) as other:
            model.register_forward_pre_hook(change, with_kwargs=True)
    except PrunusError:
        return False
    after = next(iter(compared(other.output).values()))
    moved = [(after[row, at] - before[row, at]).abs().nanmean() for at in (earlier, last)]
    return bool(moved[0] < 1e-4 * moved[1])
