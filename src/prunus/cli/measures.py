"""What ``prunus compare`` measures: latency, memory, agreement and quality."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.memory import LiveBytes
from prunus.base.nested import tensors_in
from prunus.base.quantized import stored_bytes
from prunus.base.timing import Timing
from prunus.calibration.distances import find_logits, real_rows
from prunus.calibration.tally import Tally
from prunus.cli import output
from prunus.libraries.data.batches import FolderClass, LabelledBatch
from prunus.libraries.opening import Opened
from prunus.libraries.transformers_inputs import is_causal

UNLABELLED = ("", "none", "nan", "-1")
WHOLE_NUMBER = re.compile(r"(\d{1,9})([.,]0*)?(e\+?0+)?")  # as spreadsheets write it too


@torch.no_grad()
def peak_activation_bytes(model: nn.Module, example: Call) -> int:
    """The most bytes that one call holds at once in tensors, besides the model's own."""
    counter = LiveBytes()
    with counter:
        example(model)
    return counter.peak


def latency(timing: Timing) -> dict[str, float]:
    return {"latency_ms": 1e3 * timing.median, "latency_spread_ms": 1e3 * timing.spread}


def weight_bytes(model: nn.Module) -> int:
    return sum(map(stored_bytes, (*model.parameters(), *model.buffers())))


@torch.no_grad()
def quality(
    dense: Opened, pruned: Opened, batches: Sequence[LabelledBatch], progress: output.OnProgress
) -> dict[str, dict[str, float]]:
    """Figures under ``dense``, ``pruned`` and ``agreement``, as far as the data allows them."""
    theirs, ours = Tally(), Tally()
    classes: list[Tensor] = []
    for done, batch in enumerate(batches, 1):
        results = [_result(opened, batch.call) for opened in (dense, pruned)]
        want, are_scores = _main_output(dense, results[0])
        got, _ = _main_output(pruned, results[1])
        if want.shape != got.shape:
            raise PrunusError(
                f"The outputs have different shapes, {list(want.shape)} and {list(got.shape)}. "
                "Compare a model with one that was pruned from it."
            )
        arguments = getattr(batch.call, "kwargs", {})
        mask = arguments.get("decoder_attention_mask", arguments.get("attention_mask"))
        masks = [] if mask is None else [mask != 0]
        if done == 1:
            may_embed = not find_logits(results[0])
        for tally, result, scores in zip((theirs, ours), results, (want, got), strict=True):
            if is_causal(dense.model) and "input_ids" in arguments:
                tally.add_tokens(scores, arguments["input_ids"], masks)
            if may_embed:
                tally.add_embeddings(result, masks)
        if want.dim() == 2 and batch.labels:
            classes.append(torch.stack([want.argmax(1), got.argmax(1)]).cpu())
        if want.dim() == 3:
            got, want = real_rows(got, masks), real_rows(want, masks)
        ours.add_error(got, want, masks)
        if are_scores and want.dim() == 2 and want.shape[-1] > 1:
            ours.add_answers(got, want.argmax(1), masks)
        progress("Scoring", done, len(batches))
    labels = _class_indices(dense, batches, want.shape[-1]) if classes else None
    accuracies: list[float | None] = [None, None]
    if labels is not None:
        hits = (torch.cat(classes, 1) == labels).sum(1)
        accuracies = (hits.double() / (labels >= 0).sum()).tolist()
    return {
        "dense": _known(perplexity=theirs.perplexity(), accuracy=accuracies[0]),
        "pruned": _known(perplexity=ours.perplexity(), accuracy=accuracies[1]),
        "agreement": _known(
            relative_error=ours.relative_error() if ours.sums["energy"] else None,
            top1=ours.top1(),
            rank_correlation=ours.rank_correlation(theirs),
        ),
    }


def _known(**figures: float | None) -> dict[str, float]:
    return {name: figure for name, figure in figures.items() if figure is not None}


def _result(opened: Opened, call: Call) -> Any:
    torch.manual_seed(0)
    try:
        return opened.place(call)(opened.model)
    except Exception as error:
        raise PrunusError(f"{opened.name} rejects the data: {error}") from error


def _main_output(opened: Opened, result: Any) -> tuple[Tensor, bool]:
    """The logits, else the first floating-point output; and whether it scores classes."""
    if isinstance(result, Mapping) and isinstance(result.get("logits"), Tensor):
        return result["logits"].float(), True
    floats = [x for x in tensors_in(result) if x.is_floating_point()]
    if not floats:
        raise PrunusError(f"{opened.name} returns no floating-point tensor to compare.")
    return floats[0].float(), isinstance(result, Tensor) and result.dim() == 2


def _class_indices(opened: Opened, batches: Sequence[LabelledBatch], count: int) -> Tensor | None:
    """Each sample's class, or -1 where it has no label."""
    indices = []
    for label in (label for batch in batches for label in batch.labels or ()):
        text = str(label).strip().lower()
        index = opened.preprocessing.labels.get(text, -1)
        if isinstance(label, FolderClass):
            index, text = (label.index if label.folders == count else -1), "a folder's name"
        elif index < 0 and (number := WHOLE_NUMBER.fullmatch(text)):
            index = int(number[1])
        if not 0 <= index < count and text not in UNLABELLED:
            output.note(
                f"No accuracy: a label ({text or 'empty'}) is neither one of the model's class "
                f"names nor an index below {count}."
            )
            return None
        indices.append(index)
    return torch.tensor(indices) if max(indices) >= 0 else None
