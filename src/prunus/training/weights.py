"""Gradual masks for single weights: unstructured, N:M or in blocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunus.calibration.statistics import wide
from prunus.errors import PrunusError
from prunus.masks.patterns import Pattern, make_masks
from prunus.masks.requests import Weights
from prunus.training.holding import HeldMasks
from prunus.training.options import Options
from prunus.training.parallel import Ranks, full, local, placed_like
from prunus.training.rewinding import Ticket
from prunus.training.scoring import NO_GRADIENTS, require_finite


class WeightPruning:
    """A masked weight stays masked, except under movement pruning, where it may come back."""

    def __init__(self, model: nn.Module, options: Options, held: HeldMasks) -> None:
        assert options.sparsity is not None
        self._options, self._held, self._sparsity = options, held, options.sparsity
        self._pattern = Pattern.parse(options.pattern)
        selection = self._pattern, self._sparsity, False, options.only, options.ignore
        selected = Weights(model, None).requests(*selection)
        self._weights = [weight for weight in selected if self._pattern.fits(weight)]
        if not self._weights:
            raise PrunusError(
                f"No selected weight can take the pattern {self._pattern}. Check only and ignore."
            )
        self._scores: dict[str, Tensor] = {}
        self._hidden: dict[str, Tensor] = {}  # what masked weights were when they went

    def observe(self, gradients: Mapping[str, Tensor], scale: float) -> None:
        for weight in self._weights:
            if (gradient := gradients.get(weight.name)) is None:
                continue
            values = weight.tensor.detach()
            if weight.name not in self._scores:
                self._scores[weight.name] = torch.zeros_like(wide(values))
            score, gradient = self._scores[weight.name], wide(gradient)
            if self._options.importance == "taylor":
                change = gradient * values
                score.addcmul_(change, change, value=scale**-2)
            else:
                hidden = self._hidden.get(weight.name)
                score.addcmul_(
                    gradient, values if hidden is None else values + hidden, value=-1 / scale
                )

    def prune(self, progress: float, ranks: Ranks, ticket: Ticket | None) -> None:
        masks = {name: ranks.agree(mask) for name, mask in self._choose(progress).items()}
        weights = {weight.name: weight.tensor for weight in self._weights}
        for name, hidden in self._hidden.items():
            local(weights[name]).add_(local(hidden))
        if ticket is not None:
            ticket.restore_weights()
            ticket.restore_optimizers()
        if self._options.importance != "movement":
            self._scores = {}
        else:
            self._hidden = {
                name: weights[name].detach() * placed_like(~mask, weights[name])
                for name, mask in masks.items()
                if progress < 1
            }
            self._scores = self._scores if progress < 1 else {}
        self._held.set(masks)

    def _choose(self, progress: float) -> dict[str, Tensor]:
        importance, pattern, earlier = self._options.importance, self._pattern, self._held.get()
        if importance != "magnitude" and not self._scores:
            raise PrunusError(NO_GRADIENTS)
        scores = {}
        for weight in self._weights:
            score = self._scores.get(weight.name)
            score = wide(full(weight.tensor)).abs() if score is None else full(score)
            require_finite(weight.name, score)
            if weight.name in earlier and importance != "movement":
                score = score.masked_fill(~earlier[weight.name], -torch.inf)
            scores[weight] = score
        if pattern.kind == "n:m":
            kept, run = pattern.sizes
            pattern = Pattern("n:m", (run - int(progress * (run - kept)), run))
        pooled = self._options.scope == "global"
        masks = make_masks(scores, pattern, progress * self._sparsity, pooled)
        return {weight.name: mask for weight, mask in masks.items()}

    def state_dict(self) -> dict[str, Any]:
        parts = {"scores": self._scores, "hidden": self._hidden}
        return {
            key: {name: full(values).to("cpu", copy=True) for name, values in part.items()}
            for key, part in parts.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = {weight.name: weight.tensor for weight in self._weights}
        self._scores, self._hidden = (
            {name: placed_like(values.clone(), weights[name]) for name, values in part.items()}
            for part in (state["scores"], state["hidden"])
        )
