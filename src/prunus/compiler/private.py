"""Every private torch API that the compiler leans on. tests/compiler/test_private.py pins each.

This module loads even if one is gone. Only the calls that need it then run eagerly.
"""

from __future__ import annotations

import copy
import functools
import getpass
import operator
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from prunus.compiler.errors import Uncapturable

Run = Callable[..., Sequence[Tensor]]


def _find(path: str) -> Any:
    """The function at this path in torch, or one that says that it is missing."""

    def missing(*_: Any) -> Any:
        raise Uncapturable(f"torch {torch.__version__} lacks torch.{path}, which prunus needs")

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return missing


is_marked: Callable[[Tensor], bool] = _find("_C._is_cow_tensor")
dict_version: Callable[[dict[Any, Any]], int] = _find("_C._dynamo.guards.dict_version")
is_autocasting: Callable[[], bool] = _find("_C._is_any_autocast_enabled")
assume: Callable[[Any], None] = _find("_check")
_lazy_clone = _find("_lazy_clone")
_fake_mode = _find("_subclasses.FakeTensorMode")
_has_kernel = _find("_C._dispatch_has_kernel")
_OBSERVERS = (
    _find("_C._len_torch_dispatch_stack"),
    _find("_C._get_tracing_state"),
    _find("_C._are_functorch_transforms_active"),
)
_ONEDNN_OPERATORS = (
    "_convolution_pointwise",
    "_is_mkldnn_bf16_supported",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
)

OPAQUE: dict[Any, tuple[Any, torch.memory_format]] = {}
"""For each operator that `opaque` has made, its arguments."""


def global_hooks() -> list[dict[Any, Any]]:
    names = "_global_forward_hooks", "_global_forward_pre_hooks"
    found = [_find(f"nn.modules.module.{name}") for name in names]
    return [hooks() if callable(hooks) else hooks for hooks in found]


def version(tensor: Tensor) -> int:
    """How many in-place operators have written the tensor. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


def is_dispatched(target: Any) -> bool:
    """Whether C++ can call this by name, unlike Python's and TorchScript's operators."""
    return hasattr(target, "_schema") and bool(_has_kernel(target.name()))


def schema(target: Any) -> Any:
    return getattr(target, "_schema", None)


@functools.cache
def opaque(target: Any, layout: torch.memory_format, /) -> Any:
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
    renamed = getattr(torch.ops.prunus, name).default
    OPAQUE[renamed] = target, layout
    return renamed


# oneDNN's operators are looked up late, since torch for Apple's processors has none. Inductor
# wants the linear layer's weight constant, and would fuse a relu that drops NaN into either layer.
def onednn_linear() -> tuple[Any, Any]:
    """The operators that pack a weight and that apply it."""
    onednn = torch.ops.mkldnn
    apply = opaque(onednn._linear_pointwise.default, torch.contiguous_format)
    return onednn._reorder_linear_weight.default, apply


def onednn_convolution() -> tuple[Any, Any]:
    onednn = torch.ops.mkldnn
    apply = opaque(onednn._convolution_pointwise.default, torch.channels_last)
    return onednn._reorder_convolution_weight.default, apply


def onednn_integers(*, is_linear: bool) -> tuple[Any, Any]:
    onednn = torch.ops.onednn
    if is_linear:
        apply = opaque(onednn.qlinear_pointwise.default, torch.contiguous_format)
        return onednn.qlinear_prepack.default, apply
    return onednn.qconv_prepack.default, opaque(onednn.qconv_pointwise.tensor, torch.channels_last)


def onednn_has_integers() -> bool:
    names = "qconv_pointwise", "qconv_prepack", "qlinear_pointwise", "qlinear_prepack"
    return onednn_supports(torch.float32) and all(hasattr(torch.ops.onednn, name) for name in names)


def weight_only_products(bits: int) -> tuple[Any, Any] | None:
    """The operators that pack a weight and that multiply floats with it, as torchao calls them."""
    names = ["contiguous", "_weight_int8pack_mm"]
    if bits == 4:
        names = ["_convert_weight_to_int4pack_for_cpu", "_weight_int4pack_mm_for_cpu"]
    if not all(hasattr(torch.ops.aten, name) for name in names):
        return None
    pack, apply = (getattr(torch.ops.aten, name).default for name in names)
    return pack, opaque(apply, torch.contiguous_format)


def mark(tensor: Tensor) -> None:
    """Mark the memory copy-on-write. With no second owner, the next write only clears the mark."""
    _lazy_clone(tensor)


def is_observed() -> bool:
    """Whether a tracer, a transform or an operator counter is on, which needs the real model."""
    return torch.compiler.is_dynamo_compiling() or any(ask() for ask in _OBSERVERS)


def onednn_supports(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in _ONEDNN_OPERATORS):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def cache_folder() -> Path:
    """A folder inside Inductor's, found as Inductor does, which takes seconds to import."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if chosen:
        return Path(chosen, "prunus")
    try:
        user = re.sub(r"\W", "_", getpass.getuser())
    except (ImportError, KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}", "prunus")


