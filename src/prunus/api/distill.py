"""``distill``: a whole training loop around ``Distillation``, on accelerate."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.arguments import whole
from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.ranks import is_shared_out
from prunus.calibration.data import Progress, require_batches
from prunus.coupling.selection import Selectors
from prunus.cuts.session import Session, open_session
from prunus.masks.formats import MaskSource
from prunus.training.distillation import Distillation, Outputs, modes
from prunus.training.pruner import GradualPruner

PROBE_BATCHES = 2
WARM_UP = 0.1


@dataclass(frozen=True)
class Recovery:
    """The distillation loss on the first batches of the data, which were also trained on."""

    steps: int
    loss_before: float
    loss_after: float

    def __str__(self) -> str:
        if not self.loss_after < self.loss_before:
            return (
                f"{self.steps} steps of distillation did not lower the loss, so the weights stay "
                "as they were. Try a lower learning rate, or more steps."
            )
        return (
            f"{self.steps} steps of distillation took the loss from {self.loss_before:.4g} "
            f"to {self.loss_after:.4g}."
        )


def distill(
    model: nn.Module,
    example: Any,
    *,
    teacher: nn.Module,
    data: Iterable[Any],
    steps: int,
    lr: float = 1e-4,
    masks: MaskSource | None = None,
    accelerator: Any = None,
    progress: Progress | None = None,
    outputs: Outputs = "auto",
    temperature: float = 1.0,
    hidden_weight: float = 1.0,
    layers: Selectors | None = None,
) -> Recovery:
    """Train the model in place to imitate the teacher. The loss is ``Distillation``'s.

    If anything fails, or the loss does not fall, no weight changes.

    Args:
        model: The pruned model.
        example: One input, as for ``prunus.prune``.
        teacher: A copy of the model from before it was pruned.
        data: Batches in the form of the example, with no labels needed. They repeat as needed.
        steps: The number of batches to train on.
        lr: The peak of the learning rate.
        masks: Masks, or their file, which are held at zero.
        accelerator: An ``accelerate.Accelerator`` of your own.
        progress: Called with the name of a stage, the steps done in it and their total.
        outputs: Whether the outputs are compared as "logits", by Kullback-Leibler divergence, or as
            "values", by relative squared error. "auto" takes those named ``logits`` for logits.
        temperature: That of the divergence.
        hidden_weight: The weight of the hidden states' error.
        layers: The modules whose outputs are those states. By default, the repeated ones.
    """
    loss_for = partial(
        Distillation,
        example=example,
        teacher=teacher,
        outputs=outputs,
        temperature=temperature,
        hidden_weight=hidden_weight,
        layers=layers,
    )
    # The data may be endless, so the session does not read it.
    with open_session(model, example, progress=progress) as session:
        _require_sound(session.model, data, steps, lr)
        result = _train(session, loss_for, data, steps, lr, masks, accelerator)
    if not result.loss_after < result.loss_before:
        warnings.warn(str(result), stacklevel=2)
    return result


def _train(
    session: Session,
    loss_for: Callable[[nn.Module], Distillation],
    data: Iterable[Any],
    steps: int,
    lr: float,
    masks: MaskSource | None,
    accelerator: Any,
) -> Recovery:
    model = session.model
    measure = loss_for(model)
    accelerator = accelerator or _default_accelerator(model)
    batches = _own_batches(data, accelerator)
    probes = list(itertools.islice(batches, PROBE_BATCHES))
    backup = {
        name: x.to("cpu", copy=True) for name, x in model.state_dict().items() if torch.is_tensor(x)
    }
    before = after = _mean_loss(model, measure, probes, accelerator)
    try:
        with _trainable(model):
            optimizer = torch.optim.AdamW(_trained(model), lr, betas=(0.9, 0.98), weight_decay=0)
            if masks is not None:
                GradualPruner(model, optimizer=optimizer, masks=masks)
            wrapped, optimizer = accelerator.prepare(model, optimizer)
            loss_of = loss_for(wrapped)
            for step, batch in zip(range(steps), itertools.chain(probes, batches), strict=False):
                session.progress("Distilling", step, steps)
                _step(_loss(loss_of, batch), optimizer, lr * _share(step, steps), accelerator)
        after = _mean_loss(model, measure, probes, accelerator)
    finally:
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        if not after < before:
            model.load_state_dict(backup, strict=False)
    session.progress("Distilling", steps, steps)
    return Recovery(steps, before, after if after < before else before)


def _default_accelerator(model: nn.Module) -> Any:
    accelerate = require("accelerate")
    on_cpu = next(model.parameters()).device.type == "cpu"
    unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
    return accelerate.Accelerator(cpu=on_cpu, device_placement=False, kwargs_handlers=[unused])


def _require_sound(model: nn.Module, data: object, steps: object, lr: object) -> None:
    whole("steps", 0 if steps is None else steps, 1)
    if not (isinstance(lr, int | float) and 0 < lr < math.inf):
        raise PrunusError(f"lr must be above 0, not {lr!r}.")
    require_batches(data)
    if not _trained(model):
        raise PrunusError("No parameter requires a gradient. Call model.requires_grad_().")


def _trained(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _own_batches(data: Iterable[Any], accelerator: Any) -> Iterator[Any]:
    """This rank's share of the data, over and over."""

    def endless() -> Iterator[Any]:
        while True:
            found = False
            for batch in source:
                found = True
                yield batch
            if not found:
                raise PrunusError("The data is empty. Pass at least one batch.")

    source = itertools.cycle(data) if isinstance(data, Iterator) else data
    if is_shared_out(data):
        return endless()
    return itertools.islice(endless(), accelerator.process_index, None, accelerator.num_processes)


def _mean_loss(
    model: nn.Module, loss_of: Distillation, batches: list[Any], accelerator: Any
) -> float:
    with torch.no_grad(), modes(model):
        model.eval()
        loss = torch.stack([_loss(loss_of, batch) for batch in batches]).mean()
    return float(accelerator.reduce(loss, "mean"))


def _loss(loss_of: Distillation, batch: Any) -> Tensor:
    try:
        return loss_of(batch)[0]
    except PrunusError:
        raise
    except Exception as error:
        raise PrunusError(
            f"The model or the teacher rejects a batch: {type(error).__name__}: {error}\n"
            "Each batch must have the form of the example. No weight was changed."
        ) from error


@contextmanager
def _trainable(model: nn.Module) -> Iterator[None]:
    """Without dropout, which the teacher lacks, and in float32, which small updates need."""
    tensors = [*model.parameters(), *model.buffers()]
    narrow = [(x, x.dtype) for x in tensors if x.dtype in (torch.float16, torch.bfloat16)]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    with modes(model), torch.enable_grad():
        try:
            model.eval().zero_grad()
            for module in model.modules():
                # cuDNN differentiates a recurrent layer only in training mode.
                module.training = (
                    isinstance(module, nn.RNNBase) and next(module.parameters()).is_cuda
                )
            for tensor, _ in narrow:
                tensor.data = tensor.data.float()
            yield
        finally:
            model.zero_grad()
            for tensor, dtype in narrow:
                tensor.data = tensor.data.to(dtype)
            for parameter, gradient in gradients:
                parameter.grad = gradient


def _share(step: int, steps: int) -> float:
    """Of the learning rate: up for a tenth of the steps, and then down to nothing."""
    rising = math.ceil(WARM_UP * steps)
    return min((step + 1) / rising, (steps - step) / (steps - rising + 1))


def _step(loss: Tensor, optimizer: Any, lr: float, accelerator: Any) -> None:
    (group,) = optimizer.param_groups
    group["lr"] = lr
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(group["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
