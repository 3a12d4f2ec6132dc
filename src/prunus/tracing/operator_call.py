"""One operator call, as its rule sees it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from prunus.base.private import schema
from prunus.tracing.algebra import axes
from prunus.tracing.algebra.axes import ONE, Axis, Reason
from prunus.tracing.algebra.polynomial import Polynomial
from prunus.tracing.branches import plain
from prunus.tracing.size_arguments import SizeArguments
from prunus.tracing.sizes import ShapeEnv, Size
from prunus.tracing.tape import Node, Value

# Names a dimension for ``OperatorCall.couple``. None stands for one that must keep its size.
Label = Hashable


class OperatorCall:
    """A rule reads arguments by name, relates the inputs' axes and gives the outputs theirs."""

    def __init__(
        self, node: Node, shape_env: ShapeEnv, size_arguments: SizeArguments, training: bool
    ) -> None:
        self.node = node
        self.shape_env = shape_env
        self.size_arguments = size_arguments
        self.training = training
        self.followed: list[Value] = []  # indices whose meaning the rule has accounted for
        self.x: Value = node.inputs[0] if node.inputs else node.outputs[0]
        self._mismatch: Reason | None = None

    @property
    def out(self) -> Value:
        return self.node.outputs[0]

    def __getitem__(self, name: str) -> Any:
        return self.node.argument(name)

    def dim(self, name: str = "dim", of: Value | None = None) -> int:
        return int(self[name]) % max(len((of or self.x).shape), 1)

    def dims(self, name: str = "dim") -> list[int]:
        """A list of dimensions, where none given means all."""
        given, rank = self[name], len(self.x.shape)
        given = [given] if isinstance(given, int) else given or range(rank)
        return sorted(dim % rank for dim in given) if rank else []

    def reason(self, text: str = "", routine: bool = False) -> Reason:
        text = text or f"{self.node.name} depends on positions along it"
        return Reason(text, self.node.place, self.node.name, routine)

    @property
    def mismatch(self) -> Reason:
        if self._mismatch is None:
            self._mismatch = self.reason(f"{self.node.name} regroups it across its own divisions")
        return self._mismatch

    def freeze(self, which: Iterable[Axis], text: str = "", routine: bool = False) -> None:
        for axis in which:
            if not axes.frozen(axis):
                axes.freeze(axis, self.reason(text, routine))

    def fixed(self, size: int, text: str = "", routine: bool = False) -> Axis:
        return ONE if size == 1 else Axis(size, self.reason(text, routine))

    def unify(self, first: Axis, *others: Axis) -> Axis:
        for other in others:
            if other.size != first.size:
                self.freeze([first, other])
            elif (reason := axes.frozen(first) or axes.frozen(other)) and not reason.place:
                for axis in (first, other):
                    axes.freeze(axis, replace(reason, place=self.node.place))
            elif axes.find(first) is not axes.find(other):
                axes.unify(first, other, self.mismatch)
        return first

    def split(self, axis: Axis, inner: int) -> tuple[Axis, Axis]:
        return axes.split(axis, inner, self.mismatch)

    def cut(self, axis: Axis, sizes: Sequence[int]) -> list[Axis]:
        return axes.cut(axis, sizes, self.mismatch)

    def sizes(self, name: str) -> list[int]:
        """A list argument as the code wrote it: each item is tracked or a literal."""
        return self.size_arguments.sizes(list(self[name]))

    def size(self, name: str) -> int:
        names = [argument.name for argument in schema(self.node.func).arguments]
        return self.size_arguments.size(self[name], name, names.index(name))

    def width(self, *parts: Axis) -> Polynomial:
        return Polynomial.sum(
            self.shape_env.formula(self.shape_env.size_of(part)) for part in parts
        )

    def require(self, axis: Axis, size: int) -> Axis:
        """The code will go on asking for ``size`` here. -1 asks for nothing."""
        if plain(size) != -1 and (isinstance(size, Size) or not axes.frozen(axis)):
            self.shape_env.note(self.width(axis) - self.shape_env.formula(size), "==")
        return axis

    def new_axis(self, size: int) -> Axis:
        return self.require(Axis(plain(size)), size)

    def couple(
        self, inputs: Iterable[tuple[Value, Sequence[Label]]], *outputs: Sequence[Label]
    ) -> dict[Label, Axis]:
        """Dimensions with one label are one axis, apart from those of size 1, which broadcast."""
        found: dict[Label, Axis] = {}
        for value, labels in inputs:
            for axis, label in zip(value.axes, labels, strict=True):
                if label is None:
                    self.freeze([axis], routine=value.weight is not None)
                elif found.setdefault(label, axis).size == 1:
                    found[label] = axis
                elif axis.size != 1:
                    self.unify(found[label], axis)
        for value, labels in zip(self.node.outputs, outputs, strict=False):
            value.axes = tuple(
                self._inherit(found.get(label), size)
                for label, size in zip(labels, value.shape, strict=True)
            )
        return found

    def _inherit(self, axis: Axis | None, size: int) -> Axis:
        if axis is not None and axis.size == size:
            return axis
        self.freeze([axis] if axis else [])
        return self.fixed(size)


def trailing(value: Value, skip: int = 0) -> list[Label]:
    """Labels that align dimensions from the right, as broadcasting does, less the last few."""
    return list(range(skip - len(value.shape), 0))


def replaced(items: Sequence[Any], index: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:index], *new, *items[index + 1 :])
