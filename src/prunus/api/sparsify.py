"""``sparsify``: choose masks, and zero the weights under them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, Literal

from prunus.base.errors import PrunusError
from prunus.base.ranks import Distributed
from prunus.calibration.data import Progress
from prunus.calibration.gradients import Loss
from prunus.calibration.memory import MAX_MEMORY
from prunus.coupling.magnitude import require_finite_weights
from prunus.coupling.selection import Kinds, Ratio, Selectors
from prunus.cuts.session import open_session
from prunus.cuts.width.importance import UnitImportance
from prunus.masks.config import ConfigList
from prunus.masks.config_file import Config
from prunus.masks.formats import Masks, as_nni
from prunus.masks.masking import Masking, resolve_importance
from prunus.masks.patterns import Pattern
from prunus.masks.weights import require_values


def sparsify(
    model: Any,
    example: Any = None,
    *,
    sparsity: Ratio | None = None,
    pattern: str = "unstructured",
    config: Config | None = None,
    kinds: Kinds | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    importance: UnitImportance | Literal["wanda", "sparsegpt"] | None = None,
    loss: Loss | None = None,
    global_ranking: bool = False,
    max_memory: int = MAX_MEMORY,
    distributed: Distributed = True,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Masks:
    """Zero some of the model's weights in place, and return the masks in NNI's format.

    No shape changes: ``shrink`` does that. If anything fails, the model stays exactly as it was.

    Args:
        model: Any module with real weights.
        example: One input, as for ``prune``. Channel masks need it. By default the first batch.
        sparsity: The share of each weight to zero, or a mapping from selectors to shares.
        pattern: "unstructured", "channel", N:M such as "2:4", or blocks such as "4x4".
        config: An NNI ``config_list``, or its JSON or YAML file, in place of ``sparsity``.
        kinds: For channel masks, the kinds of group to mask.
        only: Selectors (names, globs or modules) of the only layers to mask.
        ignore: Selectors of layers to leave dense.
        round_to: For channel masks, the widths that stay become multiples of this.
        data: Batches in the form of the example, for the importances that need them.
        importance: How weights are ranked. By default "sparsegpt" with data, which also corrects
            the weights that stay, and "magnitude" without. Channels take those of ``prune`` too.
        loss: A function of the output and the batch, for the importances that use gradients.
            By default, the distance from the model's own output.
        global_ranking: Rank the weights of all layers together.
        max_memory: The bytes that calibration may hold, beside the model.
        distributed: Under ``torchrun``, call this on all ranks, which then share the data. Pass a
            process group for those ranks only, or False to work alone.
        more_examples: Further inputs, which reach code that the example does not.
        progress: Called with the name of a stage, the steps done in it and their total.
    """
    form = Pattern.parse(pattern)
    method = resolve_importance(importance, data is not None)
    _check_options(form, sparsity, global_ranking, config, only, ignore)
    may_differ = data is not None or method == "random"
    with open_session(
        model,
        example,
        more_examples,
        data=data,
        loss=loss,
        max_memory=max_memory,
        distributed=may_differ and distributed,
        progress=progress,
        needs_example=False,
    ) as session:
        require_values(session.model)
        require_finite_weights(session.model)
        job = Masking(session, method)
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
