"""What an NNI ``config_list``, in its 2.x or 3.0 spelling, asks of each weight."""

from __future__ import annotations

import re
import reprlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from prunus.base.arguments import did_you_mean
from prunus.base.errors import PrunusError
from prunus.base.state import join
from prunus.masks.config_file import Config, integers, number, read_entries, settings, words
from prunus.masks.patterns import Pattern
from prunus.masks.requests import MaskableWeights, Request, Requests
from prunus.masks.weights import Weight

_NAMES = ("op_names", "op_names_re", "op_partial_names")
_EXCLUSIONS = ("exclude_op_names", "exclude_op_names_re", "exclude_op_types")
_SELECTION = ("op_types", *_NAMES, *_EXCLUSIONS, "exclude", "target_names", "target_settings")
_OLD_AMOUNTS = ("sparsity", "sparsity_per_layer", "total_sparsity")
_AMOUNTS = ("sparse_ratio", *_OLD_AMOUNTS, "sparse_threshold")
_SETTINGS = (
    *_AMOUNTS,
    *("max_sparse_ratio", "min_sparse_ratio", "max_sparsity_per_layer", "global_group_id"),
    *("dependency_group_id", "internal_metric_block", "granularity", "align", "apply_method"),
)


class Align(NamedTuple):
    """Keep what ``source`` keeps any of, along these of its dimensions."""

    source: Weight
    dims: tuple[int, ...]

    def mask(self, target: Weight, given: Tensor) -> Tensor:
        others = [dim for dim in range(given.dim()) if dim not in self.dims]
        kept = given.any(others) if others else given
        spare = [1] * (target.tensor.dim() - kept.dim())
        return kept.view(*kept.shape, *spare).expand(target.tensor.shape).to(target.tensor.device)


