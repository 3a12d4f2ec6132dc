"""``compile``: fast inference that follows weights and LoRAs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from prunus.base.errors import PrunusError
from prunus.compiler.options import Options


def compile(
    model: Any,
    *,
    dynamic: bool | Iterable[int] | None = None,
    max_graphs: int = 8,
    codegen: bool = True,
    cache: bool = True,
    background: bool = False,
    cuda_graphs: bool = True,
) -> Any:
    """Make a model fast for inference, while it keeps following its weights and LoRAs.

    A module gives a new module that shares its weights, and whose other methods, such as
    ``generate`` and ``encode``, run compiled too. A diffusers pipeline is changed in place and
    returned. Either has ``compilations``, ``refresh()`` and ``warm_up(*examples)``, and compiles
    on its first call.

    Args:
        model: A module in eval mode, or a diffusers pipeline.
        dynamic: Which input dimensions one graph serves at any size. By default, those that have
            had two sizes. A list such as ``[0, 1]`` for batch and sequence, or True for all, says
            so from the first call. With False, each shape has its own graph. The length of a
            key-value cache is always dynamic.
        max_graphs: How many graphs are kept for each module that is called, and four times as
            many for calls that take a key-value cache. The one used longest ago goes first.
        codegen: Whether Inductor may generate code: always on a GPU, and on a CPU where much of
            the work is outside prunus's own kernels. Without it, such a graph is ready sooner
            and runs slower.
        cache: Whether finished programs are kept on disk, so that another process traces nothing.
            They are in Inductor's folder, which ``TORCHINDUCTOR_CACHE_DIR`` moves.
        background: Whether a call that has no graph yet runs eagerly while another thread
            compiles one. Otherwise it waits.
        cuda_graphs: Whether a graph of fixed shapes is replayed as a CUDA graph. That saves the
            time of launching kernels, and holds on to the memory of one call.
    """
    from prunus.compiler.runtime.engine import require_eval
    from prunus.compiler.runtime.frontends import CompiledModule, compile_pipeline

    dims = tuple(dynamic) if isinstance(dynamic, Iterable) else dynamic
    options = Options(dims, max_graphs, codegen, cache, background, cuda_graphs)
    if isinstance(model, nn.Module):
        require_eval(model)
        return CompiledModule(model, options)
    if isinstance(getattr(model, "components", None), dict):
        return compile_pipeline(model, options)
    raise PrunusError(
        f"Cannot compile a {type(model).__name__}. Pass a torch.nn.Module or a diffusers pipeline."
    )
