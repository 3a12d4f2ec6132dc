"""``compile``: fast inference that follows weights and LoRAs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.compiler.options import Options


def compile(
    model: Any, *, dynamic: bool | Iterable[int] = False, max_graphs: int = 8, codegen: bool = True
) -> Any:
    """Make a model fast for inference, while it keeps following its weights and LoRAs.

    A module gives a new module that shares its weights. A diffusers pipeline is changed in place
    and returned. Either has ``compilations`` and ``refresh()``, and compiles on its first call.

    Args:
        model: A module in eval mode, or a diffusers pipeline.
        dynamic: Input dimensions that one graph should serve at any size, such as ``[0, 1]`` for
            batch and sequence, or True for all. Otherwise each input shape has its own graph.
        max_graphs: How many graphs are kept. The one used longest ago goes first.
        codegen: False leaves out Inductor, so a graph is ready sooner and runs a little slower.
    """
    from prunus.compiler.runtime.engine import require_eval
    from prunus.compiler.runtime.frontends import CompiledModule, compile_pipeline

    options = Options.checked(dynamic, max_graphs, codegen)
    if isinstance(model, nn.Module):
        require_eval(model)
        return CompiledModule(model, options)
    if isinstance(getattr(model, "components", None), dict):
        return compile_pipeline(model, options)
    raise PrunusError(
        f"Cannot compile a {type(model).__name__}. Pass a torch.nn.Module or a diffusers pipeline."
    )
