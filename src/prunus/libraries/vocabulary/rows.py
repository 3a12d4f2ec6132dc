"""Where a transformers model holds its vocabulary: in tables, biases, sizes and ids of tokens."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from prunus.base import attributes
from prunus.base.attributes import Attribute
from prunus.base.state import named_tensors, own_tensors
from prunus.surgery import Edit, SetAttribute, Slice

TOKEN_ID = re.compile(r"token_(ids?|index)$|^(pad|unk|bos|eos|mask)_index$|padding_idx$")
TOKEN_LISTS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")


def vocabulary_size(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def token_ids(model: nn.Module) -> dict[Attribute, int]:
    """The settings that name a token, in configs and on modules."""
    size, tables = vocabulary_size(model), _tables(model)
    found = {}
    for attribute, value in attributes.walk(model):
        is_id = TOKEN_ID.search(attribute.label) or attribute.label in TOKEN_LISTS
        owner = model.get_submodule(attribute.module)
        is_other_table = isinstance(owner, nn.Embedding) and owner not in tables
        if is_id and not is_other_table and type(value) is int and 0 <= value < size:
            found[attribute] = value
    return found


def vocabulary_edits(model: nn.Module, keep: list[int]) -> list[Edit]:
    size, new = vocabulary_size(model), {old: index for index, old in enumerate(keep)}
    dims = {id(tensor): dim for tensor, dim in _tensors(model, size)}
    edits: list[Edit] = [
        Slice(name, dims[id(tensor)], size, tuple(keep))
        for name, tensor in named_tensors(model).items()
        if id(tensor) in dims
    ]
    ids = token_ids(model).items()
    edits += [SetAttribute(attribute, old, new[old]) for attribute, old in ids if new[old] != old]
    tables = _tables(model)
    for attribute, value in attributes.walk(model):
        is_of_table = attribute.label in ("num_embeddings", "out_features")
        is_of_table &= model.get_submodule(attribute.module) in tables
        is_size = is_of_table or attribute.label.endswith("vocab_size")
        if is_size and attribute.label != "type_vocab_size" and value == size:
            edits.append(SetAttribute(attribute, size, len(keep)))
    return edits


def _tables(model: nn.Module) -> list[nn.Module]:
    """The embeddings and the output layers, also those of an encoder and a decoder."""
    size, found = vocabulary_size(model), []
    parts: list[Any] = [part for part in model.modules() if hasattr(part, "get_input_embeddings")]
    for part in parts:
        found += [part.get_input_embeddings(), part.get_output_embeddings()]
    return [table for table in found if len(getattr(table, "weight", ())) == size]


def _tensors(model: nn.Module, size: int) -> Iterator[tuple[Tensor, int]]:
    """Each with the dimension that counts tokens."""
    tables = _tables(model)
    for table in tables:
        yield from ((x, 0) for _, x in own_tensors(table) if x.shape[:1] == (size,))
    # A head may keep its bias beside its output layer.
    for module in model.modules():
        if any(child in tables for child in module.children()):
            for key, tensor in own_tensors(module):
                if key.endswith("bias") and tensor.numel() == size:
                    yield tensor, tensor.dim() - 1
