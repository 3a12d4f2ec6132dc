"""Which rule each operator follows. A missing rule is never guessed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.tape import Role, Trait

Apply = Callable[[OperatorCall], None]


class Rule(NamedTuple):
    role: Role
    apply: Apply
    traits: Trait = Trait.NONE


# By operator name, or by "name.overload" where overloads differ.
RULES: dict[str, Rule] = {}


def rule(role: Role, names: str, traits: Trait = Trait.NONE) -> Callable[[Apply], Apply]:
    """One row of the table. A function under several rows serves operators with other traits."""
    if role is Role.MOVEMENT:
        traits |= Trait.AFFINE

    def register(apply: Apply) -> Apply:
        RULES.update(dict.fromkeys(names.split(), Rule(role, apply, traits)))
        return apply

    return register


def freeze_all(op: OperatorCall, text: str = "") -> None:
    op.freeze((axis for value in op.node.inputs for axis in value.axes), text)
    for value in op.node.outputs:
        value.axes = tuple(op.fixed(size, text) for size in value.shape)


def _unknown(op: OperatorCall) -> None:
    freeze_all(op, f"prunus has no rule for the operator {op.node.name}; see prunus.register_rule")


UNKNOWN = Rule(Role.OPAQUE, _unknown)
