"""The options that ``GradualPruner`` and the callbacks share, checked before there is a model."""

from __future__ import annotations

import functools
import inspect
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from torch import nn

from prunus.base.arguments import choice, whole
from prunus.base.errors import PrunusError
from prunus.base.inputs import listed
from prunus.coupling.selection import Ratio, Selectors, as_list, check_ratio
from prunus.coupling.structure import KINDS, Structure
from prunus.cuts.analysis import Analysis
from prunus.cuts.width.goals import Goal, Target
from prunus.masks.formats import MaskSource
from prunus.masks.patterns import Pattern
from prunus.training.copies import as_holders
from prunus.training.schedule import CURVES

GOALS = ("ratio", "keep_macs", "keep_params", "sparsity", "masks")
Ranking = Literal["magnitude", "l2", "bn_scale", "taylor", "fisher", "movement"]
Regularizer = Literal["group_lasso", "bn_slimming"]
STRENGTH = 1e-4
FROM_GRADIENTS = ("taylor", "fisher", "movement")

# Where a callback knows the length of the run, pruning takes this part of it by default.
DEFAULT_SPAN = 0.1, 0.6

_EXPLAINED = """
    ratio: The share of each group's units to remove, or a mapping from selectors to shares.
    keep_macs: The share of the example's multiply-accumulates to keep.
    keep_params: The share of the parameters to keep.
    sparsity: The share of single weights to mask, or a mapping from selectors to shares.
    masks: Masks of your own, or their file, which are held at zero.
    shrink: False masks whole units, and leaves the tensors their shapes.
    pattern: With ``sparsity``: "unstructured", "channel", N:M such as "2:4", or blocks such as
        "4x4".
    global_ranking: Rank the units or weights of all layers together.
    max_ratio: The most that any group may lose, or a mapping. With a budget, 0.9 by default.
    kinds: The kinds of group to cut. By default hidden, heads and kv_heads.
    only: Selectors (names, globs, kinds or modules) of all that may be pruned.
    ignore: Selectors of what to leave whole.
    round_to: Widths become multiples of this. By default 8 or 16, for wide layers.
    more_examples: Further inputs, which reach code that the example does not.
    schedule: How the goal is approached. "cubic" by default, or "one_shot" without an ``end``.
    start: The step after which gradual pruning begins, or at which one-shot pruning happens.
    end: The step of the last event, which reaches the goal.
    every: The steps between events. By default there are ten events.
    importance: How units or weights are ranked. By default "magnitude".
    regularizer: A penalty that drives whole units towards zero, until the last event.
    strength: The weight of that penalty.
    rewind_to: After each event, the weights and the optimizer go back to this step.
    copies: Copies of the model that follow every mask and cut, or objects that hold one, such as
        ``AveragedModel`` and timm's EMA. You may append to the list during the run.
"""

Class = TypeVar("Class", bound=type)
P = ParamSpec("P")


def explains_options(cls: Class) -> Class:
    """Continue the ``Args:`` with which the class's docstring ends."""
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "") + _EXPLAINED
    return cls


def hints_at_options(function: Callable[P, None]) -> Callable[P, None]:
    """A misspelt keyword gets a ``PrunusError`` that names the nearest option."""
    known = list(inspect.signature(function).parameters)[1:]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        for name in kwargs:
            choice("The option", name, known, exact=True)
        function(*args, **kwargs)

    return checked