def cpp_compiler() -> str | None:
    """The one that Inductor would use."""
    return shutil.which(os.environ.get("CXX", "g++"))


def has_cpp_compiler() -> bool:
    return cpp_compiler() is not None


def inductor(graph: fx.Graph, sizes: list[Any], tensors: list[Any]) -> tuple[Run, str | None]:
    """Compile a graph. Returns its function, and its source if that stands alone.

    Inductor's code knows a dynamic size only if it is an input of its own, so the function takes
    ``sizes`` before the graph's inputs.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    generated = []

    def generate(*args: Any, **kwargs: Any) -> Any:
        generated.append(compile_fx_inner(*args, **kwargs))
        return generated[-1]

    graph = copy.deepcopy(graph)
    with graph.inserting_before(next(iter(graph.nodes))):
        for index in range(len(sizes)):
            graph.placeholder(f"size_{index}")
    settings = {
        "freezing": False,
        "fallback_random": True,
        # Packed weights have no strides to check, and the engine has checked the inputs.
        "size_asserts": False,
        "alignment_asserts": False,
    }
    module = fx.GraphModule(nn.Module(), graph)
    with config.patch(enable_autograd_cache=False):  # a hit in that cache comes with no source
        run: Any = compile_fx(module, sizes + tensors, generate, config_patches=settings)
    code: Any = generated[0] if len(generated) == 1 else None
    stands_alone = code is not None and not code.constants and not code.torchbind_constants
    return run, code.source_code if stands_alone else None


def load_inductor_code(source: str) -> Run:
    from torch._inductor.codecache import PyCodeCache

    call = PyCodeCache.load(source).call
    return lambda *operands: call(list(operands))


def blank_maker() -> Callable[[Sequence[int], torch.dtype, torch.device], Tensor]:
    """Makes examples for export, which take no memory on their device."""
    mode = _fake_mode()

    def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        with mode:
            return torch.empty(shape, dtype=dtype, device=device)

    return blank


def fake_like(value: Tensor, other: Any) -> Tensor:
    """A stand-in for ``value`` in the trace that ``other`` is from. Packed weights look dense."""
    with other.fake_mode:
        if value.is_mkldnn:
            return torch.empty(value.shape, dtype=value.dtype)
        shape, stride = value.shape, value.stride()
        return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)


def example_size(size: Any) -> int | None:
    """The size in the call that was traced, or None if it depends on tensor values."""
    return size if isinstance(size, int) else size.node.hint


class Symbols:
    """Says in Python what a trace computes from the call's symbolic sizes, and assumes of them."""

    def __init__(self, numbers: Sequence[Any], name_of: Callable[[int], str]) -> None:
        symbolic = {p: each.node for p, each in enumerate(numbers) if type(each) is torch.SymInt}
        self.positions = set(symbolic)
        self._environment = next((node.shape_env for node in symbolic.values()), None)
        # A symbol is the one that the input was given, before any guard replaced it by another.
        self._inputs: dict[str, Any] = {
            name_of(position): node._expr for position, node in symbolic.items()
        }
        self._names = {expr: name for name, expr in self._inputs.items() if expr.is_Symbol}

    def expression(self, number: Any) -> str | None:
        """None if the number depends on tensor values."""
        if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            return repr(number)
        for expr in number.node.expr, number.node._expr:
            if self._is_known(expr):
                return self._text(expr)
        return None

    def guards(self) -> Iterator[str]:
        environment = self._environment
        if environment is None:
            return
        for name, expr in self._inputs.items():
            if self._names.get(expr) != name:
                yield f"{name} == {self._text(expr)}"
        for symbol, name in self._names.items():
            bounds = environment.var_to_range[symbol]
            for sign, bound in (">=", bounds.lower), ("<=", bounds.upper):
                if bound.is_Integer:
                    yield f"{name} {sign} {bound}"
        for guard in environment.guards:
            yield self._text(guard.expr)
        for asserts in environment.deferred_runtime_asserts.values():
            yield from (self._text(each.expr) for each in asserts if self._is_known(each.expr))

    def _is_known(self, expr: Any) -> bool:
        return bool(expr.free_symbols <= self._names.keys())

    def _text(self, expr: Any) -> str:
        from torch.utils._sympy.printers import PythonPrinter

        if not self._is_known(expr):
            raise Uncapturable(f"its trace assumes {expr}, which no input gives")
        printer: Any = PythonPrinter()
        printer._print_Symbol = self._names.__getitem__
        return re.sub(r"\b(math\.|torch\._?sym_)", "", printer.doprint(expr))
