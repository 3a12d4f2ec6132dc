"""Record the slow steps of a streamed run, so that the next run finds them done.

A step's file is named by a digest of all that the step depends on. So a run with another model,
other data or other options cannot take it for its own, and there is no order to keep.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, is_dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from prunus.base.out_of_memory import require_memory
from prunus.base.private import memory_of
from prunus.base.stream.paging import in_memory
from prunus.base.stream.state import Stream, current_stream, writing_to

T = TypeVar("T")


def remembered(depends_on: object, step: Callable[[], T]) -> T:
    """The result of ``step``: tensors, numbers and strings, in lists, tuples and dicts."""
    stream = current_stream()
    if stream is None:
        return step()
    path = stream.steps / f"{fingerprint([_versions(), str(stream.device), depends_on])}.step"
    try:
        found: T = _read(path)
    except (OSError, SafetensorError, ValueError, LookupError, TypeError):  # absent or damaged
        found = step()
        require_memory()  # a step that went on without it is spoilt
        _write(stream, path, found)
    return found


@dataclass(frozen=True)
class Task:
    """What a pass does at each layer, so that its steps can be recorded.

    ``options`` is all that its result depends on, beside the layer and its inputs. ``findings``
    are the dicts whose entries it sets. It replaces values, and never writes into one.
    """

    options: object
    findings: Sequence[dict[Any, Any]] = ()


class Journal:
    """The steps of one pass. Each depends on those before it."""

    def __init__(self, task: Task | None) -> None:
        self._task = task if current_stream() else None
        self._trail = fingerprint(task)

    def step(self, inputs: Callable[[], object], work: Callable[[], T]) -> T:
        """The layer's matrices stay in memory meanwhile."""
        with in_memory():
            if self._task is None:
                return work()
            findings = self._task.findings

            def with_changes() -> tuple[T, list[dict[Any, Any]]]:
                before, result = [dict(each) for each in findings], work()
                return result, list(map(_changes, before, findings))

            self._trail = fingerprint([self._trail, inputs()])
            result, changes = remembered(self._trail, with_changes)
            for each, changed in zip(findings, changes, strict=True):
                each.update(changed)
            return result


def _changes(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    return {key: new for key, new in after.items() if key not in before or before[key] is not new}


def fingerprint(item: object) -> str:
    """Of tensors and plain values, in containers and dataclasses. Empty unless streaming."""
    if current_stream() is None:
        return ""
    digest = hashlib.sha256()
    _feed(digest, item)
    return digest.hexdigest()


@cache
def _versions() -> list[str]:
    return [version("prunus"), str(torch.__version__)]


def _feed(digest: Any, item: Any) -> None:
    if isinstance(item, Tensor):
        digest.update(f"{item.dtype}{tuple(item.shape)}".encode())
        with in_memory():
            dense = item.detach().to_dense().cpu().contiguous()
            start = dense.storage_offset() * dense.element_size()
            digest.update(memory_of(dense.untyped_storage())[start : start + dense.nbytes])
    elif isinstance(item, Set):
        _feed(digest, sorted(map(fingerprint, item)))
    elif isinstance(item, Mapping):
        _feed(digest, sorted(map(fingerprint, item.items())))
    elif is_dataclass(item):
        _feed(digest, vars(item))
    elif isinstance(item, list | tuple):
        digest.update(f"[{len(item)}".encode())
        for each in item:
            _feed(digest, each)
    else:
        digest.update(f"{item!r},".encode())


def _write(stream: Stream, path: Path, result: Any) -> None:
    tensors: dict[str, Tensor] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, Tensor):
            name = str(len(tensors))
            tensors[name] = item.detach().clone(memory_format=torch.contiguous_format)
            return {"tensor": name, "stride": torch.empty_like(item, device="meta").stride()}
        if isinstance(item, dict):
            return {"dict": [[encode(key), encode(value)] for key, value in item.items()]}
        if isinstance(item, tuple):
            return {"tuple": [encode(each) for each in item]}
        return [encode(each) for each in item] if isinstance(item, list) else item

    partial = stream.scratch / path.name
    with writing_to(stream), in_memory():
        tree = json.dumps(encode(result))
        try:
            save_file(tensors, partial, {"tree": tree, "digest": fingerprint(result)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def _read(path: Path) -> Any:
    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return [decode(each) for each in item]
        if not isinstance(item, dict):
            return item
        if "tensor" in item:
            # As it lay in memory, since a product's rounding depends on that.
            stored = file.get_tensor(item["tensor"])
            return stored.new_empty_strided(stored.shape, item["stride"]).copy_(stored)
        if "tuple" in item:
            return tuple(decode(item["tuple"]))
        return {decode(key): decode(value) for key, value in item["dict"]}

    with safe_open(path, "pt") as file:
        notes = file.metadata()
        result = decode(json.loads(notes["tree"]))
    if fingerprint(result) != notes["digest"]:
        raise ValueError("the step has changed since it was written")
    return result
