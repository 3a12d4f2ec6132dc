"""Turn what the user names into blocks and layers."""

from __future__ import annotations

from typing import Any

from prunus.base.errors import PrunusError
from prunus.coupling.selection import Selector, Selectors, as_list, matching
from prunus.coupling.structure import BLOCK_KINDS, KINDS, Block
from prunus.cuts.blocks.finding import Blocks
from prunus.cuts.blocks.stubbing import parents


def resolve(blocks: Blocks, selectors: Selectors) -> list[str]:
    """Names of blocks, and of layers that are to go whole, without repeats."""
    if not blocks.by_name:
        raise PrunusError(
            "This model has no blocks: the example reaches no residual addition. "
            "Make it narrower with prunus.prune instead."
        )
    found = (_resolve(blocks, each) for each in _as_names(selectors))
    return list(dict.fromkeys(name for names in found for name in names))


def selected(blocks: Blocks, only: Selectors | None, ignore: Selectors | None) -> set[str]:
    """The names of blocks."""
    chosen = blocks.within(resolve(blocks, "*" if only is None else only))
    return set(chosen) - touching(blocks, ignore)


def touching(blocks: Blocks, selectors: Selectors | None) -> set[str]:
    """The blocks that hold, or lie in, any of these blocks, groups, kinds or modules."""
    groups, modules, found = blocks.findings.structure.by_name, blocks.stubbing.modules, set()
    for selector in _as_names(selectors):
        if selector in (*KINDS, *BLOCK_KINDS) and selector not in modules:
            matched = {name for name, group in groups.items() if group.kind == selector}
        else:
            matched = matching(selector, modules, (*blocks.by_name, *groups), "block")
        above = {parent for name in matched for parent in (name, *parents(name))}
        for name, block in blocks.by_name.items():
            own = (name, *block.groups, blocks.holders[name], *parents(blocks.holders[name]))
            if block.kind == selector or matched & {*own} or above & {*block.modules}:
                found.add(name)
    return found


def _as_names(selectors: Selectors | None) -> list[Selector]:
    given: list[Any] = as_list(selectors)
    return [each.name if isinstance(each, Block) else each for each in given]


def _resolve(blocks: Blocks, selector: Selector) -> list[str]:
    modules = blocks.stubbing.modules
    if isinstance(selector, str) and selector in blocks.by_name:
        return [selector]
    if selector in BLOCK_KINDS and selector not in modules:
        return [name for name, block in blocks.by_name.items() if block.kind == selector]
    matched, found = matching(selector, modules, blocks.by_name, "block"), []
    if len(matched) == 1 and matched <= blocks.by_name.keys():
        return list(matched)
    for name, block in blocks.by_name.items():
        holder = blocks.holders[name]
        if block.layer and matched.intersection((block.layer, *parents(block.layer))):
            found.append(block.layer)
        elif matched.intersection((name, holder, *parents(holder))):
            found.append(name)
    if found:
        return found
    inside = {parent for name in matched for parent in (name, *parents(name))}
    around = [repr(name) for name, block in blocks.by_name.items() if inside & {*block.modules}]
    hint = f"Did you mean {' or '.join(around[:3])}?" if around else "See analysis.blocks."
    raise PrunusError(f"{min(matched)!r} is no block and holds none. {hint}")