class ConfigList:
    """``pattern`` is the granularity of the entries that give none.

    What NNI passes over in silence, such as a name that matches nothing, gets a warning.
    """

    def __init__(self, config: Config, weights: MaskableWeights, pattern: Pattern) -> None:
        self.weights, self.pattern = weights, pattern
        self.modules = dict(weights.model.named_modules())
        self.aliases = dict(weights.model.named_modules(remove_duplicate=False))
        self.owned: dict[str, dict[str, Weight]] = {name: {} for name in self.modules}
        for weight in weights.all.values():
            for module, key in weight.owners:
                layer, _, attribute = module.partition(".parametrizations.")
                self.owned[layer][join(attribute, key) if attribute else key] = weight
        self.requests: Requests = {}
        self.aligned: dict[Weight, Align] = {}
        self._configured_by: dict[Weight, int] = {}
        self._notes: list[str] = []
        entries = read_entries(config)
        excluded: set[str] = set()
        for index, entry in enumerate(entries):
            with self._reading(index):
                excluded |= self._excluded_by(entry)
        for index, entry in enumerate(entries):
            if not entry.get("exclude"):
                with self._reading(index):
                    self._add(entry, index, excluded)
        for weight in (each for module in excluded for each in self.owned[module].values()):
            self._forget(weight)  # it may be tied to a selected module
        if not self.requests:
            raise PrunusError("\n".join(["The config leaves no weight to mask.", *self._notes]))
        if self._notes:
            warnings.warn("\n".join(dict.fromkeys(self._notes)), stacklevel=3)

    @contextmanager
    def _reading(self, index: int) -> Iterator[None]:
        label, start = f"Entry {index + 1} of the config", len(self._notes)
        try:
            yield
        except PrunusError as error:
            raise PrunusError(f"{label}: {error}") from None
        self._notes[start:] = [f"{label}: {note}" for note in self._notes[start:]]

    def _excluded_by(self, entry: Mapping[str, Any]) -> set[str]:
        """An ``exclude`` entry holds for the whole list, wherever it stands."""
        _require_known(entry, _SELECTION + _SETTINGS)
        if not isinstance(entry.get("exclude", False), bool):
            raise PrunusError("exclude is true or false. To list layers, use exclude_op_names.")
        if not any(key in entry for key in ("op_types", *_NAMES)):
            raise PrunusError("It needs op_types, op_names, op_names_re or op_partial_names.")
        if not entry.get("exclude"):
            return set()
        found = self._matching(entry)
        if "op_types" in found and found.keys() & _NAMES:
            self._notes.append("As in NNI 3, it excludes all of these types, whatever their names.")
        chosen = set().union(*(found.get(key, ()) for key in ("op_types", *_NAMES)))
        return chosen.difference(*(found.get(key, ()) for key in _EXCLUSIONS))

    def _add(self, entry: dict[str, Any], index: int, excluded: set[str]) -> None:
        names, count = words("op_names", entry.get("op_names", [])), 0
        for module in self._selected(entry, excluded):
            targets = self._targets(entry, module, module in names)
            if module in names and not targets:
                raise PrunusError(
                    f"{module!r} has none of the weights to mask. For the layers inside a module, "
                    "use op_names_re or op_partial_names."
                )
            count += len(targets)
            for key, own in targets.items():
                if self._claim(self.owned[module][key], entry, index):
                    self._configure(module, key, own, index, module in names)
        if not count:
            self._notes.append(
                "It selects no weight. Types and names given together must both match."
            )

    def _claim(self, weight: Weight, entry: Mapping[str, Any], index: int) -> bool:
        """Of two entries for one weight, NNI 2 takes the later, and NNI 3 the earlier."""
        earlier = self._configured_by.get(weight, index)
        if earlier != index and entry.keys().isdisjoint(_OLD_AMOUNTS):
            self._notes.append(
                f"As in NNI 3, it is ignored where entry {earlier + 1} has selected a weight. "
                "Put the exceptions first."
            )
            return False
        self._forget(weight)
        self._configured_by[weight] = index
        return True

    def _forget(self, weight: Weight) -> None:
        self.requests.pop(weight, None)
        self.aligned.pop(weight, None)

    def _selected(self, entry: Mapping[str, Any], excluded: set[str]) -> list[str]:
        found = self._matching(entry)
        by_name = [found[key] for key in _NAMES if key in found]
        chosen = set().union(*by_name) if by_name else found.get("op_types", set())
        chosen = chosen & found.get("op_types", chosen)
        chosen = chosen.difference(excluded, *(found.get(key, ()) for key in _EXCLUSIONS))
        return [name for name in self.modules if name in chosen]

    def _matching(self, entry: Mapping[str, Any]) -> dict[str, set[str]]:
        """The modules that each selecting key matches. An empty list counts as no key."""
        result: dict[str, set[str]] = {}
        for key in (key for key in entry if "op_" in key):
            for word in words(key, entry[key]):
                found = {m for name, m in self.aliases.items() if self._matches(key, word, name)}
                if not found:
                    self._tell_unmatched(key, word, entry)
                result.setdefault(key, set())
                result[key] |= {name for name, module in self.modules.items() if module in found}
        return result

    def _tell_unmatched(self, key: str, word: str, entry: Mapping[str, Any]) -> None:
        is_type = key.endswith("types")
        if is_type and word in vars(nn):
            return  # a config for many models may list a type of layer that this one lacks
        classes = {type(module).__name__ for module in self.modules.values()}
        hint = did_you_mean(word, classes if is_type else self.modules)
        text = f"{word!r} in {key} matches no module.{hint}"
        if key == "op_names" and not (entry.get("op_types") or entry.get("exclude")):
            raise PrunusError(text)
        self._notes.append(text)

    def _matches(self, key: str, word: str, name: str) -> bool:
        if key.endswith("types"):
            if word == "default":
                owned = self.owned.get(name, {}).values()
                return any(each.name in self.weights.default for each in owned)
            classes = type(self.aliases[name]).__mro__
            return any(cls.__name__.lower() == word.lower() for cls in classes)
        if not key.endswith("_re"):
            return word in name if key == "op_partial_names" else word == name
        try:
            return re.match(word, name) is not None
        except re.error as error:
            raise PrunusError(f"{word!r} in {key} is no regular expression: {error}.") from error

    def _targets(self, entry: Mapping[str, Any], module: str, named: bool) -> dict[str, Any]:
        """The settings for each of the module's tensors that the entry means."""
        owned, shared = self.owned[module], {key: entry[key] for key in _SETTINGS if key in entry}
        own = settings("target_settings", entry.get("target_settings", {}))
        matrices = [key for key, weight in owned.items() if weight.name in self.weights.default]
        # Norms and embeddings are masked only where their type or name is given.
        if not matrices and "weight" in owned and (named or "op_types" in entry):
            matrices = ["weight"]
        result = {}
        default = dict.fromkeys(["weight", "bias", *own])
        for word in words("target_names", entry.get("target_names", [])) or default:
            if word.startswith(("_input_", "_output_")):
                raise PrunusError(f"{word} is an activation, and prunus masks parameters only.")
            if word not in ("weight", "bias") and not any(word in o for o in self.owned.values()):
                raise PrunusError(f"No module has the target {word!r}.")
            chosen = settings(f"target_settings[{word!r}]", own.get(word, {}))
            _require_known(chosen, _SETTINGS)
            for key in matrices if word == "weight" else owned.keys() & {word}:
                if key != "bias" or chosen or "weight" not in result:
                    result[key] = shared | chosen
                elif owned[key].tensor.shape == owned["weight"].tensor.shape[:1]:
                    result[key] = {"align": {"target_name": "weight", "dims": [0]}}
        return result if matrices or entry.get("target_names") else {}

    def _configure(
        self, module: str, key: str, given: Mapping[str, Any], index: int, named: bool
    ) -> None:
        weight, method = self.owned[module][key], given.get("apply_method", "mul")
        if method != "mul":
            raise PrunusError(f"apply_method can only be 'mul', not {reprlib.repr(method)}.")
        if "align" in given:
            self.aligned[weight] = self._align(module, weight, settings("align", given["align"]))
        else:
            request = _granular(given.get("granularity", "default"), self.pattern, weight)
            self.requests[weight] = _with_amount(
                replace(request, named=named), given, module, index
            )

    def _align(self, module: str, target: Weight, given: Mapping[str, Any]) -> Align:
        _require_known(given, ("module_name", "target_name", "dims"))
        module = words("module_name", given.get("module_name", module))[0]
        key = words("target_name", given.get("target_name", "weight"))[0]
        source = self.owned.get(module, {}).get(key)
        if source is None:
            raise PrunusError(f"align names {join(module, key)}, which is no parameter.")
        shape, dims = source.tensor.shape, integers("dims", given.get("dims", [0]))
        dims = tuple(sorted(dim % len(shape) for dim in dims if -len(shape) <= dim < len(shape)))
        if not dims or tuple(shape[dim] for dim in dims) != target.tensor.shape[: len(dims)]:
            raise PrunusError(
                f"{target.name} does not have the size of those dims of {source.name}."
            )
        return Align(source, dims)


