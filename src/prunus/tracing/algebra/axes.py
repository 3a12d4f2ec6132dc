"""What a tensor's dimension is made of.

An axis is an atom, a product of axes (heads x head size) or a concatenation of axes. ``split``,
``cut`` and ``unify`` refine and merge them. All three always succeed: what does not line up is
frozen. Atoms only get finer, so every sequence of operations ends.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# An axis unified with a rotation of itself refines by one step of Euclid's algorithm per level.
MAX_DEPTH = 48
# An axis with more pieces than this freezes when it is cut again.
MAX_PIECES = 128


@dataclass(frozen=True, slots=True)
class Reason:
    """Why a width cannot change."""

    text: str
    place: str = ""
    operator: str = ""
    routine: bool = False  # kernel sizes and the like, which nobody expects to prune

    def __str__(self) -> str:
        return f"{self.text} ({self.place})" if self.place else self.text


class Axis:
    __slots__ = ("is_product", "parts", "reason", "same", "size", "was_read")

    def __init__(self, size: int, reason: Reason | None = None) -> None:
        self.size = size
        self.parts: tuple[Axis, ...] = ()
        self.is_product = False
        self.same: Axis | None = None
        self.was_read = False  # Python has asked for its size
        self.reason = reason if size > 1 else _SINGLE

    def __repr__(self) -> str:
        axis = find(self)
        if frozen(axis):
            return f"{axis.size}!"
        sign = " x " if axis.is_product else " + "
        return f"({sign.join(map(repr, axis.parts))})" if axis.parts else str(axis.size)


_SINGLE = Reason("it has a single unit", routine=True)
ONE = Axis(1)


def find(axis: Axis) -> Axis:
    """The representative of everything that was unified with ``axis``."""
    root = axis
    while root.same is not None:
        root = root.same
    while axis.same is not None:
        axis.same, axis = root, axis.same
    return root


def frozen(axis: Axis) -> Reason | None:
    """The reason, if no part of the axis can change."""
    axis = find(axis)
    if axis.reason is None and axis.parts and all(map(frozen, axis.parts)):
        reasons = [reason for part in axis.parts if (reason := frozen(part))]
        axis.reason = min(reasons, key=lambda reason: reason.routine)
    return axis.reason


def freeze(axis: Axis, reason: Reason) -> None:
    axis = find(axis)
    if axis.reason is None:
        axis.reason = reason
        for part in axis.parts:
            freeze(part, reason)


def product(axes: Iterable[Axis]) -> Axis:
    """Row-major: the last axis varies fastest."""
    parts = _flatten(axes, is_product=True)
    return _join(parts, math.prod(part.size for part in parts), is_product=True)


def concat(axes: Iterable[Axis]) -> Axis:
    parts = _flatten(axes, is_product=False)
    return _join(parts, sum(part.size for part in parts), is_product=False)


def split(axis: Axis, inner: int, why: Reason) -> tuple[Axis, Axis]:
    """See the axis as ``outer x inner``. ``why`` freezes whatever stands in the way."""
    axis = find(axis)
    if inner == 1:
        return axis, ONE
    if inner == axis.size:
        return ONE, axis
    if reason := frozen(axis):
        return Axis(axis.size // inner, reason), Axis(inner, reason)
    if not axis.parts:
        axis.parts, axis.is_product = (Axis(axis.size // inner), Axis(inner)), True
        return axis.parts[0], axis.parts[1]
    parts = _flatten(axis.parts, axis.is_product)
    return (_split_product if axis.is_product else _split_concat)(parts, inner, why)


def cut(axis: Axis, sizes: Sequence[int], why: Reason) -> list[Axis]:
    """See the axis as consecutive pieces of these sizes, which add up to its own."""
    axis = find(axis)
    if reason := frozen(axis):
        return [Axis(size, reason) for size in sizes]
    if 0 in sizes:
        pieces = iter(cut(axis, [size for size in sizes if size], why))
        return [next(pieces) if size else Axis(0) for size in sizes]
    if len(sizes) == 1:
        return [axis]
    if not axis.parts:
        axis.parts = tuple(map(Axis, sizes))
        return list(axis.parts)
    parts = _flatten(axis.parts, axis.is_product)
    if len(parts) > MAX_PIECES:
        freeze(axis, why)
        return cut(axis, sizes, why)
    if not axis.is_product:
        axis.parts = tuple(parts)  # or a loop of slices would nest one level deeper each time
        return _cut_concat(parts, sizes, why)
    outer, inner = parts[0], product(parts[1:])
    if any(size % inner.size for size in sizes):
        outer, inner = split(axis, math.gcd(*sizes), why)
        freeze(outer, why)
    rows = cut(outer, [size // inner.size for size in sizes], why)
    return [product([row, inner]) for row in rows]


def unify(a: Axis, b: Axis, why: Reason, depth: int = 0) -> None:
    """Make two axes of one size the same, position by position."""
    a, b = find(a), find(b)
    if a is b:
        return
    if reason := frozen(a) or frozen(b) or (why if depth > MAX_DEPTH else None):
        freeze(a, reason)
        freeze(b, reason)
        return
    if a.parts and b.parts:
        for x, y in _pair_parts(a, b, why):
            unify(x, y, why, depth + 1)
        a, b = find(a), find(b)
    if a is not b:
        kept, merged = (b, a) if b.parts and not a.parts else (a, b)
        merged.same, kept.was_read = kept, a.was_read or b.was_read


def _pair_parts(a: Axis, b: Axis, why: Reason) -> Iterable[tuple[Axis, Axis]]:
    if a.is_product:
        a, b = b, a
    ours, theirs = _flatten(a.parts, a.is_product), _flatten(b.parts, b.is_product)
    row = b.size // theirs[0].size if b.is_product else 1
    if not a.is_product and all(part.size % row == 0 for part in ours):
        return zip(ours, cut(b, [part.size for part in ours], why), strict=True)
    return zip(split(a, row, why), (theirs[0], product(theirs[1:])), strict=True)


def _split_product(left: list[Axis], inner: int, why: Reason) -> tuple[Axis, Axis]:
    right: list[Axis] = []
    while inner > 1 and inner % left[-1].size == 0:
        right.insert(0, left.pop())
        inner //= right[0].size
    last = left.pop()
    if last.size % inner == 0:
        outer, rest = split(last, inner, why)
        return product([*left, outer]), product([rest, *right])
    # The boundary falls inside no single factor: only the common innermost part survives.
    span, common = split(last, math.gcd(last.size, inner), why)
    missing = inner // common.size
    while span.size % missing:
        span = product([left.pop(), span])
    freeze(span, why)
    outer = Axis(span.size // missing, why)
    return product([*left, outer]), product([Axis(missing, why), common, *right])


def _split_concat(parts: list[Axis], inner: int, why: Reason) -> tuple[Axis, Axis]:
    runs: list[list[Axis]] = []
    offset = 0
    for part in parts:
        if offset % inner == 0:
            runs.append([])
        runs[-1].append(part)
        offset += part.size
    if all(len(run) == 1 or sum(part.size for part in run) == inner for run in runs):
        return _share_inner([concat(run) for run in runs], inner, why)
    # Rows straddle the parts, as where GroupNorm follows a concatenation.
    outer, common = _share_inner(parts, math.gcd(inner, *(part.size for part in parts)), why)
    freeze(outer, why)
    return Axis(offset // inner, why), product([Axis(inner // common.size, why), common])


def _share_inner(parts: list[Axis], inner: int, why: Reason) -> tuple[Axis, Axis]:
    outers, inners = zip(*(split(part, inner, why) for part in parts), strict=True)
    for other in inners[1:]:
        unify(inners[0], other, why)
    return concat(outers), inners[0]


def _cut_concat(parts: list[Axis], sizes: Sequence[int], why: Reason) -> list[Axis]:
    pieces: list[list[Axis]] = [[] for _ in sizes]
    index, room = 0, sizes[0]
    for part in parts:
        shares: dict[int, int] = {}
        left = part.size
        while left:
            if not room:
                index += 1
                room = sizes[index]
            shares[index] = min(left, room)
            left, room = left - shares[index], room - shares[index]
        for owner, piece in zip(shares, cut(part, list(shares.values()), why), strict=True):
            pieces[owner].append(piece)
    return [concat(piece) for piece in pieces]


def _flatten(axes: Iterable[Axis], is_product: bool) -> list[Axis]:
    """Inline nested axes of the same sort, drop neutral ones and merge frozen neighbours."""
    flat: list[Axis] = []
    pending = list(axes)[::-1]
    while pending:
        axis = find(pending.pop())
        if axis.size == (1 if is_product else 0):
            continue
        reason = frozen(axis)
        if not reason and axis.parts and axis.is_product == is_product:
            pending += axis.parts[::-1]
        elif reason and flat and frozen(flat[-1]):
            size = flat[-1].size * axis.size if is_product else flat[-1].size + axis.size
            flat[-1] = Axis(size, frozen(flat[-1]) if reason.routine else reason)
        else:
            flat.append(axis)
    return flat


def _join(parts: list[Axis], size: int, is_product: bool) -> Axis:
    if len(parts) == 1:
        return parts[0]
    axis = Axis(size)
    if size > 1:
        axis.parts, axis.is_product = tuple(parts), is_product
    return axis
