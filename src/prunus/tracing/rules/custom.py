"""Rules that users give for their own operators."""

from __future__ import annotations

import re

from prunus.base.errors import PrunusError
from prunus.base.private import as_overload
from prunus.tracing.operator_call import OperatorCall
from prunus.tracing.rules.contraction import Operand, contract, parse_labels
from prunus.tracing.rules.table import RULES, Rule
from prunus.tracing.tape import Role, operator_name

_TERM = re.compile(r"[A-Za-z_]*(\.\.\.)?[A-Za-z_]*")


def register_rule(operator: object, signature: str) -> None:
    """Say how the dimensions of a custom operator relate, as in ``"...i, oi -> ...o"``.

    There is one term for each tensor argument and each result. Dimensions with the same letter
    are pruned together, and ``_`` marks one that must stay whole. The analysis tests the rule, and
    freezes what the operator touches if it does not hold.

    Args:
        operator: ``torch.ops.NAMESPACE.NAME``, or the result of ``torch.library.custom_op``.
        signature: The terms of the arguments and of the results, with ``->`` between them.
    """
    overload = as_overload(operator)
    if overload is None:
        raise PrunusError(
            f"{operator!r} is not an operator. Pass torch.ops.NAMESPACE.NAME or the result of "
            "torch.library.custom_op. Plain Python functions need no rule."
        )
    sides = [side.split(",") for side in signature.replace(" ", "").split("->")]
    if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side):
        raise PrunusError(f"'{signature}' is not a signature such as '...i, oi -> ...o'.")

    def apply(op: OperatorCall) -> None:
        try:
            inputs, outputs = (
                [
                    (v, parse_labels(term, len(v.shape)))
                    for v, term in zip(values, side, strict=True)
                ]
                for values, side in zip((op.node.inputs, op.node.outputs), sides, strict=True)
            )
        except ValueError as error:
            shapes = [[v.shape for v in values] for values in (op.node.inputs, op.node.outputs)]
            raise PrunusError(
                f"The rule '{signature}' does not fit {op.node.name}, which took {shapes[0]} and "
                f"gave {shapes[1]} ({op.node.place})."
            ) from error
        found = op.couple(inputs, *(labels for _, labels in outputs))
        matrices: list[Operand] = [pair for pair in inputs if len(pair[1]) > 1]
        if any(label not in outputs[0][1] for label in found):
            op.node.role = Role.CONTRACTION
            contract(op, matrices, outputs[0][1])
            op.node.activation = None  # it need not be linear, so it cannot be refitted
        op.node.mixed = tuple(found.values())  # nor need a zero unit be without effect

    RULES[operator_name(overload)] = Rule(Role.WINDOW, apply)
