"""How far one model's outputs are from another's. ``masks`` say which positions are real."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.ranks import Ranks
from prunus.base.running import dry_run
from prunus.base.widening import Widening
from prunus.calibration.data import Batch, real_positions
from prunus.tracing.variants import outputs_of

VOTES = 3
ROWS = 256  # of logits at a time, since a vocabulary is wide

Logits = frozenset[object]


def compared(output: Any) -> dict[object, Tensor]:
    """The logits by name if there are any. Otherwise every tensor, less a loss beside them."""
    items = output.items() if isinstance(output, Mapping) else ()
    named = {k: v for k, v in items if str(k).endswith("logits") and isinstance(v, Tensor)}
    floats = [tensor for tensor in outputs_of(output) if tensor.is_floating_point()]
    return {**named} or dict(enumerate([tensor for tensor in floats if tensor.dim()] or floats))


def find_logits(output: Any, by_value: bool = True) -> Logits:
    """The keys of ``compared(output)`` that score classes. Ask once for a model.

    ``by_value`` also admits a plain (batch, classes) tensor in which one class stands out.
    """
    if by_value and isinstance(output, Tensor):
        if not output.is_floating_point() or output.dim() != 2 or output.shape[1] < 5:
            return frozenset()
        confidence = upcast(output).softmax(-1).amax(-1).mean()
        return frozenset([0] if 0.4 < confidence < 0.999 else [])
    # With more dimensions, nothing says which of them holds the classes.
    return frozenset(
        key
        for key, tensor in compared(output).items()
        if isinstance(key, str) and tensor.dim() in (2, 3) and tensor.shape[-1] > 1
    )


def logits_of(model: nn.Module, batches: Sequence[Batch], ranks: Ranks) -> Logits:
    """What most of the first batches show, the same on every rank."""
    votes = []
    for batch in (batch for batch in batches if batch.number < VOTES):
        with dry_run(model, Widening()):
            output = batch.run(model)
        votes.append(find_logits(output))
        if not isinstance(output, Tensor) or output.dim() != 2:  # the values have no say
            break
    votes = [vote for own in ranks.gather(votes) for vote in own]
    return max(votes, key=votes.count, default=frozenset())


def divergence(ours: Tensor, theirs: Tensor, masks: list[Tensor], temperature: float = 1) -> Tensor:
    """Kullback-Leibler, for each sample, token or pixel. An image's classes are its channels."""
    if ours.dim() > 3:
        ours, theirs = (x.movedim(1, -1).flatten(0, -2) for x in (ours, theirs))
    ours, theirs = (real_rows(x, masks) for x in (ours, theirs.to(ours.device)))
    sums = []
    for pair in zip(ours.split(ROWS), theirs.split(ROWS), strict=True):
        # A class that a model rules out has the logit -inf.
        got, want = ((x.float() / temperature).log_softmax(1).clamp(min=-1e4) for x in pair)
        sums.append((want.exp() * (want - got)).sum())
    return torch.stack(sums).sum() * temperature**2 / max(len(theirs), 1)


def relative_error(ours: Tensor, theirs: Tensor, masks: list[Tensor]) -> Tensor:
    """Row by row, so that the few tokens with huge activations do not drown the others."""
    ours, theirs = (real_rows(x, masks).float() for x in (ours, theirs.to(ours.device)))
    if not theirs.numel():
        return ours.sum()
    energy = theirs.square().sum(1)
    return ((ours - theirs).square().sum(1) / (energy + energy.median() + 1e-12) * 2).mean()


def real_rows(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """A row for each sample, or for each token that is not padding."""
    if tensor.dim() != 3:
        return tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)
    real = real_positions(masks, tuple(tensor.shape[:2]))
    rows = tensor.flatten(0, 1)
    return rows if real is None or real.all() else rows[real.to(rows.device)]
