"""Trace a model on its examples, and on the variants that reach more of its code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from prunus.base import attributes
from prunus.base.attention import MultiheadAttention
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call
from prunus.base.nested import tensors_in
from prunus.base.running import Watcher, all_finite, borrowed, map_states, unfused, watching
from prunus.base.state import Snapshot, named_tensors
from prunus.tracing.algebra.axes import Reason, freeze, unify
from prunus.tracing.branches import BranchWatcher, OtherBranch, Site
from prunus.tracing.calls import CallWatcher
from prunus.tracing.recorder import Recorder, source_line
from prunus.tracing.sizes import ShapeEnv
from prunus.tracing.states import (
    fixed_output_axes,
    follow_given_states,
    free_given_state,
    origin_of,
)
from prunus.tracing.tape import Run, Scope, Tape, Value, describe_place
from prunus.tracing.variants import outputs_of, variants

_OUTPUT = Reason("it is part of the model's output")


MAX_BRANCHES = 16


def trace(model: nn.Module, examples: Sequence[Call]) -> Tape:
    tape = Tape(ShapeEnv(lambda: ""))
    watchers = [BranchWatcher() for _ in examples]
    for number, example in enumerate(examples):
        try:
            _record(model, tape, Run(example), watchers[number])
        except PrunusError:
            raise
        except Exception as error:
            raise _explain(model, example, number, error) from error
        if not tape.runs[-1].outputs and not tape.runs[-1].left_torch:
            raise PrunusError(
                "No tensor was found in what the model returns, so prunus cannot tell which widths "
                "must stay. Pass a function as the example that returns the outputs as tensors."
            )
    for call in variants(model, examples[0]):
        _try(model, tape, Run(call), BranchWatcher())
    limits = _take_other_branches(model, tape, examples, watchers)
    for example, own in zip(examples, limits, strict=True):
        _take_together(model, tape, example, own)
    for example in examples:
        _try(model, tape, Run(example, training=True), BranchWatcher())
    return tape


def _take_other_branches(
    model: nn.Module, tape: Tape, examples: Sequence[Call], watchers: list[BranchWatcher]
) -> list[dict[Site, int]]:
    """One more run for each comparison of a length that has given only one answer.

    Returns, for each example, the limits that it could pass without failing.
    """
    answers: dict[Site, set[bool]] = defaultdict(set)
    for watcher in watchers:
        for site, given in watcher.answers.items():
            answers[site] |= given
    settled = {site for site in answers if len(answers[site]) == 2}
    pending = [
        (number, frozenset[Site](), site)
        for number, watcher in enumerate(watchers)
        for site in watcher.answers
    ]
    left = MAX_BRANCHES
    limits: list[dict[Site, int]] = [{} for _ in examples]
    for number, forced, site in pending:
        if site in settled:
            continue
        settled.add(site)
        if not left:
            tape.untaken.append(site)
            continue
        left -= 1
        forced |= {site}
        watcher = _take(model, tape, OtherBranch(examples[number], forced))
        pending += [(number, forced, inner) for inner in watcher.answers]
        if tape.runs[-1].finished and site in watcher.limits:
            limits[number][site] = watcher.limits[site]
    return limits


def _take_together(model: nn.Module, tape: Tape, example: Call, limits: dict[Site, int]) -> None:
    """A long input passes all the limits below its length at once."""
    for length in sorted(set(limits.values())):
        passed = frozenset(site for site, limit in limits.items() if limit <= length)
        if len(passed) > 1:
            _take(model, tape, OtherBranch(example, passed))


def _take(model: nn.Module, tape: Tape, branch: OtherBranch) -> BranchWatcher:
    watcher = BranchWatcher(branch.forced)
    _try(model, tape, Run(branch.call), watcher)
    tape.runs[-1].call = branch
    return watcher


def _try(model: nn.Module, tape: Tape, run: Run, branches: BranchWatcher) -> None:
    reached = set(tape.weights)
    try:
        _record(model, tape, run, branches)
    except Exception as error:
        # Such a run is no promise of the model's, but nobody saw where its values were going.
        reason = Reason(f"only a run that failed reaches it ({type(error).__name__})")
        for name in tape.weights.keys() - reached:
            for axis in tape.weights[name].axes:
                freeze(axis, reason)


def _record(model: nn.Module, tape: Tape, run: Run, branches: BranchWatcher) -> None:
    tape.runs.append(run)
    recorder = Recorder(tape, run)
    tape.shape_env.locate = lambda: describe_place(recorder.scope.name, source_line())
    with borrowed(model, recorder, run.training) as snapshot:
        recorder.names = {id(tensor): name for name, tensor in snapshot.tensors.items()}
        _instrument(model, recorder, snapshot)
        try:
            with unfused(), watching(recorder), CallWatcher(recorder), branches:
                tape.shape_env.listening = True
                result = _run_traced(model, run)
        finally:
            tape.shape_env.listening = False
            run.scopes[0].stop = len(run.nodes)
            follow_given_states(tape, run)
        tensors = outputs_of(result)
        run.outputs = [recorder.value(tensor) for tensor in tensors]
        for value in run.outputs:
            for axis in fixed_output_axes(tape, value):
                freeze(axis, _OUTPUT)
        run.finite = all_finite(tensors)
        run.has_nan = not run.finite and any(t.isnan().any() for t in tensors)
        run.scopes[0].outputs, run.finished = run.outputs, True
        _follow_replaced_tensors(model, recorder, snapshot)


def _run_traced(model: nn.Module, run: Run) -> Any:
    """``source_line`` looks no further out than this frame."""
    return run.call(model)


def _instrument(model: nn.Module, recorder: Recorder, snapshot: Snapshot) -> None:
    """Add hooks and tracked integers, all of which the snapshot takes away again."""

    def note_inputs(_: nn.Module, args: Any, kwargs: Any) -> None:
        with recorder.tape.shape_env.paused():
            given = map(recorder.value, tensors_in((args, kwargs)))
            recorder.run.inputs += map(origin_of, given)

    def free_states(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_states(args, kwargs, lambda state, _: free_given_state(recorder, state))

    modules = dict(model.named_modules())
    for attribute, value in snapshot.attributes:
        if attributes.is_integer(value) and value > 1:
            size = recorder.tape.shape_env.attribute(attribute, int(value))
            attributes.write(modules[attribute.module], attribute.path, size)
    for name, module in modules.items():
        if type(module) is nn.MultiheadAttention:
            module.__class__ = MultiheadAttention
        _watch_calls(name, module, recorder)
        if isinstance(module, nn.RNNBase | nn.RNNCellBase):
            module.register_forward_pre_hook(free_states, with_kwargs=True)
    model.register_forward_pre_hook(note_inputs, with_kwargs=True)


def _watch_calls(name: str, module: nn.Module, recorder: Recorder) -> None:
    run, shape_env = recorder.run, recorder.tape.shape_env

    def values(item: Any) -> list[Value]:
        with shape_env.paused():
            return [recorder.value(t) for t in tensors_in(item, _is_object) if t in recorder.values]

    def bare(item: Any) -> Value | None:
        if not isinstance(item, Tensor) or id(item) in recorder.names:
            return None
        with shape_env.paused():
            return recorder.value(item)

    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = values((args, kwargs))
        recorder.scope = Scope(name, recorder.scope, start=len(run.nodes), inputs=inputs)
        run.scopes.append(recorder.scope)
        for key, item in (*enumerate(args), *kwargs.items()):
            if value := bare(item):
                recorder.scope.arguments[key] = value

    def leave(_: nn.Module, args: Any, result: Any) -> None:
        scope = recorder.scope
        scope.outputs = values(result)
        scope.result = tuple(map(bare, result)) if type(result) is tuple else bare(result)
        scope.stop, recorder.scope = len(run.nodes), scope.parent or scope

    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
    module.register_forward_hook(leave, always_call=True)


def _is_object(item: Any) -> bool:
    """Searching a cache at each module would take time quadratic in the depth."""
    return not isinstance(item, list | tuple | dict)


def _follow_replaced_tensors(model: nn.Module, recorder: Recorder, snapshot: Snapshot) -> None:
    """A tensor that the model recomputes on each call shrinks as its replacement does."""
    for name, tensor in named_tensors(model).items():
        old: Tensor | None = snapshot.tensors.get(name)
        if old is not None and old is not tensor and old.dim() == tensor.dim():
            recorder.tape.replaced.add(name)
            for ours, theirs in zip(recorder.value(old).axes, recorder.value(tensor).axes):  # noqa: B905
                reason = Reason(f"the model replaces {name} with a tensor of another size")
                if ours.size == theirs.size:
                    unify(ours, theirs, reason)
                else:
                    freeze(ours, reason)


def _explain(model: nn.Module, example: Call, number: int, error: Exception) -> PrunusError:
    which = f"more_examples[{number - 1}]" if number else "the example"
    is_ready = False
    try:
        with borrowed(model, watcher := Watcher()), watcher:  # with autograd, unlike a trace
            is_ready = True
            example(model)
    except Exception as own:
        if not is_ready:
            return PrunusError(f"The model cannot be put in eval mode: {own!r}")
        hint = "Pass inputs of the shape, dtype and device that it takes."
        if any(tensor.is_meta for tensor in model.parameters()):
            hint += " On the meta device no value can be read: pass ready-made masks, or weights."
        return PrunusError(f"The model rejects {which}: {type(own).__name__}: {own}\n{hint}")
    return PrunusError(
        f"The model runs on {which}, but not as prunus traces it, without autograd: "
        f"{type(error).__name__}: {error}\nPass a function that calls only the part to be pruned."
    )
