"""``sparsify``: choose masks, and zero the weights under them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from prunus.analyzing import analyze
from prunus.calibration.data import Progress, read_batches, silent
from prunus.calibration.gradients import Loss
from prunus.calibration.session import Calibration
from prunus.errors import PrunusError
from prunus.inputs import as_call
from prunus.masks.channels import by_group, mask_channels
from prunus.masks.config import Align, ConfigList
from prunus.masks.config_file import Config
from prunus.masks.elements import WITH_DATA, WITHOUT_DATA, Chosen, mask_elements
from prunus.masks.formats import Masks, as_nni
from prunus.masks.patterns import Pattern
from prunus.masks.requests import Request, Requests, Weights
from prunus.masks.weights import Weight, require_values
from prunus.planning.magnitude import require_finite_weights
from prunus.planning.selection import Ratio, Selectors
from prunus.pruning.importance import FROM_DATA, FROM_WEIGHTS
from prunus.support import require_supported, unwrap
from prunus.surgery import SetValue, Surgery


def sparsify(
    model: nn.Module,
    example: Any = None,
    *,
    sparsity: Ratio | None = None,
    pattern: str = "unstructured",
    scope: str = "layer",
    importance: str | None = None,
    data: Iterable[Any] | None = None,
    loss: Loss | None = None,
    config: Config | None = None,
    kinds: str | Iterable[str] | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Masks:
    """Zero some of the model's weights in place, and return the masks in NNI's format.

    No shape changes: ``shrink`` does that. If anything fails, the model stays exactly as it was.
    """
    model, form = unwrap(model), Pattern.parse(pattern)
    method = resolve_importance(importance, data is not None)
    pooled = _check_options(form, sparsity, scope, config, only, ignore)
    for require in (require_supported, require_values, require_finite_weights):
        require(model)
    call = (lambda _: None) if example is None else as_call(example)
    batches = None if data is None else read_batches(data, call)
    if example is None and batches:
        example = batches[0].call
    analysis = None if example is None else analyze(model, example, more_examples=more_examples)
    weights, notes = Weights(model, analysis.findings if analysis else None), list[str]()
    calibration = None
    if analysis and batches:
        calibration = Calibration(
            model, analysis.findings, batches, loss, progress or silent, notes
        )

    requests: Requests = {}
    aligned: dict[Weight, Align] = {}
    if config is not None:
        parsed = ConfigList(config, weights, form)
        requests, aligned = parsed.requests, parsed.aligned
    elif form.kind != "channel":
        requests = weights.requests(form, sparsity, pooled, only, ignore)
    channels = {w: request for w, request in requests.items() if request.pattern.kind == "channel"}
    elements = {w: request for w, request in requests.items() if w not in channels}

    masks: dict[Weight, Tensor] = {}
    with Surgery(model) as surgery:
        if channels or not requests:
            if analysis is None:
                raise PrunusError(
                    "Channel masks follow the coupled groups, and finding those takes an example "
                    "input: sparsify(model, example, ...)."
                )
            if channels:
                groups = by_group(analysis, channels, kinds, notes)
            else:
                assert sparsity is not None
                shares = analysis.selection.ratios(sparsity, kinds, only, ignore).items()
                groups = {g: Request(form, s, pool=s if pooled else None) for g, s in shares}
            if notes and not groups:
                raise PrunusError("\n".join(["No channel can be masked.", *notes]))
            chosen = mask_channels(analysis, weights.all, groups, method, calibration, round_to)
            _apply(surgery, masks, chosen)
        elif kinds is not None or round_to is not None:
            raise PrunusError("kinds and round_to are for pattern='channel'. Leave them out.")
        if elements:
            _apply(surgery, masks, mask_elements(elements, method, calibration, notes))
        for target, align in aligned.items():
            if align.source in masks:
                _apply(surgery, masks, ({target: align.mask(target, masks[align.source])}, {}))
    if notes:
        warnings.warn("\n".join(notes), stacklevel=2)
    return as_nni({weight: masks[weight] for weight in weights.all.values() if weight in masks})


def resolve_importance(importance: str | None, has_data: bool) -> str:
    if importance is None:
        return "sparsegpt" if has_data else "magnitude"
    name = str(importance).strip().lower()
    if name not in (*WITHOUT_DATA, *WITH_DATA, *FROM_WEIGHTS, *FROM_DATA):
        raise PrunusError(
            f"There is no importance {importance!r}. Use {', '.join(WITHOUT_DATA + WITH_DATA)} or, "
            "for channels, a name that prune takes."
        )
    if needs_data(name) and not has_data:
        raise PrunusError(f"The importance {name!r} needs data. Pass some batches of inputs.")
    return name


def needs_data(importance: str) -> bool:
    return importance in WITH_DATA + FROM_DATA


def _check_options(
    pattern: Pattern,
    sparsity: Ratio | None,
    scope: str,
    config: Config | None,
    only: Selectors | None,
    ignore: Selectors | None,
) -> bool:
    """Returns whether the ranking is global."""
    if scope not in ("layer", "global"):
        raise PrunusError(f"scope is 'layer' or 'global', not {scope!r}.")
    pooled = scope == "global"
    if config is not None and (pooled or any(o is not None for o in (sparsity, only, ignore))):
        raise PrunusError("A config says what to mask. Leave out sparsity, scope, only and ignore.")
    if config is None and sparsity is None and pattern.kind != "n:m":
        raise PrunusError("Say how much to zero, such as a sparsity of 0.5, or pass a config.")
    if pooled and pattern.kind == "n:m":
        raise PrunusError(f"{pattern} masks every layer alike, so its scope cannot be global.")
    return pooled


def _apply(surgery: Surgery, masks: dict[Weight, Tensor], chosen: Chosen) -> None:
    new, values = chosen
    surgery.apply(SetValue(name, values.pop(name)) for name in list(values))
    for weight, mask in new.items():
        masks[weight] = mask & masks[weight] if weight in masks else mask
        surgery.set_value(weight.name, weight.tensor.masked_fill(~masks[weight], 0))
