"""Checks of the words and numbers that users pass, and words for messages."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence

from prunus.base.errors import PrunusError


def did_you_mean(word: str, known: Collection[str]) -> str:
    """A sentence to append to a message, or nothing."""
    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(word, known, 1))


def choice(label: str, value: object, allowed: Collection[str], exact: bool = False) -> str:
    word = str(value) if exact else str(value).strip().lower().replace("-", "_")
    if word not in allowed:
        hint = did_you_mean(word, allowed) or f" Choose from {', '.join(allowed)}."
        raise PrunusError(f"{label} {value!r} is unknown.{hint}")
    return word


def whole(name: str, value: object, least: int, otherwise: str = "") -> None:
    if value is not None and (type(value) is not int or value < least):
        raise PrunusError(
            f"{name} must be a whole number of at least {least}{otherwise}, not {value!r}."
        )


def some(names: Sequence[str], most: int = 1) -> str:
    """The first names, and how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
