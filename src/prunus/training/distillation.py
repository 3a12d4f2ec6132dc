"""``Distillation``: a loss that pulls a pruned model towards the dense one, with no labels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunus.calibration.data import real_positions, reporting_padding
from prunus.errors import PrunusError
from prunus.inputs import Call, Inputs, as_call, as_calls
from prunus.support import unwrap
from prunus.tracing.variants import outputs_of
from prunus.training.matching import Matcher, repeated_layers
from prunus.training.options import choice

States = dict[str, list[Tensor]]


class Distillation:
    """``loss, output = distillation(batch)`` runs both models, and gives the pruned one's output.

    Outputs named ``logits`` are compared by their Kullback-Leibler divergence, and others by their
    relative squared error. ``outputs="logits"`` or ``"values"`` says which they are. ``hidden``
    weighs the error of the hidden states after ``layers`` (names; default: the repeated layers).
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        *,
        teacher: nn.Module,
        outputs: str = "auto",
        temperature: float = 1.0,
        hidden: float = 1.0,
        layers: list[str] | None = None,
    ) -> None:
        self._model, self._student, self._teacher = model, unwrap(model), unwrap(teacher)
        ours = {id(p) for p in self._student.parameters() if p.requires_grad}
        if self._student is self._teacher or any(id(p) in ours for p in teacher.parameters()):
            raise PrunusError(
                "The teacher shares its weights with the model. Pruning works in place, so take "
                "teacher = copy.deepcopy(model) before it."
            )
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise PrunusError(f"temperature must be above 0, not {temperature!r}.")
        if not (isinstance(hidden, int | float) and 0 <= hidden < math.inf):
            raise PrunusError(f"hidden is a weight of at least 0, not {hidden!r}.")
        self._outputs = choice("outputs", outputs, ("auto", "logits", "values"))
        self._temperature, self._hidden, self._example = temperature, hidden, as_call(example)
        self._layers = self._read_layers(layers) if hidden else []
        self._matcher = Matcher(self._student, self._teacher, self._example)

    def __call__(self, batch: Any) -> tuple[Tensor, Any]:
        (call,) = as_calls([batch], self._example)
        masks: list[Tensor] = []
        with torch.no_grad(), modes(self._teacher), reporting_padding(self._teacher, masks.extend):
            self._teacher.eval()
            target, theirs = self._run(call, self._teacher)
        output, ours = self._run(call, self._model)
        loss = self._output_loss(output, target, masks)
        errors = [
            _relative_error(state, self._matcher.narrow(name, wanted, state), masks)
            for name, states in ours.items()
            if len(states) == len(theirs.get(name, ()))  # not if the layer was skipped at random
            for state, wanted in zip(states, theirs[name], strict=True)
        ]
        return (loss + self._hidden * _mean(errors) if errors else loss), output

    def _read_layers(self, layers: list[str] | None) -> list[str]:
        if layers is None:
            return list(repeated_layers(self._student, self._teacher))
        shared = dict(self._student.named_modules()).keys() & dict(self._teacher.named_modules())
        names = [layers] if isinstance(layers, str) else layers
        if unknown := [name for name in names if name not in shared]:
            raise PrunusError(f"layers names {unknown[0]!r}, which is not a module of both models.")
        return list(names)

    def _run(self, call: Call, model: nn.Module) -> tuple[Any, States]:
        def note(name: str, module: nn.Module, args: Any, result: Any) -> None:
            floats = [tensor for tensor in outputs_of(result) if tensor.is_floating_point()]
            if floats and floats[0].dim() > 1:  # a copy, since the next layer may write into it
                states.setdefault(name, []).append(floats[0].clone())

        states: States = {}
        if isinstance(call, Inputs):
            call = call.map(partial(_suited, next(model.parameters()))).call_directly
        with ExitStack() as hooks:
            for name in self._layers:
                layer = unwrap(model).get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
            return call(model), states

    def _output_loss(self, output: Any, target: Any, masks: list[Tensor]) -> Tensor:
        ours, theirs = _compared(output), _compared(target)
        pairs = [(ours[key], theirs[key], key) for key in theirs if key in ours]
        if not pairs or any(a.shape != b.shape for a, b, _ in pairs):
            raise PrunusError(
                "The model and the teacher give no floating-point outputs of the same shapes. Make "
                "the example and each batch a function that returns the outputs to compare."
            )
        return _mean(
            [
                self._divergence(a, b, masks)
                if self._is_logits(key, a)
                else _relative_error(a, b, masks)
                for a, b, key in pairs
            ]
        )

    def _is_logits(self, key: object, tensor: Tensor) -> bool:
        if self._outputs != "auto":
            return self._outputs == "logits"
        return isinstance(key, str) and tensor.dim() in (2, 3) and tensor.shape[-1] > 1

    def _divergence(self, ours: Tensor, theirs: Tensor, masks: list[Tensor]) -> Tensor:
        heat = self._temperature
        ours, theirs = (_rows(x, masks).float() for x in (ours, theirs.to(ours.device)))
        ours, theirs = (ours, theirs) if heat == 1 else (ours / heat, theirs / heat)
        shares = theirs.softmax(1)
        entropy: Tensor = torch.special.entr(shares).sum(1).mean()
        return (functional.cross_entropy(ours, shares) - entropy) * heat**2


@contextmanager
def modes(model: nn.Module) -> Iterator[None]:
    """Afterwards, put each module back into the mode that it is in now."""
    before = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in before:
            module.training = training


def _suited(weight: Tensor, tensor: Tensor) -> Tensor:
    """A copy on the weight's device. Half-precision inputs follow a model that trains wider."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to(weight.device, weight.dtype if is_half else None, copy=True)


def _compared(output: Any) -> dict[object, Tensor]:
    """The logits by name if there are any, and otherwise every tensor but a scalar loss."""
    items = output.items() if isinstance(output, Mapping) else ()
    named = {k: v for k, v in items if str(k).endswith("logits") and isinstance(v, Tensor)}
    floats = (t for t in outputs_of(output) if t.is_floating_point() and t.dim())
    return {**named} or dict(enumerate(floats))


def _rows(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """A row for each sample, or for each token that is not padding."""
    if tensor.dim() != 3:
        return tensor.flatten(1) if tensor.dim() > 1 else tensor[None]
    real = real_positions(masks, tuple(tensor.shape[:2]))
    rows = tensor.flatten(0, 1)
    return rows if real is None or real.all() else rows[real.to(rows.device)]


def _relative_error(ours: Tensor, theirs: Tensor, masks: list[Tensor]) -> Tensor:
    """Row by row, so that the few tokens with huge activations do not drown the others."""
    ours, theirs = (_rows(x, masks).float() for x in (ours, theirs.to(ours.device)))
    energy = theirs.square().sum(1)
    return ((ours - theirs).square().sum(1) / (energy + energy.median() + 1e-12) * 2).mean()


def _mean(losses: list[Tensor]) -> Tensor:
    return torch.stack([loss.to(losses[0].device) for loss in losses]).mean()
