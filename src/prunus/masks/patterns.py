"""From scores to masks: which weights may go together, and how many go."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from prunus.base.errors import PrunusError
from prunus.coupling.selection import check_ratio
from prunus.masks.weights import Weight


@dataclass(frozen=True)
class Pattern:
    """``n:m`` keeps ``sizes[0]`` of each ``sizes[1]`` inputs. A block is outputs x inputs."""

    kind: Literal["unstructured", "n:m", "block", "channel"]
    sizes: tuple[int, int] = (1, 1)

    @staticmethod
    def parse(text: object) -> Pattern:
        word = re.sub(r"\s", "", text).lower() if isinstance(text, str) else ""
        if word == "unstructured":
            return Pattern("unstructured")
        if word in ("channel", "channels"):
            return Pattern("channel")
        match = re.fullmatch(r"([1-9]\d{0,5})([:x])([1-9]\d{0,5})", word)
        if match:
            sizes = int(match[1]), int(match[3])
            if match[2] == "x" or sizes[0] < sizes[1]:
                return Pattern("block" if match[2] == "x" else "n:m", sizes)
        raise PrunusError(
            f"{text!r} is no pattern. Use 'unstructured', 'N:M' with N below M (such as '2:4'), "
            "a block of outputs x inputs (such as '4x4'), or 'channel'."
        )

    def sparsity(self, given: object) -> float:
        """The share to remove. N:M implies it."""
        if self.kind != "n:m":
            return check_ratio(given, "sparsity")
        implied = 1 - self.sizes[0] / self.sizes[1]
        if given is not None and abs(check_ratio(given, "sparsity") - implied) > 0.005:
            raise PrunusError(
                f"The pattern {self} has a sparsity of {implied:.3g}, not {given}. "
                "Leave sparsity out, or choose another pattern."
            )
        return implied

    def fits(self, weight: Weight) -> bool:
        return self.kind != "n:m" or weight.channels % self.sizes[1] == 0

    def __str__(self) -> str:
        sign = {"n:m": ":", "block": "x"}.get(self.kind)
        return sign.join(map(str, self.sizes)) if sign else self.kind


def keep_best(scores: list[Tensor], sparsity: float) -> list[Tensor]:
    """One ranking over all the scores. The best of each tensor stays, so no layer is emptied."""
    flat = torch.cat([score.flatten().to(scores[0].device, torch.float32) for score in scores])
    sizes = [score.numel() for score in scores]
    for part in flat.split(sizes):
        part[part.argmax()] = torch.inf
    keep = ~lowest(flat, min(round(sparsity * len(flat)), len(flat) - len(scores)))
    parts = zip(keep.split(sizes), scores, strict=True)
    return [part.view(score.shape).to(score.device) for part, score in parts]


def lowest(scores: Tensor, count: int) -> Tensor:
    """True at exactly ``count`` of the lowest scores. Of equal ones, the earlier go first."""
    flat = scores.flatten()
    if count < 1:
        return torch.zeros_like(scores, dtype=torch.bool)
    threshold = flat.kthvalue(count).values
    found = flat < threshold
    found[(flat == threshold).nonzero().flatten()[: count - int(found.sum())]] = True
    return found.view(scores.shape)


def n_of_m(scores: Tensor, kept: int, run: int) -> Tensor:
    runs = scores.reshape(-1, run)
    keep = torch.zeros_like(runs, dtype=torch.bool)
    return keep.scatter_(1, runs.topk(kept, dim=1).indices, True).view(scores.shape)


def block_means(scores: Tensor, block: tuple[int, ...]) -> Tensor:
    """The mean score of each block. Those at the far edges may be smaller."""
    for dim, length in enumerate(block):
        if length > 1:
            rows = scores.movedim(dim, -1).float()
            flat = rows.reshape(1, -1, rows.shape[-1])
            means = functional.avg_pool1d(flat, min(length, rows.shape[-1]), ceil_mode=True)
            scores = means.view(*rows.shape[:-1], -1).movedim(-1, dim)
    return scores


def spread(mask: Tensor, block: tuple[int, ...], shape: torch.Size) -> Tensor:
    """From one entry for each block to one for each weight."""
    for dim, length in enumerate(block):
        if length > 1:
            mask = mask.repeat_interleave(min(length, shape[dim]), dim).narrow(dim, 0, shape[dim])
    return mask
