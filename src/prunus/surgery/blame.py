"""When a cut breaks the model, find the groups that are to blame, so that the rest can go."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping

from torch import nn

from prunus.base.arguments import some
from prunus.coupling.counts import tied_sets
from prunus.coupling.structure import Structure
from prunus.surgery.checks import CheckFailed
from prunus.surgery.transaction import Surgery, undone
from prunus.tracing.algebra.axes import Reason

Keep = Mapping[str, list[int]]


class GroupsFailed(CheckFailed):
    """The cut works without these groups."""

    def __init__(self, problems: Mapping[str, str], structure: Structure) -> None:
        self.names = list(problems)
        super().__init__(problems[self.names[0]], f"Leave {some(self.names, 4)} whole.")
        self.broken: dict[tuple[str, int, str], Reason] = {}
        for name, problem in problems.items():
            group = structure.by_name[name]
            key = group.members[0].tensor, group.members[0].dim, group.kind
            self.broken[key] = Reason(f"in a trial, the cut model {problem}")


def blame(
    model: nn.Module, structure: Structure, keep: Keep, attempt: Callable[[Surgery, Keep], object]
) -> GroupsFailed | None:
    """``attempt`` cuts some of the groups and runs the checks. Each try is taken back."""
    good: dict[str, list[int]] = {}
    problems: dict[str, str] = {}

    def problem_with(parts: list[list[str]]) -> str | None:
        trial = good | {name: keep[name] for part in parts for name in part}
        try:
            with undone(model) as surgery, warnings.catch_warnings(action="ignore"):
                attempt(surgery, trial)
        except CheckFailed as error:
            return error.problem
        good.update(trial)
        return None

    def search(parts: list[list[str]]) -> None:
        problem = problem_with(parts)
        if problem and len(parts) == 1:
            problems.update(dict.fromkeys(parts[0], problem))
        elif problem:
            search(parts[: len(parts) // 2])
            search(parts[len(parts) // 2 :])

    if keep and problem_with([]) is None:
        search(_tied(structure, keep))
    return GroupsFailed(problems, structure) if problems else None


def _tied(structure: Structure, keep: Keep) -> list[list[str]]:
    """The groups in sets that can be cut without each other."""
    sets = tied_sets(structure, (structure.by_name[name].atom for name in keep))
    return [[structure.by_atom[atom].name for atom in atoms] for atoms in sets]
