"""``prune``: analyse, plan and cut in one call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from prunus.base.errors import PrunusError
from prunus.base.ranks import Distributed
from prunus.base.state import count_bytes
from prunus.calibration.data import Progress
from prunus.calibration.gradients import Loss
from prunus.calibration.memory import MAX_MEMORY
from prunus.calibration.splitting import HELD_OUT
from prunus.coupling.selection import Ratio, Selectors, listed
from prunus.cuts.analysis import NothingToCut
from prunus.cuts.experts.removal import remove_experts, warn_of_lists
from prunus.cuts.floor import HELD_OUT_TO_DECIDE, Floor, smallest_above
from prunus.cuts.mixing import BudgetKinds
from prunus.cuts.plan.plan import Report
from prunus.cuts.points import Score
from prunus.cuts.pruning import Pruning
from prunus.cuts.repair import Effort
from prunus.cuts.session import open_session
from prunus.cuts.uniform.runtimes import RuntimeName, runtime_for
from prunus.cuts.width.goals import Goal
from prunus.cuts.width.importance import UnitImportance
from prunus.cuts.width.method import Method, Refit
from prunus.libraries.registry import network_of
from prunus.quantization import after_pruning

MAX_STEPS = 1000
NO_DATA = (
    "No data was given, so nothing was refitted. A pretrained model loses much of its accuracy "
    "that way: prune it with data, or fine-tune it now."
)


def prune(
    model: Any,
    example: Any = None,
    *,
    ratio: Ratio | None = None,
    keep_params: float | None = None,
    keep_macs: float | None = None,
    keep_bytes: float | None = None,
    speedup: float | None = None,
    min_score: float | None = None,
    score: Score | None = None,
    min_agreement: float | None = None,
    bits: Literal[8, 4] | None = None,
    effort: Effort = "normal",
    max_ratio: Ratio | None = None,
    kinds: BudgetKinds | None = None,
    only: Selectors | None = None,
    ignore: Selectors | None = None,
    round_to: int | None = None,
    data: Iterable[Any] | None = None,
    importance: UnitImportance | None = None,
    loss: Loss | None = None,
    refit: Refit | None = None,
    global_ranking: bool = False,
    steps: int = 1,
    reestimate_bn: bool = False,
    max_memory: int = MAX_MEMORY,
    distributed: Distributed = True,
    uniform: bool = False,
    target: RuntimeName | None = None,
    more_examples: Iterable[Any] = (),
    progress: Progress | None = None,
) -> Report:
    """Make the model smaller, in place. If anything fails, it stays exactly as it was.

    Give one of ``ratio``, ``keep_params``, ``keep_macs``, ``keep_bytes``, ``speedup``,
    ``min_score`` and ``min_agreement``.

    Args:
        model: Any module, also inside DDP, ``torch.compile`` or ``prunus.compile``. Or a library's
            object that holds one, such as a pipeline or a ``YOLO``.
        example: One input: a tensor, a tuple of arguments, a dict of keyword arguments,
            ``prunus.Inputs`` or a function of the model. A library's model needs none.
        ratio: The share to remove from each group, or a mapping from selectors to shares.
        keep_params: The share of the parameters to keep. The least damaging units go.
        keep_macs: The share of the example's multiply-accumulates to keep.
        keep_bytes: With ``bits``, the share of the parameters' bytes to keep.
        speedup: How many times faster the example should run, as timed on this machine.
        min_score: Find the model with the fewest MACs whose ``score`` is at least this.
        score: A function from a model to a number, where higher is better. It is called at most 8
            times, in eval mode and without gradients.
        min_agreement: Find the model with the fewest MACs that agrees this far with the dense one
            on held-out data, such as 0.95 for the same top prediction.
        bits: Then ``quantize`` the model to 8 or 4 bits. A floor is met by the quantised model, and
            at 4 bits ``round_to`` is the group size by default.
        effort: With data, how much work goes into keeping quality. "quick" refits each matrix.
            "normal" also tries a deep budget out, and refits the residual stream. "high" then
            tunes block by block, by gradient descent.
        max_ratio: The most that any group may lose, or a mapping. With a budget, 0.9 by default.
        kinds: The kinds of group to cut. By default hidden, heads and kv_heads. With data,
            "blocks" or "layers" let a budget or a floor drop those too.
        only: Selectors (names, globs, kinds or modules) of the only groups to cut.
        ignore: Selectors of groups to leave whole.
        round_to: Widths become multiples of this. By default 8 or 16, for wide layers.
        data: Batches in the form of the example, with no labels needed. Units are then chosen by
            their effect, and the layers that consume them are refitted. A library's model also
            takes texts, pairs of texts, images, or the path of a file or folder.
            An eighth stays out of every fit, for the report's quality.
        importance: How units are ranked: a name, or a function from a group to a score for each
            unit. By default "obs" with data and "l2" without.
        loss: A function of the output and the batch, for the importances that use gradients.
            By default, the distance from the model's own output.
        refit: True refits weights, "bias" only biases, False nothing. True by default with data.
        global_ranking: With ``ratio``, rank the units of all groups together.
        steps: Cut in this many steps, and rank anew before each.
        reestimate_bn: Measure BatchNorm's statistics again on the data after the cut.
        max_memory: The bytes that calibration may hold, beside the model.
        distributed: Under ``torchrun``, call this on all ranks, which then share the data. Pass a
            process group for those ranks only, or False to work alone.
        uniform: Keep to widths that the model's config can state, so that its own library loads it.
        target: Keep to widths that this runtime takes. "llama.cpp" and "vllm" imply ``uniform``.
        more_examples: Further inputs, which reach code that the example does not.
        progress: Called with the name of a stage, the steps done in it and their total.
    """
    floor = Floor.of(score, min_score, min_agreement)
    asked = after_pruning.asked_for(bits, keep_bytes, speedup)
    shares = {"keep_params": keep_params, "keep_macs": keep_macs, "keep_bytes": keep_bytes}
    floors = {"min_score": min_score, "min_agreement": min_agreement}
    goal = Goal.of(global_ranking, ratio=ratio, **shares, speedup=speedup, **floors)
    if keep_bytes is not None:  # which share of them, the analysis will tell
        goal = Goal("keep_params", 1.0)
    method = Method.of(importance, refit, reestimate_bn, has_data=data is not None, effort=effort)
    if min_agreement is not None and data is None:
        raise PrunusError("min_agreement needs data. Pass some batches of inputs.")
    runtime = runtime_for(target, network_of(model), round_to)
    if asked and runtime and runtime.name == "llama.cpp":
        raise PrunusError("llama.cpp has a quantiser of its own. Leave out bits.")
    _check_steps(steps, uniform or bool(runtime))
    # Without data, a timing or random numbers, every rank gets the same result by itself.
    may_differ = data is not None or bool(speedup or floor) or method.importance == "random"
    with open_session(
        model,
        example,
        more_examples,
        data=data,
        loss=loss,
        max_memory=max_memory,
        distributed=may_differ and distributed,
        progress=progress,
        hold_out=HELD_OUT if min_agreement is None else HELD_OUT_TO_DECIDE,
    ) as session:
        if asked and keep_bytes is not None:
            asked = replace(asked, most_bytes=keep_bytes * count_bytes(session.model))

        selectors = listed(kinds=kinds, only=only, ignore=ignore)
        rounding = round_to if runtime else after_pruning.rounding(asked, round_to)
        finish = after_pruning.then_quantize(session, asked) if asked else None

        def cut() -> Report:
            pruning = Pruning(
                session,
                method,
                goal,
                selectors,
                max_ratio=max_ratio,
                round_to=rounding,
                uniform=runtime or uniform,
                steps=steps,
                finish=finish,
            )
            if asked and keep_bytes is not None:
                least = pruning.least_share()
                return pruning.cut(after_pruning.share_within_bytes(pruning.analysis, asked, least))
            return smallest_above(pruning, floor) if floor else pruning.cut()

        experts = None
        if goal.option == "ratio" and not (uniform or runtime):
            experts = remove_experts(session, goal.value, max_ratio, selectors)
        else:
            warn_of_lists(session, selectors)
        try:
            report = session.sparing_broken_groups(cut)
            if experts:  # the later quality is against the dense model too
                report = replace(experts.then(report), quality=report.quality)
        except NothingToCut as error:
            if experts is None:
                if rounding != round_to:
                    raise NothingToCut(f"{error} At 4 bits, round_to is {rounding}.") from None
                raise
            report = finish(experts) if finish else session.judge(experts, "a lower ratio")
    if global_ranking and ratio is None:
        report = report.noting("global_ranking has no effect without ratio.")
    return report.noting(NO_DATA) if data is None else report


def _check_steps(steps: int, uniform: bool) -> None:
    if type(steps) is not int or not 1 <= steps <= MAX_STEPS:
        raise PrunusError(f"steps is a whole number from 1 to {MAX_STEPS}, not {steps!r}.")
    if uniform and steps > 1:
        raise PrunusError("uniform works in one step. Leave out one of uniform and steps.")
