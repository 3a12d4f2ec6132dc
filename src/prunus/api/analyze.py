"""``analyze``: what can be removed from a model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prunus.cuts.analysis import Analysis
from prunus.cuts.session import open_session


def analyze(model: Any, example: Any = None, *, more_examples: Iterable[Any] = ()) -> Analysis:
    """Find the model's coupled groups and its blocks by running it. The model does not change.

    Args:
        model: Any module. On the meta device, only shapes are checked.
        example: One input: a tensor, a tuple of arguments, a dict of keyword arguments,
            ``prunus.Inputs`` or a function of the model. A library's model needs none.
        more_examples: Further inputs, which reach code that the example does not.
    """
    with open_session(model, example, more_examples) as session:
        return session.analyze()
