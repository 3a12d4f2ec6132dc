"""A pruned model's settings as they were before any cut."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from prunus.base import attributes
from prunus.base.state import Snapshot
from prunus.surgery import History
from prunus.surgery.edits import ADD_SETTING
from prunus.surgery.layers import original_entries


@contextmanager
def dense_settings(model: nn.Module, edits: History) -> Iterator[None]:
    """For the block, the model's attributes and config are those that it was built with."""
    snapshot = Snapshot(model)
    try:
        for edit in edits.attributes:
            owner = model.get_submodule(edit.attribute.module)
            attributes.write(owner, edit.attribute.path, edit.old)
        for attribute, old in original_entries(model):
            attributes.write(model.get_submodule(attribute.module), attribute.path, old)
        for added in (edit for edit in edits.restructurings if edit.how == ADD_SETTING):
            *parents, key = added.options["path"]
            holder = attributes.read(model.get_submodule(added.module), tuple(parents))
            if isinstance(holder, dict) or hasattr(type(holder), key):
                attributes.write(holder, (key,), None)
            else:
                delattr(holder, key)
        yield
    finally:
        snapshot.restore()
