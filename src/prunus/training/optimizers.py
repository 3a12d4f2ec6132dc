"""Watch an optimizer's steps, and resize its state along with the parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from prunus.base.errors import PrunusError
from prunus.surgery import Edit, Slice
from prunus.surgery.transaction import select

# Large enough that low-bit optimizers quantise its state, and with two different sides.
PROBE_SHAPE = 96, 128
DEEPSPEED = (
    "DeepSpeed updates flattened copies of the parameters, which prunus can neither mask nor cut. "
    "Use DDP or FSDP2 (fully_shard), or prune before training."
)
# Others, such as Lookahead, hold state and move the weights themselves.
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")


def read_optimizers(given: Any, parameters: Iterable[Tensor]) -> list[Optimizer]:
    found = [_inner(each) for each in (given if isinstance(given, list | tuple) else [given])]
    if any(type(each).__module__.startswith("deepspeed.") for each in found):
        raise PrunusError(DEEPSPEED)
    if not found or not all(isinstance(each, Optimizer) for each in found):
        raise PrunusError(f"optimizer must be a torch optimizer or a list of them, not {given!r}.")
    for each in (each for each in found if not hasattr(type(each).step, "hooked")):
        raise PrunusError(
            f"{type(each).__name__} does not call Optimizer.__init__, so its steps cannot be "
            "followed. Use the optimizer inside it by itself."
        )
    ours = set(map(id, parameters))
    if all(ours.isdisjoint(map(id, parameters_of(each))) for each in found):
        raise PrunusError(
            "The optimizer holds none of this model's parameters. Make it from "
            "model.parameters(), after any sharding."
        )
    return found


def _inner(optimizer: Any) -> Any:
    """Lightning and accelerate wrap the optimizer that really steps."""
    inner = vars(optimizer).get("optimizer") if hasattr(optimizer, "__dict__") else None
    inner = inner or getattr(optimizer, "_optimizer", None)
    is_wrapper = any(cls.__name__ in _WRAPPERS for cls in type(optimizer).__mro__)
    return _inner(inner) if is_wrapper and inner is not None else optimizer


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def before_update(optimizer: Optimizer, look: Callable[[Optimizer], None]) -> RemovableHandle:
    """Call ``look`` when the gradients are ready, which with a closure is inside the step."""

    def hook(own: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return look(own)

        def closure_then_look() -> Any:
            loss = closure()
            look(own)
            return loss

        if len(args) > 1:
            return (own, closure_then_look, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_look}

    return optimizer.register_step_pre_hook(hook)


def gradient_scale(optimizer: Optimizer) -> float | None:
    """Fused optimizers unscale for themselves under a GradScaler. None if they will skip a step."""
    overflow, scale = (getattr(optimizer, name, None) for name in ("found_inf", "grad_scale"))
    if overflow is not None and overflow:
        return None
    return 1.0 if scale is None else float(scale)


def require_sliceable(optimizer: Optimizer) -> None:
    """State appears only at the first step, so an unknown optimizer takes one on a toy weight."""
    kind = type(optimizer)
    if getattr(torch.optim, kind.__name__, None) is kind and kind is not torch.optim.LBFGS:
        return
    try:
        with torch.random.fork_rng(devices=[]):
            problem = _unsliceable(*_probe(optimizer))
    except Exception as error:
        problem = f"could not be inspected ({type(error).__name__}: {error})"
    if problem:
        raise PrunusError(
            f"The state of {kind.__name__} {problem}, so it cannot shrink with the model. Use an "
            "optimizer such as SGD or AdamW, or mask with shrink=False and cut after training."
        )


def _probe(optimizer: Optimizer) -> tuple[Tensor, Mapping[str, Any]]:
    weight = nn.Parameter(next(parameters_of(optimizer)).new_ones(PROBE_SHAPE))
    weight.grad = torch.ones_like(weight)
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    probe = type(optimizer)([{**optimizer.param_groups[0], "params": [weight]}], **settings)
    probe.step(lambda: 1.0)
    return weight, probe.state[weight]


def _unsliceable(weight: Tensor, state: Mapping[str, Any]) -> str | None:
    for key, value in state.items():
        if value is None or isinstance(value, int | float | str):
            continue
        if type(value) not in (Tensor, nn.Parameter) or not (
            value.numel() == 1 or (value.is_floating_point() and _lines_up(value, weight))
        ):
            return f"holds {key!r}, which does not line up with its parameter"
    return None


def _lines_up(value: Tensor, weight: Tensor) -> bool:
    """Factored moments have a length of one in the dimensions that they average."""
    sides = zip(value.shape, weight.shape, strict=False)
    return value.dim() == weight.dim() and all(ours in (1, theirs) for ours, theirs in sides)


def slice_state(
    optimizers: Iterable[Optimizer], parameters: Mapping[str, Tensor], edits: Iterable[Edit]
) -> None:
    """State that was loaded in its shrunk shape stays as it is."""
    slices = [edit for edit in edits if isinstance(edit, Slice) and edit.tensor in parameters]
    for optimizer in optimizers:
        for edit in slices:
            parameter = parameters[edit.tensor]
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape[edit.dim :][:1] == (edit.size,):
                    state[key] = _laid_out(select(value, edit.dim, edit.keep), parameter)


def _laid_out(value: Tensor, parameter: Tensor) -> Tensor:
    """Fused kernels take it for granted that state has the strides of its parameter."""
    if value.shape != parameter.shape or value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