@dataclass
class PrunerOptions:
    ratio: Ratio | None
    keep_macs: float | None
    keep_params: float | None
    sparsity: Ratio | None
    masks: MaskSource | None

    shrink: bool
    pattern: str
    global_ranking: bool
    max_ratio: Ratio | None
    kinds: str | Iterable[str] | None
    only: Selectors | None
    ignore: Selectors | None
    round_to: int | None
    more_examples: Iterable[Any]

    schedule: str
    start: Any
    end: Any
    every: int | None

    importance: str
    regularizer: str | None
    strength: float
    rewind_to: int | None
    copies: Any

    @staticmethod
    def read(arguments: Mapping[str, Any], shares: bool = False) -> PrunerOptions:
        """With ``shares``, ``start`` and ``end`` may be shares of a run of yet unknown length."""
        options = PrunerOptions(*(arguments[field.name] for field in fields(PrunerOptions)))
        options.copies = as_holders(options.copies)
        options._read_goal()
        options._read_method()
        options._read_schedule(shares)
        return options

    @property
    def goal(self) -> str:
        return next(name for name in GOALS if getattr(self, name) is not None)

    @property
    def removes_units(self) -> bool:
        return self.goal not in ("sparsity", "masks")

    @property
    def resizes(self) -> bool:
        return self.removes_units and self.shrink

    def leave_out(self, copies: list[nn.Module]) -> None:
        """Those among the model's own modules take their masks and cuts from the original."""
        if copies and self.goal == "keep_params":
            raise PrunusError(
                "keep_params would count the copy that this model holds. Give keep_macs or ratio."
            )
        if copies:
            self.ignore = [*as_list(self.ignore), *copies]

    def for_units(self) -> Goal:
        return Goal.of(self.global_ranking, **{self.goal: getattr(self, self.goal)})

    def target(self, analysis: Analysis) -> Target:
        selectors = {"kinds": self.kinds, "only": self.only, "ignore": self.ignore}
        target = Target.of(self.for_units(), analysis, selectors, self.max_ratio, self.round_to)
        if target.goal.option != "ratio":
            choices = target.choices(target.dense)
            target.require_reachable(choices.least(target.cost(choices)))
        return target

    def stored_target(self, text: str) -> Target:
        data = json.loads(text)
        dense = Structure.from_json(data["structure"])
        return Target(self.for_units(), dense, data["floors"], self.round_to)

    def describe(self) -> str:
        """What a saved state must agree on."""
        value = getattr(self, self.goal)
        text = f"{self.goal}={float(value) if isinstance(value, Real) else '...'}"
        if self.global_ranking and self.goal == "ratio":
            text += ", global_ranking=True"
        return f"{text}, shrink=False" if self.removes_units and not self.shrink else text

    def for_run(self, length: float) -> dict[str, Any]:
        """As keyword arguments, with shares of the run turned into steps."""
        start, end = self.start, self.end
        if isinstance(start, float) or isinstance(end, float):
            if not 0 < length < math.inf:
                raise PrunusError(
                    "The length of this run is unknown. Give start and end as whole numbers."
                )
            start = int(start * length) if isinstance(start, float) else start
            end = max(round(end * length), start + 1) if isinstance(end, float) else end
        last = start if end is None else end
        if 0 < length < last and self.goal != "masks":
            warnings.warn(
                f"Pruning ends at {last}, but this run ends at {length}, before it is complete.",
                stacklevel=2,
            )
        return vars(replace(self, start=start, end=end))

    def _read_goal(self) -> None:
        pattern = Pattern.parse(self.pattern)
        if isinstance(self.sparsity, Mapping):
            self.sparsity = {key: pattern.sparsity(each) for key, each in self.sparsity.items()}
        elif pattern.kind == "n:m" or self.sparsity is not None:
            self.sparsity = pattern.sparsity(self.sparsity)
        goals = [name for name in GOALS if getattr(self, name) is not None]
        if len(goals) != 1:
            found = f", not {' and '.join(goals)}" if goals else ""
            raise PrunusError(f"Give exactly one of {', '.join(GOALS)}{found}.")
        if pattern.kind != "unstructured" and self.goal != "sparsity":
            raise PrunusError(f"pattern goes with sparsity, not with {self.goal}.")
        if pattern.kind == "channel":
            self.ratio, self.sparsity, self.shrink = self.sparsity, None, False
            self.pattern = "unstructured"
        for name, value in (("ratio", self.ratio), ("max_ratio", self.max_ratio)):
            for share in value.values() if isinstance(value, Mapping) else [value or 0]:
                check_ratio(share, name)
        if self.global_ranking and (isinstance(self.ratio, Mapping) or pattern.kind == "n:m"):
            raise PrunusError("global_ranking contradicts an N:M pattern or a ratio per selector.")
        if self.removes_units:
            self.for_units()
        self.more_examples = listed(self.more_examples)
        if self.kinds is not None:
            kinds = [self.kinds] if isinstance(self.kinds, str) else self.kinds
            self.kinds = [choice("The kind", kind, KINDS) for kind in kinds]
        whole("round_to", self.round_to, 1)

    def _read_method(self) -> None:
        if self.regularizer is not None:
            self.regularizer = choice("regularizer", self.regularizer, get_args(Regularizer))
        if self.goal == "masks" and (self.start or self.importance or self.global_ranking):
            warnings.warn(
                "Given masks hold from the first step, so start, importance and global_ranking "
                "have no effect.",
                stacklevel=2,
            )
        default = "bn_scale" if self.regularizer == "bn_slimming" else "magnitude"
        self.importance = choice("importance", self.importance or default, get_args(Ranking))
        self.importance = "magnitude" if self.importance == "l2" else self.importance
        is_number = isinstance(self.strength, Real) and not isinstance(self.strength, bool)
        if not (is_number and 0 <= self.strength < math.inf):
            raise PrunusError(f"strength must be a number of at least 0, not {self.strength!r}.")
        if self.regularizer is None and self.strength != STRENGTH:
            warnings.warn("strength has no effect without a regularizer.", stacklevel=2)
        whole("rewind_to", self.rewind_to, 0)
        if not self.removes_units:
            self._refuse("regularizer", "kinds", "round_to", "max_ratio")
            if self.importance == "bn_scale":
                raise PrunusError("importance='bn_scale' ranks whole channels. Give a ratio.")
        if self.goal == "masks":
            self._refuse("only", "ignore", "end", "every", "rewind_to")

    def _read_schedule(self, shares: bool) -> None:
        spans = shares and self.goal != "masks"
        default = "cubic" if spans or self.end is not None else "one_shot"
        self.schedule = choice("schedule", self.schedule or default, CURVES)
        gradual = self.schedule != "one_shot"
        if spans and self.end is None:
            self.start = DEFAULT_SPAN[0] if self.start is None else self.start
            self.end = DEFAULT_SPAN[1] if gradual else None
        self.start = self.start or 0
        for name in ("start", "end"):
            value = getattr(self, name)
            if not (shares and isinstance(value, float) and 0 <= value <= 1):
                whole(name, value, 0, " or a share of the run from 0.0 to 1.0" * shares)
        whole("every", self.every, 1)
        if gradual and self.end is None:
            raise PrunusError(f"A {self.schedule} schedule needs end, the step of its last event.")
        if not gradual and (self.end, self.every) != (None, None):
            raise PrunusError(
                "One-shot pruning happens at start. To prune gradually, give end, and a schedule "
                "of 'cubic' or 'linear'."
            )
        if gradual and type(self.start) is type(self.end) and self.end <= self.start:
            raise PrunusError(f"end ({self.end}) must come after start ({self.start}).")

    def _refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise PrunusError(f"{name} has no meaning with {self.goal}. Leave it out.")
