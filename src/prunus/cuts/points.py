"""Try cuts on a model and take them back, keeping all that it takes to make each again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor, nn

from prunus.base.comparing import difference, rounding
from prunus.base.copies import shared_copy
from prunus.base.errors import PrunusError
from prunus.base.quantized import stored_bytes
from prunus.base.state import Snapshot, named_tensors
from prunus.base.support import require_supported, unwrap
from prunus.calibration.quality import Quality
from prunus.cuts.plan.plan import Report
from prunus.cuts.pruning import Pruning
from prunus.cuts.session import Session
from prunus.cuts.width.speed import measure_speedup
from prunus.libraries.registry import network_of
from prunus.surgery import Quantize, SetValue, Surgery

SAMPLE = 64  # values of each parameter

Score = Callable[[nn.Module], Any]


@dataclass(frozen=True)
class Point:
    """One size of a model. ``seconds`` is the example's latency, and ``score`` the user's."""

    report: Report = field(repr=False)
    params: int
    macs: int
    bytes: int
    seconds: float | None
    score: float | None
    quality: Quality | None
    values: dict[str, Tensor] = field(repr=False, compare=False)  # refitted, by their new names
    dense_sample: list[Tensor] = field(repr=False, compare=False)

    def apply(self, model: Any) -> Report:
        """Make the model this one, in place and with its refitted weights. No data is needed.

        Args:
            model: The dense model that the point was measured on, or a copy of it.
        """
        model = network_of(model)
        require_supported(unwrap(model))
        sample = _sample(unwrap(model))
        if self.values and difference(sample, self.dense_sample) > rounding(sample, 0):
            raise PrunusError(
                "This model's weights are not those that the point was refitted to. Nothing was "
                "changed. Run trade_off again, or apply point.report.plan, which holds no weights."
            )
        with Surgery(model) as surgery:
            return self.apply_in(surgery)

    def apply_in(self, surgery: Surgery) -> Report:
        self.report.plan.apply_in(surgery, {})
        surgery.apply(SetValue(*item) for item in self.values.items())
        return self.report

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain values, ready for JSON."""
        names = ("params", "macs", "bytes", "seconds", "score")
        quality = self.quality.to_dict() if self.quality else None
        return {**{name: getattr(self, name) for name in names}, "quality": quality}


class Explorer:
    """Each point leaves the model as it was."""

    def __init__(self, pruning: Pruning, score: Score | None, timed: bool = False) -> None:
        self.pruning, self.session, self.score = pruning, pruning.session, score
        self._dense = shared_copy(self.session.served) if timed else None
        self._seconds: float | None = None  # the dense model's
        self._sample = _sample(self.session.model)

    def dense(self) -> Point:
        return self._point(self._whole)

    def at(self, share: float) -> Point:
        return self._point(lambda: self.pruning.cut(share))

    def _whole(self) -> Report:
        plan = self.pruning.analysis.plan_for({}, ())
        return self.session.judge(plan.apply_in(self.session.surgery, {}), "")

    def _point(self, cut: Callable[[], Report]) -> Point:
        model, edits = self.session.model, self.session.surgery.edits
        snapshot, count = Snapshot(model), len(edits)
        try:
            report = cut()
            values = _refitted(self.session, snapshot, count)
            size = sum(map(stored_bytes, (*model.parameters(), *model.buffers())))
            figures = report.params_after, report.macs_after, size, self._latency()
            return Point(report, *figures, self._scored(), report.quality, values, self._sample)
        finally:
            snapshot.restore()
            del edits[count:]

    def _latency(self) -> float | None:
        """Timed in turns with the dense model, so that a change of load shifts no point."""
        if self._dense is None:
            return None
        model, findings = shared_copy(self.session.served), self.pruning.analysis.findings
        speed = self.session.ranks.agree(measure_speedup(self._dense, model, findings))
        if self._seconds is None:
            self._seconds = speed.seconds_before
            return self._seconds
        return self._seconds / speed.factor

    def _scored(self) -> float | None:
        if self.score is None:
            return None
        result = self.score(self.session.model.eval())
        if isinstance(result, Tensor) and result.numel() == 1:
            result = result.item()
        if not isinstance(result, Real):
            raise PrunusError(f"score(model) must return one number, not {result!r}.")
        return self.session.ranks.agree(float(result))


def _sample(model: nn.Module) -> list[Tensor]:
    """Enough of the weights to tell this model from one that was trained further."""
    return [each.detach().flatten()[:SAMPLE].cpu().clone() for each in model.parameters()]


def _refitted(session: Session, before: Snapshot, since: int) -> dict[str, Tensor]:
    """The tensors that were given new values, under the names that they have now."""
    edits = session.surgery.edits[since:]
    tensors = named_tensors(session.model).items()
    if any(isinstance(edit, Quantize) for edit in edits):  # then few stay as they were
        kept = session.model.state_dict().keys()
        return {name: tensor.detach().cpu() for name, tensor in tensors if name in kept}
    refitted = {id(before.tensors[edit.tensor]) for edit in edits if isinstance(edit, SetValue)}
    return {name: tensor.detach().cpu() for name, tensor in tensors if id(tensor) in refitted}
