"""From a module to the modules that it is a part of.

torch keeps no such link, and two things go silently wrong without one. A DDP wrapper must rebuild
its buckets after a cut, but trainers show their callbacks only the inner model, and DDP names
itself only during a forward pass. And a model whose part lost blocks must not write a folder that
``from_pretrained`` fills up with random weights. So this one file asks the garbage collector.
"""

from __future__ import annotations

import gc
from typing import TypeVar

from torch import nn

T = TypeVar("T")


def instances_of(cls: type[T]) -> list[T]:
    # isinstance would ask lazy proxies for their class, and wake them.
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]


def holders_of(*parts: nn.Module) -> list[nn.Module]:
    """The modules that hold these very objects. Those that ``gc.freeze`` has hidden are missed."""
    parents: dict[int, list[nn.Module]] = {}
    for module in instances_of(nn.Module):
        for child in vars(module).get("_modules", {}).values():
            parents.setdefault(id(child), []).append(module)
    found: dict[int, nn.Module] = {}
    pending = list(parts)
    while pending:
        for parent in parents.get(id(pending.pop()), ()):
            if id(parent) not in found:
                found[id(parent)] = parent
                pending.append(parent)
    return list(found.values())
