"""The training loop of ``distill``, on accelerate: layer by layer, and then the whole model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.base.ranks import is_shared_out
from prunus.base.running import modes
from prunus.calibration.data import Progress
from prunus.masks.formats import MaskSource
from prunus.training.distillation import Distillation, LayerwiseDistillation
from prunus.training.optimizers import parameters_of
from prunus.training.pruner import GradualPruner

PROBE_BATCHES = 2
WARM_UP = 0.1
# Single layers soon learn all that they can, so a long run goes to the whole model.
LAYERWISE_SHARE, LAYERWISE_STEPS = 0.75, 500
# A layer's rate, as a share of each tensor's size: this many times ``lr``, and at most that.
RELATIVE_RATE, LARGEST_RATE = 100, 0.02

LossFor = Callable[[type[Distillation], nn.Module], Any]


class DistillationRun:
    """``loss`` is that of the first batches. A phase that does not lower it is taken back."""

    def __init__(
        self,
        model: nn.Module,
        loss_for: LossFor,
        data: Iterable[Any],
        masks: MaskSource | None,
        accelerator: Any,
    ) -> None:
        self._model, self._loss_for, self._masks = model, loss_for, masks
        self._measure = loss_for(Distillation, model)
        self._accelerator = accelerator or _default_accelerator(model)
        batches = _own_batches(data, self._accelerator)
        self._probes = list(itertools.islice(batches, PROBE_BATCHES))
        self._batches = itertools.chain(self._probes, batches)
        self.loss = self._probe()

    def train(self, steps: int, lr: float, progress: Progress) -> None:
        """If this raises, or the loss does not fall, no weight changes."""
        counter = itertools.count()
        with self._kept_if_better(), _trainable(self._model):
            try:
                wrapped = self._accelerator.prepare(self._model)
                for loss_of, length, rate in self._phases(wrapped, steps, lr):
                    optimizer = self._optimizer(rate)
                    with self._kept_if_better():
                        for step in range(length):
                            progress("Distilling", next(counter), steps)
                            self._step(loss_of, optimizer, _share(step, length))
            finally:
                self._accelerator.unwrap_model(self._model, keep_fp32_wrapper=False)
        progress("Distilling", steps, steps)

    def _phases(
        self, wrapped: nn.Module, steps: int, lr: float
    ) -> Iterator[tuple[Distillation, int, Callable[[Tensor], float]]]:
        """The loss, the number of steps, and each tensor's peak learning rate."""
        layerwise = self._loss_for(LayerwiseDistillation, wrapped)
        first = min(int(LAYERWISE_SHARE * steps), LAYERWISE_STEPS) if layerwise.has_layers else 0
        if first:
            yield layerwise, first, lambda weight: _relative_rate(weight, lr)
        yield self._loss_for(Distillation, wrapped), steps - first, lambda _: lr

    def _optimizer(self, rate: Callable[[Tensor], float]) -> Any:
        weights = trained(self._model)
        groups = [{"params": [weight], "peak": rate(weight)} for weight in weights]
        fused = all(w.is_floating_point() and (w.is_cpu or w.is_cuda) for w in weights)
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=fused)
        if self._masks is not None:
            GradualPruner(self._model, optimizer=optimizer, masks=self._masks)
        return self._accelerator.prepare(optimizer)

    def _step(self, loss_of: Distillation, optimizer: Any, share: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * share
        self._accelerator.backward(_loss(loss_of, next(self._batches)))
        self._accelerator.clip_grad_norm_(list(parameters_of(optimizer)), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    @contextmanager
    def _kept_if_better(self) -> Iterator[None]:
        state = self._model.state_dict()
        backup = {name: x.to("cpu", copy=True) for name, x in state.items() if torch.is_tensor(x)}
        before = after = self.loss
        try:
            yield
            after = self._probe()
        finally:
            self.loss = after if after < before else before
            if not after < before:
                self._model.load_state_dict(backup, strict=False)

    def _probe(self) -> float:
        with torch.no_grad(), modes(self._model):
            self._model.eval()
            loss = torch.stack([_loss(self._measure, batch) for batch in self._probes]).mean()
        return float(self._accelerator.reduce(loss, "mean"))


def _relative_rate(weight: Tensor, lr: float) -> float:
    """Adam moves every weight alike, which leaves a tensor of large ones nearly as it is."""
    size = float(weight.detach().norm()) / math.sqrt(max(weight.numel(), 1))
    return max(lr, size * min(RELATIVE_RATE * lr, LARGEST_RATE))


def _default_accelerator(model: nn.Module) -> Any:
    accelerate = require("accelerate")
    on_cpu = next(model.parameters()).device.type == "cpu"
    unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
    return accelerate.Accelerator(cpu=on_cpu, device_placement=False, kwargs_handlers=[unused])


def trained(model: nn.Module) -> list[Tensor]:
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
