"""Runs a model's other methods, such as `generate` and `encode`, with its modules compiled.

The method's own Python runs as it is, on a stand-in for the model. A stand-in shares the module's
``__dict__``, so it reads and writes the same state. It differs in two ways: calling it goes through
the engine, and its children are stand-ins too. The model itself is never altered, so other threads
may train it or call it eagerly meanwhile.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import nn

from prunus.compiler.capture.structure import HOOKS, Transparent
from prunus.compiler.runtime.engine import Engine

# These walk, convert or save the model, and must meet the real modules.
_OF_THE_REAL_MODULE = [
    name
    for name, member in vars(nn.Module).items()
    if isinstance(member, types.FunctionType) and not name.startswith("_") and name != "forward"
]


def compiled_method(engine: Engine, method: types.MethodType) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        stand_in = _StandIns(engine).of(method.__self__)
        return _real(method.__func__(stand_in, *args, **kwargs))

    return call


class _StandIns:
    """One stand-in for each module that a method reaches."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._made: dict[int, Any] = {}

    def of(self, module: Any) -> Any:
        if not isinstance(module, nn.Module):
            return module
        if isinstance(module, Transparent | _StandIn | torch.jit.ScriptModule):
            return module
        if id(module) not in self._made:
            kind: Any = type(module)
            stand_in = object.__new__(_stand_in_class(kind))
            object.__setattr__(stand_in, "__dict__", vars(module))
            object.__setattr__(stand_in, "_prunus", (module, self))
            self._made[id(module)] = stand_in
        return self._made[id(module)]


class _StandIn:
    """Comes before the module's own class."""

    _prunus: tuple[Any, _StandIns]

    def __init_subclass__(cls) -> None:
        """Model libraries register their subclasses here, and this is none of theirs."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._prunus[0])

    @property
    def _modules(self) -> _Children:
        return _Children(*self._prunus)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, "__call__", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return self._prunus[1].of(super().__getattr__(name))  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._prunus[0], name, _without_stand_ins(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._prunus[0], name)

    def __eq__(self, other: object) -> bool:
        return bool(self._prunus[0] == _real(other))

    def __hash__(self) -> int:
        return hash(self._prunus[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._prunus[0], memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._prunus[0].__reduce_ex__(protocol)


class _Children(MutableMapping[str, Any]):
    """What containers index and iterate over."""

    def __init__(self, module: nn.Module, stand_ins: _StandIns) -> None:
        self._children = module._modules
        self._stand_ins = stand_ins

    def __getitem__(self, name: str) -> Any:
        return self._stand_ins.of(self._children[name])

    def __setitem__(self, name: str, child: Any) -> None:
        self._children[name] = _without_stand_ins(child)

    def __delitem__(self, name: str) -> None:
        del self._children[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)


@functools.lru_cache(maxsize=1024)
def _stand_in_class(kind: type[nn.Module]) -> Any:
    @functools.wraps(kind.forward)  # generate reads its signature
    def forward(self: _StandIn, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, "forward", args, kwargs)

    members: dict[str, Any] = {name: _delegated(name) for name in _OF_THE_REAL_MODULE}
    members |= {"forward": forward, "__module__": kind.__module__, "__slots__": ("_prunus",)}
    return types.new_class(kind.__name__, (_StandIn, kind), exec_body=lambda ns: ns.update(members))


def _delegated(name: str) -> property:
    def look_up(stand_in: _StandIn) -> Any:
        method = getattr(stand_in._prunus[0], name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return method(*map(_without_stand_ins, args), **kwargs)

        return call

    return property(look_up)


def _run(stand_in: _StandIn, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module, stand_ins = stand_in._prunus
    engine = stand_ins.engine
    eager = getattr(module, method)
    if engine.model.training or module.training:
        return eager(*args, **kwargs)
    has_hooks = any(vars(module)[name] for name in HOOKS)
    if not has_hooks and type(module).__call__ is nn.Module.__call__:
        method = "__call__"  # the same computation, so the same programs serve
    return engine(module, method, eager, args, kwargs)


def _real(value: Any) -> Any:
    return value._prunus[0] if isinstance(value, _StandIn) else value


def _without_stand_ins(value: Any) -> Any:
    """What a method stores in the model must hold the real modules, a new wrapper included."""
    if isinstance(value, types.MethodType) and isinstance(value.__self__, _StandIn):
        return types.MethodType(value.__func__, _real(value.__self__))
    if isinstance(value, nn.Module) and not isinstance(value, Transparent | _StandIn):
        for parent in value.modules():
            for name, child in parent._modules.items():
                if isinstance(child, _StandIn):
                    parent._modules[name] = _real(child)
    return _real(value)
