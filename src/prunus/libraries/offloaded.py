"""Models that accelerate has offloaded: for a verb they lie on the host, and are streamed."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.extras import require
from prunus.base.private import registered_tensors
from prunus.base.state import Snapshot
from prunus.base.stream.paging import paging
from prunus.base.stream.state import current_stream, opened_stream
from prunus.base.support import offloading_hooks, unwrap


@contextmanager
def gathered(*models: nn.Module) -> Iterator[None]:
    """Afterwards each module runs where it did. New weights wait in mapped files."""
    with ExitStack() as stack:
        for model in map(unwrap, models):
            if hooks := [hook for module in model.modules() for hook in offloading_hooks(module)]:
                place = hooks[0].execution_device
                device = torch.device("cpu" if place is None else place)
                if not current_stream():
                    stack.enter_context(opened_stream(None, device))
                stack.enter_context(_on_the_host(model, device))
        yield


@contextmanager
def _on_the_host(model: nn.Module, device: torch.device) -> Iterator[None]:
    snapshot = Snapshot(model)
    hooks = {each: vars(each)["_hf_hook"] for each in model.modules() if "_hf_hook" in vars(each)}
    places = vars(model).get("hf_device_map", {})
    try:
        with paging(), torch.no_grad():
            _fetch(model)
        for module in hooks:
            vars(module)["forward"] = vars(module).pop("_old_forward")
            if getattr(module.forward, "__func__", None) is type(module).forward:
                del module.forward
            del module._hf_hook
        for name in ("hf_device_map", "to", "cuda"):  # dispatch_model guards these two
            vars(model).pop(name, None)
        yield
    except BaseException:
        snapshot.restore()
        raise
    if device.type != "cpu":
        _dispatch(model, hooks)
        vars(model)["hf_device_map"] = {k: "cpu" if v == "disk" else v for k, v in places.items()}


def _fetch(model: nn.Module) -> None:
    """Files are mapped and not read. Tied weights stay tied."""
    stored: dict[int, Tensor] = {}
    for module in model.modules():
        for hook in offloading_hooks(module):
            own = module.named_parameters, module.named_buffers
            for name, tensor in (pair for each in own for pair in each("", hook.place_submodules)):
                if tensor.is_meta and id(tensor) not in stored:
                    stored[id(tensor)] = _unplaced(hook.weights_map)[name].to(tensor.dtype)
    fetched: dict[int, Tensor] = {}
    for module in model.modules():
        for key, old in registered_tensors(module).items():
            if old is None:
                continue
            values = stored.get(id(old), old).detach().cpu()
            if isinstance(old, nn.Parameter):
                values = nn.Parameter(values, old.requires_grad)
            setattr(module, key, fetched.setdefault(id(old), values))
    # Each run of an offloaded model breaks its ties, but transformers remembers them.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if {name, source} <= parameters.keys() and parameters[name].equal(parameters[source]):
            _set(model, name, parameters[source])


def _unplaced(weights: Any) -> Any:
    """accelerate's loader would read each file onto the main device."""
    if not hasattr(getattr(weights, "dataset", None), "device"):
        return weights
    weights = copy.copy(weights)
    weights.dataset = copy.copy(weights.dataset)
    weights.dataset.device = None
    return weights


def _dispatch(model: nn.Module, hooks: dict[nn.Module, Any]) -> None:
    accelerate = require("accelerate")
    ties = accelerate.utils.find_tied_parameters(model)
    # Inner modules first, so that a hook which places a whole block finds little left to move.
    for module in reversed([each for each in model.modules() if each in hooks]):
        for old in getattr(hooks[module], "hooks", [hooks[module]]):
            hook = accelerate.hooks.AlignDevicesHook(
                old.execution_device,
                offload=old.offload,
                io_same_device=old.io_same_device,
                offload_buffers=old.offload_buffers,
                place_submodules=old.place_submodules,
                skip_keys=old.skip_keys,
            )
            accelerate.hooks.add_hook_to_module(module, hook, append=True)
    for tied in ties:  # to the one on a device, if there is one
        first = min(map(model.get_parameter, tied), key=lambda tensor: tensor.is_meta)
        for name in tied:
            if model.get_parameter(name).device == first.device:
                _set(model, name, first)


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, tensor)
