"""Attributes that state a width although no run read them.

Left alone they would go stale, and mislead ``repr``, adapters and code that runs later.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from prunus.base.attributes import Attribute
from prunus.base.private import Convolution, Norm, TransposedConvolution
from prunus.base.state import join
from prunus.coupling.readers import Source
from prunus.coupling.structure import Binding
from prunus.coupling.unreached import ADD_ONE
from prunus.tracing.algebra.axes import Axis, Reason, frozen
from prunus.tracing.algebra.layout import FIXED, Atoms, Box, width
from prunus.tracing.algebra.polynomial import Polynomial
from prunus.tracing.tape import Node, Role, Scope, Tape, Value

# For torch's own layers: which dimension of the weight each attribute states.
_STATED: dict[type[nn.Module], dict[str, int]] = {
    nn.Linear: {"out_features": 0, "in_features": 1},
    nn.Bilinear: {"out_features": 0, "in1_features": 1, "in2_features": 2},
    TransposedConvolution: {"in_channels": 0, "out_channels": 1},
    Convolution: {"out_channels": 0, "in_channels": 1},
    Norm: {"num_features": 0},
    nn.GroupNorm: {"num_channels": 0},
    nn.PReLU: {"num_parameters": 0},
    nn.Embedding: {"num_embeddings": 0, "embedding_dim": 1},
    nn.EmbeddingBag: {"embedding_dim": 1},
    nn.RNNCellBase: {"input_size": 1},
}


def bind_torch_layers(model: nn.Module, tape: Tape) -> None:
    """Add the equations that torch's layers imply to the traced ones."""
    shape_env = tape.shape_env
    layers: dict[str, Node] = {}
    for node in tape.nodes:
        if node.weight or node.role is Role.NORM:
            layers.setdefault(node.scope.name, node)

    def tracked(name: str, key: str) -> int:
        attribute = Attribute(name, (key,))
        value = shape_env.values.get(attribute)
        return shape_env.attribute(attribute, value) if value else 1

    def state(name: str, key: str, axis: Axis, times: int = 1) -> None:
        stated = tracked(name, key)
        if stated == axis.size * times:
            formula = shape_env.formula(shape_env.size_of(axis)) * shape_env.formula(times)
            shape_env.note(shape_env.formula(stated) - formula, "==")

    names = {id(module): name for name, module in model.named_modules()}
    parameters = {id(tensor): name for name, tensor in model.named_parameters()}
    for module in model.modules():
        name, own = (
            names[id(module)],
            {k: parameters.get(id(p)) for k, p in module._parameters.items()},
        )
        shape_env.locate = lambda name=name: name  # type: ignore[misc]
        if isinstance(module, nn.MultiheadAttention):
            for key, part in (("embed_dim", "q"), ("kdim", "k"), ("vdim", "v")):
                if found := tape.weights.get(
                    own["in_proj_weight"] or own[f"{part}_proj_weight"] or ""
                ):
                    state(name, key, found.axes[1])
        table = next((_STATED[cls] for cls in type(module).__mro__ if cls in _STATED), {})
        axes = _weight_axes(tape.weights.get(own.get("weight") or ""), layers.get(name))
        for key, dim in table.items():
            if dim < len(axes):
                per_group = isinstance(module, Convolution) and dim == 1
                state(name, key, axes[dim], tracked(name, "groups") if per_group else 1)


def _weight_axes(weight: Value | None, node: Node | None) -> tuple[Axis, ...]:
    """A parametrised weight is known from its use, and a norm without one from its input."""
    if weight or not node:
        return weight.axes if weight else ()
    return node.weight.axes if node.weight else node.inputs[0].axes[1:2]


class _Width(NamedTuple):
    size: int
    formula: Polynomial
    kinds: frozenset[str]
    part: str  # dimension, piece, factor, heads, head, input or output


def _part(part: str, *kinds: str) -> Callable[[_Width], bool]:
    return lambda found: found.part == part and (not kinds or bool(found.kinds & set(kinds)))


def _is_width(found: _Width) -> bool:
    return found.part in ("dimension", "piece")


def _is_inner(found: _Width) -> bool:
    return _is_width(found) and bool(found.kinds) and "residual" not in found.kinds


# What a name may mean; the first match counts. The last column says whether a config field of that
# name is rewritten too, since code outside the model reads those.
_NAMES: list[tuple[str, Callable[[_Width], bool], bool]] = [
    (r"(kv|key_value)_heads?$|heads?_kv$", _part("factor", "kv_heads", "heads"), True),
    (r"(kv|key_value)_groups$|n_rep$|per_kv$", _part("factor", "heads"), False),
    (r"heads$|n_head$|nhead$", _part("heads"), True),
    (r"^(?!all).*head_(dim|size)$|dim_head$|d_kv$|d_head$", _part("head"), True),
    (r"experts$", _part("heads", "experts"), True),
    (r"inner|intermediate|ffn|mlp|d_ff|all_head", _is_inner, True),
    (r"^(hidden_size|d_model|n_embd)$", _part("dimension"), True),
    (r"^(in|input)_|_in$", _part("input"), False),
    (r"^(out|output)_|_out$", _part("output"), False),
    (r"(^|_)(dims?|channels?|chs|features|planes|hidden)$|^width$", _is_width, False),
    (r"(embed.*|hidden|feature|model)_size$", _is_width, False),
]  # fmt: skip
_NOT_WIDTHS = re.compile(
    r"window|patch|kernel|ima?ge?|seq|(^|_)pos|chunk|vocab|batch|stride|grid|sample|max|min(_|$)|len"
    r"|layer|idx|index|(^|_)id$|token|class|label|bucket|frame|height|resolution|rank|^r$|alpha"
    r"|step|rope|rotary|freq|cache|depth|pad|dilation|shift|block_size|shared"
)
MIN_UNNAMED = 8  # smaller numbers are equal by chance too often


