"""``Distillation``: a loss that pulls a pruned model towards the dense one, with no labels."""

from __future__ import annotations

import math
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from prunus.base.arguments import choice
from prunus.base.errors import PrunusError
from prunus.base.inputs import Call, Inputs, as_call, as_calls, on_device
from prunus.base.running import modes
from prunus.base.support import unwrap
from prunus.calibration.data import reporting_padding
from prunus.calibration.distances import compared, divergence, find_logits, relative_error
from prunus.coupling.selection import Selectors, as_list, matching
from prunus.tracing.variants import outputs_of
from prunus.training.matching import Matcher, is_renumbered, repeated_layers

Outputs = Literal["auto", "logits", "values"]
States = dict[str, list[Tensor]]


class Distillation:
    """``loss, output = distillation(batch)`` runs both models, and gives the pruned one's output.

    Args:
        model: The pruned model, which may go on shrinking.
        example: One input, as for ``prunus.prune``.
        teacher: A copy of the model from before it was pruned.
        outputs: Whether the outputs are compared as "logits", by Kullback-Leibler divergence, or as
            "values", by relative squared error. "auto" takes those named ``logits`` for logits.
        temperature: That of the divergence.
        hidden_weight: The weight of the hidden states' error.
        layers: The modules whose outputs are those states. By default, the repeated ones.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        *,
        teacher: nn.Module,
        outputs: Outputs = "auto",
        temperature: float = 1.0,
        hidden_weight: float = 1.0,
        layers: Selectors | None = None,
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
        if not (isinstance(hidden_weight, int | float) and 0 <= hidden_weight < math.inf):
            raise PrunusError(f"hidden_weight must be at least 0, not {hidden_weight!r}.")
        self._outputs = choice("outputs", outputs, get_args(Outputs))
        self._temperature, self._hidden = temperature, hidden_weight
        self._example = as_call(example)
        self._layers = self._read_layers(layers) if hidden_weight else []
        theirs = on_device(self._example, next(self._teacher.parameters()).device)
        self._matcher = Matcher(self._student, self._teacher, theirs)

    def __call__(self, batch: Any) -> tuple[Tensor, Any]:
        """The loss, and the pruned model's output.

        Args:
            batch: Inputs in the form of the example. Labels after them are ignored.
        """
        output, target, masks, errors = self._compare(batch)
        loss = self._output_loss(output, target, masks)
        return (loss + self._hidden * _mean(errors) if errors else loss), output

    def _compare(self, batch: Any) -> tuple[Any, Any, list[Tensor], list[Tensor]]:
        """Both outputs, the padding masks, and the error of each hidden state."""
        (call,) = as_calls([batch], self._example)
        masks: list[Tensor] = []
        with torch.no_grad(), modes(self._teacher), reporting_padding(self._teacher, masks.extend):
            self._teacher.eval()
            target, theirs = self._run(call, self._teacher)
        output, ours = self._run(call, self._model)
        errors = [
            relative_error(state, self._matcher.narrow(name, wanted, state), masks)
            for name, states in ours.items()
            if len(states) == len(theirs.get(name, ()))  # not if the layer was skipped at random
            for state, wanted in zip(states, theirs[name], strict=True)
        ]
        return output, target, masks, errors

    def _read_layers(self, layers: Selectors | None) -> list[str]:
        if layers is None:
            return list(repeated_layers(self._student, self._teacher))
        ours, theirs = (dict(model.named_modules()) for model in (self._student, self._teacher))
        names = set().union(*(matching(each, ours, (), "layer") for each in as_list(layers)))
        unknown = names - theirs.keys()
        if unknown:
            raise PrunusError(f"layers names {min(unknown)!r}, which the teacher lacks.")
        shifted = tuple(f"{name}." for name in ours if is_renumbered(ours[name], theirs.get(name)))
        for name in sorted(name for name in names if name.startswith(shifted) or "." in shifted):
            raise PrunusError(
                f"layers names {name!r}, in a list that has lost items, so that the teacher's "
                "layer of that name is another one. Leave layers out, or name what holds the list."
            )
        return [name for name in ours if name in names]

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
        ours, theirs = compared(output), compared(target)
        pairs = [(ours[key], theirs[key], key) for key in theirs if key in ours]
        if not pairs or any(a.shape != b.shape for a, b, _ in pairs):
            raise PrunusError(
                "The model and the teacher give no floating-point outputs of the same shapes. Make "
                "the example and each batch a function that returns the outputs to compare."
            )
        named = find_logits(target, by_value=False)
        logits = {"logits": frozenset(theirs), "values": frozenset(), "auto": named}[self._outputs]
        if self._temperature != 1 and not logits:
            warnings.warn(
                "temperature has no effect, since the outputs are compared as values. "
                'If they are logits, pass outputs="logits".',
                stacklevel=3,
            )
        soft = partial(divergence, temperature=self._temperature)
        return _mean([(soft if k in logits else relative_error)(a, b, masks) for a, b, k in pairs])


class LayerwiseDistillation(Distillation):
    """Each layer learns from the error of its own output alone, on the pruned model's inputs.

    A sample says far more about a layer's state than about the model's output, so this needs
    little data. Through the whole model, the output's noisy gradient would drown that signal.
    """

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def __call__(self, batch: Any) -> tuple[Tensor, Any]:
        with ExitStack() as hooks:
            for layer in map(self._student.get_submodule, self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(_isolate, with_kwargs=True))
            output, _, _, errors = self._compare(batch)
        # DDP waits for each parameter that the output depends on.
        nothing = [_stopped(tensor).flatten()[:0].sum() for tensor in compared(output).values()]
        return _mean(errors + nothing), output


class _StopGradient(torch.autograd.Function):
    """Unlike ``detach``, this leaves the graph connected."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None


def _stopped(item: Any) -> Any:
    if isinstance(item, Tensor) and item.requires_grad:
        return _StopGradient.apply(item)
    return item


def _isolate(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tuple(map(_stopped, args)), {key: _stopped(item) for key, item in kwargs.items()}


def _suited(weight: Tensor, tensor: Tensor) -> Tensor:
    """A copy on the weight's device. Half-precision inputs follow a model that trains wider."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to(weight.device, weight.dtype if is_half else None, copy=True)


def _mean(losses: list[Tensor]) -> Tensor:
    return torch.stack([loss.to(losses[0].device) for loss in losses]).mean()
