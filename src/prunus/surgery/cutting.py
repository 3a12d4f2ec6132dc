"""The edits that take a model from its structure to the units that are kept."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from prunus.base.arguments import some
from prunus.base.attention import fits_stock
from prunus.base.attributes import RECORD, Attribute, read
from prunus.base.comparing import difference
from prunus.base.errors import PrunusError
from prunus.base.state import misfit, named_tensors, shapes_of
from prunus.coupling.structure import Counts, Structure
from prunus.surgery.attention_scale import keeping_attention_scale
from prunus.surgery.checks import Check, CheckFailed
from prunus.surgery.edits import CACHE_SHAPE, Edit, Restructure, SetAttribute, Slice
from prunus.surgery.transaction import Surgery

SAME_RUN = 1e-5  # how far two runs of the same operators may differ
# torch's fused transformer kernels read attention's weights directly. These switch them off.
_FUSED = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}


def require_same_model(model: nn.Module, structure: Structure) -> None:
    names = (*structure.shapes, *dict(model.named_parameters()))
    needed = [name for name in names if name not in structure.optional]
    if problem := misfit(needed, shapes_of(named_tensors(model)), structure.shapes):
        raise PrunusError(
            f"The plan is for another model: {problem} in the plan. "
            "A model that was pruned since needs a new analysis."
        )


def cut(
    surgery: Surgery,
    structure: Structure,
    keep: Mapping[str, list[int]],
    earlier: Mapping[str, list[int]] | None = None,
    checks: Sequence[Check] = (),
) -> list[str]:
    """Apply the edits, and return what the user should know about them.

    ``earlier`` is what a previous cut with this structure kept. It must include ``keep``.
    """
    # A model that is cut in steps is being trained, and adapts to another scale.
    strict = checks if earlier is None else ()
    with keeping_attention_scale(surgery, structure, keep, earlier or {}, strict):
        surgery.apply(_slices(surgery.model, structure, keep, earlier or {}))
        counts = structure.counts(keep)
        rewrites, guesses, stale = _attribute_edits(surgery, structure, counts, bool(earlier))
        surgery.apply(rewrites)
        surgery.apply(_free_heads(surgery.model))
        if any(structure.by_name[name].kind not in ("hidden", "experts") for name in keep):
            surgery.apply(_lazy_caches(surgery.model))
        if not _try_guesses(surgery, guesses, checks):
            stale += [f"{edit.attribute} = {edit.old}" for edit in guesses]
    if not stale:
        return []
    note = (
        f"Left as they were, although each equals a width that changed: {some(stale, 6)}. No "
        "example made the model use them as sizes. If other inputs do, add one to more_examples."
    )
    warnings.warn(note, stacklevel=2)
    return [note]


def _slices(
    model: nn.Module,
    structure: Structure,
    keep: Mapping[str, list[int]],
    earlier: Mapping[str, list[int]],
) -> Iterator[Slice]:
    present = structure.kept_positions(earlier)
    missing = set(structure.optional).difference(named_tensors(model))
    for (name, dim), kept in structure.kept_positions(keep).items():
        there = present.get((name, dim), torch.arange(structure.shapes[name][dim], device="cpu"))
        if name not in missing and len(kept) < len(there):
            yield Slice(name, dim, len(there), tuple(torch.searchsorted(there, kept).tolist()))


def _lazy_caches(model: nn.Module) -> Iterator[Edit]:
    for name, module in model.named_modules():
        if hasattr(type(module), CACHE_SHAPE) and CACHE_SHAPE not in vars(module):
            yield Restructure(name, "size_cache_lazily")


def _try_guesses(surgery: Surgery, guesses: list[SetAttribute], checks: Sequence[Check]) -> bool:
    """A trace cannot see range(self.n). A guess that changes the output was no mere description."""

    def results() -> list[Tensor] | None:
        try:
            return [tensor.clone() for check in checks for tensor in check.run(surgery.model)]
        except CheckFailed:
            return None

    before = results() if guesses else None
    surgery.apply(guesses)
    if before is None:
        return True
    after = results()
    if after is not None and difference(after, before) <= SAME_RUN:
        return True
    surgery.apply(SetAttribute(edit.attribute, edit.new, edit.old) for edit in guesses)
    return False


def _attribute_edits(
    surgery: Surgery, structure: Structure, counts: Counts, was_cut: bool
) -> tuple[list[SetAttribute], list[SetAttribute], list[str]]:
    """Edits of the attributes that were read, edits of those that were not, and doubtful ones."""
    rewrites: list[SetAttribute] = []
    guesses: list[SetAttribute] = []
    stale = []
    for binding in structure.bindings:
        attribute, values = binding.attribute, {formula(counts) for formula in binding.formulas}
        old = new = binding.value
        if binding.evidence != "equal" and len(values) == 1:
            new = int(values.pop())
        elif binding.value not in values and len(attribute.path) == 1:
            stale.append(f"{attribute} = {binding.value}")
        if was_cut and binding.evidence != "equal":
            old = int(read(surgery.model.get_submodule(attribute.module), attribute.path))
        if new != old:
            edits = rewrites if binding.evidence == "read" else guesses
            edits.append(SetAttribute(attribute, old, new))
    return rewrites, guesses, stale


def _free_heads(model: nn.Module) -> Iterator[Edit]:
    freed = [
        name
        for name, module in model.named_modules()
        if type(module) is nn.MultiheadAttention and not fits_stock(module)
    ]
    yield from (Restructure(name, "free_heads") for name in freed)
    odd = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention)
        and module.num_heads % 2
        and RECORD in vars(module)
    ]
    yield from unfuse(model, freed + odd)


def unfuse(model: nn.Module, changed: list[str]) -> Iterator[Edit]:
    for name, module in model.named_modules() if changed else ():
        for cls, switch in _FUSED.items():
            inside = isinstance(module, cls) and any(
                not name or f.startswith(f"{name}.") for f in changed
            )
            if inside and (old := getattr(module, switch, False)):
                yield SetAttribute(Attribute(name, (switch,)), old, False)
