"""Protect the code that no run reached, by the tensors that it owns."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, nn

from prunus.base.attributes import Attribute
from prunus.base.private import storage_id
from prunus.base.state import join, named_tensors, own_tensors
from prunus.coupling.readers import Source
from prunus.tracing.algebra.axes import Axis, Reason, find, freeze, frozen
from prunus.tracing.tape import Origin, Tape, Value

ADD_ONE = "Add one that does to more_examples"


def freeze_unreached(model: nn.Module, tape: Tape, source: Source) -> list[str]:
    """Freeze each width that an unreached tensor might meet. Returns those tensors' names.

    Its code lies in the nearest module that did run, so only what that module handles is at risk.
    """
    ran = {scope.name for run in tape.runs for scope in run.scopes}
    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in named_tensors(model).items():
        if name in tape.weights or not tensor.is_floating_point() or tensor.numel() < 2:
            continue
        if not _follow_spare(model, tape, name, tensor, source):
            module = name.rpartition(".")[0]
            while module not in ran:
                module = module.rpartition(".")[0]
            by_module[module][name] = tensor
    for module, visible in _visible_axes(tape, set(by_module)).items():
        sizes = {axis.size for axis in visible}
        for axis in visible:
            for name, tensor in by_module[module].items() if not frozen(axis) else ():
                if _could_meet(tensor, axis.size, sizes):
                    text = (
                        f"{name} may depend on it, but no example reaches that tensor. "
                        f"{ADD_ONE}, or delete the unused layer"
                    )
                    freeze(axis, Reason(text))
                    break
    return [name for tensors in by_module.values() for name in tensors]


def freeze_rebuilt(tape: Tape, source: Source) -> None:
    """Nobody saw how code that no run reached would compute a tensor anew."""
    for attribute, found in source.items():
        name = str(attribute)
        places = [mention.place for mention in found if mention.how == "written"]
        if places and name in tape.weights and name not in tape.replaced:
            text = f"code that no example reaches computes {name} anew. {ADD_ONE}"
            for axis in tape.weights[name].axes:
                freeze(axis, Reason(text, places[0]))


def freeze_aliases(model: nn.Module, tape: Tape) -> None:
    """Two tensors over the same memory would silently part if they were cut."""
    by_storage: dict[int, list[tuple[int, int, str]]] = defaultdict(list)
    for name, tensor in named_tensors(model).items():
        if tensor.layout == torch.strided and tensor.numel():
            start = int(tensor.storage_offset())
            last = start + sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            by_storage[storage_id(tensor)].append(
                (start * tensor.itemsize, last * tensor.itemsize, name)
            )
    for spans in by_storage.values():
        end, other = -1, ""
        for start, last, name in sorted(spans):
            values = [tape.weights[each] for each in (name, other) if each in tape.weights]
            is_spare = len(values) == 2 and values[0] is values[1]
            if start <= end and not is_spare:
                text = f"{name} and {other} share memory. Tie them by making them one parameter"
                for axis in (axis for value in values for axis in value.axes):
                    freeze(axis, Reason(text))
            end, other = max((end, other), (last, name))


def _follow_spare(model: nn.Module, tape: Tape, name: str, tensor: Tensor, source: Source) -> bool:
    """A buffer is cut as a tensor beside it is, if it is a spare copy of that or a placeholder.

    A placeholder holds one value throughout, until the code computes it anew.
    """
    owner, _, own_key = name.rpartition(".")
    if isinstance(tensor, nn.Parameter):
        return False
    is_written = any(each.how == "written" for each in source.get(Attribute(owner, (own_key,)), ()))
    is_placeholder = is_written and not tensor.is_meta and tensor.min() == tensor.max()
    alike = {}
    for key, other in own_tensors(model.get_submodule(owner)):
        value = tape.weights.get(join(owner, key))
        if value and (other.shape, other.device) == (tensor.shape, tensor.device):
            alike[value] = tensor.is_meta or torch.equal(tensor, other)
    for value, is_copy in alike.items():
        if is_copy or (is_placeholder and len(alike) == 1):
            tape.weights[name] = value
            return True
    return False


def _visible_axes(tape: Tape, modules: set[str]) -> dict[str, list[Axis]]:
    visible: dict[str, dict[Axis, None]] = defaultdict(dict)

    def see(module: str, values: list[Value]) -> None:
        if module in modules:
            for value in values:
                if value.origin is not Origin.WEIGHT:
                    visible[module].update(dict.fromkeys(map(find, value.axes)))

    for run in tape.runs if modules else ():
        for node in run.nodes:
            see(node.scope.name, node.outputs)
        for scope in run.scopes:
            for holder in filter(None, (scope, scope.parent)):
                see(holder.name, scope.inputs + scope.outputs)
    return {module: list(axes) for module, axes in visible.items()}


def _could_meet(tensor: Tensor, size: int, visible: set[int]) -> bool:
    if sum(length > 1 for length in tensor.shape) == 1:
        return size in tensor.shape
    # A layer may also take the width flattened, or joined with another.
    return any(
        length == size or (length > size and (length % size == 0 or length - size in visible))
        for length in tensor.shape
    )
