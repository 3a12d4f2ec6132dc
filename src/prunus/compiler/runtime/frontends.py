"""What users hold: a compiled module, or a pipeline whose models have compiled methods."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn

from prunus.base.compiled import Compiled
from prunus.base.errors import PrunusError
from prunus.base.inputs import as_call
from prunus.compiler.capture.structure import SLOTS, Transparent
from prunus.compiler.options import Options
from prunus.compiler.runtime.engine import Engine, require_eval
from prunus.compiler.runtime.methods import compiled_method

_PIPELINE_PARTS = (
    "unet",
    "transformer",
    "prior",
    "controlnet",
    "text_encoder",
    "vae",
    "vqvae",
    "movq",
)


class CompiledModule(Compiled, Transparent):
    """Is called as the model is. Its weights, children and other attributes are the model's."""

    _engine: Engine

    def __init__(self, model: nn.Module, options: Options) -> None:
        if isinstance(model, CompiledModule):
            model = model.original()
        state = vars(self)
        state.update(vars(nn.Module()), _engine=Engine(model, options))
        state.update({name: vars(model)[name] for name in (*SLOTS, "_non_persistent_buffers_set")})
        del state["training"]

    @property
    def _modules(self) -> dict[str, nn.Module | None]:  # type: ignore[override]
        return self.original()._modules  # containers replace this dict when an item is deleted

    @property
    def compilations(self) -> int:
        """How many graphs have been built, or loaded from the cache, so far."""
        return self._engine.compilations

    def refresh(self) -> None:
        """Read every weight again, after a write that went around torch."""
        self._engine.refresh()

    def warm_up(self, *examples: Any) -> Self:
        """Compile now, so that no later call like these has to wait or to run eagerly.

        Args:
            examples: Each is a tensor, a tuple of arguments, a dict of keyword arguments, or a
                function of the compiled model, such as ``lambda m: m.generate(ids)``. Two of
                different sizes give a graph for all sizes. With none, this only waits for what is
                being compiled in the background.
        """
        _warm_up(self, [self._engine], examples)
        return self

    def original(self) -> nn.Module:
        return self._engine.model

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._engine.model
        return self._engine(model, "__call__", model, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the model's __deepcopy__ would give a copy that is not compiled
            raise AttributeError(name)
        engine = vars(self)["_engine"]
        value = getattr(engine.model, name)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return compiled_method(engine, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.original(), name)

    def train(self, mode: bool = True) -> Self:
        self.original().train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.original()._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.original().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.original().load_state_dict(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Compiled({self.original()!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self.original(), self._engine.options)


class CompiledMethod(Transparent):
    """Stands on a module in place of one of its methods."""

    def __init__(self, model: nn.Module, name: str, options: Options, pipeline: Any = None) -> None:
        self.__wrapped__ = types.MethodType(getattr(type(model), name), model)
        self.__name__ = name
        self._settings = model, name, options
        self._pipeline = pipeline
        self._engine = Engine(model, options)
        self._counted = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        result = engine(engine.model, self.__name__, self.__wrapped__, args, kwargs)
        if engine.compilations != self._counted and self._pipeline is not None:
            self._counted = engine.compilations
            _count_compilations(self._pipeline)
        return result

    def original(self) -> None:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledMethod, self._settings


class _Refresh:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline

    def __call__(self) -> None:
        for method in _methods(self._pipeline):
            method._engine.refresh()


class _WarmUp:
    """A pipeline's `CompiledModule.warm_up`. An example may also be a prompt."""

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline

    def __call__(self, *examples: Any) -> Any:
        engines = [method._engine for method in _methods(self._pipeline)]
        calls = [(example,) if isinstance(example, str) else example for example in examples]
        _warm_up(self._pipeline, engines, calls)
        _count_compilations(self._pipeline)
        return self._pipeline


def _warm_up(compiled: Any, engines: list[Engine], examples: Iterable[Any]) -> None:
    calls = [as_call(example) for example in examples]
    with ExitStack() as stack, torch.no_grad():
        for engine in engines:
            stack.enter_context(engine.warming_up())
        for call in calls:
            call(compiled)


def _count_compilations(pipeline: Any) -> None:
    pipeline.compilations = sum(method._engine.compilations for method in _methods(pipeline))


def compile_pipeline(pipeline: Any, options: Options) -> Any:
    """Replace methods, not modules: pipelines check their components' classes."""
    models = _models(pipeline)
    if not models:
        raise PrunusError(
            f"This {type(pipeline).__name__} has no denoiser, VAE, text encoder or ControlNet. "
            "Pass the module that you want to prunus.compile."
        )
    for model in models:
        require_eval(model)
    for model in models:
        coder = [name for name in ("encode", "decode") if hasattr(type(model), name)]
        for name in coder or ["forward"]:
            # A method that something else has replaced, for offloading say, has to stay.
            if isinstance(vars(model).get(name), CompiledMethod | None):
                vars(model)[name] = CompiledMethod(model, name, options, pipeline)
            else:
                warnings.warn(
                    f"prunus leaves {type(model).__name__}.{name} as it is, because a hook has "
                    "replaced it.",
                    stacklevel=3,
                )
    pipeline.compilations = 0
    pipeline.refresh = _Refresh(pipeline)
    pipeline.warm_up = _WarmUp(pipeline)
    return pipeline


def _models(pipeline: Any) -> list[nn.Module]:
    found: list[nn.Module] = []
    for name, part in pipeline.components.items():
        if isinstance(part, nn.Module) and any(kind in name for kind in _PIPELINE_PARTS):
            found += getattr(part, "nets", [part])  # several ControlNets come in one module
    return found


def _methods(pipeline: Any) -> list[CompiledMethod]:
    values = (value for model in _models(pipeline) for value in vars(model).values())
    return [value for value in values if isinstance(value, CompiledMethod)]
