"""Recognise the layers as a model runs, above autograd, and stand in new values for its tensors."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from prunus.base.attention import MultiheadAttention
from prunus.base.nested import leaves, map_leaves
from prunus.base.parking import parked
from prunus.base.private import view_base
from prunus.base.running import Watcher, borrowed
from prunus.calibration.layers import Layer

_PRODUCTS = ("linear", "matmul", "mm", "mv", "einsum", "tensordot", "conv")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "detach")
LATEST = 2  # new values that stay on the device: the weight and bias that are about to run


def is_product(function: str) -> bool:
    return any(word in function for word in _PRODUCTS)


class View(NamedTuple):
    """One of the model's tensors, or a piece of it, as an operator takes it."""

    name: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.shape, self.stride, tensor.storage_offset() + self.offset)


class Use(NamedTuple):
    """One call of a layer."""

    layer: Layer
    view: View
    activation: Tensor
    ends: Tensor | None  # where each expert's rows end

    def fits(self) -> bool:
        layer, given = self.layer, self.activation.shape
        if any(-dim > len(given) for dim in layer.input_dims.features):
            return False
        columns = math.prod(self.view.shape[dim] for dim in layer.weight_dims.features)
        features = math.prod(given[dim] for dim in layer.input_dims.features)
        return features * layer.taps == columns * (layer.groups if layer.window else 1)


class WeightOverlay:
    """A model's tensors, and new values for some of them, which the model itself never sees."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.names = {id(tensor): name for name, tensor in tensors.items()}
        self.values: dict[str, Tensor] = {}
        self._on_device: deque[str] = deque()

    def current(self, name: str) -> Tensor:
        return self.values.get(name, self.tensors[name]).detach().to(self.tensors[name].device)

    def writable(self, name: str) -> Tensor:
        if name not in self.values:
            old = self.tensors[name].detach()
            self.values[name] = old.new_empty_strided(old.shape, old.stride()).copy_(old)
        self.values[name] = self.current(name)
        if name not in self._on_device:
            self._on_device.append(name)
        if len(self._on_device) > LATEST:
            earlier = self._on_device.popleft()
            self.values[earlier] = parked(self.values[earlier])
        return self.values[name]


class LayerWatcher(TorchFunctionMode):
    """Calls ``on_layer(use, run)`` in place of each of the layers.

    ``run()`` computes the layer, and ``run(other)`` does so for another activation.
    """

    def __init__(
        self,
        weights: WeightOverlay,
        layers: Mapping[str, Layer],
        on_layer: Callable[[Use, Callable[..., Tensor]], Tensor],
    ) -> None:
        super().__init__()
        self.weights, self.layers, self.on_layer = weights, layers, on_layer
        self._casts = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = leaves((args, kwargs), Tensor)
        views = [self._view(tensor) for tensor in tensors]
        name = getattr(func, "__name__", "")
        if not any(views):
            return func(*args, **kwargs)
        if name in _CASTS and views[0]:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result is not tensors[0]:
                self._casts[result] = views[0]
            return result

        def run(other: Tensor | None = None) -> Any:
            def new(tensor: Tensor) -> Tensor:
                return other if other is not None and tensor is activation else self._new(tensor)

            return func(*map_leaves(args, Tensor, new), **map_leaves(kwargs, Tensor, new))

        if not is_product(name):
            return run() if len(tensors) > 1 else func(*args, **kwargs)
        view = next((each for each in views if each and each.name in self.layers), None)
        rest = [tensor for tensor, each in zip(tensors, views, strict=True) if each is None]
        inputs = [tensor for tensor in rest if tensor.is_floating_point()]
        if view is None or not inputs:
            return run()
        ends = next((tensor for tensor in rest if not tensor.is_floating_point()), None)
        activation = inputs[-1 if "add" in name else 0]
        return self.on_layer(Use(self.layers[view.name], view, activation, ends), run)

    def _view(self, tensor: Tensor) -> View | None:
        names = self.weights.names
        base = tensor if id(tensor) in names else view_base(tensor)
        if base is None or id(base) not in names or tensor.layout != torch.strided:
            return self._casts.get(tensor) if self._casts else None
        offset = int(tensor.storage_offset() - base.storage_offset())
        return View(names[id(base)], offset, tuple(tensor.shape), tensor.stride())

    def _new(self, tensor: Tensor) -> Tensor:
        view = self._view(tensor)
        if view is None or view.name not in self.weights.values:
            return tensor
        return view.of(self.weights.values[view.name]).to(tensor)


@contextmanager
def opened(model: nn.Module, watcher: Watcher) -> Iterator[WeightOverlay]:
    """Borrow the model in eval mode, with attention's projections as calls of their own."""
    with torch.inference_mode(False), borrowed(model, watcher) as snapshot, ExitStack() as stack:
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN differentiates a recurrent layer only in training mode.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        for module in model.modules():
            if type(module) is nn.MultiheadAttention:
                module.__class__ = MultiheadAttention
        yield WeightOverlay(snapshot.tensors)
