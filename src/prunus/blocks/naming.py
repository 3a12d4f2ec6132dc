"""Turn what the user names into blocks and layers."""

from __future__ import annotations

import difflib
from fnmatch import fnmatchcase

from torch import nn

from prunus.blocks.finding import Blocks
from prunus.blocks.stubbing import parents
from prunus.errors import PrunusError
from prunus.planning.selection import Selectors, as_list
from prunus.structure import BLOCK_KINDS, KINDS, Block


def resolve(blocks: Blocks, selectors: Selectors) -> list[str]:
    """Names of blocks, and of layers that are to go whole, without repeats."""
    if not blocks.by_name:
        raise PrunusError(
            "This model has no blocks: the example reaches no residual addition. "
            "Make it narrower with prunus.prune instead."
        )
    texts = (_as_text(blocks, each) for each in as_list(selectors))
    return list(dict.fromkeys(name for text in texts for name in _resolve(blocks, text)))


def touching(blocks: Blocks, selectors: Selectors | None) -> set[str]:
    """The blocks that hold, or lie in, any of these blocks, groups, kinds or modules."""
    groups, found = blocks.findings.structure.by_name, set()
    for selector in (_as_text(blocks, each) for each in as_list(selectors)):
        names = (*blocks.stubbing.modules, *blocks.by_name, *groups)
        matched = {name for name in names if fnmatchcase(name, selector)}
        matched |= {name for name, group in groups.items() if group.kind == selector}
        if not matched and selector not in (*KINDS, *BLOCK_KINDS):
            raise PrunusError(f"{selector!r} matches nothing.{_hint(blocks, selector)}")
        above = {parent for name in matched for parent in (name, *parents(name))}
        for name, block in blocks.by_name.items():
            own = (name, *block.groups, blocks.holders[name], *parents(blocks.holders[name]))
            if block.kind == selector or matched & {*own} or above & {*block.modules}:
                found.add(name)
    return found


def _as_text(blocks: Blocks, selector: object) -> str:
    if isinstance(selector, Block):
        return selector.name
    if isinstance(selector, nn.Module):
        for name, module in blocks.stubbing.modules.items():
            if module is selector:
                return name or "*"
        raise PrunusError(f"The {type(selector).__name__} given is not part of this model.")
    if not isinstance(selector, str):
        raise PrunusError(f"A block is named by a name, a glob or a module, not {selector!r}.")
    return selector


def _resolve(blocks: Blocks, selector: str) -> list[str]:
    if selector in blocks.by_name:
        return [selector]
    names = (*blocks.stubbing.modules, *blocks.by_name)
    matched, found = {n for n in names if n == selector or fnmatchcase(n, selector)}, []
    for name, block in blocks.by_name.items():
        holder = blocks.holders[name]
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
