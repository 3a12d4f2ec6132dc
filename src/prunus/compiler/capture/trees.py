"""Takes arguments and results apart into tensors, numbers and an outline, and builds them again.

An outline is a nest of tuples, each of which starts with one of the tags below. Objects are taken
apart like dicts, so a key-value cache is an argument like any other.
"""

from __future__ import annotations

import copy
import math
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunus.base.nested import MAX_NESTING, tensors_in
from prunus.compiler.capture.floats import FloatInput
from prunus.compiler.capture.structure import SCALARS
from prunus.compiler.errors import Uncapturable

Outline = tuple[Any, ...]

TENSOR, NUMBER, VALUE, TUPLE, LIST, DICT, OBJECT, OPAQUE, AGAIN, COPY = range(10)

_CONSTANTS = (*SCALARS, type)
_COMMON_CONSTANTS = frozenset((bool, str, type(None), torch.device, torch.dtype))
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool, FloatInput


class Leaves:
    """What an outline refers to by position. Containers count in the order they are met."""

    def __init__(
        self, tensors: Iterable[Tensor], numbers: Iterable[Any], containers: Iterable[Any] = ()
    ) -> None:
        self.tensors = list(tensors)
        self.numbers = list(numbers)
        self.containers = list(containers)

    def build(self, outline: Outline) -> Any:
        tag = outline[0]
        if tag == TENSOR:
            return self.tensors[outline[1]]
        if tag == VALUE:
            return outline[2]
        if tag == NUMBER:
            return self.numbers[outline[1]]
        if tag == AGAIN:
            return self.containers[outline[1]]
        if tag == TUPLE:
            return sequence_of(outline[1], [self.build(item) for item in outline[2]])
        if tag == COPY:
            return outline[1].copy_with([self.build(item) for item in outline[2]])
        return self._build_container(*outline)

    def apply(self, edits: Sequence[Outline]) -> None:
        """Change the caller's containers as the model did. See `ResultSplitter.edits`."""
        for place, removed, assigned in edits:
            container = self.containers[place]
            if isinstance(container, list):
                container[:] = [self.build(item) for _, item in assigned]
                continue
            for key in removed:
                _dict_base(container).__delitem__(container, key)
            self._assign(container, assigned)

    def _build_container(self, tag: int, kind: Any, items: Any = (), fields: Any = None) -> Any:
        result: Any = Unreadable(kind) if tag == OPAQUE else _blank(tag, kind)
        self.containers.append(result)
        if tag == LIST:
            list.extend(result, [self.build(item) for item in items])
        elif tag == DICT:
            self._assign(result, items)
        if kind is defaultdict:
            result.default_factory = fields
        elif fields is not None:
            self.containers.append(vars(result))
            self._assign(vars(result), fields)
        return result

    def _assign(self, mapping: dict[Any, Any], items: Iterable[tuple[Any, Outline]]) -> None:
        assign = _dict_base(mapping).__setitem__
        for key, item in items:
            assign(mapping, key, self.build(item))


class _TensorExtractor(Leaves):
    def __init__(self, tensors: Iterable[Tensor] = (), containers: Iterable[Any] = ()) -> None:
        super().__init__(tensors, (), containers)
        self._known: dict[int, Outline] = {}
        for tag, values in (TENSOR, self.tensors), (AGAIN, self.containers):
            self._known |= {id(value): (tag, place) for place, value in enumerate(values)}

    def split(self, value: Any, depth: int = 0, in_object: bool = False) -> Outline:
        kind = type(value)
        if kind in _COMMON_CONSTANTS:
            return VALUE, kind, value
        if id(value) in self._known:
            return self._known[id(value)]
        if issubclass(kind, Tensor):
            outline = self._known[id(value)] = TENSOR, len(self.tensors)
            self._add_tensor(value, in_object)
            return outline
        if self._is_number(value, in_object):
            self.numbers.append(value)
            return NUMBER, len(self.numbers) - 1, kind is float
        if issubclass(kind, _CONSTANTS):
            return VALUE, kind, value
        if depth > MAX_NESTING:
            raise Uncapturable(f"its arguments or results are nested over {MAX_NESTING} deep")
        if issubclass(kind, tuple):
            return TUPLE, kind, tuple([self.split(item, depth + 1, in_object) for item in value])
        if self._is_opaque(value, in_object):
            return self._split_opaque(value)
        return self._split_container(value, depth + 1, in_object)

    def _split_container(self, value: Any, depth: int, in_object: bool) -> Outline:
        kind = type(value)
        self._add_container(value)
        tag = OBJECT
        items: Outline = ()
        if isinstance(value, list):
            tag = LIST
            items = tuple([self.split(item, depth, in_object) for item in value])
        elif isinstance(value, dict):
            tag = DICT
            items = self._split_items(value, depth, in_object)
        if kind is defaultdict:
            return tag, kind, items, value.default_factory
        if not hasattr(value, "__dict__"):
            return tag, kind, items
        self._add_container(vars(value))
        return tag, kind, items, self._split_items(vars(value), depth, in_object or tag == OBJECT)

    def _split_items(self, mapping: dict[Any, Any], depth: int, in_object: bool) -> Outline:
        return tuple([(key, self.split(item, depth, in_object)) for key, item in mapping.items()])

    def _add_container(self, value: Any) -> None:
        self._known[id(value)] = AGAIN, len(self.containers)
        self.containers.append(value)

    def _add_tensor(self, tensor: Tensor, in_object: bool) -> None:
        self.tensors.append(tensor)

    def _is_opaque(self, value: Any, in_object: bool) -> bool:
        return _is_opaque(value)

    def _is_number(self, value: Any, in_object: bool) -> bool:
        raise NotImplementedError

    def _split_opaque(self, value: Any) -> Outline:
        raise NotImplementedError


