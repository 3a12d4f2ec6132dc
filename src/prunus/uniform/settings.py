"""The edit that gives a config a field which it lacked. Other fields are plain attribute edits."""

from __future__ import annotations

from typing import Any

from torch import nn

from prunus import attributes
from prunus.surgery.edits import RESTRUCTURINGS

ADD_SETTING = "add_setting"


def _add_setting(module: nn.Module, path: list[Any], value: int) -> None:
    # A checkpoint can ask for this, so it may only put a number where there was nothing.
    holder = attributes.read(module, tuple(path[:-1]))
    is_public = len(path) > 1 and isinstance(path[-1], str) and not path[-1].startswith("_")
    if not is_public or type(value) is not int or callable(getattr(holder, path[-1], None)):
        raise ValueError(f"{path} is no setting")
    if dict(attributes.entries(holder)).get(path[-1]) not in (None, value):
        raise ValueError(f"its {path[-1]} is not {value}")
    attributes.write(module, tuple(path), value)


RESTRUCTURINGS[ADD_SETTING] = _add_setting
