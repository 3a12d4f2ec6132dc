"""Answers each call of a compiled model: notice changes, find or make a program, and run it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from prunus.base.errors import PrunusError
from prunus.base.out_of_memory import lack_of_memory
from prunus.compiler import private, progress
from prunus.compiler.capture import adapters, calls, trees
from prunus.compiler.capture.calls import CallSignature, TraceRequest
from prunus.compiler.errors import Uncapturable, summary
from prunus.compiler.options import Options
from prunus.compiler.passes.prepare import WeightList
from prunus.compiler.runtime import cuda, verifying
from prunus.compiler.runtime.building import ProgramBuilder
from prunus.compiler.runtime.cache import ProgramCache
from prunus.compiler.runtime.dynamism import Dynamism
from prunus.compiler.runtime.following import ModelFollower
from prunus.compiler.runtime.program import Program

GRAPHS_FOR_GENERATION = 4
"""Calls that take a cache keep this many times ``max_graphs``: one request needs several."""
MIN_WASTED_GRAPHS = 12
"""Calls run eagerly after this many graphs in a row, or ``max_graphs``, that served one each."""
MEMORY_ADVICE = (
    "prunus ran out of memory while compiling, which needs room for a second copy of the weights. "
    "The model is unchanged. Free some memory and call again, or call the model itself."
)


def require_eval(model: nn.Module) -> None:
    if model.training:
        raise PrunusError(
            f"This {type(model).__name__} is in train mode, and prunus.compile is for inference. "
            "Call model.eval() first. To train, call the model that you compiled: its compiled "
            "form follows the new weights."
        )


@dataclass
class _Call:
    signature: CallSignature
    arguments: trees.Arguments
    numbers: list[Any]
    lora_scale: float


@dataclass
class _Job:
    """The making of one program, from the cache or by tracing."""

    call: TraceRequest
    requests: list[TraceRequest]
    builder: ProgramBuilder
    revision: int
    may_load: bool
    cache: ProgramCache | None = None
    was_loaded: bool = False
    checked_at: dict[int, float] | None = None
    """By position, the model's floats at which the program has been checked at one value only.
    A closure may read the model itself, and then the trace holds that value."""

    def needs_check(self, numbers: list[Any]) -> bool:
        return self.checked_at is None or any(numbers[p] != x for p, x in self.checked_at.items())

    def note_check(self, numbers: list[Any]) -> None:
        floats = list(enumerate(numbers))[len(numbers) - len(self.call.model_floats) :]
        earlier = dict(floats) if self.checked_at is None else self.checked_at
        self.checked_at = {p: x for p, x in earlier.items() if numbers[p] == x}

    def run(self, report: progress.Report) -> Program:
        builder = self.builder
        if builder.options.cache:
            self.cache = ProgramCache(builder.walk, self.call, builder.options)
        report("looking in the cache")
        program = self.cache.load() if self.cache and self.may_load else None
        self.was_loaded = program is not None
        return program or builder.build(self.requests, report)


class _NotReady(Exception):
    """The call runs eagerly, and nothing is wrong. A job may then start in the background."""

    def __init__(self, job: _Job | None = None) -> None:
        self.job = job


class Engine:
    """Serves the calls of one model and of the modules inside it, from one copy of the weights."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model = model
        self.options = options
        self.compilations = 0
        self._lock = threading.RLock()
        self._stream_order = cuda.StreamOrder()
        self._follower = ModelFollower(model)
        self._dynamism = Dynamism(options)
        self._revision = 0
        self._programs: list[Program] = []
        """The one used last comes first."""
        self._unverified: dict[Program, _Job] = {}
        self._distrusted: set[CallSignature] = set()
        """Where a stored program did not agree with the model."""
        self._refusals: dict[Hashable, str] = {}
        self._module_kinds: list[tuple[type, bool]] = []
        self._threads: dict[CallSignature, threading.Thread] = {}
        self._warm_ups = 0
        self._wasted_graphs = 0
        self._last_miss: Any = None
        self._said: set[str] = set()

    def __call__(
        self,
        module: nn.Module,
        method: str,
        eager: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """What ``eager(*args, **kwargs)`` gives, which is ``method`` of one of the modules."""
        job = reason = signature = None
        try:
            if not private.is_observed():
                require_eval(self.model)
                return self._run(module, method, args, kwargs)
        except _NotReady as waiting:
            job = waiting.job
        except Uncapturable as refusal:
            if error := lack_of_memory(refusal):
                error.add_note(MEMORY_ADVICE)
                raise error from None
            reason, signature = str(refusal), refusal.signature
        # If the arguments are at fault, the model's own error says so best.
        result = eager(*args, **kwargs)
        if job is not None:
            self._start(job)
        if reason is not None:
            if signature is not None:
                self._refusals[signature] = reason
            self._warn(f"prunus runs this {type(module).__name__} eagerly, because {reason}.")
        return result

    def refresh(self) -> None:
        with self._lock:
            self._follower.forget_values()
            self._refusals.clear()
            self._wasted_graphs = 0

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Waits for the work in the background. Until it ends, calls wait for their programs."""
        with self._lock:
            self._warm_ups += 1
            threads = list(self._threads.values())
        try:
            for thread in threads:
                thread.join()
            yield
        finally:
            with self._lock:
                self._warm_ups -= 1

    def _run(
        self, module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self._lock:
            self._catch_up()
            call = self._read_call(module, method, args, kwargs)
            gpu = next((kind[1] for kind in call.signature.tensors if kind[1].type == "cuda"), None)
            if gpu is not None:
                with self._stream_order.take_turn(gpu), torch.inference_mode(False):
                    program = self._select(call)
                    return program(call.arguments, call.numbers, self._weights(program, call))
            program = self._select(call)
            weights = self._weights(program, call)
        return program(call.arguments, call.numbers, weights)

    def _catch_up(self, *, thoroughly: bool = False) -> None:
        follower = self._follower
        if thoroughly:
            follower.read_again()
        else:
            follower.catch_up()
        if follower.walk.kinds is not self._module_kinds:
            if follower.walk.kinds != self._module_kinds:
                self._refusals.clear()
            self._module_kinds = follower.walk.kinds
        if follower.revision != self._revision:
            self._revision = follower.revision
            self._programs = []
            self._unverified.clear()

    def _read_call(
        self, module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call:
        walk = self._follower.walk
        if walk.obstacle:
            raise Uncapturable(walk.obstacle)
        if id(module) not in walk.module_paths:
            raise _NotReady  # a part of a folded LoRA, or a module that has left the model
        if kwargs.get("adapter_names") is not None:
            raise Uncapturable("adapter_names gives each sample its own weights")
        kwargs, scale = self._take_scale(module, kwargs)
        arguments = trees.Arguments(args, kwargs)
        if not arguments.tensors:
            raise Uncapturable("no argument is a tensor")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments.tensors):
            raise Uncapturable("an input requires gradients (use torch.no_grad() if it need not)")
        signature = CallSignature(
            walk.module_paths[id(module)],
            method,
            arguments.outline,
            tuple(arguments.kinds),
            arguments.has_objects,
            torch.get_num_threads(),
            calls.autocast_state(),
            torch.get_default_dtype(),
        )
        return _Call(signature, arguments, self._numbers(arguments), scale)

    def _numbers(self, arguments: trees.Arguments) -> list[Any]:
        return [*arguments.sizes, *arguments.numbers, *self._follower.float_values]

    def _take_scale(
        self, module: nn.Module, kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], float]:
        """A LoRA scale among the arguments belongs to the weights, and not to the graph."""
        name = adapters.scale_argument(module, kwargs)
        if name is None:
            return kwargs, 1.0
        rest = dict(kwargs[name])
        scale = float(rest.pop("scale"))
        if self._follower.walk.has_unfolded_adapters:
            return kwargs, scale
        return kwargs | {name: rest or None}, scale

    def _weights(self, program: Program, call: _Call) -> WeightList:
        return self._follower.weights(program.keys, call.lora_scale)

    def _select(self, call: _Call) -> Program:
        while True:
            program = self._find(call) or self._make(call)
            job = self._unverified.get(program)
            if job is None or not job.needs_check(call.numbers) or self._verify(program, call):
                return program

    def _find(self, call: _Call) -> Program | None:
        for place, program in enumerate(self._programs):
            if program.signature == call.signature and program.accepts(call.numbers):
                self._programs.insert(0, self._programs.pop(place))
                self._wasted_graphs = 0
                return program
        return None

    def _make(self, call: _Call) -> Program:
        if call.signature in self._refusals:
            raise Uncapturable(self._refusals[call.signature])
        in_background = self.options.background and not self._warm_ups
        if in_background and call.signature in self._threads:
            raise _NotReady
        self._catch_up(thoroughly=True)
        if self._follower.walk.obstacle:
            raise Uncapturable(self._follower.walk.obstacle)
        call.numbers = self._numbers(call.arguments)
        self._refuse_waste(call)
        job = self._new_job(call)
        if in_background:
            raise _NotReady(job)
        with progress.on_terminal(type(self.model).__name__) as report:
            program = job.run(report)
            report("preparing the weights")
            self._install(program, job, call.lora_scale)
        return program

    def _refuse_waste(self, call: _Call) -> None:
        """A call that comes twice in a row is worth a graph again."""
        miss = call.signature, call.numbers, self._revision
        is_repeated = miss == self._last_miss
        self._last_miss = miss
        if (
            self._wasted_graphs >= max(MIN_WASTED_GRAPHS, self.options.max_graphs)
            and not is_repeated
        ):
            raise Uncapturable(
                "each call has needed a graph of its own (an attribute of the model, an int, a "
                "text or the length of a list among the arguments keeps changing)"
            )

    def _new_job(self, call: _Call) -> _Job:
        follower = self._follower
        request = TraceRequest(call.signature, call.numbers, follower.varying_floats)
        builder = ProgramBuilder(self.model, follower.walk, self.options, follower.store.kernels)
        may_load = call.signature not in self._distrusted
        return _Job(request, self._dynamism.requests(request), builder, self._revision, may_load)

    def _start(self, job: _Job) -> None:
        signature = job.call.signature
        with self._lock:
            if signature not in self._threads:
                thread = threading.Thread(target=self._work, args=(job,), name="prunus compiling")
                self._threads[signature] = thread
                thread.start()

    def _work(self, job: _Job) -> None:
        signature = job.call.signature
        try:
            program = job.run(progress.silent)
            with self._lock:
                self._catch_up(thoroughly=True)
                if job.revision == self._revision and not self._follower.walk.obstacle:
                    self._install(program, job, self._follower.scale)
        except Uncapturable as refusal:
            with self._lock:
                if job.revision == self._revision:
                    self._refusals[signature] = str(refusal)
        finally:
            with self._lock:
                del self._threads[signature]

    def _install(self, program: Program, job: _Job, scale: float) -> None:
        self._keep_weights_for([program, *self._programs])
        try:
            self._follower.weights(program.keys, scale)
        except Exception as error:
            self._keep_weights_for(self._programs)  # one that failed would fail at each refresh
            is_ours = isinstance(error, Uncapturable)
            reason = str(error) if is_ours else f"compiling failed with {summary(error)}"
            raise Uncapturable(reason, program.signature) from error
        self._programs.insert(0, program)
        self._make_room(program.signature)
        self._dynamism.remember(job.call)
        self.compilations += 1
        self._wasted_graphs += 1
        blueprint = program.blueprint
        if job.was_loaded or (blueprint.takes_numbers and not blueprint.is_random):
            self._unverified[program] = job
        elif job.cache is not None:
            job.cache.store(program)

    def _verify(self, program: Program, call: _Call) -> bool:
        """Whether the program agrees with the model on this call. If not, it is dropped."""
        walk, signature = self._follower.walk, call.signature
        try:
            wanted = verifying.eager_outcome(
                self.model, walk, signature, call.arguments, call.lora_scale
            )
        except Exception as error:
            raise Uncapturable(f"checking its graph failed with {summary(error)}") from error
        leaves, arguments = verifying.copy_arguments(signature, call.arguments)
        got = program(leaves, call.numbers, self._weights(program, call)), arguments
        job = self._unverified.pop(program)
        if verifying.agree(got, wanted, walk, signature):
            if job.cache is not None and not job.was_loaded:
                job.cache.store(program)
            job.note_check(call.numbers)
            if job.checked_at:
                self._unverified[program] = job
            return True
        self._drop([program])
        self.compilations -= 1
        if job.cache is not None:
            job.cache.remove(program)
        if job.was_loaded:
            self._distrusted.add(signature)
        else:
            self._dynamism.fixed_numbers.add(signature)
        return False

    def _keep_weights_for(self, programs: list[Program]) -> None:
        self._follower.keep(each for program in programs for each in program.blueprint.derivations)

    def _drop(self, programs: list[Program]) -> None:
        for program in programs:
            self._programs.remove(program)
            self._unverified.pop(program, None)
        self._keep_weights_for(self._programs)

    def _make_room(self, new: CallSignature) -> None:
        """Each module that is called has ``max_graphs`` for itself."""
        limit = self.options.max_graphs * (GRAPHS_FOR_GENERATION if new.has_objects else 1)
        rivals = [
            program
            for program in self._programs
            if (program.signature.path, program.signature.has_objects)
            == (new.path, new.has_objects)
        ]
        if len(rivals) > limit:
            self._drop(rivals[limit:])
            self._warn(
                f"prunus keeps {limit} graphs for this {type(self.model).__name__} and has dropped "
                "the oldest. Each new int among the arguments compiles another, and so does each "
                "input shape that cannot be dynamic: pass ints as tensors, or raise max_graphs."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)
