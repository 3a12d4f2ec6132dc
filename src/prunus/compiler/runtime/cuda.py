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
            torch.cuda.synchronize()
            try:
                self._outputs = _record(self._graph, stream, lambda: run(*self._inputs, *weights))
            except RuntimeError:
                # Only a capture that ends well takes the random generator out of capture mode.
                _record(torch.cuda.CUDAGraph(), stream, lambda: [torch.zeros(1, device=device)])
                raise

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]


def _record(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, run: private.Run
) -> Sequence[Tensor]:
    """Unlike torch.cuda.graph, this returns to the caller's stream after a failure too."""
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return run()
        finally:
            graph.capture_end()


class StreamOrder:
    """Orders the GPU work of calls on different streams, since they share buffers."""

    def __init__(self) -> None:
        self._last: dict[torch.device, torch.cuda.Event] = {}

    @contextmanager
    def take_turn(self, device: torch.device) -> Iterator[None]:
        stream = torch.cuda.current_stream(device)
        if device in self._last:
            stream.wait_event(self._last[device])
        try:
            yield
        finally:
            self._last[device] = stream.record_event()
