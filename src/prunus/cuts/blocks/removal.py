"""Find edits that remove some blocks, and prove them on the model before anything is kept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch import Tensor

from prunus.base.arguments import some
from prunus.base.errors import PrunusError
from prunus.base.state import count_parameters, join
from prunus.cuts.blocks import reference
from prunus.cuts.blocks.finding import Blocks, count_macs
from prunus.cuts.blocks.stacks import Stacks, index_paths, orphans, renumber
from prunus.cuts.blocks.stubbing import Refusal, Replacement, outermost, parents
from prunus.cuts.plan.block_cut import BlockCut
from prunus.cuts.plan.cut import Totals
from prunus.cuts.plan.plan import Plan
from prunus.surgery import Restructure, SetAttribute, Surgery
from prunus.surgery.checks import outputs
from prunus.surgery.cutting import require_same_model, unfuse
from prunus.surgery.edits import KEEP_LAYERS
from prunus.surgery.transaction import undone
from prunus.tracing.tape import Run


def plan_removal(blocks: Blocks, units: Sequence[str], plan: Plan) -> Plan:
    """Extend an empty plan to drop these blocks and whole layers. The model is left as it was."""
    require_same_model(blocks.model, plan.widths.structure)
    layers = [unit for unit in units if unit not in blocks.by_name]
    names = blocks.within(units)
    loose = [name for name in names if blocks.by_name[name].layer not in layers]
    try:
        removal, notes = _Attempts(blocks, loose, layers, plan).first_that_holds()
    except Refusal as refusal:
        raise PrunusError(
            f"{some(units, 4)} cannot be dropped: {refusal}. Nothing was changed. "
            "Choose other blocks."
        ) from refusal
    cut = replace(removal, blocks=tuple(names))
    return replace(plan, cuts=[*plan.cuts, cut], left_alone={}, notes=plan.notes + notes)


class _Attempts:
    """From the most thorough removal to the most cautious."""

    def __init__(self, blocks: Blocks, names: list[str], layers: list[str], plan: Plan) -> None:
        self.blocks, self.model, self.checks = blocks, blocks.model, plan.checks
        self.branches = [blocks.branches[name] for name in names]
        self.skipped = [blocks.stubbing.for_layer(layer) for layer in layers]
        self.stacks = Stacks(self.model, blocks.layers)
        self.runs = blocks.findings.tape.eval_runs
        self.whole = plan.widths.before

    def first_that_holds(self) -> tuple[BlockCut, list[str]]:
        options = list(self._options())
        edges = [edge for branch in self.branches for edge in branch.edges]
        sites = reference.sites_of(self.blocks.graph.run, edges)
        with _refusing("the model cannot run with it switched off"):
            wanted = {
                run: reference.zeroed_outputs(self.model, run, sites, self.skipped)
                for run in self.runs
            }
        with suppress(Exception):  # a model that cannot generate from the example need not learn to
            for run in reference.generation(self.model, self.runs[0]):
                wanted[run] = reference.zeroed_outputs(self.model, run, sites, self.skipped)
        refusals: list[Refusal] = []
        for replacements, removed in options:
            try:
                return self._try(replacements, removed, wanted), self._notes(removed, options[0][1])
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _options(self) -> Iterator[tuple[list[Replacement], list[str]]]:
        """Stubs, and the layers among them that can leave their list instead."""
        stubbing, seen = self.blocks.stubbing, []
        for widest, lean in ((True, False), (False, False), (False, True)):
            found = stubbing.for_branches(self.branches, widest=widest, lean=lean)
            replacements = outermost([*self.skipped, *found])
            for option in ((replacements, self._removable(replacements)), (replacements, [])):
                if option not in seen:
                    seen.append(option)
                    yield option

    def _removable(self, replacements: list[Replacement]) -> list[str]:
        passing = (each.module for each in replacements if each.passes_through)
        layers = [name for name in passing if name in self.blocks.layers]
        # A list keeps at least one layer, since code often looks at its first.
        return [
            n for s, keep in self._keep(layers).items() if keep for n in layers if _stack(n) == s
        ]

    def _keep(self, removed: list[str]) -> dict[str, list[int]]:
        keys = self.stacks.keys
        return {
            stack: [i for i, key in enumerate(keys[stack]) if join(stack, key) not in removed]
            for stack in map(_stack, removed)
        }

    def _try(
        self, replacements: list[Replacement], removed: list[str], wanted: dict[Run, list[Tensor]]
    ) -> BlockCut:
        with undone(self.model) as surgery, _refusing("the code around it fails without it"):
            self._operate(surgery, replacements, removed)
            for run, want in wanted.items():
                reference.require_equal(outputs(self.model, run.call), want)
            for check in (check for check in self.checks if check.training):
                check.run(self.model)
            params = self.whole.params - count_parameters(self.model)
        graph = self.blocks.graph
        calls = [call for each in replacements for call in graph.calls[each.module]]
        macs = count_macs([node for call in calls for node in graph.nodes(call)])
        edits = tuple(e for e in surgery.edits if isinstance(e, Restructure | SetAttribute))
        return BlockCut((), tuple(removed), edits, self.whole, Totals(params, macs))

    def _operate(
        self, surgery: Surgery, replacements: list[Replacement], removed: list[str]
    ) -> None:
        model, keep = self.model, self._keep(removed)
        leaving = [each.module for each in replacements]
        around = {name for module in leaving for name in parents(module)}
        slots = {
            stack: (index_paths(model, stack), self.stacks.types(stack))
            for stack in self.stacks.sizes
            if stack in around and not any(each in leaving for each in (stack, *parents(stack)))
        }
        for undo, heir in orphans(model, leaving):
            surgery.apply([undo, SetAttribute(heir, undo.new, undo.old)])
        surgery.apply(each.edit for each in replacements if each.module not in removed)
        surgery.apply(unfuse(model, [name for name in leaving if name not in removed]))
        for stack in keep:
            surgery.apply(self.stacks.settings(stack, keep[stack]))
        # Inner lists first, while the names around them still hold.
        for stack in sorted(slots, key=len, reverse=True):
            paths, types = slots[stack]
            if stack in keep:
                options = {"size": self.stacks.sizes[stack], "keep": keep[stack]}
                surgery.apply([Restructure(stack, KEEP_LAYERS, options)])
                types = [types[index] for index in keep[stack]]
            surgery.apply(list(renumber(model, stack, paths, types)))

    def _notes(self, removed: list[str], hoped: list[str]) -> list[str]:
        stayed = [
            name for name in (*hoped, *(s.module for s in self.skipped)) if name not in removed
        ]
        if not stayed:
            return []
        return [
            f"The model's code needs a module at {', '.join(dict.fromkeys(stayed))}, so an empty "
            "one stays there. Only prunus.load reads such a model."
        ]


@contextmanager
def _refusing(why: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        cause = (isinstance(error, PrunusError) and error.__cause__) or error
        raise Refusal(f"{why} ({type(cause).__name__}: {str(cause).rstrip('.')})") from error


def _stack(layer: str) -> str:
    return layer.rpartition(".")[0]
