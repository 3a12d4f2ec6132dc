"""``prunus prune``: load, calibrate, cut and save."""

from __future__ import annotations

import copy
from typing import Annotated, Any, cast

from torch import nn
from typer import Option

import prunus
from prunus import checkpoint
from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.calibration.quality import DenseAnswers
from prunus.calibration.splitting import HELD_OUT
from prunus.cli import budgets, options, output
from prunus.cli.depth import DropBlocks, WholeLayers, parse_depth
from prunus.cli.examples import calibration, open_with_example, with_input_advice
from prunus.cli.quantize import GroupSize, ThenBits, parse_bits
from prunus.cli.results import is_plain, show_saved
from prunus.cli.streaming import Stream, streamed
from prunus.cli.vocabulary import Vocabulary, trim
from prunus.cuts.floor import HELD_OUT_TO_DECIDE
from prunus.cuts.session import open_session
from prunus.cuts.uniform.runtimes import RUNTIMES, require_plain, runtime_for
from prunus.cuts.width.importance import FROM_DATA, FROM_WEIGHTS, resolve
from prunus.display import export_path
from prunus.quantization.choosing import GROUP_SIZE

DISTILL_LR = 1e-4


def prune(
    model: options.Model,
    *,
    out: options.Out,
    ratio: Annotated[
        list[str] | None,
        Option(
            metavar="[SELECTOR=]SHARE",
            help="The share to remove from each group, such as 0.3 or 30%. Repeat it with "
            "selectors for different shares.",
        ),
    ] = None,
    keep_params: budgets.KeepParams = None,
    keep_macs: budgets.KeepMacs = None,
    keep_bytes: budgets.KeepBytes = None,
    speedup: budgets.Speedup = None,
    min_agreement: budgets.MinAgreement = None,
    effort: budgets.Effort = budgets.EffortChoice.normal,
    max_ratio: budgets.MaxRatio = None,
    global_ranking: budgets.GlobalRanking = False,
    drop_blocks: DropBlocks = None,
    whole_layers: WholeLayers = False,
    data: options.DataOptions,
    no_calibration: Annotated[
        bool, Option("--no-calibration", help="Use no data, not even text that the model writes.")
    ] = False,
    selectors: options.SelectorOptions,
    round_to: options.RoundTo = None,
    importance: Annotated[
        str | None,
        Option(
            help=f"How units are ranked: {', '.join(FROM_WEIGHTS + FROM_DATA)}. "
            "Default: obs with data, else l2."
        ),
    ] = None,
    refit: budgets.Refit = None,
    steps: budgets.Steps = 1,
    reestimate_bn: budgets.ReestimateBn = False,
    max_memory: budgets.MaxMemory = 8,
    uniform: budgets.Uniform = False,
    target: Annotated[
        str | None, Option(help="Keep to widths that llama.cpp, vllm or onnx takes.")
    ] = None,
    vocabulary: Vocabulary = None,
    distill_steps: Annotated[
        int, Option(min=0, help="Then train for this many steps to imitate the dense model.")
    ] = 0,
    distill_lr: Annotated[
        float, Option(min=1e-9, help="The peak learning rate for that.")
    ] = DISTILL_LR,
    bits: ThenBits = None,
    group_size: GroupSize = None,
    stream: Stream = False,
    loading: options.ModelOptions,
    report_file: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Prune a model and save it in a new folder."""
    # Whatever can be refused at once is, before minutes of loading and calibration.
    depth = parse_depth(drop_blocks, whole_layers)
    precision = parse_bits(bits, group_size)
    shares = budgets.parse_shares(ratio, "--ratio") if ratio else None
    goal = budgets.parse_goal(
        shares,
        speedup,
        global_ranking,
        keep_params=keep_params,
        keep_macs=keep_macs,
        keep_bytes=keep_bytes,
        min_agreement=min_agreement,
    )
    if not goal and not depth and not vocabulary:
        raise PrunusError("Say how much to remove, such as --ratio 0.3 or --keep-params 0.5.")
    for_widths = max_ratio, global_ranking, round_to, importance, steps > 1, reestimate_bn
    if not goal and (any(for_widths) or refit == "bias"):
        raise PrunusError(
            "--max-ratio, --global-ranking, --round-to, --importance, --refit bias, --steps and "
            "--reestimate-bn are for pruning widths. Add --ratio or a budget, or leave them out."
        )
    target = None if target is None else choice("--target", target, RUNTIMES)
    needs_config = target is not None and RUNTIMES[target] is not None
    if precision and goal and not (depth or distill_steps or group_size):
        goal["bits"], precision = bits, {}  # in one call, a floor is met by the quantised model
    elif goal and bits == 4 and round_to is None and not needs_config:
        round_to = group_size or GROUP_SIZE
    if keep_bytes is not None and "bits" not in goal:
        raise PrunusError(
            "--keep-bytes needs --bits, and does not go with --group-size, --drop-blocks or "
            "--distill-steps."
        )
    if min_agreement is not None and (depth or precision):
        raise PrunusError(
            "--min-agreement would not hold after a later step. For --drop-blocks add blocks to "
            "--kinds, and with --bits leave out --group-size and --distill-steps."
        )
    if max_ratio:
        goal["max_ratio"] = budgets.parse_shares(max_ratio, "--max-ratio")
    if (uniform or needs_config) and "ratio" in depth:
        depth["whole_layers"] = True
    if target == "llama.cpp" and (vocabulary or bits):
        raise PrunusError(
            "llama.cpp knows a tokenizer by its ids, and has a quantiser of its own. "
            "Leave out --vocabulary and --bits."
        )
    report_file = report_file and export_path(report_file)
    resolve(importance, has_data=not no_calibration)
    checkpoint.require_free(out)
    if no_calibration and data.path is not None:
        raise PrunusError("--no-calibration and --data contradict each other. Leave one out.")
    if distill_lr != DISTILL_LR and not distill_steps:
        output.note("--distill-lr has no effect without --distill-steps.")
    if stream and (distill_steps or speedup):
        raise PrunusError("--distill-steps and --speedup need the model in memory, not --stream.")
    with output.working(logs=stream) as progress, streamed(stream, out, loading) as loading:
        opened, example = open_with_example(model, loading, progress)
        runtime_for(target, opened.model, round_to)
        trimmed = None
        if vocabulary:
            trimmed, example = trim(opened, example, vocabulary, data, loading)
        refits_depth = refit == "true" or (effort == "high" and refit != "false")
        uses_data = (
            goal or "ratio" in depth or distill_steps or refits_depth or precision or data.path
        )
        needs_data = uses_data and not no_calibration
        batches = calibration(opened, example, data, progress) if needs_data else None
        if distill_steps and not batches:
            raise PrunusError("--distill-steps needs samples to train on. Pass --data.")
        teacher = copy.deepcopy(opened.model) if distill_steps else None
        selected = selectors.arguments()
        report = None
        reference, fitted = None, batches
        shared: dict[str, Any] = {
            "data": batches,
            "effort": effort.value,
            "max_memory": int(max_memory * 2**30),
        }
        with with_input_advice(opened, example):
            if batches and (distill_steps or precision or (goal and depth)):
                reference, fitted = _dense_answers(opened.model, example, batches, goal)
            if goal:
                report = prunus.prune(
                    opened.model,
                    example,
                    **goal,
                    round_to=round_to,
                    importance=cast(Any, importance),
                    refit=budgets.REFITS[refit],
                    steps=steps,
                    reestimate_bn=reestimate_bn,
                    uniform=uniform,
                    target=cast(Any, target),
                    progress=progress,
                    **shared,
                    **selected,
                )
                selected = {"ignore": selected["ignore"]} if "ratio" in depth else {}
            if depth:
                dropped = prunus.drop_blocks(
                    opened.model,
                    example,
                    refit=refits_depth,
                    progress=progress,
                    **shared,
                    **depth,
                    **selected,
                )
                report = report.then(dropped) if report else dropped
        if trimmed:
            report = trimmed.reported(report, opened, example)
        if needs_config:
            require_plain(opened.model, str(target))
        assert report is not None
        if teacher is not None and fitted:
            recovery = prunus.distill(
                opened.model.requires_grad_(),
                example,
                teacher=teacher,
                data=fitted,
                steps=distill_steps,
                lr=distill_lr,
                progress=progress,
            )
            report = report.noting(str(recovery))
        if precision:
            quantized = prunus.quantize(
                opened.model,
                example,
                **precision,
                data=batches,
                max_memory=int(max_memory * 2**30),
                progress=progress,
            )
            report = report.then(quantized)
        if reference:
            advice = "a lighter cut, --effort high, more data, or more --distill-steps"
            report = report.judged(reference.measure(opened.model), advice)
        progress("Saving", 0, 1)
        prunus.save(opened.model, out)
    if uniform and not is_plain(out):
        report = report.noting("The config cannot describe this model, in spite of --uniform.")
    show_saved(report, model, example, out, report_file, as_json)


def _dense_answers(
    model: nn.Module, example: Call, batches: list[Call], goal: dict[str, Any]
) -> tuple[DenseAnswers | None, list[Call]]:
    """What several steps are measured against together, and the batches that they may learn."""
    share = HELD_OUT_TO_DECIDE if "min_agreement" in goal else HELD_OUT
    with open_session(model, example, data=batches, hold_out=share) as session:
        return session.reference(), [batch.raw for batch in session.batches or ()]
