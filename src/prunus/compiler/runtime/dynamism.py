"""Decides which of a call's sizes and numbers its graph takes as inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prunus.compiler.capture.calls import CallSignature, TraceRequest
from prunus.compiler.options import Options

MAX_SIGNATURES = 256
MAX_CALLS = 16


class Dynamism:
    """Remembers the calls that needed a graph. What has differed among them will differ again."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._history: dict[CallSignature, list[Sequence[Any]]] = {}
        self.fixed_numbers: set[CallSignature] = set()
        """Where a graph that took Python numbers as inputs did not agree with the model."""

    def remember(self, call: TraceRequest) -> None:
        earlier = self._history.pop(call.signature, [])
        self._history[call.signature] = [*earlier[-MAX_CALLS:], _own_numbers(call)]
        if len(self._history) > MAX_SIGNATURES:
            del self._history[next(iter(self._history))]

    def requests(self, call: TraceRequest) -> list[TraceRequest]:
        """Ways to trace the call, the most general first."""
        signature = call.signature
        calls = [*self._history.get(signature, []), _own_numbers(call)]
        histories = list(zip(*calls, strict=True))
        varied = {position for position, seen in enumerate(histories) if len(set(seen)) > 1}
        asked = self._asked_sizes(call)
        sizes = asked | self._guessed_sizes(call, varied)
        numbers = set() if signature in self.fixed_numbers else _dynamic_numbers(call, varied)
        attempts = [sizes | numbers, sizes]
        # A cache of one fixed length would compile again for each token.
        if not any(kind.in_object for kind, _ in signature.tensor_positions()):
            attempts.append(asked)
        requests = []
        for dynamic in dict.fromkeys(map(frozenset, attempts)):
            equal = _equal_sizes(signature, dynamic, histories)
            requests.append(replace(call, dynamic=dynamic, equal=equal))
        return requests

    def _asked_sizes(self, call: TraceRequest) -> set[int]:
        asked = {
            positions[dim]
            for kind, positions in call.signature.tensor_positions()
            for dim in self._options.dynamic_dims(kind.rank)
        }
        return _above_one(call, asked)

    def _guessed_sizes(self, call: TraceRequest, varied: set[int]) -> set[int]:
        signature = call.signature
        if self._options.dynamic is not None and not signature.has_objects:
            return set()
        guessed = varied & set(range(signature.count_sizes()))
        if not guessed and not signature.has_objects:
            return set()
        for kind, positions in signature.tensor_positions():
            if not kind.dtype.is_floating_point:
                guessed.update(positions)  # tokens and masks vary in batch and in length
            elif signature.has_objects and kind.rank > 2:
                guessed.update((positions[0], positions[-2]))  # a cache's batch and length
        return _above_one(call, guessed)


def _own_numbers(call: TraceRequest) -> Sequence[Any]:
    return call.numbers[: len(call.numbers) - len(call.model_floats)]


def _above_one(call: TraceRequest, positions: set[int]) -> set[int]:
    """torch takes a symbol to be at least 2, since 0 and 1 broadcast differently."""
    return {position for position in positions if call.numbers[position] > 1}


def _dynamic_numbers(call: TraceRequest, varied: set[int]) -> set[int]:
    signature = call.signature
    first, end = signature.count_sizes(), len(_own_numbers(call))
    lengths = {
        call.numbers[positions[-2]]
        for kind, positions in signature.tensor_positions()
        if kind.in_object and kind.rank > 2
    }
    floats = {p for p in range(first, end) if type(call.numbers[p]) is float}
    ints = set(range(first, end)) - floats
    counters = {p for p in ints if p in varied or call.numbers[p] in lengths}
    return (floats & varied) | _above_one(call, counters) | set(range(end, len(call.numbers)))


def _equal_sizes(
    signature: CallSignature, dynamic: frozenset[int], histories: list[tuple[Any, ...]]
) -> tuple[tuple[int, ...], ...]:
    """The layers of a cache have one batch and one length, and so do their counters."""
    groups = defaultdict(list)
    for kind, positions in signature.tensor_positions():
        for dim, position in enumerate(positions):
            if kind.in_object and position in dynamic:
                groups[dim, kind.rank, histories[position]].append(position)
    for position in range(signature.count_sizes(), len(histories)):
        # Settings that never varied may be equal by chance.
        seen = histories[position]
        if position in dynamic and type(seen[0]) is int and len(set(seen)) > 1:
            groups[-1, 0, seen].append(position)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)
