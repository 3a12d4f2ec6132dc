"""Win back what a cut lost, by fitting the cut model to the dense one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor, nn

from prunus.base.arguments import choice
from prunus.base.parking import parked
from prunus.base.stream.state import current_stream
from prunus.calibration.passes import Calibration
from prunus.calibration.polishing import polish
from prunus.calibration.quality import Quality
from prunus.calibration.splitting import Splitter
from prunus.calibration.stages import find_stages
from prunus.calibration.stream_fit import Junction, fit_stream
from prunus.calibration.survivors import Survivors
from prunus.calibration.teacher import dense_copy
from prunus.calibration.tuning import MOST_STEPS, tune
from prunus.coupling.matrices import is_transposed
from prunus.cuts.analysis import Analysis
from prunus.cuts.blocks.residuals import Branch
from prunus.cuts.session import Session
from prunus.surgery import SetValue
from prunus.tracing.tape import Trait, Value

Effort = Literal["quick", "normal", "high"]
EFFORTS: tuple[str, ...] = get_args(Effort)


def check_effort(effort: object) -> str:
    return choice("effort", effort, EFFORTS)


@dataclass
class Repair:
    """For a model whose modules still have the names that they have in ``analysis``."""

    session: Session
    analysis: Analysis  # of the dense model
    calibration: Calibration
    dense: nn.Module

    @staticmethod
    def before_cut(session: Session, analysis: Analysis, calibration: Calibration) -> Repair | None:
        dense = dense_copy(calibration)
        return None if dense is None else Repair(session, analysis, calibration, dense)

    def run(self, keep: Mapping[str, list[int]], dropped: Sequence[str], effort: str) -> None:
        """``dropped`` are blocks and layers for which stubs stand in by now."""
        survivors = Survivors(self.analysis.findings, keep)
        junctions = list(self._junctions(self.analysis.depth.within(dropped)))
        thorough = effort == "high"
        # Each step is a pass through the whole model, which a stream would read from disk.
        polishes = bool(dropped) and effort != "quick" and not current_stream()
        if not (junctions or thorough or polishes):
            return
        quality = self._quality()
        if junctions:
            values = fit_stream(self.calibration, self.dense, junctions, survivors)
            quality = self._keep_if_better(values, quality)
        if thorough:
            quality = self._keep_if_better(self._tuned(survivors, dropped), quality)
        if polishes:
            pieces = self._splitter().for_steps(self.calibration.batches)
            self._keep_if_better(polish(self.calibration, self.dense, pieces), quality)

    def _splitter(self) -> Splitter:
        return Splitter(self.dense, self.session.examples[0])

    def _quality(self) -> Quality | None:
        reference = self.session.reference()
        return reference.measure(self.session.model) if reference else None

    def _keep_if_better(self, values: dict[str, Tensor], quality: Quality | None) -> Quality | None:
        """The held-out data decides. Returns the quality of the model that results."""
        if not values:
            return quality
        surgery = self.session.surgery
        earlier = {name: parked(surgery.tensor(name).detach()) for name in values}
        surgery.apply(SetValue(*item) for item in values.items())
        found = self._quality()
        if found is None or quality is None or found.is_no_worse_than(quality):
            return found
        surgery.apply(SetValue(*item) for item in earlier.items())
        return quality

    def _tuned(self, survivors: Survivors, dropped: Sequence[str]) -> dict[str, Tensor]:
        blocks, calibration = self.analysis.depth, self.calibration
        gone = set(blocks.within(dropped))
        emptied = [layer for layer, names in blocks.layers.items() if gone.issuperset(names)]
        stages = find_stages(blocks.graph.run, blocks.layers, emptied)
        if not stages:
            calibration.note("The blocks were not tuned, since no module can run by itself.")
            return {}
        splitter = self._splitter()
        whole = calibration.fitting(share=0.4)
        pieces = splitter.for_steps(whole)
        room = int(0.4 * calibration.room * len(pieces) / max(len(whole), 1))
        pieces = splitter.varied(pieces, min(room, MOST_STEPS))
        return tune(calibration, self.dense, stages, survivors, pieces, self.session.held_out or [])

    def _junctions(self, gone: Sequence[str]) -> Iterator[Junction]:
        """A branch also makes up for the dropped ones that follow it on the same stream."""
        branches = self.analysis.depth.branches
        names = list(branches)
        for index, name in enumerate(names):
            layer = None if name in gone else self._last_layer(branches[name])
            if layer is None:
                continue
            target, stream = layer, branches[name].edges[0].node.outputs[0]
            for later in names[index + 1 :]:
                edge, last = branches[later].edges[0], self._last_layer(branches[later])
                if later not in gone or last is None or _origin(edge.other) is not stream:
                    break
                target, stream = last, edge.node.outputs[0]
            yield Junction(layer, stream, target)

    def _last_layer(self, branch: Branch) -> str | None:
        """The one whose output becomes what the branch adds, if it can be refitted."""
        if len(branch.edges) > 1:
            return None
        size, position = _size(branch.edges[0].operand), self.analysis.depth.graph.position
        nodes = [n for n in branch.core if n.weight and n.macs and _size(n.outputs[0]) >= size]
        last = max(nodes, key=position.__getitem__, default=None)
        name = last.weight.weight if last and last.weight else None
        layer = self.calibration.consumers.layers.get(name or "")
        if layer is None or layer.problem or not layer.is_single or is_transposed(layer.node):
            return None
        return layer.name


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _origin(value: Value) -> Value:
    while value.source and Trait.SAME_VALUES in value.source.traits:
        value = value.source.inputs[0]
    return value
