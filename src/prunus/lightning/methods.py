"""Masks from the methods of ``torch.nn.utils.prune``, without leaving its hooks on the model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.utils import prune

from prunus.base.arguments import choice
from prunus.base.comparing import upcast
from prunus.base.errors import PrunusError

MethodName = Literal["l1_unstructured", "random_unstructured", "ln_structured", "random_structured"]
METHODS = {
    "l1_unstructured": prune.L1Unstructured,
    "random_unstructured": prune.RandomUnstructured,
    "ln_structured": prune.LnStructured,
    "random_structured": prune.RandomStructured,
}


@dataclass(frozen=True)
class TorchPruneMethod:
    kind: Any  # a subclass of BasePruningMethod
    is_global: bool
    settings: dict[str, Any]

    @staticmethod
    def of(given: Any, is_global: bool, dim: int | None, norm: Any) -> TorchPruneMethod:
        if isinstance(given, type) and issubclass(given, prune.BasePruningMethod):
            kind: Any = given
        elif isinstance(given, str) or getattr(given, "__module__", None) == prune.__name__:
            kind = METHODS[choice("pruning_fn", getattr(given, "__name__", given), METHODS)]
        else:
            raise PrunusError(
                f"pruning_fn is one of {', '.join(METHODS)}, or a subclass of BasePruningMethod "
                f"(the class, not an instance), not {given!r}."
            )
        if is_global and kind.PRUNING_TYPE != "unstructured":
            raise PrunusError(f"{kind.__name__} is structured. Pass use_global_unstructured=False.")
        accepted, settings = inspect.signature(kind).parameters, {}
        for key, option, value in ("dim", "pruning_dim", dim), ("n", "pruning_norm", norm):
            if key in accepted and value is not None:
                settings[key] = value
            elif key in accepted and kind in METHODS.values():
                raise PrunusError(f"{kind.__name__} needs {option}.")
        return TorchPruneMethod(kind, is_global, settings)

    def fits(self, tensor: Tensor) -> bool:
        """A structured method needs channels, which a bias does not have."""
        dim, rank = self.settings.get("dim", 0), tensor.dim()
        return self.kind.PRUNING_TYPE != "structured" or (rank > 1 and -rank <= dim < rank)

    def masks(
        self, weights: Mapping[str, Tensor], earlier: Mapping[str, Tensor], amount: float
    ) -> dict[str, Tensor]:
        """Remove ``amount`` of what the earlier masks have left."""
        holders = {name: nn.Module() for name in weights}
        for name, holder in holders.items():
            holder.weight = nn.Parameter(upcast(weights[name]), requires_grad=False)
            if name in earlier:
                prune.custom_from_mask(holder, "weight", earlier[name])
        settings = dict(self.settings)
        if "amount" in inspect.signature(self.kind).parameters:
            settings["amount"] = amount
        try:
            if self.is_global:
                pairs = [(holder, "weight") for holder in holders.values()]
                prune.global_unstructured(pairs, self.kind, **settings)
            else:
                for holder in holders.values():
                    prune.BasePruningMethod.apply.__func__(self.kind, holder, "weight", **settings)  # type: ignore[attr-defined]
        except (ValueError, TypeError) as error:
            raise PrunusError(f"Cannot prune with amount={amount!r}: {error}") from error
        return {name: holder.get_buffer("weight_mask") != 0 for name, holder in holders.items()}
