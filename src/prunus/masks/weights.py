"""The weights that a mask can thin out: the matrices and kernels that multiply an activation."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from prunus.base.dims import Dims
from prunus.base.errors import PrunusError
from prunus.base.private import Convolution
from prunus.base.state import join

_LAYERS = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, Convolution)
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
# Outside torch's layers, only its name tells a table that is added from a matrix that multiplies.
_TABLE = re.compile("bias|emb|pos|token|table|scale|gamma|beta|log", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, seen as a matrix with a row for each output and a column for each input."""

    owners: tuple[tuple[str, str], ...]  # (module, attribute), several if the weight is tied
    tensor: Tensor = field(repr=False)
    inputs: tuple[int, ...]  # the dimensions that are summed over, with the channels last

    @property
    def name(self) -> str:
        return join(*self.owners[0])

    @property
    def channels(self) -> int:
        """The length of a run of columns that differ only in their input channel."""
        return self.tensor.shape[self.inputs[-1]] if self.inputs else 1

    def as_matrix(self, values: Tensor) -> Tensor:
        return Dims((), self.inputs).as_matrix(values)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return Dims((), self.inputs).from_matrix(matrix, self.tensor.shape).contiguous()


def all_weights(model: nn.Module) -> list[Weight]:
    """Every floating-point parameter, biases and tables included. A tied one comes once."""
    owners: dict[int, list[tuple[str, str]]] = {}
    found: dict[int, tuple[Tensor, tuple[int, ...]]] = {}
    for name, module, key, parameter in _parameters(model):
        owners.setdefault(id(parameter), []).append((name, key))
        found.setdefault(id(parameter), (parameter, _input_dims(module, parameter)))
    return [Weight(tuple(owners[key]), *found[key]) for key in found]


def maskable(model: nn.Module) -> list[Weight]:
    """The weights of layers. Biases, norms, embeddings and heads tied to them are left out."""
    return [
        weight
        for weight in all_weights(model)
        if all(_multiplies(model, name, key, weight.tensor) for name, key in weight.owners)
    ]


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for name, module in model.named_modules():
        layer = _layer(model, name)
        for key, parameter in module.named_parameters(recurse=False):
            if parameter.is_floating_point() and parameter.numel():
                yield name, layer, key, parameter


def _layer(model: nn.Module, name: str) -> nn.Module:
    """A parametrised weight lives two modules below its layer."""
    module = model.get_submodule(name)
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return model.get_submodule(".".join(name.split(".")[:-2]))
    return module


def _multiplies(model: nn.Module, name: str, key: str, tensor: Tensor) -> bool:
    layer = _layer(model, name)
    if tensor.dim() < 2 or isinstance(layer, _LOOKUPS) or key in ("weight_g", "original0"):
        return False
    if isinstance(layer, _LAYERS):
        return key.startswith(("weight", "original"))
    is_matrix = len(tensor) > 1 and sum(size > 1 for size in tensor.shape) > 1
    return is_matrix and not _TABLE.search(key) and "Norm" not in type(layer).__name__


def _input_dims(layer: nn.Module, tensor: Tensor) -> tuple[int, ...]:
    rank = tensor.dim()
    if rank < 2:
        return ()
    if isinstance(layer, Convolution) or rank > 3:
        return (*range(2, rank), 0 if getattr(layer, "transposed", False) else 1)
    if isinstance(layer, nn.Bilinear):
        return (1, 2)
    # GPT-2's linear layer holds its ``nf`` outputs in the columns.
    return (0,) if getattr(layer, "nf", None) == tensor.shape[-1] and rank == 2 else (rank - 1,)


def require_values(model: nn.Module) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise PrunusError("Masks need real weights, and this model is on the meta device.")


def is_looked_up(model: nn.Module, weight: Weight) -> bool:
    return any(isinstance(_layer(model, module), _LOOKUPS) for module, _ in weight.owners)
