"""Which rule each operator follows. A missing rule is never guessed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.tape import Role


class Rule(NamedTuple):
    role: Role
    apply: Callable[[OperatorCall], None]


# By operator name, or by "name.overload" where overloads differ.
RULES: dict[str, Rule] = {}


def rule(
    role: Role, names: str
) -> Callable[[Callable[[OperatorCall], None]], Callable[[OperatorCall], None]]:
    def register(apply: Callable[[OperatorCall], None]) -> Callable[[OperatorCall], None]:
        RULES.update(dict.fromkeys(names.split(), Rule(role, apply)))
        return apply

    return register


def freeze_all(op: OperatorCall, text: str = "") -> None:
    op.freeze((axis for value in op.node.inputs for axis in value.axes), text)
    for value in op.node.outputs:
        value.axes = tuple(op.fixed(size, text) for size in value.shape)


def _unknown(op: OperatorCall) -> None:
    freeze_all(op, f"prunus has no rule for the operator {op.node.name}; see prunus.register_rule")


UNKNOWN = Rule(Role.OPAQUE, _unknown)
