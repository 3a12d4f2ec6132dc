"""Masks within each weight (unstructured, N:M and blocks), by any importance."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from prunus.base.arguments import some
from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.parking import parked
from prunus.base.stream.journal import Task
from prunus.calibration.layers import Layer, find_layers
from prunus.calibration.lockstep import Update, Visit
from prunus.calibration.passes import Calibration
from prunus.calibration.saliency import saliency
from prunus.calibration.scores import weighted
from prunus.calibration.sensitivity import Sensitivity
from prunus.calibration.watching import View
from prunus.calibration.wide import among
from prunus.cuts.width.importance import Importance
from prunus.masks.choosing import mask_weights
from prunus.masks.patterns import n_of_m
from prunus.masks.requests import Request, Requests
from prunus.masks.sparsegpt import sparsegpt
from prunus.masks.weights import Weight

WITHOUT_DATA, WITH_DATA = ("magnitude", "random"), ("taylor", "fisher", "wanda", "sparsegpt")

Pieces = dict[tuple[View, int], Tensor]  # by part of a layer. A journal gives plain tuples back.
Chosen = tuple[dict[Weight, Tensor], dict[str, Tensor]]  # masks, and new values by name


def mask_elements(
    requests: Requests, importance: Importance, calibration: Calibration | None, notes: list[str]
) -> Chosen:
    importance = "magnitude" if importance in ("l1", "l2") else importance
    if callable(importance) or importance not in WITHOUT_DATA + WITH_DATA:
        raise PrunusError(f"The importance {importance!r} ranks whole channels only.")
    requests = fitting(requests, notes)
    if importance in WITHOUT_DATA:
        return _without_data(requests, requests, importance), {}
    assert calibration
    if importance in ("taylor", "fisher"):
        scores = _from_gradients(requests, calibration, importance)
        return _from_scores(requests, scores, {}, notes), {}
    return _LayerByLayer(requests, calibration, importance == "sparsegpt").run(notes)


def fitting(requests: Requests, notes: list[str]) -> Requests:
    """Without the weights that their N:M pattern does not fit."""
    unfit = [weight for weight, request in requests.items() if not request.pattern.fits(weight)]
    if unfit:
        pattern = requests[unfit[0]].pattern
        text = (
            f"{pattern} does not fit {some([w.name for w in unfit])}, whose number of input "
            f"channels is no multiple of {pattern.sizes[1]}."
        )
        if len(unfit) == len(requests) or any(requests[weight].named for weight in unfit):
            raise PrunusError(f"{text} Choose another pattern or other layers.")
        notes.append(f"{text} Left dense.")
    return {weight: request for weight, request in requests.items() if weight not in unfit}


def _without_data(
    requests: Requests, weights: Collection[Weight], importance: str
) -> dict[Weight, Tensor]:
    def score(weight: Weight) -> Tensor:
        values = upcast(weight.tensor)
        return torch.rand_like(values) if importance == "random" else values.abs()

    # Only weights that share a ranking need their scores in memory together.
    alone = [w for w in weights if requests[w].pool is None and requests[w].together is None]
    masks = mask_weights(requests, {w: score(w).cpu() for w in weights if w not in alone})
    for weight in alone:
        masks[weight] = parked(mask_weights(requests, {weight: score(weight)})[weight])
    return masks


def _from_gradients(
    requests: Requests, calibration: Calibration, method: str
) -> dict[Weight, Tensor]:
    by_name, scores = {weight.name: weight for weight in requests}, dict[str, Tensor]()

    def visit(name: str, gradient: Tensor) -> None:
        found = saliency(method, by_name[name].tensor, gradient)
        scores[name] = found.cpu() + scores.get(name, 0)

    calibration.gradients(by_name, visit)
    totals = calibration.ranks.add_up(scores)
    return {w: totals[name] for name, w in by_name.items() if name in totals}


def _from_scores(
    requests: Requests, scores: dict[Weight, Tensor], done: Collection[Weight], notes: list[str]
) -> dict[Weight, Tensor]:
    missed = [weight for weight in requests if weight not in scores and weight not in done]
    if missed:
        notes.append(
            f"Ranked by magnitude: {some([weight.name for weight in missed])}, which the data "
            "does not reach as a linear layer or convolution."
        )
    return mask_weights(requests, scores) | _without_data(requests, missed, "magnitude")


class _LayerByLayer:
    """Wanda (Sun et al., 2024) and SparseGPT. Each layer sees the masked layers before it.

    A ranking that goes beyond a weight's rows takes a pass over the dense model first.
    """

    def __init__(self, requests: Requests, calibration: Calibration, corrects: bool) -> None:
        self.requests, self.calibration, self.corrects = requests, calibration, corrects
        self.weights = {weight.name: weight for weight in requests}
        found = find_layers(calibration.findings)
        self.layers = {name: layer for name, layer in found.items() if name in self.weights}
        self.given: dict[Weight, Tensor] = {}
        self.kept: Pieces = {}

    def run(self, notes: list[str]) -> Chosen:
        ranked = {name: layer for name, layer in self.layers.items() if not self._is_plain(layer)}
        if ranked:
            self._choose_beforehand(ranked)
        values = {}
        if self.corrects or len(ranked) < len(self.layers):
            options = [(w.name, each, self.given.get(w)) for w, each in self.requests.items()]
            task = Task([self.corrects, options], [self.kept])
            values = self.calibration.lockstep(
                "Masking", self.layers, self._mask, self.corrects, task
            )
        reached: Counter[Weight] = Counter()
        for ((name, *_), _), piece in self.kept.items():
            reached[self.weights[name]] += piece.numel()
        partly = [weight.name for weight, count in reached.items() if count < weight.tensor.numel()]
        if partly:
            notes.append(f"Ranked by magnitude: the parts of {some(partly)} that no data reaches.")
        masks = self.given | self._assembled(self.kept, self._first_mask)
        return masks | _from_scores(self.requests, {}, masks, notes), values

    def _choose_beforehand(self, layers: dict[str, Layer]) -> None:
        """In a pool, an error counts by how much the model's output depends on it."""
        pieces: Pieces = {}
        pooled = {n: each for n, each in layers.items() if self._request(each).pool is not None}
        sensitivity = self.calibration.sense(pooled) if pooled else Sensitivity()

        def visit(at: Visit) -> None:
            scaled = weighted(at, sensitivity) if at.layer.name in pooled else at.weight
            pieces[at.view, at.part] = _wanda(replace(at, weight=scaled)).cpu()

        self.calibration.lockstep("Ranking", layers, visit, False, Task(list(pooled), [pieces]))
        scores = self._assembled(pieces, lambda weight: _like(weight, math.nan))
        scores = {weight: _completed(weight, found) for weight, found in scores.items()}
        for weight, mask in mask_weights(self.requests, scores).items():
            request = self.requests[weight]
            is_free = request.pattern.kind == "unstructured" and not request.together
            if self.corrects and is_free and not request.run:
                # SparseGPT takes only the share, since it chooses better as it goes.
                share = 1 - int(mask.sum()) / mask.numel()
                self.requests[weight] = Request(request.pattern, share)
            else:
                self.given[weight] = _like(weight, False).copy_(mask)

    def _request(self, layer: Layer) -> Request:
        return self.requests[self.weights[layer.name]]

    def _is_plain(self, layer: Layer) -> bool:
        request = self._request(layer)
        return request.is_plain and layer.width // layer.taps % request.pattern.sizes[1] == 0

    def _mask(self, at: Visit) -> Update:
        weight, layer = self.weights[at.layer.name], at.layer
        request, values = self.requests[weight], at.weight
        # N:M counts along the input channels, which a kernel's columns have outermost.
        order = torch.arange(layer.width, device=values.device).view(-1, layer.taps).T.flatten()
        keep = None
        if weight in self.given:
            keep = _part(at, self.given[weight]).reshape(values.shape).to(values.device)[:, order]
        if self.corrects:
            moments = at.statistics.moments()
            moments = among(moments, order) if layer.taps > 1 else moments
            new, keep = sparsegpt(
                values[:, order], moments, request.pattern, request.sparsity, keep
            )
            # A correction for this use of a shared weight would harm its other uses.
            values = values if layer.problem else new[:, order.argsort()]
        elif keep is None:
            kept = layer.width - round(request.sparsity * layer.width)
            sizes = (
                request.pattern.sizes
                if request.pattern.kind == "n:m"
                else (max(kept, 1), layer.width)
            )
            keep = n_of_m(_wanda(at)[:, order], *sizes)
        keep = keep[:, order.argsort()]
        self.kept[at.view, at.part] = keep.cpu()
        return Update(values * keep)

    def _assembled(self, pieces: Pieces, start: Callable[[Weight], Tensor]) -> dict[Weight, Tensor]:
        """Empties ``pieces`` as it goes, so that each is held once."""
        wholes: dict[Weight, Tensor] = {}
        for key in list(pieces):
            view, part = View(*key[0]), key[1]
            weight = self.weights[view.name]
            if weight not in wholes:
                wholes[weight] = start(weight)
            target = self.layers[view.name].parts(view.of(wholes[weight]))[part]
            target.copy_(pieces.pop(key).reshape(target.shape))
        return wholes

    def _first_mask(self, weight: Weight) -> Tensor:
        """It stays where no data comes, as in an expert that is never chosen."""
        if weight in self.given:
            return self.given[weight]
        mask = _like(weight, True)
        if not self.layers[weight.name].is_single:
            mask.copy_(_without_data(self.requests, [weight], "magnitude")[weight])
        return mask


def _completed(weight: Weight, scores: Tensor) -> Tensor:
    """Elements without a score take their magnitude, on the scale of the others."""
    is_idle = scores.isnan()
    if not is_idle.any():
        return scores
    magnitudes = weight.tensor.detach().abs().float().cpu()
    scale = scores[~is_idle].sum() / magnitudes[~is_idle].sum()
    return torch.where(is_idle, magnitudes * scale.nan_to_num(), scores)


def _wanda(at: Visit) -> Tensor:
    return at.weight.abs() * at.statistics.squares().sqrt()


def _like(weight: Weight, fill: bool | float) -> Tensor:
    """On the host. With the weight's strides, so that a view of the weight applies to it."""
    tensor, dtype = weight.tensor, torch.bool if isinstance(fill, bool) else torch.float32
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cpu").fill_(fill)


def _part(at: Visit, whole: Tensor) -> Tensor:
    return at.layer.parts(at.view.of(whole))[at.part]
