"""Turn each operator that a model runs into a node on the tape."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prunus.base.errors import PrunusError
from prunus.base.nested import leaves, map_leaves
from prunus.base.private import OpOverload, schema, storage_id
from prunus.base.running import Watcher, written
from prunus.tracing.algebra.axes import Axis, Reason, freeze
from prunus.tracing.branches import plain
from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.rules.lookup import rule_for
from prunus.tracing.rules.routing import follow_indices
from prunus.tracing.rules.table import UNKNOWN, Rule, freeze_all
from prunus.tracing.size_arguments import SizeArguments
from prunus.tracing.tape import Node, Origin, Role, Run, Scope, Tape, Trait, Value

MAX_SAMPLE_BYTES = 1 << 18

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PRUNUS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EINOPS = f"{os.sep}einops{os.sep}"
# These read only the shape or dtype of their second tensor, so no data flows from it.
_LIKE_ANOTHER = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_OUTSIDE = Reason("it meets an input, or a constant from outside the model")


class Recorder(Watcher):
    def __init__(self, tape: Tape, run: Run) -> None:
        super().__init__()
        self.tape, self.run = tape, run
        self.names: dict[int, str] = {}  # of the model's tensors, by id
        self.scope = Scope("", None)
        self.size_arguments = SizeArguments()
        self.values = WeakIdKeyDictionary()
        self._writes: dict[int, Value] = {}  # the last write into each storage
        self._order: dict[Value, int] = {}
        run.scopes.append(self.scope)

    def value(self, tensor: Tensor) -> Value:
        """The current value of any tensor, be it computed, the model's own or from outside."""
        value: Value | None = self.values.get(tensor)
        if value is None:
            value = self.values[tensor] = self._first_sight(tensor)
        write = self._writes.get(storage_id(tensor)) if self._writes else None
        if write and self._order[write] > self._order.get(value, -1):
            value = self.values[tensor] = self._written_through(tensor, value, write)
        return value

    def axes_of(self, tensor: Tensor) -> tuple[Axis, ...] | None:
        known = tensor in self.values or id(tensor) in self.names
        return self.value(tensor).axes if known else None

    def escape(self, tensor: Tensor, reason: Reason) -> Value:
        value = self.value(tensor)
        for axis in (*value.axes, *filter(None, [value.refers])):
            freeze(axis, reason)
        self.run.read_out.append(value)
        return value

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule = rule_for(func)
        if rule is None:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        node = Node(func, (), {}, [], [], self.scope, source_line())

        def note(tensor: Tensor) -> Value:
            node.inputs.append(self.value(tensor))
            return node.inputs[-1]

        node.args = map_leaves(args, Tensor, note)
        node.kwargs = {k: map_leaves(v, Tensor, note) for k, v in kwargs.items() if k != "out"}
        result = func(*args, **kwargs)
        tensors = leaves(result, Tensor)
        node.outputs = [_blank(tensor) for tensor in tensors]
        if node.inputs or node.outputs:
            self._record(node, rule or UNKNOWN, kwargs.get("out"))
        for tensor, value in zip(tensors, node.outputs, strict=True):
            # A needless cast returns its input, whose other users must not come to depend on it.
            if schema(func).is_mutable or not (args and tensor is args[0]):
                self.values[tensor] = value
        for tensor in written(func, args, kwargs) if tensors else ():
            if torch.Tag.inplace_view not in func.tags and tensor in self.values:
                self._writes[storage_id(tensor)] = self.values[tensor]
        return result

    def _record(self, node: Node, rule: Rule, target: Tensor | None) -> None:
        listening, self.tape.shape_env.listening = self.tape.shape_env.listening, False
        node.role, node.traits = rule.role, rule.traits
        op = OperatorCall(node, self.tape.shape_env, self.size_arguments, self.run.training)
        try:
            rule.apply(op)
            for value in node.outputs:
                if tuple(axis.size for axis in value.axes) != value.shape:
                    raise ValueError("the rule gave the wrong shape")
        except PrunusError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            # A form of the operator that its rule does not cover.
            node.role, node.traits = Role.OPAQUE, Trait.NONE
            freeze_all(op, f"prunus has no rule for this use of {node.name}")
        if node.role is Role.SOURCE or node.name in _LIKE_ANOTHER:
            node.inputs = [] if node.role is Role.SOURCE else node.inputs[:1]
        follow_indices(op)
        if target is not None:
            for pair in zip(self.value(target).axes, op.out.axes, strict=False):
                op.unify(*pair)
        self.tape.shape_env.listening = listening
        origin = _origin(node)
        is_view = node.role is Role.MOVEMENT and len(node.inputs) == 1
        for value in node.outputs:
            value.source, value.origin = node, origin
            value.weight = node.inputs[0].weight if is_view else None
            self._order[value] = len(self.run.nodes)
        self.run.nodes.append(node)
        if Trait.READS_OUT in node.traits:
            self.run.read_out += node.inputs
        self.run.data_dependent |= _is_data_dependent(node)

    def _first_sight(self, tensor: Tensor) -> Value:
        name = self.names.get(id(tensor))
        if name in self.tape.weights and self.tape.weights[name].shape == tensor.shape:
            return self.tape.weights[name]
        value = _blank(tensor)
        if name is None or name in self.tape.weights:
            value.axes = tuple(Axis(size, _OUTSIDE) for size in value.shape)
            value.origin = Origin.ACTIVATION
        else:
            value.axes = tuple(map(Axis, value.shape))
            value.origin, value.weight = Origin.WEIGHT, name
            self.tape.weights[name] = value
        return value

    def _written_through(self, tensor: Tensor, old: Value, write: Value) -> Value:
        """Another view of this tensor's storage was written, so it now depends on that write."""
        value = _blank(tensor)
        alias = torch.ops.aten.alias.default
        node = Node(alias, (old,), {}, [old, write], [value], self.scope, ("", 0), Role.MOVEMENT)
        node.traits = Trait.AFFINE | Trait.SAME_VALUES
        value.axes, value.source, value.origin = old.axes, node, max(old.origin, write.origin)
        for named in filter(None, (old.refers, write.refers)):
            freeze(named, Reason("indices into it are overwritten in place"))
        self._order[value] = len(self.run.nodes)
        self.run.nodes.append(node)
        return value