def _granular(granularity: Any, default: Pattern, weight: Weight) -> Request:
    if granularity == "default":
        return Request(default)
    if granularity in ("out_channel", "in_channel"):
        # NNI means dimension 0 or 1, whatever lies there.
        dim = int(granularity == "in_channel")
        return Request(Pattern("channel"), inputs=weight.inputs[-1:] == (dim,))
    if isinstance(granularity, str):
        raise PrunusError(
            f"The granularity of a weight is default, out_channel, in_channel or a list such as "
            f"[4, 4], not {granularity!r}."
        )
    sizes, shape = integers("granularity", granularity), weight.tensor.shape
    if len(sizes) > len(shape) or any(size < 1 and size != -1 for size in sizes):
        raise PrunusError(
            f"The granularity {list(sizes)} does not fit {weight.name}, {list(shape)}."
        )
    sizes = (1,) * (len(shape) - len(sizes)) + sizes
    for dim, word in enumerate(("out_channel", "in_channel")):
        if len(shape) > 1 and sizes == tuple(
            1 if each == dim else -1 for each in range(len(shape))
        ):
            return _granular(word, default, weight)
    block = tuple(whole if size == -1 else size for size, whole in zip(sizes, shape, strict=True))
    return Request(Pattern("block"), block=block)


def _with_amount(request: Request, given: Mapping[str, Any], module: str, index: int) -> Request:
    keys = [key for key in _AMOUNTS if key in given]
    if len(keys) > 1 or not (keys or request.pattern.kind == "n:m"):
        raise PrunusError(f"It needs exactly one of {', '.join(_AMOUNTS)}.")
    most = given.get("max_sparse_ratio", given.get("max_sparsity_per_layer", 1))
    if isinstance(most, Mapping):
        most = most.get(module, 1)
    pool, together = (given.get(f"{kind}_group_id") for kind in ("global", "dependency"))
    run = integers("internal_metric_block", given.get("internal_metric_block", 1))
    if min(run) < 1 or len(run) > 1:
        raise PrunusError("internal_metric_block is one whole number of at least 1.")
    request = replace(
        request,
        pool=index if "total_sparsity" in given else _label("global_group_id", pool),
        together=_label("dependency_group_id", together),
        least=number("min_sparse_ratio", given.get("min_sparse_ratio", 0), 1),
        most=number("max_sparse_ratio", most, 1),
        run=run[0] if run[0] > 1 else None,
    )
    if request.least > request.most:
        raise PrunusError("min_sparse_ratio is above max_sparse_ratio.")
    if request.pool is not None and (request.together or request.run or "sparse_threshold" in keys):
        raise PrunusError("A global group takes no dependency group, metric block or threshold.")
    if keys == ["sparse_threshold"]:
        request = replace(request, threshold=number(keys[0], given[keys[0]]))
    else:
        share = number(keys[0], given[keys[0]], 1) if keys else None
        request = replace(request, sparsity=request.pattern.sparsity(share))
    if request.pattern.kind == "n:m" and not request.is_plain:
        raise PrunusError(f"{request.pattern} masks each run of weights alike: give only a ratio.")
    return request


def _label(key: str, value: Any) -> str | None:
    return None if value is None else " ".join(words(key, value))


def _require_known(given: Mapping[str, Any], known: Collection[str]) -> None:
    for key in (key for key in given if key not in known):
        if key.startswith("quant") or key in ("fuse_names", "lambda", "link"):
            raise PrunusError(f"{key} is for quantisation or distillation. Leave it out.")
        raise PrunusError(f"There is no key {key!r}.{did_you_mean(key, known)}")
