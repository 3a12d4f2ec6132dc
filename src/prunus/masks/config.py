"""What an NNI ``config_list``, in its 2.x or 3.0 spelling, asks of each weight."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Mapping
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
_AMOUNTS = ("sparse_ratio", "sparsity", "sparsity_per_layer", "total_sparsity", "sparse_threshold")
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
    """Later entries win. ``pattern`` is the granularity of those that give none."""

    def __init__(self, config: Config, weights: MaskableWeights, pattern: Pattern) -> None:
        self.weights, self.pattern = weights, pattern
        self.modules = dict(weights.model.named_modules())
        self.owned: dict[str, dict[str, Weight]] = {name: {} for name in self.modules}
        for weight in weights.all.values():
            for module, key in weight.owners:
                layer, _, attribute = module.partition(".parametrizations.")
                self.owned[layer][join(attribute, key) if attribute else key] = weight
        self.requests: Requests = {}
        self.aligned: dict[Weight, Align] = {}
        for index, entry in enumerate(read_entries(config)):
            try:
                self._add(entry, index)
            except PrunusError as error:
                raise PrunusError(f"Entry {index + 1} of the config: {error}") from None
        if not self.requests:
            raise PrunusError("The config leaves no weight to mask. Check what it excludes.")

    def _add(self, entry: dict[str, Any], index: int) -> None:
        _require_known(entry, _SELECTION + _SETTINGS)
        if not isinstance(entry.get("exclude", False), bool):
            raise PrunusError("exclude is true or false. To list layers, use exclude_op_names.")
        names, count = words("op_names", entry.get("op_names", [])), 0
        for module in self._selected(entry):
            if entry.get("exclude"):
                count += 1
                for weight in self.owned[module].values():
                    self.requests.pop(weight, None)
                    self.aligned.pop(weight, None)
                continue
            targets = self._targets(entry, module, module in names)
            if module in names and not targets:
                raise PrunusError(
                    f"{module!r} has none of the weights to mask. For the layers inside a module, "
                    "use op_names_re or op_partial_names."
                )
            count += len(targets)
            for key, own in targets.items():
                self._configure(module, key, own, index, module in names)
        if not count:
            raise PrunusError(
                "It selects no weight. Types and names given together must both match."
            )

    def _selected(self, entry: Mapping[str, Any]) -> list[str]:
        if not any(key in entry for key in ("op_types", *_NAMES)):
            raise PrunusError("It needs op_types, op_names, op_names_re or op_partial_names.")
        found = {key: self._matching(key, entry[key]) for key in entry if "op_" in key}
        by_name = [found[key] for key in _NAMES if key in found]
        chosen = set().union(*by_name) if by_name else set(self.modules)
        chosen &= found.get("op_types", chosen)
        chosen = chosen.difference(*(found[key] for key in _EXCLUSIONS if key in found))
        return [name for name in self.modules if name in chosen]

    def _matching(self, key: str, value: Any) -> set[str]:
        result: set[str] = set()
        for word in words(key, value):
            found = {name for name in self.modules if self._matches(key, word, name)}
            # A config for many models may list a type of layer that this one lacks.
            if not found and not (key.endswith("types") and word in vars(nn)):
                classes = {type(module).__name__ for module in self.modules.values()}
                hint = did_you_mean(word, classes if key.endswith("types") else self.modules)
                raise PrunusError(f"{word!r} in {key} matches no module.{hint}")
            result |= found
        return result

    def _matches(self, key: str, word: str, name: str) -> bool:
        if key.endswith("types"):
            if word == "default":
                return any(each.name in self.weights.default for each in self.owned[name].values())
            classes = type(self.modules[name]).__mro__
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
        for word in words(
            "target_names", entry.get("target_names", [*{"weight": 0, "bias": 0, **own}])
        ):
            if word.startswith(("_input_", "_output_")):
                raise PrunusError(f"{word} is an activation, and prunus masks parameters only.")
            if word not in ("weight", "bias") and not any(word in o for o in self.owned.values()):
                raise PrunusError(f"No module has the target {word!r}.")
            chosen = settings(f"target_settings[{word!r}]", own.get(word, {}))
            _require_known(chosen, _SETTINGS)
            for key in matrices if word == "weight" else [word] * (word in owned):
                if key != "bias" or chosen or "weight" not in result:
                    result[key] = shared | chosen
                elif owned[key].tensor.shape == owned["weight"].tensor.shape[:1]:
                    result[key] = {"align": {"target_name": "weight", "dims": [0]}}
        return result if matrices or "target_names" in entry else {}

    def _configure(
        self, module: str, key: str, given: Mapping[str, Any], index: int, named: bool
    ) -> None:
        weight = self.owned[module][key]
        self.requests.pop(weight, None)
        self.aligned.pop(weight, None)
        if (method := given.get("apply_method", "mul")) != "mul":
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
        if (source := self.owned.get(module, {}).get(key)) is None:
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
    for dim, word in enumerate(("out_channel", "in_channel")[: len(shape) * (len(shape) > 1)]):
        if sizes == tuple(1 if each == dim else -1 for each in range(len(shape))):
            return _granular(word, default, weight)
    block = tuple(whole if size == -1 else size for size, whole in zip(sizes, shape, strict=True))
    return Request(Pattern("block"), block=block)


def _with_amount(request: Request, given: Mapping[str, Any], module: str, index: int) -> Request:
    keys = [key for key in _AMOUNTS if key in given]
    if len(keys) > 1 or not (keys or request.pattern.kind == "n:m"):
        raise PrunusError(f"It needs exactly one of {', '.join(_AMOUNTS)}.")
    most = given.get("max_sparse_ratio", given.get("max_sparsity_per_layer", 1))
    pool, together = (given.get(f"{kind}_group_id") for kind in ("global", "dependency"))
    run = integers("internal_metric_block", given.get("internal_metric_block", 1))
    if min(run) < 1 or len(run) > 1:
        raise PrunusError("internal_metric_block is one whole number of at least 1.")
    request = replace(
        request,
        pool=index if "total_sparsity" in given else _label("global_group_id", pool),
        together=_label("dependency_group_id", together),
        least=number("min_sparse_ratio", given.get("min_sparse_ratio", 0), 1),
        most=number(
            "max_sparse_ratio", most.get(module, 1) if isinstance(most, Mapping) else most, 1
        ),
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
