"""An NNI ``config_list`` from a list, JSON or YAML, and checks of its values."""

from __future__ import annotations

import json
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from prunus.base.errors import PrunusError

MAX_BYTES = 1 << 22

Config = Sequence[Mapping[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]


def read_entries(config: Config) -> list[dict[str, Any]]:
    content: Any = _parse(config) if isinstance(config, str | os.PathLike) else config
    if isinstance(content, Mapping):
        content = content.get("config_list", [content])
    if not isinstance(content, list | tuple) or not content:
        raise PrunusError(
            "A config is a list of entries such as {'op_types': ['Linear'], 'sparse_ratio': 0.5}, "
            f"not {reprlib.repr(content)}."
        )
    return [settings("an entry of the config", entry) for entry in content]


def _parse(source: str | os.PathLike[str]) -> Any:
    is_text = isinstance(source, str) and ("\n" in source or source.startswith(("[", "{", "- ")))
    label = "The config" if is_text else os.fspath(source)
    try:
        if is_text:
            data = os.fspath(source).encode()
        else:
            with Path(source).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise PrunusError(f"A config may be at most {MAX_BYTES >> 20} MiB long.")
        return json.loads(data) if label.lower().endswith(".json") else yaml.safe_load(data)
    except OSError as error:
        raise PrunusError(f"Could not read {label}: {error.strerror}.") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise PrunusError(f"{label} is not valid JSON or YAML: {error}") from error


def settings(label: str, value: Any) -> dict[str, Any]:
    """With keys in lower case, less those that are set to nothing."""
    if not isinstance(value, Mapping):
        raise PrunusError(f"In a config, {label} is a mapping, not {reprlib.repr(value)}.")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def words(key: str, value: Any) -> list[str]:
    """YAML reads the name of a Sequential's child as a number."""
    items = value if isinstance(value, list | tuple | set) else [value]
    if not all(type(item) in (str, int) for item in items):
        raise PrunusError(
            f"{key} is a list of names, not {reprlib.repr(value)}."
            " In YAML, quote a name like '0.1'."
        )
    return [str(item).strip() for item in items]


def number(key: str, value: Any, top: float = math.inf) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not 0 <= result <= top:
        span = "a share from 0 to 1, such as 0.5" if top == 1 else "a number of at least 0"
        raise PrunusError(f"{key} is {span}, not {reprlib.repr(value)}.")
    return result


def integers(key: str, value: Any) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    texts = [str(item) if isinstance(item, str | int | float) else "" for item in items]
    found = [re.fullmatch(r"\s*(-?\d{1,9})(\.0*)?\s*", text) for text in texts]
    if not items or not all(found):
        raise PrunusError(f"{key} takes whole numbers, not {reprlib.repr(value)}.")
    return tuple(int(match[1]) for match in found if match)
