"""Run a model as if some blocks were gone, while all its modules keep their names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import nn

from prunus.base.running import unfused
from prunus.cuts.blocks.finding import Blocks
from prunus.cuts.blocks.stubbing import Replacement, outermost
from prunus.surgery.stub import Stub


def stubs_for(blocks: Blocks, unit: str) -> list[Replacement]:
    """For a block or a whole layer. Raises ``Refusal``."""
    if unit in blocks.branches:
        return blocks.stubbing.for_branches([blocks.branches[unit]], widest=False)
    return [blocks.stubbing.for_layer(unit)]


def without(blocks: Blocks, units: Iterable[str]) -> AbstractContextManager[None]:
    """The analysed model without blocks and layers that are known to go together."""
    names = list(units)
    branches = [blocks.branches[name] for name in names if name in blocks.branches]
    layers = [blocks.stubbing.for_layer(name) for name in names if name not in blocks.branches]
    stubs = blocks.stubbing.for_branches(branches, widest=False) if branches else []
    return standing_in(blocks.model, [*layers, *stubs])


@contextmanager
def standing_in(model: nn.Module, stubs: Iterable[Replacement]) -> Iterator[None]:
    with unfused(), ExitStack() as stack:
        for each in outermost(list(stubs)):
            module = model.get_submodule(each.module)
            fields = vars(module)
            if "forward" in fields:
                stack.callback(fields.__setitem__, "forward", fields["forward"])
            else:
                stack.callback(fields.pop, "forward")
            fields["forward"] = Stub(module, each.results, each.single).forward
        yield
