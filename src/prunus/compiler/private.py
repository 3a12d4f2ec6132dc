"""Every private torch API that the compiler leans on. tests/compiler/test_private.py pins each."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

Run = Callable[..., Sequence[Tensor]]

is_armed: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version

GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


@functools.cache
def opaque(target: Any, layout: torch.memory_format = torch.contiguous_format) -> Any:
    """The operator under another name, which Inductor calls as it is, with a result so laid out."""
    name = str(target).replace(".", "_")
    _, bracket, arguments = str(target._schema).partition("(")

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs).contiguous(memory_format=layout)

    torch.library.define(
        f"prunus::{name}", bracket + arguments, tags=[torch.Tag.needs_exact_strides]
    )
    torch.library.impl(f"prunus::{name}", "CompositeExplicitAutograd", call)
    torch.library.register_fake(f"prunus::{name}", call)
    return getattr(torch.ops.prunus, name).default


# oneDNN's operators are looked up late, since torch for Apple's processors has none. Inductor
# wants the linear layer's weight constant, and would fuse a relu that drops NaN into either layer.
def onednn_linear() -> tuple[Any, Any]:
    """The operators that pack a weight and that apply it."""
    onednn = torch.ops.mkldnn
    return onednn._reorder_linear_weight.default, opaque(onednn._linear_pointwise.default)


def onednn_convolution() -> tuple[Any, Any]:
    onednn = torch.ops.mkldnn
    apply = opaque(onednn._convolution_pointwise.default, torch.channels_last)
    return onednn._reorder_convolution_weight.default, apply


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


def inductor(graph: fx.Graph, examples: list[Any]) -> Run:
    """Compile a graph. Inductor's code knows a dynamic size only if it is an input of its own."""
    from torch._inductor.compile_fx import compile_fx

    places = [
        (index, dim)
        for index, example in enumerate(examples)
        for dim, size in enumerate(example.shape)
        if isinstance(size, torch.SymInt)
    ]

    def with_sizes(tensors: Sequence[Any]) -> list[Any]:
        return [*(tensors[index].shape[dim] for index, dim in places), *tensors]

    graph = copy.deepcopy(graph)
    with graph.inserting_before(next(iter(graph.nodes))):
        for index, dim in places:
            graph.placeholder(f"size_{index}_{dim}")
    settings = {
        "freezing": False,
        "fallback_random": True,
        # Packed weights have no strides to check, and the engine has checked the inputs.
        "size_asserts": False,
        "alignment_asserts": False,
    }
    module = fx.GraphModule(nn.Module(), graph)
    run: Any = compile_fx(module, with_sizes(examples), config_patches=settings)
    return (lambda *tensors: run(*with_sizes(tensors))) if places else run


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

    def accepts(tensors: Sequence[Tensor]) -> bool:
        # The guards also fix offsets and the strides of single rows, which no graph reads.
        blanks = [torch.empty(tensor.shape, device="meta") for tensor in tensors]
        return bool(shapes.evaluate_guards_expression(code, blanks))

    return accepts


def example_size(size: Any) -> int | None:
    """The size in the call that was traced, or None if it depends on tensor values."""
    return size if isinstance(size, int) else size.node.hint
