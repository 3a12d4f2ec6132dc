"""Gradients of a loss, or of the distance from the model's own output, batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.nested import map_tensors, tensors_in
from prunus.base.out_of_memory import note_if_out_of_memory
from prunus.base.ranks import Ranks
from prunus.base.widening import Widening, widening
from prunus.calibration.data import Batch, Progress, real_positions, reporting_padding, silent
from prunus.calibration.distances import Logits, compared
from prunus.calibration.layers import Layer
from prunus.calibration.sensitivity import GradientRecorder
from prunus.calibration.watching import LayerWatcher, opened
from prunus.tracing.variants import outputs_of

STAGE = "Measuring gradients"

Loss = Callable[[Any, Any], Tensor]  # of the model's output and the batch as it was given


class NoGradient(PrunusError):
    """The model runs, but cannot be differentiated."""


@contextmanager
def on_all_ranks(ranks: Ranks) -> Iterator[None]:
    """If any rank has no gradient in this block, all raise."""
    problem = None
    try:
        yield
    except NoGradient as error:
        problem = str(error)
    for each in filter(None, ranks.gather(problem)):
        raise NoGradient(each)


def backpropagate(
    model: nn.Module,
    batches: Sequence[Batch],
    names: Iterable[str] = (),
    visit: Callable[[str, Tensor], None] = lambda name, gradient: None,
    *,
    loss: Loss | None = None,
    logits: Logits = frozenset(),
    layers: Mapping[str, Layer] | None = None,
    recorder: GradientRecorder | None = None,
    progress: Progress = silent,
) -> None:
    """For each batch, hand ``visit`` the gradient of each named tensor that the batch reaches.

    Without a ``loss``, the gradient is that of a random projection of the output, whose expected
    square is the curvature of the distance from that output. ``recorder`` hears that of ``layers``.
    The model keeps its mode, its ``.grad`` and its ``requires_grad``.
    """
    guard, masks = Widening(), list[Tensor]()
    recorder = recorder or GradientRecorder()
    with (
        opened(model, guard) as weights,
        reporting_padding(model, masks.extend),
        ExitStack() as stack,
    ):
        wanted = {n: weights.tensors[n] for n in names if weights.tensors[n].is_floating_point()}
        if any(tensor.is_inference() for tensor in weights.tensors.values()):
            raise NoGradient("The model was made in inference mode, so it has no gradients.")
        for name, tensor in weights.tensors.items():
            if tensor.is_leaf and tensor.requires_grad != (name in wanted):
                stack.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_(name in wanted)
        differentiate = partial(_differentiate, weights.tensors.values())
        for done, batch in enumerate(batches):
            progress(STAGE, done, len(batches))
            recorder.start(batch.number)
            masks.clear()
            with torch.enable_grad(), guard:
                try:
                    with LayerWatcher(weights, layers or {}, recorder.on_layer):
                        output = batch.call(model)
                except Exception as error:
                    raise NoGradient(str(batch.rejected(error))) from error
                value = (
                    _loss(loss, output, batch)
                    if loss
                    else _projection(output, logits, batch, masks)
                )
            repeats = loss is None and batch.number in recorder.kept
            *gradients, _ = differentiate(value, [*wanted.values(), recorder.anchor], repeats)
            for name, gradient in zip(wanted, gradients, strict=True):
                if gradient is not None:
                    visit(name, _finite(gradient.to_dense()))
            while repeats and (probe := recorder.next_probe()):
                with torch.enable_grad():
                    value = _projection(output, logits, batch, masks, probe)
                differentiate(value, [recorder.anchor], True)
            del output, value
        progress(STAGE, len(batches), len(batches))
    for total in recorder.found.outputs.values():
        _finite(total)


def _differentiate(
    weights: Iterable[Tensor], value: Tensor, inputs: list[Tensor], again: bool
) -> Sequence[Tensor | None]:
    try:
        with widening(weights):
            return torch.autograd.grad(value, inputs, retain_graph=again, allow_unused=True)
    except RuntimeError as error:
        note_if_out_of_memory(error)
        raise NoGradient(f"The model cannot be differentiated: {error}") from error


def _finite(tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise PrunusError(
            "The data gives NaN or infinite gradients. Nothing was changed. "
            "Check the data, or calibrate in a wider dtype."
        )
    return tensor


def _loss(loss: Loss, output: Any, batch: Batch) -> Tensor:
    try:
        value = _with_labels_at_hand(loss, output, batch.raw)
    except Exception as error:
        raise PrunusError(
            f"loss(output, batch) failed on batch {batch.number}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise PrunusError(
            "loss(output, batch) must return one number, as a tensor with a gradient."
        )
    return value


def _with_labels_at_hand(loss: Loss, output: Any, raw: Any) -> Tensor:
    """A loader's labels are on the CPU. They move to the output if the loss refuses them there."""
    try:
        return loss(output, raw)
    except RuntimeError:
        device = next((tensor.device for tensor in outputs_of(output)), None)
        if all(device in (None, tensor.device) for tensor in tensors_in(raw)):
            raise
        return loss(output, map_tensors(raw, lambda tensor: tensor.to(device)))


def _projection(
    output: Any, logits: Logits, batch: Batch, masks: list[Tensor], number: int = 0
) -> Tensor:
    """The distance is the Kullback-Leibler divergence for logits, and otherwise the squared one."""
    scores = [tensor for key, tensor in compared(output).items() if key in logits]
    tensors = [tensor for tensor in scores or outputs_of(output) if tensor.requires_grad]
    tensors = [tensor for tensor in tensors if tensor.dim()] or tensors  # not a returned loss
    if not tensors:
        raise NoGradient("The model's output has no gradient.")
    total = torch.zeros((), device="cpu")
    for tensor in tensors:
        generator = torch.Generator(tensor.device).manual_seed(batch.number + (number << 16))
        probe = _probe(upcast(tensor), bool(scores), generator)
        real = real_positions(masks, tuple(tensor.shape[:2])) if tensor.dim() > 2 else None
        if real is not None:
            probe *= real.view(*tensor.shape[:2], *[1] * (tensor.dim() - 2)).to(probe.device)
        total = total + torch.dot(tensor.flatten().to(probe.dtype), probe.flatten()).cpu()
    return total


def _probe(output: Tensor, is_logits: bool, generator: torch.Generator) -> Tensor:
    """A random vector whose covariance is the curvature of the distance at this output."""
    signs = torch.empty_like(output).random_(2, generator=generator).mul_(2).sub_(1)
    if not is_logits:
        return signs
    shares = output.softmax(-1)
    signs *= shares.sqrt()
    return signs.addcmul_(shares, signs.sum(-1, keepdim=True), value=-1)
