"""Branches on the input's length, and calls that take their other side.

A model may regrow a table or rescale its positions only past thousands of tokens. So no such input
is made. The example runs again, and the comparison that guards the branch gives the other answer.
"""

from __future__ import annotations

import dis
import operator
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunus.base.inputs import Call

Site = tuple[CodeType, int]  # a comparison in the model's code

MAX_FLIPS = 512  # of one comparison in one run: more than any model has layers

_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_ORDERS = ("gt", "ge", "lt", "le")
_ORDERINGS = {getattr(Tensor, form) for name in _ORDERS for form in (name, f"__{name}__")}
_BELOW = {Tensor.lt, Tensor.le, Tensor.__lt__, Tensor.__le__}
_NOT_THE_MODEL = tuple(
    folder + os.sep for folder in (*torch.__path__, os.path.dirname(os.path.dirname(__file__)))
)


def plain(number: int) -> int:
    """A length or a traced size as an ordinary integer, with nothing noted."""
    return int.__add__(number, 0)


@dataclass(frozen=True)
class OtherBranch:
    """``call``, in which the comparisons at ``forced`` give the other answer."""

    call: Call
    forced: frozenset[Site]

    def __call__(self, model: nn.Module) -> Any:
        with BranchWatcher(self.forced):
            return self.call(model)


class BranchWatcher(TorchFunctionMode):
    """``answers`` has what each comparison of a length with a limit gave.

    ``limits`` has the limit of those that a longer input would change.
    """

    def __init__(self, forced: frozenset[Site] = frozenset()) -> None:
        super().__init__()
        self.forced = forced
        self.answers: dict[Site, set[bool]] = {}
        self.limits: dict[Site, int] = {}
        self._flipped_in: dict[Site, FrameType] = {}
        self._flips: Counter[Site] = Counter()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.forced, self._flipped_in = frozenset(), {}  # a length may outlive the call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (func == _SHAPE or func is Tensor.size) and not isinstance(args[0], nn.Parameter):
            if isinstance(result, int):
                return self.length(result)
            return torch.Size(map(self.length, result))
        if func in _ORDERINGS and _compares_a_position(*args):
            frame = _caller()
            if frame is not None:
                answer = bool(result)
                is_ahead = answer == (func in _BELOW)
                given = self.decide(answer, frame, args[1], is_ahead)
                return result if given == answer else ~result
        return result

    def length(self, number: Any) -> Any:
        """Widths that a trace follows are left to it."""
        return Length(number, self) if type(number) is int else number

    def derived(self, number: Any) -> Any:
        """What was computed from a length. A traced size stays one, and notes its watcher."""
        if hasattr(number, "watcher"):
            number.watcher = self
        return self.length(number)

    def decide(self, answer: bool, frame: FrameType, limit: int, is_ahead: bool) -> bool:
        site = frame.f_code, frame.f_lasti
        if is_ahead:
            self.limits.setdefault(site, plain(limit))
        self.answers.setdefault(site, set()).add(answer)
        # Once in each call of a function, and not without end, so that a loop still ends.
        is_spent = self._flipped_in.get(site) is frame or self._flips[site] >= MAX_FLIPS
        if site not in self.forced or is_spent:
            return answer
        self._flipped_in[site] = frame
        self._flips[site] += 1
        return not answer

    def compared(self, answer: Any, length: int, limit: Any) -> Any:
        """The answer that the model gets. Tests against 1 and of equal lengths guard no limit."""
        if not isinstance(limit, int) or int.__le__(limit, 1):
            return answer
        frame = None if isinstance(limit, Length) and int.__eq__(limit, length) else _caller()
        is_ahead = int.__le__(length, limit)
        return answer if frame is None else self.decide(answer, frame, limit, is_ahead)


def _compares_a_position(left: Tensor, right: Any = None) -> bool:
    """As in ``position_ids.max() > self.limit``."""
    is_count = not left.dim() and left.dtype in (torch.int32, torch.int64) and not left.is_meta
    return is_count and isinstance(right, int) and int.__gt__(right, 1)


def _caller() -> FrameType | None:
    """The model's frame, if it is at a comparison of its own and not inside ``min`` or ``max``."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
        if frame.f_code.co_name == "forward":
            return None
        frame = frame.f_back
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] != "COMPARE_OP":
        return None
    return frame


def _arithmetic(compute: Callable[[Any, Any], Any]) -> Callable[[Length, Any], Any]:
    return lambda self, other: self.watcher.derived(compute(int(self), _bare(other)))


def _ordering(compare: Callable[[Any, Any], Any]) -> Callable[[Length, Any], Any]:
    return lambda self, other: self.watcher.compared(compare(int(self), _bare(other)), self, other)


def _bare(number: Any) -> Any:
    return int(number) if isinstance(number, Length) else number


class Length(int):
    """A size of an activation that no cut changes. It acts as a plain integer."""

    watcher: BranchWatcher

    def __new__(cls, value: int, watcher: BranchWatcher) -> Length:
        length = super().__new__(cls, value)
        length.watcher = watcher
        return length

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(lambda a, b: b + a)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(lambda a, b: b * a)
    __sub__, __floordiv__ = _arithmetic(operator.sub), _arithmetic(operator.floordiv)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)
