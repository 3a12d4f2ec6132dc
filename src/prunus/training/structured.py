"""Gradual removal of whole units, by shrinking the model or by masking all of a unit's weights."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.private import rebuild_buckets
from prunus.base.ranks import Ranks
from prunus.base.state import named_tensors
from prunus.calibration.scores import Scores
from prunus.coupling.magnitude import best_units
from prunus.coupling.structure import Structure
from prunus.cuts.plan.plan import Plan
from prunus.cuts.plan.width_cut import WidthCut
from prunus.cuts.width.goals import Target
from prunus.cuts.width.importance import DAMAGES, as_damage, per_channel
from prunus.libraries.stock.guard import guard_saving
from prunus.masks.channels import unit_masks
from prunus.surgery import SetValue, Surgery
from prunus.surgery.checks import Check, observe
from prunus.surgery.cutting import cut
from prunus.tracing.variants import variants
from prunus.training.copies import Copies, scaling
from prunus.training.counts import along_the_way, within_budget
from prunus.training.holding import HeldMasks
from prunus.training.optimizers import slice_state
from prunus.training.options import FROM_GRADIENTS, PrunerOptions
from prunus.training.parallel import ddp_wrappers
from prunus.training.rewinding import Ticket
from prunus.training.scoring import NO_GRADIENTS, UnitScores
from prunus.training.units import Keep, UnitMap

_NEED_BATCH_NORM = {"bn_scale", "bn_slimming"}


class UnitPruning:
    """The dense model is analysed once, and ``keep`` goes on numbering the units as it did."""

    def __init__(
        self,
        model: nn.Module,
        examples: list[Call],
        optimizers: list[Optimizer],
        held: HeldMasks,
        copies: Copies,
        options: PrunerOptions,
        target: Target,
    ) -> None:
        self._model, self._examples, self._copies = model, examples, copies
        self._optimizers, self._held, self._options = optimizers, held, options
        self._parameters: dict[str, Tensor] = dict(model.named_parameters())
        self._start(target, {})
        uses_scales = {self._options.importance, self._options.regularizer} & _NEED_BATCH_NORM
        if uses_scales and not self.scores.scales:
            raise PrunusError(
                f"{min(map(str, uses_scales))} needs BatchNorm layers with a scale, and the "
                "selected groups have none. Use magnitude and group_lasso instead."
            )

    def _start(self, target: Target, keep: Keep) -> None:
        self._target, self._keep = target, keep
        units = UnitMap(target.dense, keep, self._parameters, self._options.shrink)
        self.scores = UnitScores(self._model, self._parameters, target.groups, units)
        self.macs = Plan.of_units(keep if self._options.shrink else {}, target.dense).macs

    @property
    def plan(self) -> Plan:
        return Plan.of_units(
            {k: list(units) for k, units in self._keep.items()}, self._target.dense
        )

    def observe(self, gradients: Mapping[str, Tensor], scale: float) -> None:
        self.scores.gather(self._options.importance, gradients, scale)

    def prune(self, progress: float, ranks: Ranks, ticket: Ticket | None) -> bool:
        """Returns whether any unit went."""
        keep = self._choose(progress, ranks)
        if keep == self._keep:
            return False
        if self._options.shrink:
            self._shrink(self._target.dense, keep, ticket)
        else:
            if ticket is not None:
                ticket.restore_weights()
                ticket.restore_optimizers()
            self._held.set(unit_masks(self._target.dense, keep, self._parameters))
        gathered = self.scores.gathered
        self._start(self._target, keep)
        if self._options.importance == "movement":
            self.scores.gathered = gathered
        return True

    def _choose(self, progress: float, ranks: Ranks) -> Keep:
        target, importance = self._target, self._options.importance
        if importance in FROM_GRADIENTS and not self.scores.gathered:
            raise PrunusError(NO_GRADIENTS)
        now = target.dense.counts(self._keep)
        living = {g.name: self._keep.get(g.name, list(range(g.size))) for g in target.groups}
        scores = {
            g.name: ranks.agree(self.scores.of(g, importance).cpu()).double()[living[g.name]]
            for g in target.groups
        }
        if target.goal.option != "ratio":
            counts = within_budget(target, now, progress, self._comparable(scores))
        else:
            counts = along_the_way(target, now, progress)
        keep = {}
        for group in (g for g in target.groups if counts[g.atom] < g.section_size):
            left = replace(group, size=len(living[group.name]))
            best = best_units(left, scores[group.name], counts[group.atom])
            keep[group.name] = [living[group.name][unit] for unit in best]
        return keep

    def _comparable(self, scores: Scores) -> Scores:
        """As ``prune`` compares groups where it has no data."""
        importance, groups = self._options.importance, self._target.groups
        if self._target.goal.option == "global":
            lowest = min(0.0, *(float(each.min()) for each in scores.values()))
            scores = {name: each - lowest for name, each in scores.items()}
            return per_channel("l2" if importance == "magnitude" else importance, scores, groups)
        is_damage = importance in DAMAGES and self.scores.gathered.keys() >= scores.keys()
        return scores if is_damage else as_damage(scores)

    def _shrink(self, structure: Structure, keep: Keep, ticket: Ticket | None = None) -> None:
        checks = list(self._checks())
        # The bare model, since a trainer may have wrapped it out of our sight.
        with Surgery(self._model, keeps_values=True) as surgery, self._copies.cutting() as factors:
            before = {name: x.detach() for name, x in named_tensors(self._model).items()}
            values = {} if ticket is None else ticket.values
            surgery.apply(SetValue(name, value) for name, value in values.items())
            torch.clear_autocast_cache()
            cut(surgery, structure, keep, self._keep, checks)
            guard_saving(self._model)
            for check in checks:
                check.run(self._model)
            for edit in surgery.edits:
                if isinstance(edit, SetValue) and edit.tensor not in values:
                    factors[edit.tensor] = scaling(before[edit.tensor], edit.value)
        if ticket is not None:
            ticket.restore_optimizers()
        slice_state(self._optimizers, self._parameters, surgery.edits)
        if ticket is not None:
            ticket.take(list(ticket.values))
        for wrapper in ddp_wrappers(self._model):
            rebuild_buckets(wrapper)

    def _checks(self) -> Iterator[Check]:
        """Whatever runs before the cut must run after it."""
        yield from (observe(self._model, example) for example in self._examples)
        extra = [
            Check(call, False, None, False) for call in variants(self._model, self._examples[0])
        ]
        for check in extra + [Check(call, True, None, False) for call in self._examples]:
            try:
                check.run(self._model)
            except PrunusError:
                continue
            yield check

    def state_dict(self) -> dict[str, Any]:
        return {
            "target": self._target.as_json,
            "keep": json.dumps(self._keep),
            "scores": {name: s.to("cpu", copy=True) for name, s in self.scores.gathered.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        target = self._options.stored_target(state["target"])
        structure = target.dense
        keep = WidthCut(json.loads(state["keep"]), structure).validated()
        device = next(iter(self._parameters.values())).device
        gathered = {name: scores.to(device) for name, scores in state["scores"].items()}
        if not self._has_shapes(structure, keep if self._options.shrink else {}):
            is_further = all(set(keep.get(k, [-1])) <= set(v) for k, v in self._keep.items())
            if not (
                is_further and self._options.shrink and self._has_shapes(structure, self._keep)
            ):
                raise PrunusError(
                    "This state is of another model, or of units that this one has lost since. "
                    "Load it with a freshly built model of the kind that it was saved with."
                )
            self._shrink(structure, keep)
        self._start(target, keep)
        self.scores.gathered = gathered

    def _has_shapes(self, structure: Structure, keep: Keep) -> bool:
        shapes = structure.shapes_after(keep)
        copied = {id(p) for copy in self._copies.inside() for p in copy.parameters()}
        own = {name: p for name, p in self._parameters.items() if id(p) not in copied}
        return all(list(p.shape) == shapes.get(name) for name, p in own.items())
