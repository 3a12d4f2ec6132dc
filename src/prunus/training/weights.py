"""Gradual masks for single weights: unstructured, N:M or in blocks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.ranks import Ranks
from prunus.calibration.saliency import saliency
from prunus.coupling.findings import Findings
from prunus.masks.choosing import mask_weights
from prunus.masks.elements import fitting
from prunus.masks.patterns import Pattern
from prunus.masks.requests import MaskableWeights, Request
from prunus.training.holding import HeldMasks
from prunus.training.options import PrunerOptions
from prunus.training.parallel import full, local, placed_like
from prunus.training.rewinding import Ticket
from prunus.training.scoring import NO_GRADIENTS, require_finite


class WeightPruning:
    """A masked weight stays masked, except under movement pruning, where it may come back."""

    def __init__(
        self, model: nn.Module, findings: Findings | None, options: PrunerOptions, held: HeldMasks
    ) -> None:
        self._options, self._held = options, held
        notes: list[str] = []
        selection = options.sparsity, options.global_ranking, options.only, options.ignore
        selected = MaskableWeights(model, findings).requests(
            Pattern.parse(options.pattern), *selection
        )
        self._requests = fitting(selected, notes)
        self._weights = list(self._requests)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        self._scores: dict[str, Tensor] = {}
        self._hidden: dict[str, Tensor] = {}  # what masked weights were when they went

    def observe(self, gradients: Mapping[str, Tensor], scale: float) -> None:
        for weight in self._weights:
            gradient = gradients.get(weight.name)
            if gradient is None:
                continue
            values = weight.tensor.detach()
            if weight.name in self._hidden:
                values = values + self._hidden[weight.name]
            score = saliency(self._options.importance, values, upcast(gradient) / scale)
            self._scores[weight.name] = score + self._scores.get(weight.name, 0)

    def prune(self, progress: float, ranks: Ranks, ticket: Ticket | None) -> bool:
        masks = {name: ranks.first(mask) for name, mask in self._choose(progress).items()}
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
        return True

    def _choose(self, progress: float) -> dict[str, Tensor]:
        importance, earlier = self._options.importance, self._held.get()
        if importance != "magnitude" and not self._scores:
            raise PrunusError(NO_GRADIENTS)
        scores = {}
        for weight in self._weights:
            score = self._scores.get(weight.name)
            score = upcast(full(weight.tensor)).abs() if score is None else full(score)
            require_finite(weight.name, score)
            if weight.name in earlier and importance != "movement":
                score = score.masked_fill(~earlier[weight.name], -torch.inf)
            scores[weight] = score
        due = {weight: _part_of(request, progress) for weight, request in self._requests.items()}
        return {weight.name: mask for weight, mask in mask_weights(due, scores).items()}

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


def _part_of(request: Request, progress: float) -> Request:
    """2:4 is reached by way of 3:4."""
    if request.pattern.kind != "n:m":
        return replace(request, sparsity=progress * request.sparsity)
    kept, run = request.pattern.sizes
    return replace(request, pattern=Pattern("n:m", (run - int(progress * (run - kept)), run)))