def guess_bindings(
    model: nn.Module,
    tape: Tape,
    atoms: Atoms,
    kinds: Mapping[int, str],
    bound: Mapping[Attribute, Polynomial],
) -> Iterator[Binding]:
    shape_env = tape.shape_env
    read = {shape_env.symbols[variable] for variable in shape_env.read}
    unread = {
        attribute: value
        for attribute, value in shape_env.values.items()
        if attribute not in read and not _NOT_WIDTHS.search(attribute.label.lower())
    }
    widths = _widths_by_module(tape, atoms, kinds, {attribute.module for attribute in unread})
    taken = {(attribute.module, formula) for attribute, formula in bound.items()}
    for attribute, value in unread.items():
        equal = [found for found in widths[attribute.module] if found.size == value]
        in_config = sum(isinstance(key, str) for key in attribute.path) > 1
        meaning = next((row for row in _NAMES if re.search(row[0], attribute.label.lower())), None)
        is_named = meaning is not None and (meaning[2] or not in_config)
        if meaning and is_named:
            equal = list(filter(meaning[1], equal))
            if any(found.kinds == {"residual"} for found in equal):  # or a stream that is frozen
                equal = [found for found in equal if found.kinds <= {"residual"}]
        elif len(attribute.path) > 1 or value < MIN_UNNAMED:
            continue
        else:
            equal = list(filter(_part("dimension"), equal))
            # What a single layer prints about itself is a dimension that no other attribute is.
            layer = model.get_submodule(attribute.module)
            if is_named := not layer._modules and f"{attribute.label}={value}" in repr(layer):
                equal = [w for w in equal if (attribute.module, w.formula) not in taken] or equal
        if formulas := tuple(dict.fromkeys(found.formula for found in equal)):
            yield Binding(attribute, value, formulas, "named" if is_named else "equal")


def check_guesses(
    guesses: Iterable[Binding], source: Source
) -> tuple[list[Binding], dict[int, Reason]]:
    """The guesses that suit all of their readers in the source, and the atoms that none does.

    A size must follow the cut. A number, such as a scale, must stay for the result to stay.
    """
    sound: list[Binding] = []
    held: dict[int, Reason] = {}
    for guess in guesses:
        places = {mention.how: mention.place for mention in source.get(guess.attribute, ())}
        is_sure = guess.evidence == "named" and len(guess.formulas) == 1
        if "size" in places and ("number" in places or not is_sure):
            text = (
                f"{guess.attribute} equals it, and code that no example reaches uses that as a "
                f"size. {ADD_ONE}"
            )
            atoms = (atom for formula in guess.formulas for atom in formula.variables)
            held |= dict.fromkeys(atoms, Reason(text, places["size"]))
        elif "number" not in places:
            sound.append(guess)
    return sound, held


def _widths_by_module(
    tape: Tape, atoms: Atoms, kinds: Mapping[int, str], modules: set[str]
) -> dict[str, dict[_Width, None]]:
    widths: dict[str, dict[_Width, None]] = defaultdict(dict)

    def describe(boxes: tuple[Box, ...], part: str) -> _Width:
        present = frozenset(kinds[atom] for box in boxes for atom in box.atoms if atom in kinds)
        return _Width(sum(box.size for box in boxes), width(boxes), present, part)

    def add(module: str, found: list[_Width]) -> None:
        parts = module.split(".")
        for holder in (join(*parts[:length]) for length in range(len(parts) + 1)):
            if holder in modules:
                widths[holder].update(dict.fromkeys(found))

    def in_weight(axis: Axis) -> Iterator[_Width]:
        yield describe(atoms.layout(axis), "dimension")
        for box in atoms.layout(axis) if not frozen(axis) else ():
            live = tuple(factor for factor in box.factors if factor.atom != FIXED)
            counted = tuple(
                f for f in live if kinds.get(f.atom) in ("heads", "kv_heads", "experts")
            )
            yield describe((box,), "piece")
            yield from (describe((Box(0, (factor,)),), "factor") for factor in live)
            if counted:
                yield describe((Box(0, counted),), "heads")

    known: dict[Axis, list[_Width]] = {}
    for name, weight in tape.weights.items():
        for axis in weight.axes[:3]:
            if axis not in known:
                known[axis] = list(in_weight(axis))
            add(name.rpartition(".")[0], known[axis])
    for node in tape.runs[0].nodes:
        if node.weight is None and node.macs:
            add(node.scope.name, [describe(atoms.layout(axis), "head") for axis in node.summed])
    for scope in _first_calls(tape, modules):
        for part, values in (("input", scope.inputs), ("output", scope.outputs)):
            for axis in (axis for value in values[:1] for axis in value.axes[1:]):
                widths[scope.name][describe(atoms.layout(axis), part)] = None
    return widths


def _first_calls(tape: Tape, modules: set[str]) -> list[Scope]:
    scopes = (scope for run in reversed(tape.runs) for scope in reversed(run.scopes))
    return list({scope.name: scope for scope in scopes if scope.name in modules}.values())
