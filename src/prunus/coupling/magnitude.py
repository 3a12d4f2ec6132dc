"""Rank units by the size of their weights, which needs no data."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError
from prunus.base.running import all_finite
from prunus.coupling.structure import Group

CHUNK = 1 << 22  # elements upcast at a time


def magnitude(group: Group, tensors: Mapping[str, Tensor], order: float = 2) -> Tensor:
    """The norm of each unit's parameters, over all members."""
    total = torch.zeros(group.size, dtype=torch.float64, device="cpu")
    for member in group.members:
        tensor = tensors[member.tensor]
        if isinstance(tensor, nn.Parameter) and not tensor.is_meta:
            rows = tensor.detach().movedim(member.dim, 0)[..., None]
            parts = rows.split(max(1, CHUNK // rows[0].numel()))
            dims = tuple(range(1, rows.dim()))
            norms = torch.cat(
                [torch.linalg.vector_norm(upcast(part), order, dims) for part in parts]
            )
            total += (norms.cpu().double() ** order)[member.positions].sum(1)
    return total ** (1 / order)


def best_units(group: Group, scores: Tensor, count: int) -> list[int]:
    """The ``count`` highest-scoring units of each section, ascending. Ties go to the earlier."""
    ranked = scores.view(group.sections, -1).argsort(dim=1, descending=True, stable=True)
    starts = torch.arange(0, group.size, group.section_size, device=scores.device)
    return sorted((ranked[:, :count] + starts[:, None]).flatten().tolist())


def require_finite_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not all_finite([parameter.detach()]):
            raise PrunusError(f"{name} holds NaN or infinite values. Load the weights again.")
