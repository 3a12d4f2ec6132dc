"""The precision in which vLLM can take each layer. A weight keeps its values in a higher one."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunus.base.arguments import some
from prunus.base.errors import PrunusError
from prunus.base.inputs import Inputs
from prunus.base.quantized import QuantizedParts, Scheme, quantized_parts
from prunus.libraries.base import explaining
from prunus.surgery.checks import outputs

RUNTIME = "vllm"
GROUP_SIZES = (32, 64, 128)
NO_FACTORS = "Quantise with activations='dynamic' or 'float' to get no factors for inputs."


def schemes_of(model: Any, example: Inputs) -> tuple[dict[str, Scheme], list[str]]:
    """By the name of each linear layer that stays in integers, and notes on the others."""
    schemes, floats, balanced = {}, [], []
    for name, weight in model.named_parameters():
        if (parts := quantized_parts(weight)) is None:
            continue
        layer = name.rpartition(".")[0]
        module = model.get_submodule(layer)
        # vLLM ties only floats, and reads a quantised embedding in few architectures.
        if isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            floats.append(layer)
        elif parts.scheme.is_balanced:
            balanced.append(layer)
        else:
            _require_stated(name, module, parts)
            schemes[layer] = parts.scheme
    raised = []
    for layers in _fused(model, example):
        shared = _holding_all([schemes.get(name) for name in layers])
        for name in [name for name in layers if schemes.get(name) != shared]:
            raised.append(name)
            del schemes[name]
            schemes |= {name: shared} if shared else {}
    if not schemes:
        advice = NO_FACTORS if balanced else "Quantise more of the model."
        raise PrunusError(
            f"{RUNTIME} would get no layer of this model in integers. It takes linear layers, and "
            f"those that read one input only together. {advice}"
        )
    notes = [f"Stored in floating point, for {RUNTIME}: {some(floats, 3)}."] if floats else []
    if balanced:
        notes.append(
            f"{RUNTIME} has no factors for a layer's inputs, so these are in floating point: "
            f"{some(balanced, 3)}. {NO_FACTORS}"
        )
    if raised:
        notes.append(
            f"{RUNTIME} joins layers that read one input, so these have the higher precision of "
            f"the layer beside them: {some(raised, 3)}."
        )
    return schemes, notes


def _require_stated(name: str, module: nn.Module, parts: QuantizedParts) -> None:
    if not isinstance(module, nn.Linear) or parts.scheme.inputs != (1,):
        raise PrunusError(
            f"The compressed-tensors format holds the weights of nn.Linear, and {name} belongs to "
            f"a {type(module).__name__}. Quantise with such layers in ignore, or export to ONNX."
        )
    size = parts.scheme.group_size
    if size and size not in GROUP_SIZES:
        raise PrunusError(
            f"{RUNTIME} has kernels for groups of 32, 64 and 128 weights, and {name} has groups "
            f"of {size}. Quantise with one of those as the group size."
        )
    if size and parts.shape[1] % size:
        raise PrunusError(
            f"The compressed-tensors format holds only whole groups, and {name} has rows of "
            f"{parts.shape[1]} in groups of {size}. Prune for the target {RUNTIME}, or quantise "
            "with a group size that divides its rows, or to 8 bits."
        )


def _fused(model: nn.Module, example: Inputs) -> list[list[str]]:
    """The linear layers of one module that read one tensor, as queries, keys and values do."""
    readers: dict[tuple[str, int], list[str]] = defaultdict(list)
    alive: list[Tensor] = []  # or an id could be used again

    def note(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        alive.extend(args)
        readers[name.rpartition(".")[0], id(args[0])].append(name)

    with ExitStack() as hooks, explaining("The model rejects the example"):
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        outputs(model, example)
    return [list(dict.fromkeys(names)) for names in readers.values()]


def _holding_all(schemes: list[Scheme | None]) -> Scheme | None:
    """The least precise one that states each of these exactly. None is floating point."""
    known = [scheme for scheme in schemes if scheme]
    if len(known) < len(schemes):
        return None
    is_dynamic = all(scheme.activations == "dynamic" for scheme in known)
    return Scheme(
        bits=max(scheme.bits for scheme in known),
        inputs=(1,),
        group_size=max(scheme.group_size or 0 for scheme in known) or None,
        activations="dynamic" if is_dynamic else "float",
    )
