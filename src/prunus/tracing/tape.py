"""The record of a model's runs. Groups, costs, blocks and calibration are all queries on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, Flag, IntEnum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prunus.base.inputs import Call
from prunus.base.nested import map_leaves
from prunus.base.private import OpOverload, schema
from prunus.tracing.algebra.axes import Axis
from prunus.tracing.branches import Site
from prunus.tracing.sizes import ShapeEnv


class Role(Enum):
    CONTRACTION = "contraction"  # sums of products: linear, convolution, matmul, embedding
    ATTENTION = "attention"  # the fused operator; written out, it is contractions and a norm
    RECURRENCE = "recurrence"
    POINTWISE = "pointwise"
    NORM = "norm"  # also softmax
    REDUCTION = "reduction"
    WINDOW = "window"  # pooling, resampling and the like, channel by channel
    MOVEMENT = "movement"  # views, copies, casts, joins and lookups
    SOURCE = "source"  # zeros, arange and other new tensors
    OPAQUE = "opaque"  # no rule


class Trait(Flag):
    """What is true of an operator, beyond its role. Each rule states these; none is assumed."""

    NONE = 0
    KEEPS_ZERO = auto()  # a channel that is zero in the first input comes out as zero
    KEEPS_CONSTANT = auto()  # so does any other constant
    KEEPS_FACTOR = auto()  # a positive factor on a channel of the first input comes out on it
    AFFINE = auto()  # in any one input, while the others are held
    ADDS = auto()  # its inputs are the terms of a sum
    MULTIPLIES = auto()  # its inputs are the factors of a product
    SAME_VALUES = auto()  # in eval mode it gives its first input back, in the same order
    PIECE = auto()  # it gives a fixed part of its input
    LOOKUP = auto()  # it picks entries of its first input by indices
    READS_OUT = auto()  # Python gets a number or an answer from the values


class Origin(IntEnum):
    CONSTANT = 0
    WEIGHT = 1  # the model's tensors, and what is computed from them without a contraction
    ACTIVATION = 2


@dataclass(eq=False, slots=True)
class Value:
    """A tensor at one moment: writing into it makes a new value."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    axes: tuple[Axis, ...] = ()
    origin: Origin = Origin.CONSTANT
    source: Node | None = None
    weight: str | None = None  # the model's tensor that this is, or is a view or cast of
    refers: Axis | None = None  # for indices: the axis whose units they name
    sample: Tensor | None = None  # small integer and boolean tensors, kept for replay
    stride: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"{self.weight or ''}{list(self.axes)}"


@dataclass(eq=False, slots=True)
class Node:
    """One call of an operator. In ``args`` and ``kwargs``, values stand for the tensors."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    scope: Scope
    line: tuple[str, int]
    role: Role = Role.OPAQUE
    traits: Trait = Trait.NONE
    # A layer: a contraction of one activation with a weight.
    activation: Value | None = None
    weight: Value | None = None
    bias: Value | None = None
    made: tuple[Axis, ...] = ()  # output features that the weight defines
    batched: tuple[Axis, ...] = ()  # shared by both operands and the output of a contraction
    summed: tuple[Axis, ...] = ()  # a unit that is zero adds nothing
    mixed: tuple[Axis, ...] = ()  # units affect each other in another way (mean, softmax, max)
    scaled: tuple[Axis, ...] = ()  # the operator divides by the root of this width
    chosen: tuple[Axis, ...] = ()  # looked up by indices that the model computed, as experts are
    macs: tuple[tuple[Axis, ...], ...] = ()  # a sum of products

    @property
    def name(self) -> str:
        """The operator, without its overload or the underscore of its in-place form."""
        return operator_name(self.func)

    @property
    def place(self) -> str:
        return describe_place(self.scope.name, self.line)

    def argument(self, name: str) -> Any:
        """An argument, by its name in the operator's schema. None if this overload has none."""
        index, default = _arguments(self.func).get(name, (None, None))
        if index is not None and index < len(self.args):
            return self.args[index]
        return self.kwargs.get(name, default)

    def arguments(self, replace: Callable[[Value], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the call, with ``replace(value)`` for each tensor."""
        return map_leaves(self.args, Value, replace), map_leaves(self.kwargs, Value, replace)

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.name}{self.inputs} in {self.place}"


@dataclass(eq=False, slots=True)
class Scope:
    """One call of a module. Its operators, its children's included, are ``nodes[start:stop]``."""

    name: str
    parent: Scope | None
    start: int = 0
    stop: int = 0
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    arguments: dict[int | str, Value] = field(default_factory=dict)  # by position or keyword
    result: Any = None  # a value, or a tuple of values and Nones; otherwise None

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


@dataclass(eq=False, slots=True)
class Run:
    """One call of the model."""

    call: Call
    training: bool = False
    nodes: list[Node] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)  # the first one holds the whole run
    outputs: list[Value] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # the model's arguments
    read_out: list[Value] = field(default_factory=list)  # Python may compute the result from them
    # The recurrent states that came from outside, each with the width that a layer gave it.
    given_states: list[tuple[Value, Axis]] = field(default_factory=list)
    finished: bool = False
    left_torch: bool = False  # values were read out, perhaps as the result
    finite: bool = True
    has_nan: bool = False
    data_dependent: bool = False  # some shape depends on values, as a detector's boxes do


@dataclass(eq=False, slots=True)
class Tape:
    """The first run is the user's example in eval mode. All runs share the weights' values."""

    shape_env: ShapeEnv
    runs: list[Run] = field(default_factory=list)
    weights: dict[str, Value] = field(default_factory=dict)  # the tensors that were reached
    replaced: set[str] = field(default_factory=set)  # those that a run computed anew
    states: list[Axis] = field(default_factory=list)  # recurrent ones, which go in or out
    untaken: list[Site] = field(default_factory=list)  # branches past the limit of those tried

    @property
    def eval_runs(self) -> list[Run]:
        return [run for run in self.runs if run.finished and not run.training]

    @property
    def nodes(self) -> Iterator[Node]:
        return (node for run in self.runs for node in run.nodes)


def ancestors(values: list[Value]) -> set[Node]:
    """The operators that these values depend on."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().source
        if node is not None and node not in found:
            found.add(node)
            pending += node.inputs
    return found


@cache
def _arguments(func: OpOverload) -> dict[str, tuple[int, Any]]:
    return {a.name: (i, a.default_value) for i, a in enumerate(schema(func).arguments)}


def operator_name(func: OpOverload) -> str:
    namespace, _, name = schema(func).name.partition("::")
    name = name if name.endswith("__") else name.removesuffix("_")
    return name if namespace == "aten" else f"{namespace}::{name}"


def describe_place(module: str, line: tuple[str, int]) -> str:
    return ", ".join(filter(None, [module, line[0] and f"{line[0]}:{line[1]}"]))