def source_line() -> tuple[str, int]:
    """The innermost line of the model's own code, or else of the torch layer that runs."""
    frame: FrameType | None = sys._getframe(1)
    layer = ("", 0)
    while frame and frame.f_code.co_name != "_run_traced":
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, _PRUNUS)) and _EINOPS not in file:
            return (
                layer if frame.f_code.co_name == "<lambda>" and layer[0] else (file, frame.f_lineno)
            )
        if not layer[0] and frame.f_code.co_name == "forward":
            layer = file, frame.f_lineno
        frame = frame.f_back
    return layer


def _blank(tensor: Tensor) -> Value:
    value = Value(tuple(map(plain, tensor.shape)), tensor.dtype, tensor.device)
    if tensor.layout != torch.strided or tensor.is_nested:
        return value
    value.stride = tensor.stride()
    is_exact = not tensor.is_floating_point() and not tensor.is_complex()
    if is_exact and tensor.untyped_storage().nbytes() <= MAX_SAMPLE_BYTES:
        value.sample = tensor
    return value


def _origin(node: Node) -> Origin:
    if node.role is Role.SOURCE:
        return Origin.CONSTANT
    if node.role in (Role.CONTRACTION, Role.ATTENTION, Role.RECURRENCE):
        return Origin.ACTIVATION
    if node.role is Role.MOVEMENT and node.inputs[-1].refers:  # one of a stack of experts
        return node.inputs[0].origin
    return max((value.origin for value in node.inputs), default=Origin.CONSTANT)


def _is_data_dependent(node: Node) -> bool:
    if node.name == "index":
        return any(value.dtype == torch.bool for value in node.inputs[1:])
    is_foreign = node.role is Role.OPAQUE and node.func.namespace != "aten"
    return is_foreign or torch.Tag.dynamic_output_shape in node.func.tags
