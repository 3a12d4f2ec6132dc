"""Bring a model to the shapes and the weights of a trainer's checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.state import misfit, shapes_of
from prunus.libraries.stock.guard import guard_saving
from prunus.masks.formats import read_plain
from prunus.surgery import History, history

EDITS = "prunus_edits"


def edits_of(model: nn.Module) -> str:
    return json.dumps(history(model).to_json())


def read_file(path: str | os.PathLike[str], key: str) -> dict[str, Any]:
    """A dict from ``torch.save`` that holds ``key``."""
    content = read_plain(path)
    if not isinstance(content, dict) or key not in content:
        raise PrunusError(f"{path} holds no {key!r}. Pass a checkpoint that the trainer wrote.")
    return content


def restore(model: nn.Module, edits: str | None, weights: Mapping[str, Any] | None = None) -> None:
    """Replay the edits that the model lacks. If the weights do not fit, nothing changes."""
    todo = History()
    if edits is not None:
        todo = remainder(History.from_json(json.loads(edits)), history(model))
    with todo.replay(model):
        if weights is not None:
            _require_fit(model, weights)
    guard_saving(model)
    if weights is not None:
        model.load_state_dict(weights, strict=False)


def _require_fit(model: nn.Module, weights: Mapping[str, Any]) -> None:
    own = model.state_dict(keep_vars=True)
    covered = {id(own[name]) for name in weights if name in own}  # tied ones may be saved once
    names = [*weights, *(name for name in own if id(own[name]) not in covered)]
    if problem := misfit(names, shapes_of(own), shapes_of(weights)):
        raise PrunusError(f"The checkpoint is of another model: {problem} in it.")


def remainder(saved: History, present: History) -> History:
    """The edits that lead from where the model is to where the checkpoint is."""
    wanted = {(edit.tensor, edit.dim): edit for edit in saved.slices}
    for done in present.slices:
        goal = wanted.get((done.tensor, done.dim))
        places = {position: index for index, position in enumerate(done.keep)}
        if goal is None or not places.keys() >= set(goal.keep):
            raise PrunusError(
                f"The checkpoint holds parts of {done.tensor} that this model has lost since. "
                "Load it into a freshly built model."
            )
        keep = tuple(places[position] for position in goal.keep)
        wanted[done.tensor, done.dim] = replace(goal, size=len(places), keep=keep)
    now = {edit.attribute: edit.new for edit in present.attributes}
    attributes = (replace(edit, old=now.get(edit.attribute, edit.old)) for edit in saved.attributes)
    return History(
        tuple(edit for edit in saved.restructurings if edit not in present.restructurings),
        tuple(edit for edit in wanted.values() if len(edit.keep) < edit.size),
        tuple(edit for edit in attributes if edit.old != edit.new),
        saved.optional,
    )
