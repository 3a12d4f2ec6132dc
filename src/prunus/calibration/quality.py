"""What a change cost, by the measure that this kind of model's users know."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.nested import leaves, map_leaves
from prunus.base.ranks import ALONE, Ranks
from prunus.calibration.baseline import Baseline, Seen, run, running
from prunus.calibration.data import Batch, Progress, silent
from prunus.calibration.distances import Logits, compared
from prunus.calibration.tally import Tally, finite, real_tokens

Measure = Literal["top-1 agreement", "perplexity", "rank correlation", "relative error"]

STAGE = "Measuring quality"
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
        self._dense = Tally()
        is_causal = None
        for batch in self._announced():
            seen, ids = _run_noting_tokens(model, batch)
            if is_causal is None:
                is_causal = ids is not None and _is_causal(model, batch, seen, ids)
            if is_causal and ids is not None:  # they are logits, whether named so or not
                self.logits = logits | {next(iter(compared(seen.output)))}
            self._baselines.append(Baseline(seen, self.logits))
            self._tokens.append(ids if is_causal else None)
            _add(self._dense, seen, self._baselines[-1], self._tokens[-1])
        self._dense.merge(ranks)

    def measure(self, model: nn.Module) -> Quality | None:
        """None for a model without floating-point outputs. Every rank must call this."""
        tally = Tally()
        for index, batch in enumerate(self._announced()):
            _add(tally, run(model, batch), self._baselines[index], self._tokens[index])
        tally.merge(self.ranks)
        if not self._dense.sums["samples"]:
            return None
        measure, before, after, agreement, ruined = _verdict(self._dense, tally)
        samples = int(self._dense.sums["samples"])
        distance = finite(tally.sums["distance"] / tally.sums["batches"])
        return Quality(measure, before, after, samples, ruined, agreement, self.held_out, distance)

    def _announced(self) -> Iterator[Batch]:
        for done, batch in enumerate(self.batches):
            self.progress(STAGE, done, len(self.batches))
            yield batch
        if self.batches:
            self.progress(STAGE, len(self.batches), len(self.batches))


def _add(tally: Tally, seen: Seen, baseline: Baseline, ids: Tensor | None) -> None:
    """One batch, for all the measures that its outputs allow."""
    outputs, masks = compared(seen.output), baseline.masks
    tally.sums["batches"] += 1
    tally.sums["distance"] += float(baseline.distance(seen.output))
    for shape in list(baseline.shapes.values())[:1]:
        tally.sums["samples"] += shape[0] if shape else 1
    for key, want in baseline.values.items():
        got = outputs.get(key)
        if got is None or got.shape != baseline.shapes[key]:
            got = torch.zeros(baseline.shapes[key], device="cpu")
        if key in baseline.classes:
            tally.add_answers(got, baseline.answers[key], masks)
        else:
            tally.add_error(got, want, masks)
    if ids is not None:
        tally.add_tokens(next(iter(outputs.values())), ids, masks)
    elif not baseline.classes:
        tally.add_embeddings(seen.output, masks)


def _verdict(dense: Tally, ours: Tally) -> tuple[Measure, float, float, float, bool]:
    """The measure, its value before and after, the agreement, and whether the model is ruined."""
    same, by_chance = ours.top1(), ours.top1_by_chance()
    before, after = dense.perplexity(), ours.perplexity()
    if same is not None and before and after:
        return "perplexity", before, after, same, after > PERPLEXITY_FACTOR * before
    if same is not None and by_chance:
        return "top-1 agreement", 1.0, same, same, same < (1 + by_chance) / 2
    correlation = ours.rank_correlation(dense)
    if correlation is not None:
        return "rank correlation", 1.0, correlation, correlation, correlation < LEAST_CORRELATION
    error = ours.relative_error()
    return "relative error", 0.0, error, max(1 - error, 0.0), error > LARGEST_ERROR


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
    real, before = real_tokens(ids, seen.masks), next(iter(compared(seen.output).values()))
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
