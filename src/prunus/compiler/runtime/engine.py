"""Answers each call of a compiled method: notice changes, find or build a graph, and run it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.compiler import private
from prunus.compiler.capture import adapters, trees
from prunus.compiler.capture.structure import ModelWalk
from prunus.compiler.capture.tracing import TracedCall, capture
from prunus.compiler.capture.watch import StructureWatch, TensorWatch
from prunus.compiler.errors import Uncapturable, summary
from prunus.compiler.options import Options
from prunus.compiler.passes.prepare import Store
from prunus.compiler.runtime import cuda
from prunus.compiler.runtime.program import Program

# Export and Inductor keep their state in globals.
_COMPILING = threading.RLock()


def require_eval(model: nn.Module) -> None:
    if model.training:
        raise PrunusError(
            f"This {type(model).__name__} is in train mode, and prunus.compile is for inference. "
            "Call model.eval() first. To train, call the model that you compiled: its compiled "
            "form follows the new weights."
        )


class Engine:
    def __init__(self, model: nn.Module, method: str, eager: Callable[..., Any], options: Options):
        self.model, self.method, self.eager, self.options = model, method, eager, options
        self.compilations = 0
        self._lock = threading.RLock()
        self._turns = cuda.Turns()
        self._programs: list[Program] = []
        self._store = Store()
        self._refusals: dict[Hashable, str] = {}
        self._said: set[str] = set()
        self._scale = 1.0
        self._structure = ModelWalk(nn.Identity())  # the first call reads the model
        self._signature = self._structure.signature
        self._structure_watch: StructureWatch | None = None
        self._tensor_watch: TensorWatch | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if private.is_observed():
            return self.eager(*args, **kwargs)
        require_eval(self.model)
        try:
            return self._run(args, kwargs)
        except Uncapturable as refusal:
            reason, form = str(refusal), refusal.form
        # If the arguments are at fault, the model's own error says so best.
        result = self.eager(*args, **kwargs)
        if form is not None:
            self._refusals[form] = reason
        self._warn(f"prunus runs this {type(self.model).__name__} eagerly, because {reason}.")
        return result

    def refresh(self) -> None:
        with self._lock:
            self._store.forget_stamps()
            self._refusals.clear()
            self._structure_watch = self._tensor_watch = None

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            self._follow_structure()
            kwargs, scale = self._take_scale(kwargs)
            tensors: list[Tensor] = []
            form = trees.flatten((args, kwargs), tensors), torch.get_num_threads()
            self._check(tensors, kwargs)
            call = TracedCall(self.method, args, kwargs, [x.detach().contiguous() for x in tensors])
            gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
            if gpu is not None:
                with self._turns.take(gpu), _plain_tensors():
                    program, weights = self._select(call, form, scale)
                    return program.template.fill(program.run(*call.tensors, *weights))
            program, weights = self._select(call, form, scale)
        return program.template.fill(program.run(*call.tensors, *weights))

    def _check(self, tensors: list[Tensor], kwargs: dict[str, Any]) -> None:
        if self._structure.obstacle:
            raise Uncapturable(self._structure.obstacle)
        if not tensors:
            raise Uncapturable("no argument is a tensor")
        if private.is_autocasting():
            raise Uncapturable("autocast is on (convert the model with .to(dtype) instead)")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise Uncapturable("an input requires gradients (use torch.no_grad() if it need not)")
        if kwargs.get("adapter_names") is not None:
            raise Uncapturable("adapter_names gives each sample its own weights")

    def _take_scale(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], float]:
        """A LoRA scale among the arguments belongs to the weights, and not to the graph."""
        name = adapters.scale_argument(self.model, kwargs)
        if name is None:
            return kwargs, 1.0
        rest = dict(kwargs[name])
        scale = float(rest.pop("scale"))
        if self._structure.has_unfolded_adapters:
            return kwargs, scale
        return kwargs | {name: rest or None}, scale

    def _follow_structure(self) -> None:
        """Afterwards there is a tensor watch only if the derived weights are current."""
        watch, tensors = self._structure_watch, self._tensor_watch
        if watch and watch.same():
            if tensors.same_values() if tensors else not self._programs:
                return
            if tensors and tensors.same_memory():
                self._tensor_watch = None
                return
        self._structure_watch = self._tensor_watch = None
        structure = ModelWalk(self.model)
        if structure.kinds != self._structure.kinds:
            self._refusals.clear()
        if not structure.obstacle and structure.signature != self._signature:
            self._programs, self._store, self._signature = [], Store(), structure.signature
        self._structure, self._structure_watch = structure, StructureWatch(structure)

    def _select(
        self, call: TracedCall, form: Hashable, scale: float
    ) -> tuple[Program, list[Tensor]]:
        for program in self._programs:
            if program.form == form and program.accepts(call.tensors):
                break
        else:
            program = self._compile(call, form, scale)
        if program is not self._programs[0]:
            self._programs.remove(program)
            self._programs.insert(0, program)
        return program, self._weights(program, scale)

    def _weights(self, program: Program, scale: float) -> list[Tensor]:
        if self._tensor_watch is None or scale != self._scale:
            self._tensor_watch = None
            with _plain_tensors():
                self._tensor_watch = self._store.update(self._structure.weights, scale)
            self._scale = scale
        return list(map(self._store.values.__getitem__, program.keys))

    def _compile(self, call: TracedCall, form: Hashable, scale: float) -> Program:
        if form in self._refusals:
            raise Uncapturable(self._refusals[form])
        with _COMPILING, _plain_tensors():
            self._structure_watch = None
            self._follow_structure()
            try:
                program = self._build(call, form, scale)
            except Exception as error:
                self._keep_recipes()  # one that failed would fail again at each refresh
                is_ours = isinstance(error, Uncapturable)
                reason = str(error) if is_ours else f"compiling failed with {summary(error)}"
                raise Uncapturable(reason, form) from error
        self._make_room()
        self._programs.insert(0, program)
        self._keep_recipes()
        self.compilations += 1
        return program

    def _build(self, call: TracedCall, form: Hashable, scale: float) -> Program:
        captured = capture(self.model, self._structure, call, self.options)
        program = Program(captured, form, self._store, self.options)
        self._keep_recipes(program)
        program.finish(call.tensors, self._weights(program, scale))
        return program

    def _keep_recipes(self, *new: Program) -> None:
        self._store.keep(
            recipe for program in (*self._programs, *new) for recipe in program.recipes
        )
        self._tensor_watch = None

    def _make_room(self) -> None:
        limit = self.options.max_graphs
        if len(self._programs) >= limit:
            del self._programs[limit - 1 :]
            self._warn(
                f"prunus keeps {limit} graphs for this {type(self.model).__name__} and has dropped "
                "the oldest. Each new input shape or Python number compiles another: pass "
                "dynamic=[0, 1], pass numbers as tensors, or raise max_graphs."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)


@contextmanager
def _plain_tensors() -> Iterator[None]:
    """What outlives a call must not be an inference tensor, which later calls could not write."""
    with torch.inference_mode(False), torch.no_grad():
        yield
