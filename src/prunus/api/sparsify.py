"""``sparsify``: choose masks, and zero the weights under them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from prunus.api.prune import check_data_options
from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.base.ranks import Ranks
from prunus.base.support import require_supported, unwrap
from prunus.calibration.data import Progress, read_batches, silent
from prunus.calibration.gradients import Loss
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.passes import Calibration
from prunus.coupling.magnitude import require_finite_weights
from prunus.coupling.selection import Ratio, Selectors, check_ratio
from prunus.cuts.analysis import Analysis, analyze
from prunus.cuts.width.goals import Goal, Target
from prunus.cuts.width.importance import FROM_DATA, FROM_WEIGHTS, Importance
from prunus.cuts.width.method import Method, PruningStep
from prunus.masks.channels import FOR_UNITS, by_group, choose_channels, unit_masks
from prunus.masks.config import Align, ConfigList
from prunus.masks.config_file import Config
from prunus.masks.elements import WITH_DATA, WITHOUT_DATA, mask_elements
from prunus.masks.formats import Masks, as_nni
from prunus.masks.patterns import Pattern
from prunus.masks.requests import MaskableWeights, Requests
from prunus.masks.weights import Weight, require_values
from prunus.surgery import SetValue, Surgery


def sparsify(
    model: nn.Module,
    example: Any = None,
    *,
    sparsity: Ratio | None = None,
    pattern: str = "unstructured",
    config: Config | None = None,
    kinds: str | Iterable[str] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    importance: Importance | None = None,
    loss: Loss | None = None,
    global_ranking: bool = False,
    max_memory: int = MAX_MEMORY,
    distributed: bool = True,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Masks:
    """Zero some of the model's weights in place, and return the masks in NNI's format.

    No shape changes: ``shrink`` does that. If anything fails, the model stays exactly as it was.
    Under ``torchrun``, call it on all ranks.
    """
    model, form = unwrap(model), Pattern.parse(pattern)
    method = resolve_importance(importance, data is not None)
    _check_options(form, sparsity, global_ranking, config, only, ignore)
    check_data_options(max_memory, loss, data)
    for require in (require_supported, require_values, require_finite_weights):
        require(model)
    ranks = Ranks.of(distributed and (data is not None or method == "random"))
    with Surgery(model) as surgery, ranks.together():
        job = _Job(surgery, ranks, method)
        job.look(example, more_examples, data)
        if job.calibration:
            job.calibration.loss, job.calibration.max_memory = loss, int(max_memory)
            job.calibration.progress = progress or silent
        if config is not None:
            parsed = ConfigList(config, job.weights, form)
            job.mask(parsed.requests, kinds, round_to)
            job.align(parsed.aligned)
        elif form.kind == "channel":
            selectors = {"kinds": kinds, "only": only, "ignore": ignore}
            job.mask_as_pruned(sparsity, global_ranking, selectors, round_to)
        else:
            requests = job.weights.requests(form, sparsity, global_ranking, only, ignore)
            job.mask(requests, kinds, round_to)
    if job.notes:
        warnings.warn("\n".join(job.notes), stacklevel=2)
    return as_nni({w: job.masks[w] for w in job.weights.all.values() if w in job.masks})


class _Job:
    """One call of ``sparsify``, and the masks that it has applied so far."""

    def __init__(self, surgery: Surgery, ranks: Ranks, importance: Importance) -> None:
        self.surgery, self.ranks, self.importance = surgery, ranks, importance
        self.masks: dict[Weight, Tensor] = {}
        self.notes: list[str] = []
        self.calibration: Calibration | None = None

    def look(self, example: Any, more_examples: Iterable[Any], data: Iterable[Any] | None) -> None:
        """Without an example, the first batch serves."""
        model, batches = self.surgery.model, []
        if data is not None:
            batches = read_batches(data, (lambda _: None) if example is None else as_call(example))
            example = batches[0].call if example is None else example
        self._found = (
            None if example is None else analyze(model, example, more_examples=more_examples)
        )
        self.weights = MaskableWeights(model, self._found.findings if self._found else None)
        if self._found and data is not None:
            own = self.ranks.share(data, batches)
            self.calibration = Calibration(
                model, self._found.findings, own, notes=self.notes, ranks=self.ranks
            )

    @property
    def analysis(self) -> Analysis:
        if self._found is None:
            raise PrunusError(
                "Channel masks follow the coupled groups, and finding those takes an example "
                "input: sparsify(model, example, ...)."
            )
        return self._found

    def mask(
        self, requests: Requests, kinds: str | Iterable[str] | None, round_to: int | None
    ) -> None:
        channels = {w: each for w, each in requests.items() if each.pattern.kind == "channel"}
        if channels:
            if not (groups := by_group(self.analysis, channels, kinds, self.notes)):
                raise PrunusError("\n".join(["No channel can be masked.", *self.notes]))
            self._apply_units(*choose_channels(self._step(), groups, round_to))
        elif kinds is not None or round_to is not None:
            raise PrunusError("kinds and round_to are for pattern='channel'. Leave them out.")
        if elements := {w: each for w, each in requests.items() if w not in channels}:
            self._apply(*mask_elements(elements, self.importance, self.calibration, self.notes))

    def mask_as_pruned(
        self, sparsity: Any, global_ranking: bool, selectors: dict[str, Any], round_to: int | None
    ) -> None:
        """The units that ``prune`` would remove with this ratio."""
        analysis, step = self.analysis, self._step()
        for share in sparsity.values() if isinstance(sparsity, Mapping) else [sparsity]:
            check_ratio(share, "sparsity")
        goal = Goal.of(global_ranking, ratio=sparsity)
        target = Target(goal, analysis, selectors, None, round_to)
        names = {name: name for name in analysis.structure.by_name}
        counts = target.counts(analysis, names, 1, step.comparable, silent, analysis.model)
        counts = self.ranks.agree(counts)
        groups = [group for group in analysis.groups if counts[group.atom] < group.section_size]
        self._apply_units(*step.choose(groups, counts))

    def align(self, aligned: Mapping[Weight, Align]) -> None:
        for target, align in aligned.items():
            if align.source in self.masks:
                self._apply({target: align.mask(target, self.masks[align.source])}, {})

    def _step(self) -> PruningStep:
        importance = FOR_UNITS.get(self.importance, self.importance)
        method = Method(importance, refit=importance == "obs", reestimate_bn=False)
        return PruningStep(method, self.analysis, self.calibration, self.ranks)

    def _apply_units(self, keep: Mapping[str, list[int]], values: dict[str, Tensor]) -> None:
        weights = self.weights.all
        found = unit_masks(self.analysis.structure, keep, weights)
        self._apply({weights[name]: mask for name, mask in found.items()}, values)

    def _apply(self, masks: Mapping[Weight, Tensor], values: dict[str, Tensor]) -> None:
        values = self.ranks.broadcast(values)
        self.surgery.apply(SetValue(name, values.pop(name)) for name in list(values))
        agreed = self.ranks.broadcast({w.name: m.to(w.tensor.device) for w, m in masks.items()})
        for weight in masks:
            mask = agreed[weight.name]
            self.masks[weight] = mask = mask & self.masks[weight] if weight in self.masks else mask
            self.surgery.set_value(weight.name, weight.tensor.masked_fill(~mask, 0))


def resolve_importance(importance: Importance | None, has_data: bool) -> Importance:
    if importance is None:
        return "sparsegpt" if has_data else "magnitude"
    if callable(importance):
        return importance
    known = dict.fromkeys((*WITHOUT_DATA, *WITH_DATA, *FROM_WEIGHTS, *FROM_DATA))
    name = choice("The importance", importance, known)
    if needs_data(name) and not has_data:
        raise PrunusError(f"The importance {name!r} needs data. Pass some batches of inputs.")
    return name


def needs_data(importance: Importance) -> bool:
    return importance in WITH_DATA + FROM_DATA


def _check_options(
    pattern: Pattern,
    sparsity: Ratio | None,
    pooled: bool,
    config: Config | None,
    only: Selectors | None,
    ignore: Selectors | None,
) -> None:
    if config is not None and (pooled or any(o is not None for o in (sparsity, only, ignore))):
        raise PrunusError(
            "A config says what to mask. Leave out sparsity, global_ranking, only and ignore."
        )
    if config is None and sparsity is None and pattern.kind != "n:m":
        raise PrunusError("Say how much to zero, such as a sparsity of 0.5, or pass a config.")
    if pooled and pattern.kind == "n:m":
        raise PrunusError(f"{pattern} masks every layer alike. Leave out global_ranking.")