class Arguments(_TensorExtractor):
    """The arguments of one call. Calls with equal ``outline`` and ``kinds`` differ in sizes only.

    ``numbers`` are the floats, and the ints inside objects, such as the length of a cache.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.kinds: list[tuple[torch.dtype, torch.device, int, bool]] = []
        """Each tensor's dtype, device and rank, and whether an object holds it."""
        self.sizes: list[int] = []
        self.has_objects = False
        self.outline = self.split((args, kwargs))

    def _add_tensor(self, tensor: Tensor, in_object: bool) -> None:
        is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested:
            raise Uncapturable("an argument is a sparse or nested tensor, or a tensor subclass")
        shape = tensor.shape
        self.tensors.append(tensor)
        self.sizes += shape
        self.kinds.append((tensor.dtype, tensor.device, len(shape), in_object))

    def _is_number(self, value: Any, in_object: bool) -> bool:
        if type(value) is float:
            return math.isfinite(value)
        return in_object and type(value) is int

    def _is_opaque(self, value: Any, in_object: bool) -> bool:
        if type(value) is list:
            # A tokenizer's result has such an item for each sentence, which no model reads.
            return in_object and bool(value) and all(map(_is_opaque, value))
        if _is_opaque(value):
            return True
        self.has_objects |= not isinstance(value, dict | list)
        return False

    def _split_opaque(self, value: Any) -> Outline:
        if callable(value):
            raise Uncapturable(f"an argument is a {type(value).__name__}, which can be called")
        self._add_container(value)
        return OPAQUE, type(value)


class ResultSplitter(_TensorExtractor):
    """Describes what a traced call returns, and what it does to the containers that it was given.

    Its ``tensors`` are the arguments' and then the new ones. Its ``numbers`` are symbolic.
    """

    def __init__(self, arguments: Leaves) -> None:
        super().__init__(arguments.tensors, arguments.containers)
        self._before = [_contents(container) for container in arguments.containers]

    def edits(self) -> list[Outline]:
        """For each changed container: its position, the keys removed and the items assigned."""
        edits = []
        for place, before in enumerate(self._before):
            container = self.containers[place]
            after = _contents(container)
            if _same_contents(before, after):
                continue
            removed = tuple(key for key in before if key not in after)
            if not isinstance(container, list):
                kept = {key for key, item in before.items() if after.get(key) is item}
                after = {key: item for key, item in after.items() if key not in kept}
            edits.append((place, removed, self._split_items(after, 1, False)))
        return edits

    def _is_number(self, value: Any, in_object: bool) -> bool:
        return type(value) in _SYMBOLS

    def _split_opaque(self, value: Any) -> Outline:
        def refuse_symbols(item: Any) -> bool:
            if type(item) in _SYMBOLS:
                raise Uncapturable("it returns a Python number that depends on its inputs")
            return False

        tensors = distinct_tensors(value, refuse_symbols)
        return COPY, Prototype(value, tensors), tuple(map(self.split, tensors))


class Prototype:
    """A result of a class that cannot be taken apart. It is copied whole, with other tensors."""

    def __init__(self, value: Any, tensors: Sequence[Tensor]) -> None:
        self._value = value
        self._tensors = tensors

    def copy_with(self, tensors: Sequence[Tensor]) -> Any:
        replacements = dict(zip(map(id, self._tensors), tensors, strict=True))
        return copy.deepcopy(self._value, replacements)


class Unreadable:
    """Stands for an argument that a graph cannot hold. Many models take a generator unused."""

    _kind: type

    def __init__(self, kind: type) -> None:
        vars(self)["_kind"] = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _refuse(self, *_: Any) -> Any:
        name = self._kind.__name__
        raise Uncapturable(f"it reads an argument that is a {name}, which a graph cannot hold")

    __getattr__ = __bool__ = __eq__ = __iter__ = __getitem__ = __len__ = __repr__ = _refuse
    __setattr__ = __delattr__ = _refuse


def sequence_of(kind: Any, items: list[Any]) -> Any:
    if not issubclass(kind, tuple):
        raise TypeError(f"{kind.__name__} is no tuple")
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def distinct_tensors(value: Any, skip: Any = lambda _: False) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(value, skip)}.values())


def _is_opaque(value: Any) -> bool:
    """Whether the value has state other than items and a ``__dict__``."""
    if isinstance(value, (*_CONSTANTS, Tensor, tuple, list)) or type(value) is defaultdict:
        return False
    if isinstance(value, dict):
        return isinstance(value, defaultdict)
    kind: Any = type(value)
    is_python_class = kind.__new__ is object.__new__ and kind.__basicsize__ <= _PLAIN_SIZE
    return callable(value) or not is_python_class or not hasattr(value, "__dict__")


_PLAIN_SIZE = Prototype.__basicsize__  # slots and C fields make an instance larger


def _dict_base(mapping: dict[Any, Any]) -> Any:
    """Subclasses may do more on assignment, but an outline already has the outcome."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _blank(tag: int, kind: Any) -> Any:
    """An empty instance. No code of the class runs, as its name may come from a file."""
    if tag == OBJECT:
        return object.__new__(kind)
    if tag == LIST:
        return list.__new__(kind)
    return dict.__new__(kind)


def _contents(container: Any) -> dict[Any, Any]:
    if issubclass(type(container), list):
        return dict(enumerate(container))
    return dict(container.items()) if issubclass(type(container), dict) else {}


def _same_contents(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return list(before) == list(after) and all(map(operator.is_, before.values(), after.values()))
