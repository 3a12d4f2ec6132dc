"""Write the new config into a model that was cut, and prove that it builds the same model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from prunus.base import attributes, nested
from prunus.base.attributes import Attribute
from prunus.base.comparing import difference, rounding
from prunus.base.errors import PrunusError
from prunus.base.private import OpOverload
from prunus.base.running import Watcher, written
from prunus.base.state import named_tensors
from prunus.coupling.structure import Counts
from prunus.cuts.uniform.fields import leaves
from prunus.cuts.uniform.widths import Widths
from prunus.libraries.empty import Blueprint, build_empty, standing_in, transient_tensors
from prunus.surgery import Edit, Restructure, SetAttribute, Surgery
from prunus.surgery.checks import Check, outputs
from prunus.surgery.edits import ADD_SETTING


def write_config(surgery: Surgery, widths: Widths, counts: Counts, checks: Sequence[Check]) -> None:
    model, prefix = surgery.model, widths.builder.prefix
    part = model.get_submodule(prefix)
    wanted = [check.run(model) for check in checks]
    try:
        surgery.apply(_config_edits(widths, part, counts))
        rebuilt = _rebuild(widths, part)
        surgery.apply(_stale_numbers(widths, rebuilt, part))
        for check, want in zip(checks, wanted, strict=True):
            with standing_in(model, prefix, rebuilt) as whole:
                _require_close(outputs(whole, check.call, watcher=_AcrossDevices()), want)
            _require_close(outputs(model, check.call), want)
    except Exception as error:
        raise PrunusError(
            f"A model built from the new config is not the pruned one: {error}\n"
            "Nothing was changed. Select fewer kinds, or leave uniform out."
        ) from error


def _config_edits(widths: Widths, model: nn.Module, counts: Counts) -> Iterator[Edit]:
    recipes = widths.builder.recipe, widths.builder.library.recipe(model) or {}
    before, now = (dict(leaves(recipe["config"], ())) for recipe in recipes)
    rewritten = {path: old for path, old in before.items() if now.get(path, old) != old}
    dense = {field.path: field.value for field in widths.fields}
    values, prefix = widths.values(counts), widths.builder.prefix
    # An implied setting is written only if the model would otherwise derive another value.
    implied = widths.builder.implied
    if widths.builder.build(values) != widths.builder.build(values, implied=False):
        dense, values = implied | dense, implied | values
    # The cut rewrites the fields that it can tell by name. What was built here overrules that.
    for path, value in (rewritten | values).items():
        path_in_model = (widths.builder.library.config_attribute, *path)
        holder = attributes.read(model, path_in_model[:-1])
        if (old := dict(attributes.entries(holder)).get(path[-1])) is None:
            old = dense[path]
            yield Restructure(prefix, ADD_SETTING, {"path": list(path_in_model), "value": old})
        if old != value:
            yield SetAttribute(Attribute(prefix, path_in_model), old, value)


def _stale_numbers(widths: Widths, rebuilt: nn.Module, model: nn.Module) -> Iterator[Edit]:
    """Attributes that follow the config, and that the cut left because no run read them."""
    before, after = (Blueprint.of(each, widths.builder.prefix) for each in (model, rebuilt))
    for (module, key), old in before.numbers.items():
        new = after.numbers.get((module, key), old)
        if new not in (old, widths.dense.numbers.get((module, key))):
            yield SetAttribute(Attribute(module, (key,)), old, new)


def _rebuild(widths: Widths, model: nn.Module) -> nn.Module:
    """A model from the config alone, which then borrows the weights, as in stock loading."""
    library = widths.builder.library
    rebuilt = build_empty(library, library.recipe(model) or {})
    rebuilt.load_state_dict(model.state_dict(), assign=True)
    ours, theirs = named_tensors(model), named_tensors(rebuilt)
    for name in transient_tensors(rebuilt).intersection(ours, theirs):
        owner, _, key = name.rpartition(".")
        value = ours[name] if theirs[name].is_meta else theirs[name].to(ours[name])
        setattr(rebuilt.get_submodule(owner), key, value)
    return rebuilt


class _AcrossDevices(Watcher):
    """A rebuilt model lacks the hooks that hand activations from one device to the next."""

    def operate(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in nested.leaves((args, kwargs), Tensor) if x.dim() or not x.is_cpu]
        if len({tensor.device for tensor in tensors}) > 1:
            device = max(written(func, args, kwargs) or tensors, key=Tensor.numel).device
            args, kwargs = nested.map_leaves((args, kwargs), Tensor, lambda x: x.to(device))
        return func(*args, **kwargs)


def _require_close(got: list[Tensor], want: list[Tensor]) -> None:
    if difference([x.cpu() for x in got], [x.cpu() for x in want]) > rounding(want, least=1e-5):
        raise ValueError("its outputs differ")
