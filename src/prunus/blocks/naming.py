"""Turn what the user names into blocks and layers."""

from __future__ import annotations

import difflib
from fnmatch import fnmatchcase

from torch import nn

from prunus.blocks.block import Block
from prunus.blocks.finding import Blocks
from prunus.blocks.graph import common_scope
from prunus.blocks.residuals import is_heavy
from prunus.blocks.stubbing import parents
from prunus.errors import PrunusError
from prunus.planning.selection import Selectors, as_list


def resolve(blocks: Blocks, selectors: Selectors) -> list[str]:
    """Names of blocks, and of layers that are to go whole, without repeats."""
    if not blocks.by_name:
        raise PrunusError(
            "This model has no blocks: the example reaches no residual addition. "
            "Make it narrower with prunus.prune instead."
        )
    return list(dict.fromkeys(n for each in as_list(selectors) for n in _resolve(blocks, each)))


def _resolve(blocks: Blocks, selector: object) -> list[str]:
    modules = blocks.stubbing.modules
    if isinstance(selector, Block):
        selector = selector.name
    if isinstance(selector, nn.Module):
        name = next((name for name, module in modules.items() if module is selector), None)
        if name is None:
            raise PrunusError(f"The {type(selector).__name__} given is not part of this model.")
        selector = name or "*"
    if not isinstance(selector, str):
        raise PrunusError(f"A block is named by a name, a glob or a module, not {selector!r}.")
    if selector in blocks.by_name:
        return [selector]
    matched = {name for name in (*modules, *blocks.by_name) if fnmatchcase(name, selector)}
    found = []
    for name, block in blocks.by_name.items():
        holder = common_scope(filter(is_heavy, blocks.branches[name].core)).name
        if block.layer and matched.intersection((block.layer, *parents(block.layer))):
            found.append(block.layer)
        elif matched.intersection((name, holder, *parents(holder))):
            found.append(name)
    if not found:
        raise PrunusError(f"{selector!r} is no block and holds none.{_hint(blocks, selector)}")
    return found


def _hint(blocks: Blocks, selector: str) -> str:
    names = [*dict.fromkeys([*blocks.by_name, *blocks.layers])]
    around = [b.name for b in blocks.by_name.values() if selector in b.modules]
    near = around or [name for name in names if name.endswith(f".{selector}")][:3]
    near = near or difflib.get_close_matches(selector, names, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else " See analysis.blocks."
