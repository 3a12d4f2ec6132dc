"""Cut the matrices of a LoRA as the layers that they adapt were cut."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from prunus.base.errors import PrunusError
from prunus.base.state import join, own_tensors
from prunus.surgery import history
from prunus.surgery.edits import KEEP_LAYERS
from prunus.surgery.transaction import select

# What follows the layer's name in a key of PEFT, diffusers or kohya, by the role of the tensor.
ADAPTER = r"(\.[^.]+)?"  # PEFT's name for it, in a state dict that was not saved yet
ROLES = {
    "down": rf"\.(lora_A{ADAPTER}|(lora|lora_linear_layer)\.down|lora_down)\.weight",
    "up": rf"\.(lora_B{ADAPTER}|(lora|lora_linear_layer)\.up|lora_up)\.weight",
    "up_bias": rf"\.lora_B{ADAPTER}\.bias",
    "magnitude": rf"\.(lora_magnitude_vector{ADAPTER}(\.weight)?|dora_scale)",
    "rows": rf"\.lora_embedding_A{ADAPTER}",
    "features": rf"\.lora_embedding_B{ADAPTER}",
    "alpha": r"\.alpha",
    "whole": r"(\.base_layer|\.modules_to_save(\.[^.]+)?)?\.(weight|bias)",
}
KEY = {role: re.compile(rf"(?P<layer>.+?)(?P<rest>{rest})") for role, rest in ROLES.items()}


@dataclass(frozen=True)
class _Entry:
    key: str
    layer: str  # the dense model's name for it, after some prefix
    role: str
    rest: str


class LoraCutter:
    """For one pruned network."""

    def __init__(self, model: nn.Module) -> None:
        self.model, edits = model, history(model)
        self._names = {_flat(old): new for old, new in _dense_names(model).items()}
        ids = {
            join(name, key): id(tensor)
            for name, module in model.named_modules()
            for key, tensor in own_tensors(module)
        }
        # By tensor, since the cuts of a tied weight are recorded under only one of its names.
        self._slices: dict[int, dict[int, tuple[int, tuple[int, ...]]]] = defaultdict(dict)
        for edit in edits.slices:
            self._slices[ids.get(edit.tensor, 0)][edit.dim] = edit.size, edit.keep
        self.lost: dict[str, list[str]] = defaultdict(list)
        """By reason, the layers whose adapters could not be carried over."""

    def convert(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Keys with another prefix than this network's are another's, and stay."""
        entries = [entry for entry in map(_parse, state) if entry]
        prefix = self._prefix(entries)
        own = {e.key: e for e in entries if _flat(e.layer).startswith(prefix)}
        converted = {}
        for key, value in state.items():
            if key not in own:
                if not _flat(key).startswith(prefix):
                    converted[key] = value
                else:
                    self.lost["prunus does not know this kind of adapter"].append(key)
                continue
            entry = own[key]
            name = self._names.get(_flat(entry.layer)[len(prefix) :])
            if name is None:
                self.lost["the pruned model has no such layer"].append(entry.layer)
                continue
            spelt = name if "." in entry.layer or not prefix else _flat(name)
            new_key = entry.layer[: len(prefix)] + spelt + entry.rest
            converted[new_key] = self._cut(entry, name, value)
        return converted

    def _prefix(self, entries: list[_Entry]) -> str:
        """What comes before the model's own names, with underscores for dots."""
        votes: Counter[str] = Counter()
        for layer in {_flat(entry.layer) for entry in entries}:
            starts = [0, *(at + 1 for at, letter in enumerate(layer) if letter == "_")]
            votes.update(layer[:start] for start in starts if layer[start:] in self._names)
        if not votes:
            raise PrunusError(
                f"None of these tensors adapts a layer of this {type(self.model).__name__}. Pass "
                "a LoRA in the format of PEFT or diffusers, with the names of the dense model."
            )
        return max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))

    def _cut(self, entry: _Entry, name: str, value: Tensor) -> Tensor:
        layer = self.model.get_submodule(name)
        key = "bias" if entry.role == "whole" and entry.rest.endswith("bias") else "weight"
        weight = dict(own_tensors(layer)).get(key)
        if weight is None:
            raise PrunusError(f"{name} has no {key}. Unload other adapters from the model first.")
        slices = self._slices[id(weight)]
        # GPT-2's layers store their weight transposed.
        out, into = (1, 0) if type(layer).__name__ == "Conv1D" else (0, 1)
        dims = {
            "down": {1: into},
            "up": {0: out},
            "up_bias": {0: out},
            "magnitude": {max(range(value.dim()), key=value.size, default=0): out},
            "rows": {1: 0},
            "features": {0: 1},
            "alpha": {},
            "whole": {dim: dim for dim in range(weight.dim())},
        }[entry.role]
        if entry.role == "magnitude" and into in slices:
            self.lost["DoRA's magnitudes are those of longer rows, so only nearly right"].append(
                name
            )
        for dim, of_weight in dims.items():
            size, keep = slices.get(of_weight, (weight.shape[of_weight], None))
            if value.shape[dim : dim + 1] != (size,):
                raise PrunusError(
                    f"{entry.key} is {tuple(value.shape)}, which does not fit the dense layer's "
                    f"{size}. Pass a LoRA of the dense model that this one was pruned from."
                )
            value = value if keep is None else select(value, dim, keep)
        return value


def _parse(key: str) -> _Entry | None:
    for role, pattern in KEY.items():
        if match := pattern.fullmatch(key):
            return _Entry(key, match["layer"], role, match["rest"])
    return None


def _flat(name: str) -> str:
    """kohya's names have underscores for dots."""
    return name.replace(".", "_")


def _dense_names(model: nn.Module) -> dict[str, str]:
    """From each module's name in the dense model to its name now. Layers may have closed ranks."""
    kept: dict[str, list[int]] = {}
    for edit in history(model).restructurings:
        if edit.how == KEEP_LAYERS:
            earlier = kept.get(edit.module, range(edit.options["size"]))
            kept[edit.module] = [earlier[index] for index in edit.options["keep"]]
    dense = {"": ""}
    for name in list(dict(model.named_modules(remove_duplicate=False)))[1:]:
        parent, _, key = name.rpartition(".")
        is_numbered = key.isdecimal() and not isinstance(model.get_submodule(parent), nn.ModuleDict)
        old = str(kept[parent][int(key)]) if parent in kept and is_numbered else key
        dense[name] = join(dense[parent], old)
    return {old: new for new, old in dense.items() if new}
