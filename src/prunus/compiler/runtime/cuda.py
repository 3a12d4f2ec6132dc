"""Replays a graph's CUDA launches from fixed buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, fx

from prunus.compiler import private


def can_record(graph: fx.Graph) -> bool:
    """Whether all the work is on one GPU, with sizes that are known without asking it."""
    devices = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return False
        if isinstance(value, Tensor) and node.users:
            devices.add(value.device)
            if not all(isinstance(size, int) for size in value.shape):
                return False
    return len(devices) == 1 and devices.pop().type == "cuda"


class Recording:
    """Inputs are copied into fixed buffers. The weights that follow them already are fixed."""

    def __init__(self, run: private.Run, inputs: Sequence[Tensor], weights: Sequence[Tensor]):
        self._inputs = [tensor.clone() for tensor in inputs]
        self._weights = list(weights)
        self._graph = torch.cuda.CUDAGraph()
        device = inputs[0].device
        with torch.cuda.device(device), torch.random.fork_rng([device]):
            # Libraries pick algorithms and allocate on first use, which recording forbids.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):
                    run(*self._inputs, *weights)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = run(*self._inputs, *weights)

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        for buffer, tensor in zip(self._inputs, operands, strict=False):
            buffer.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]


class Turns:
    """Orders the GPU work of calls on different streams, since they share buffers."""

    def __init__(self) -> None:
        self._last: dict[torch.device, torch.cuda.Event] = {}

    @contextmanager
    def take(self, device: torch.device) -> Iterator[None]:
        stream = torch.cuda.current_stream(device)
        if device in self._last:
            stream.wait_event(self._last[device])
        try:
            yield
        finally:
            self._last[device] = stream.record_event()
