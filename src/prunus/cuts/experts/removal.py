"""Remove the least needed experts of each list, before any width is cut."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from prunus.base import attributes
from prunus.base.attributes import Attribute
from prunus.base.errors import PrunusError
from prunus.coupling.selection import Ratio, as_list, check_ratio, matching
from prunus.coupling.structure import KINDS
from prunus.cuts.analysis import Analysis
from prunus.cuts.experts.finding import ExpertList, find_expert_lists
from prunus.cuts.experts.ranking import rank_experts
from prunus.cuts.plan.cut import Totals
from prunus.cuts.plan.expert_cut import ExpertCut
from prunus.cuts.plan.plan import Report
from prunus.cuts.session import Session
from prunus.surgery import Restructure, SetAttribute, Slice
from prunus.surgery.checks import CheckFailed
from prunus.surgery.edits import KEEP_LAYERS
from prunus.surgery.transaction import undone

KIND = "experts"
_COUNTS_ALL = re.compile(r"experts?$|expert_(num|count)$")
_COUNTS_ACTIVE = re.compile(r"top|^k$|per_tok|active|shared")

Kept = Mapping[ExpertList, list[int]]


def remove_experts(
    session: Session, ratio: Ratio, max_ratio: Ratio | None, selectors: Mapping[str, Any]
) -> Report | None:
    """None if the request names no experts, or the model has none in a list."""
    # As a selector, a module's name comes before a kind.
    is_kind = KIND not in dict(session.model.named_modules())
    if isinstance(ratio, Mapping):
        share = ratio.get(KIND, 0) if is_kind else 0
    else:
        named = as_list(selectors["kinds"]) + as_list(selectors["only"] if is_kind else None)
        share = ratio if KIND in named else 0
    if not check_ratio(share):
        return None
    analysis = session.analyze()
    found = find_expert_lists(session.model, analysis.findings)
    counts = {each: _count(each, analysis, ratio, max_ratio) for each in found}
    lists = [e for e in found if counts[e] < e.size and _is_selected(e, analysis, selectors)]
    if not lists:
        return None
    analysis.require_sound()
    session.reference()
    scores = session.ranks.agree(rank_experts(session, lists))
    kept = {
        each: sorted(
            scores[each.name].argsort(descending=True, stable=True)[: counts[each]].tolist()
        )
        for each in lists
    }
    plan = analysis.plan_for({}, ())
    cut = _working_cut(session, analysis, kept, is_everywhere=lists == found)
    return replace(plan, cuts=[*plan.cuts, cut], left_alone={}).apply_in(session.surgery, {})


def warn_of_lists(session: Session, selectors: Mapping[str, Any]) -> None:
    """For any goal but a plain ratio."""
    is_named = KIND in as_list(selectors["kinds"])
    if is_named and find_expert_lists(session.model, session.analyze().findings):
        warnings.warn(
            "The experts in a list all stay. They are removed only for a ratio, without "
            "global_ranking and uniform.",
            stacklevel=3,
        )


def _count(experts: ExpertList, analysis: Analysis, ratio: Ratio, max_ratio: Ratio | None) -> int:
    wanted = round(experts.size * (1 - _share(experts, analysis, ratio, 0)))
    most = 1 if max_ratio is None else _share(experts, analysis, max_ratio, 1)
    return max(experts.active, wanted, experts.size - int(experts.size * most + 1e-9))


def _share(experts: ExpertList, analysis: Analysis, shares: Ratio, default: float) -> float:
    """Later entries win. Where one names single experts, none goes, so that the names hold."""
    if not isinstance(shares, Mapping):
        return check_ratio(shares)
    share = default
    for selector, value in shares.items():
        names = _named(analysis, [selector])
        if _points_into(names, experts):
            return 0
        if _holds(names, experts):
            share = check_ratio(value)
    return share


def _is_selected(experts: ExpertList, analysis: Analysis, selectors: Mapping[str, Any]) -> bool:
    ignored = _named(analysis, selectors["ignore"])
    if _holds(ignored, experts) or _points_into(ignored, experts):
        return False
    return selectors["only"] is None or _holds(_named(analysis, selectors["only"]), experts)


def _named(analysis: Analysis, given: Any) -> set[str]:
    selection = analysis.selection
    others = [*selection.groups, *KINDS]
    found = (matching(each, selection.modules, others, "group") for each in as_list(given))
    return set().union(*found)


def _holds(names: set[str], experts: ExpertList) -> bool:
    return KIND in names or any(f"{experts.name}.".startswith(f"{n}.".lstrip(".")) for n in names)


def _points_into(names: set[str], experts: ExpertList) -> bool:
    return any(name.startswith(f"{experts.name}.") for name in names)


def _working_cut(
    session: Session, analysis: Analysis, kept: Kept, is_everywhere: bool
) -> ExpertCut:
    """Python leaves no trace of ``range(self.n)``, so trials show which numbers count experts."""
    model, problem = session.model, ""
    for by_name in (True, False):
        edits = (*_counts(model, kept, by_name, is_everywhere), *_removals(kept))
        try:
            with undone(model) as surgery:
                surgery.apply(edits)
                for check in analysis.plan_for({}, ()).checks:
                    check.run(model)
                after = session.analyze()
        except CheckFailed as error:
            problem = error.problem
            continue
        before = Totals(analysis.params, analysis.macs)
        return ExpertCut(edits, (before, Totals(after.params, after.macs)))
    raise PrunusError(
        f"Without some of its experts, the model {problem}\nNothing was changed. Its code must "
        "take their number from the list or from an attribute."
    )


def _removals(kept: Kept) -> Iterator[Slice | Restructure]:
    # Inner lists first, while the names around them still hold.
    for experts in sorted(kept, key=lambda each: -len(each.name)):
        for tensor, dim in experts.router:
            yield Slice(tensor, dim, experts.size, tuple(kept[experts]))
        yield Restructure(experts.name, KEEP_LAYERS, {"size": experts.size, "keep": kept[experts]})


def _counts(
    model: nn.Module, kept: Kept, by_name: bool, is_everywhere: bool
) -> Iterator[SetAttribute]:
    """Edits of the attributes that state a number of experts."""
    for attribute, value in attributes.walk(model):
        if not attributes.is_integer(value) or _COUNTS_ACTIVE.search(attribute.label):
            continue
        is_named = bool(_COUNTS_ALL.search(attribute.label))
        alike = [each for each in kept if each.size == value]
        near = [each for each in alike if _states(attribute, each, is_named or not by_name)]
        counts = {len(kept[each]) for each in near or alike * (is_named and is_everywhere)}
        if len(counts) == 1:
            yield SetAttribute(attribute, int(value), counts.pop())


def _states(attribute: Attribute, experts: ExpertList, by_any_name: bool) -> bool:
    routers = {tensor.rpartition(".")[0] for tensor, _ in experts.router}
    if attribute.label in ("in_features", "out_features"):
        return attribute.label == "out_features" and attribute.module in routers
    return by_any_name and attribute.module in (experts.holder, *routers)
