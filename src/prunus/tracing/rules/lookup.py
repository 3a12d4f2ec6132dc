"""Find an operator's rule. Importing the modules of rules fills the table."""

from __future__ import annotations

from functools import cache

import torch

from prunus.base.private import OpOverload, overload_name
from prunus.tracing.rules import (  # noqa: F401
    contraction,
    elementwise,
    fake_quantization,
    indexing,
    movement,
    recurrence,
    reduction,
    routing,
    strided,
)
from prunus.tracing.rules.table import RULES, Rule
from prunus.tracing.tape import Role, operator_name

# For the many operators that torch tags as pointwise, and of which nothing more is known.
TAGGED_POINTWISE = Rule(Role.POINTWISE, elementwise.pointwise)


def rule_for(func: OpOverload) -> Rule | None:
    keys, is_pointwise = _keys(func)
    found = next((RULES[key] for key in keys if key in RULES), None)
    return found or (TAGGED_POINTWISE if is_pointwise else None)


@cache
def _keys(func: OpOverload) -> tuple[tuple[str, str], bool]:
    name = operator_name(func)
    # In-place forms often lack the tag that their functional form has.
    functional = getattr(getattr(torch.ops.aten, name, None), overload_name(func), func)
    is_pointwise = torch.Tag.pointwise in (*func.tags, *functional.tags)
    return (f"{name}.{overload_name(func)}", name), is_pointwise
