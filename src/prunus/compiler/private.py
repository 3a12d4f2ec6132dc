"""Every private torch API that the compiler leans on. tests/compiler/test_private.py pins each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

Run = Callable[..., Sequence[Tensor]]

is_armed: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version

GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks

pack_onednn_convolution = torch.ops.mkldnn._reorder_convolution_weight
pack_onednn_linear = torch.ops.mkldnn._reorder_linear_weight
onednn_convolution = torch.ops.mkldnn._convolution_pointwise

# Inductor accepts oneDNN's linear layer only with a constant weight, so it gets another name.
torch.library.define(
    "prunus::onednn_linear",
    "(Tensor x, Tensor weight, Tensor? bias, str activation, float[] bounds, str mode) -> Tensor",
    tags=[torch.Tag.needs_contiguous_strides],
)
torch.library.impl(
    "prunus::onednn_linear",
    "CompositeExplicitAutograd",
    lambda *operands: torch.ops.mkldnn._linear_pointwise(*operands),
)
torch.library.register_fake(
    "prunus::onednn_linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight))
)
onednn_linear = torch.ops.prunus.onednn_linear


def arm(tensor: Tensor) -> None:
    """Mark the memory copy-on-write. With no second owner, the next write only clears the mark."""
    torch._lazy_clone(tensor)


def is_observed() -> bool:
    """Whether a tracer, a transform or an operator counter is on, which needs the real model."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled()


def onednn_supports(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "prunus")


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def load_cpp(source: str) -> Any:
    """Build a library against torch for this processor, or find it in the cache, and load it."""
    from torch._inductor.codecache import CppCodeCache

    class Library(CppCodeCache):
        cpp_compile_command_flags = {"include_pytorch": True, "shared": True}  # noqa: RUF012

    return Library.load(source, needs_vec_isa=True)


def inductor(module: fx.GraphModule, examples: list[Any]) -> Run:
    from torch._inductor.compile_fx import compile_fx

    settings = {
        "freezing": False,
        "fallback_random": True,
        # Packed weights have no strides to check, and the engine has checked the inputs.
        "size_asserts": False,
        "alignment_asserts": False,
    }
    return compile_fx(module, examples, config_patches=settings)  # type: ignore[return-value]


def fake_like(value: Tensor, other: Any) -> Tensor:
    """A stand-in for ``value`` in the trace that ``other`` is from. Packed weights look dense."""
    with other.fake_mode:
        if value.is_mkldnn:
            return torch.empty(value.shape, dtype=value.dtype)
        shape, stride = value.shape, value.stride()
        return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)


def shape_guard(fakes: list[Any]) -> Callable[[Sequence[Tensor]], bool]:
    """A test of all that tracing and compiling have assumed about the sizes of these inputs."""
    shapes = fakes[0].fake_mode.shape_env
    source = shapes.produce_guards_expression(fakes, ignore_static=False)
    code = compile(source or "True", "<shape guard>", "eval")
    return lambda tensors: bool(shapes.evaluate_guards_expression(code, tensors))


def example_size(size: Any) -> int | None:
    """The size in the call that was traced, or None if it depends on tensor values."""
    return size if isinstance(size, int) else size.node.hint
