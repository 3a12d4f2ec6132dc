"""Put 2:4 weights into the compressed form that NVIDIA's sparse tensor cores multiply."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunus.base.arguments import some
from prunus.base.errors import PrunusError
from prunus.base.support import require_supported, unwrap
from prunus.masks.weights import all_weights

MULTIPLE = 16  # of both dimensions, for cuSPARSELt in half precision
TOLERANCE = 0.05  # of the largest output, which allows for bfloat16


def to_semi_structured(model: nn.Module) -> list[str]:
    """Compress the 2:4 weights of the linear layers in place, and return those layers' names.

    This is for inference, and comes last: prunus cannot mask, cut or save the result.

    Args:
        model: A model in half precision on a CUDA GPU, masked with ``pattern="2:4"``.
    """
    model = unwrap(model)
    require_supported(model)
    tied = {id(weight.tensor) for weight in all_weights(model) if len(weight.owners) > 1}
    # torch's attention and fused encoder layer read their children's weights directly.
    fused = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
    direct = {child for m in model.modules() if isinstance(m, fused) for child in m.modules()}
    packed: dict[str, Tensor] = {}
    skipped: dict[str, list[str]] = defaultdict(list)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and is_two_of_four(layer.weight):
            plain = type(layer).forward is nn.Linear.forward and "weight" in layer._parameters
            if not plain or layer in direct or id(layer.weight) in tied:
                skipped["its weight is tied, computed or read by other code"].append(name)
            elif problem := _problem(layer.weight):
                skipped[problem].append(name)
            else:
                packed[name] = _compress(name, layer)
    reasons = [f"{some(names)}: {reason}." for reason, names in skipped.items()]
    if not packed:
        none = ["No nn.Linear has 2:4 zeros. Call sparsify(model, pattern='2:4') first."]
        raise PrunusError("\n  ".join(["Nothing can be compressed.", *(reasons or none)]))
    for name, weight in packed.items():
        layer = model.get_submodule(name)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        layer.register_forward_pre_hook(_contiguous)
    if reasons:
        warnings.warn("\n  ".join(["Some 2:4 layers stay dense.", *reasons]), stacklevel=2)
    return list(packed)


def is_two_of_four(weight: Tensor) -> bool:
    if weight.is_meta or weight.shape[-1] % 4:
        return False
    return bool((weight.reshape(-1, 4).count_nonzero(1) <= 2).all())


def _problem(weight: Tensor) -> str | None:
    if any(size % MULTIPLE for size in weight.shape):
        return f"its widths are no multiples of {MULTIPLE}"
    if weight.dtype not in (torch.float16, torch.bfloat16):
        return "it needs float16 or bfloat16"
    if not weight.is_cuda or torch.cuda.get_device_capability(weight.device) < (8, 0):
        return "it needs a CUDA GPU of compute capability 8.0 or more. Elsewhere 2:4 is no faster"
    return None


@torch.no_grad()
def _compress(name: str, layer: nn.Linear) -> Tensor:
    dense = layer.weight.detach().contiguous()
    generator = torch.Generator(dense.device).manual_seed(0)
    probe = dense.new_empty(MULTIPLE, layer.in_features).normal_(generator=generator)
    try:
        with torch.cuda.device(dense.device):
            packed: Tensor = torch.sparse.to_sparse_semi_structured(dense)
            got = functional.linear(probe, packed, layer.bias)
    except (RuntimeError, NotImplementedError) as error:
        raise PrunusError(f"torch cannot compress {name}, so nothing changed: {error}") from error
    want = functional.linear(probe, dense, layer.bias)
    if not (got - want).abs().max() <= TOLERANCE * want.abs().max():
        raise PrunusError(f"Compressed, {name} gives other results, so nothing changed.")
    return packed


def _contiguous(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch's sparse ``linear`` takes a view of its input."""
    return tuple(each.contiguous() for each in args)
