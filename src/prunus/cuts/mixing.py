"""Spend one budget on width and depth, by what each really costs the model's output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch

from prunus.base.arguments import did_you_mean
from prunus.base.errors import PrunusError
from prunus.calibration.scores import Scores
from prunus.coupling.selection import Ratio, Selectors, as_list, check_ratio
from prunus.coupling.structure import KINDS, Counts, Kind
from prunus.cuts.analysis import Analysis
from prunus.cuts.blocks.naming import selected, touching
from prunus.cuts.blocks.stubbing import outermost
from prunus.cuts.depth.choosing import Candidates
from prunus.cuts.depth.ranking import Ranking
from prunus.cuts.session import Session
from prunus.cuts.width.budgets import Choices
from prunus.cuts.width.goals import MAX_RATIO, Target, caps_of
from prunus.cuts.width.method import PruningStep
from prunus.tracing.algebra.axes import Axis
from prunus.tracing.algebra.polynomial import Polynomial

DepthKind = Literal["blocks", "layers"]
BudgetKinds = Kind | DepthKind | Iterable[Kind | DepthKind]

DEPTH_KINDS: tuple[str, ...] = get_args(DepthKind)
# Blocks are tried without a refit, and widths with one. It wins back about half of a block's harm.
LEFT_BY_REFIT = 0.5
PATIENCE = 2  # further blocks that are considered after the best number so far


def split_kinds(kinds: Any) -> tuple[list[Any] | None, list[Any]]:
    """Those of groups, and those of depth."""
    if kinds is None:
        return None, []
    given, known = as_list(kinds), (*KINDS, *DEPTH_KINDS)
    for kind in (kind for kind in given if kind not in known):
        hint = did_you_mean(str(kind), known)
        raise PrunusError(f"There is no kind {kind!r}.{hint} The kinds are {', '.join(known)}.")
    return [k for k in given if k in KINDS], [k for k in given if k in DEPTH_KINDS]


class Depth:
    """The blocks or layers that a budget may drop. They are ranked once, for all budgets."""

    def __init__(
        self,
        session: Session,
        analysis: Analysis,
        whole_layers: bool,
        only: Selectors | None,
        ignore: Selectors | None,
        max_ratio: Ratio | None,
    ) -> None:
        """One ``max_ratio`` also limits the share of the blocks. A mapping keeps those it caps."""
        self.session, self.analysis = session, analysis
        capped, share = set[str](), MAX_RATIO
        if isinstance(max_ratio, Mapping):
            capped = set(caps_of(analysis, max_ratio))
        elif max_ratio is not None:
            share = check_ratio(max_ratio, "max_ratio")
        allowed = _allowed(analysis, only, ignore, capped)
        self.candidates = Candidates(analysis, analysis.depth.units(whole_layers, allowed))
        total = len(analysis.depth.units(whole_layers))
        self.most = min(len(self.candidates.stubs), math.floor(share * total + 1e-9))
        self._ranking: Ranking | None = None

    def least(self, target: Target, choices: Choices) -> int:
        """A cost that can be reached, whichever of the candidates go."""
        savings = self._savings(target)
        smallest = sorted(savings, key=savings.__getitem__)[: self.most]
        return choices.least(self._cost_without(smallest, target, choices))

    def share(
        self, step: PruningStep, target: Target, choices: Choices
    ) -> tuple[list[str], Counts]:
        """What to drop and the counts of the rest: the split whose damage adds up to the least."""
        budget, cost = target.budget, target.cost(choices)
        scores = step.measured_damage(choices, cost, budget)
        ranking = self._ranked(target)
        while True:
            dropped, counts = self._best_split(ranking, scores, target, choices)
            if not dropped or self.candidates.plan(ranking, dropped):
                return dropped, counts

    def harm(self) -> dict[str, float]:
        return self._ranking.finish() if self._ranking else {}

    def _best_split(
        self, ranking: Ranking, scores: Scores, target: Target, choices: Choices
    ) -> tuple[list[str], Counts]:
        best: tuple[list[str], Counts] | None = None
        least_damage, lowest_cost = math.inf, target.dense_cost
        for count in range(self.most + 1):
            if best and count > len(best[0]) + PATIENCE:
                break
            dropped = ranking.first(count)
            cost = self._cost_without(dropped, target, choices)
            lowest_cost = choices.least(cost)
            if lowest_cost > target.budget:
                continue
            left = self._scores_without(dropped, scores)
            counts = choices.within(cost, target.budget, left)
            damage = choices.damage(counts, left)
            damage += LEFT_BY_REFIT * sum(max(ranking.harm[name], 0) for name in dropped)
            if best is None or damage < least_damage:
                best, least_damage = (dropped, counts), damage
            if cost(choices.structure.full) <= target.budget:
                break
        if best is None:
            target.require_reachable(lowest_cost)
        assert best
        return best

    def _ranked(self, target: Target) -> Ranking:
        if self._ranking is None:
            assert self.session.batches is not None
            savings = self._savings(target)
            expected = math.ceil((1 - target.share) * len(savings)) + PATIENCE
            self._ranking = self.candidates.rank(
                self.session, self.session.batches, expected, savings
            )
        return self._ranking

    def _savings(self, target: Target) -> dict[str, float]:
        full = self.analysis.structure.full
        costs = {unit: self._cost_of([unit], target)(full) for unit in self.candidates.stubs}
        return {unit: max(float(cost), 1.0) for unit, cost in costs.items()}

    def _cost_without(self, units: Sequence[str], target: Target, choices: Choices) -> Polynomial:
        return target.cost(choices) - self._cost_of(units, target)

    def _cost_of(self, units: Iterable[str], target: Target) -> Polynomial:
        """Only of the modules that multiply, since a block's norm may have to stay."""
        findings, graph = self.analysis.findings, self.analysis.depth.graph
        stubs = outermost([stub for unit in units for stub in self.candidates.stubs[unit]])
        modules = {stub.module for stub in stubs}
        volumes: list[tuple[Axis, ...]] = []
        for module in modules:
            nodes = [node for call in graph.calls[module] for node in graph.nodes(call)]
            products = [axes for node in nodes for axes in node.macs]
            if target.goal.option == "keep_macs":
                volumes += products
            elif products:
                own = self.analysis.model.get_submodule(module).named_parameters(module)
                weights = findings.tape.weights
                volumes += [weights[name].axes for name, _ in own if name in weights]
        cost, atoms = Polynomial.sum(map(findings.atoms.volume, volumes)), findings.atoms
        fixed = set(cost.variables).difference(findings.structure.full)
        return cost.given({atom: atoms.sizes[atom] for atom in fixed})

    def _scores_without(self, units: Sequence[str], scores: Scores) -> Scores:
        gone = self.analysis.depth.groups_within(units)
        return {name: torch.zeros_like(s) if name in gone else s for name, s in scores.items()}


def _allowed(
    analysis: Analysis, only: Selectors | None, ignore: Selectors | None, capped: set[str]
) -> list[str]:
    blocks, free = analysis.depth, analysis.structure.by_name.keys() - capped
    chosen = selected(blocks, None, ignore)
    if only is not None:
        # A selector of groups admits a block if it selects all of the block's own.
        free &= analysis.selection.resolve(only)
        chosen &= touching(blocks, only)
    return [name for name in chosen if free.issuperset(blocks.by_name[name].groups)]
