"""Turn what the user names into groups."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.coupling.findings import Findings
from prunus.coupling.groups import layer_name
from prunus.coupling.structure import KINDS, Kind

DEFAULT_KINDS = ("hidden", "heads", "kv_heads")

Kinds = Kind | Iterable[Kind]
Selector = str | nn.Module
Selectors = Selector | Iterable[Selector]
Ratio = float | Mapping[Selector, float]


class Selection:
    """Resolves selectors: group names, kinds, modules, and globs over module or group names."""

    def __init__(self, model: nn.Module, findings: Findings) -> None:
        self.groups = findings.structure.by_name
        self.modules = dict(model.named_modules(remove_duplicate=False))
        by_atom = findings.structure.by_atom
        self._sums = {by_atom[atom].name for atom in findings.sums if atom in by_atom}
        # A module stands for the groups of its output and those that are made inside it.
        self._within: dict[int, set[str]] = defaultdict(set)
        for scope in (scope for run in findings.tape.runs for scope in run.scopes):
            found = findings.atoms.of(axis for value in scope.outputs for axis in value.axes)
            self._add(scope.name, [by_atom[atom].name for atom in found if atom in by_atom])
        for atom, group in by_atom.items():
            for node in findings.producers[atom]:
                for parts in (layer_name(node).split("."), node.scope.name.split(".")):
                    for length in range(len(parts) + 1):
                        self._add(".".join(parts[:length]), [group.name])

    def _add(self, module: str, names: list[str]) -> None:
        if module in self.modules:
            self._within[id(self.modules[module])].update(names)

    def choose(
        self,
        kinds: str | Iterable[str] | None = None,
        only: Selectors | None = None,
        ignore: Selectors | None = None,
        named: Iterable[Selector] = (),
    ) -> list[str]:
        """The selected groups, in order. Unless ``kinds`` is given, naming a group admits it."""
        allowed = DEFAULT_KINDS if kinds is None else as_list(kinds)
        only = None if only is None else as_list(only)
        for kind in allowed:
            if kind not in KINDS:
                raise PrunusError(f"There is no kind {kind!r}. The kinds are {', '.join(KINDS)}.")
        chosen = set[str]().union(*map(self._of_kind, allowed))
        if kinds is None:
            words = [each for each in (*as_list(only), *named) if isinstance(each, str)]
            chosen |= self.resolve([w for w in words if w in self.groups or self._is_kind(w)])
        if only is not None:
            chosen &= self.resolve(only)
        # Where a group has its module's name, ignoring the name protects the whole module.
        ignored = as_list(ignore)
        chosen -= self.resolve([*ignored, *(self.modules[n] for n in ignored if n in self.modules)])
        return [name for name in self.groups if name in chosen]

    def ratios(
        self,
        ratio: Ratio,
        kinds: str | Iterable[str] | None = None,
        only: Selectors | None = None,
        ignore: Selectors | None = None,
    ) -> dict[str, float]:
        """The share to remove from each selected group. In a mapping, later entries win."""
        if not isinstance(ratio, Mapping):
            return dict.fromkeys(self.choose(kinds, only, ignore), check_ratio(ratio))
        shares = {
            name: check_ratio(share)
            for selector, share in ratio.items()
            for name in self.resolve([selector])
        }
        chosen = self.choose(kinds, only, ignore, named=ratio)
        return {name: shares[name] for name in chosen if name in shares}

    def resolve(self, selectors: Selectors | None) -> set[str]:
        return set().union(*map(self._resolve, as_list(selectors)))

    def _of_kind(self, kind: object) -> set[str]:
        """A sum with no shortcut is hidden, and answers to residual as well."""
        found = {name for name, group in self.groups.items() if group.kind == kind}
        return found | self._sums if kind == "residual" else found

    def _is_kind(self, word: str) -> bool:
        return word in KINDS and word not in self.modules

    def _resolve(self, selector: Selector) -> set[str]:
        if isinstance(selector, str) and selector in self.groups:
            return {selector}
        if isinstance(selector, str) and self._is_kind(selector):
            return self._of_kind(selector)
        matched = matching(selector, self.modules, self.groups, "group")
        within = (self._within[id(self.modules[name])] for name in matched & self.modules.keys())
        groups = matched & self.groups.keys() if isinstance(selector, str) else set()
        return groups.union(*within)


def matching(
    selector: object, modules: Mapping[str, nn.Module], others: Iterable[str], noun: str
) -> set[str]:
    """The names that a module, a name or a glob matches. ``others`` are names of a ``noun``."""
    if isinstance(selector, nn.Module):
        if found := {name for name, module in modules.items() if module is selector}:
            return found
        raise PrunusError(f"The {type(selector).__name__} given is not part of this model.")
    if not isinstance(selector, str):
        raise PrunusError(f"A selector is a name, a glob or a module, not {selector!r}.")
    names = [*dict.fromkeys([*modules, *others])]
    if found := {name for name in names if name == selector or fnmatchcase(name, selector)}:
        return found
    near = difflib.get_close_matches(selector, names, cutoff=0.5)
    if any(fnmatchcase(name, f"*.{selector}") for name in names):
        near = [f"*.{selector}"]
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise PrunusError(f"{selector!r} matches no {noun} and no module.{hint}")


def check_ratio(ratio: object, name: str = "ratio") -> float:
    if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 <= float(ratio) < 1:
        raise PrunusError(
            f"{name} is the share to remove, from 0 up to but not including 1 (such as 0.3), "
            f"not {ratio!r}."
        )
    return float(ratio)


def listed(**selectors: Any) -> dict[str, Any]:
    """For selectors that are read more than once, which a generator cannot be."""
    return {key: None if each is None else as_list(each) for key, each in selectors.items()}


def as_list(selectors: Selectors | None) -> list[Selector]:
    if selectors is None:
        return []
    if isinstance(selectors, nn.Module) or isinstance(selectors, str):  # noqa: SIM101
        return [selectors]
    return list(selectors) if isinstance(selectors, Iterable) else [selectors]
