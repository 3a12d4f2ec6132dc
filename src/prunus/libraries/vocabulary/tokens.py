"""Which tokens of a tokenizer must stay, and the tokenizer that has only those.

Everything here works on the JSON form of the tokenizers library.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prunus.base.errors import PrunusError
from prunus.libraries.files import read_json

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
CHUNK = 1000  # texts that are tokenized at once
# What a tokenizer would build its old vocabulary from again.
OLD_FILES = ("*.txt", "*.model", "*.spm", "vocab.json", "added_tokens.json")


def trim_tokenizer(
    tokenizer: Any, texts: Sequence[str], required: Collection[int]
) -> tuple[Any, list[int]]:
    """A tokenizer that splits the texts as this one does, and the old id of each of its tokens."""
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise PrunusError(
            f"{type(tokenizer).__name__} is not built on the tokenizers library, so its "
            "vocabulary cannot be trimmed. Pass what AutoTokenizer loads from a tokenizer.json."
        )
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    ids = _ids(spec["model"])
    encoded = list(_encode(tokenizer, texts))
    used = {token for each in encoded for token in each}.union(required)
    used |= {token["id"] for token in spec["added_tokens"]} | set(tokenizer.all_special_ids)
    used |= set(_unknown(spec["model"], ids)) | set(tokenizer("").input_ids)
    for is_last in False, True:
        keep = sorted(_with_building_blocks(spec["model"], ids, used))
        trimmed = _rebuilt(tokenizer, keep)
        pairs = zip(texts, encoded, _encode(trimmed, texts), strict=True)
        changed = [text for text, old, new in pairs if [keep[token] for token in new] != old]
        if not changed:
            break
        if is_last:
            raise PrunusError(
                f"With fewer tokens, this tokenizer would split {changed[0][:80]!r} in another "
                "way. Nothing was changed."
            )
        # A word that ended as unknown may now find a way that a longer piece had barred.
        used |= _pieces_in(tokenizer, spec["model"], ids, changed)
    return trimmed, keep


def _encode(tokenizer: Any, texts: Sequence[str]) -> Iterator[list[int]]:
    for start in range(0, len(texts), CHUNK):
        yield from tokenizer(list(texts[start : start + CHUNK]), verbose=False).input_ids


def _ids(model: dict[str, Any]) -> dict[str, int]:
    if model["type"] == "Unigram":
        return {piece: index for index, (piece, _) in enumerate(model["vocab"])}
    return dict(model["vocab"])


def _unknown(model: dict[str, Any], ids: Mapping[str, int]) -> list[int]:
    found = ids.get(model.get("unk_token") or "", model.get("unk_id"))
    return [] if found is None else [found]


def _bare(model: dict[str, Any], token: str) -> str:
    """Without the marks for a word's middle or end."""
    token = token.removeprefix(model.get("continuing_subword_prefix") or "") or token
    return token.removesuffix(model.get("end_of_word_suffix") or "") or token


def _merges(model: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Of each merge, the two tokens and the one that they make."""
    prefix = model.get("continuing_subword_prefix") or ""
    for merge in model.get("merges", ()):
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield left, right, left + right.removeprefix(prefix)


def _with_building_blocks(
    model: dict[str, Any], ids: Mapping[str, int], used: set[int]
) -> set[int]:
    """Characters and bytes spell any other text. In BPE, a token also needs its halves."""
    keep = set(used)
    if model["type"] != "WordLevel":
        keep |= {n for token, n in ids.items() if len(_bare(model, token)) == 1}
        keep |= {n for token, n in ids.items() if BYTE.fullmatch(token)}
    halves: dict[int, list[int]] = defaultdict(list)
    for left, right, whole in _merges(model):
        halves[ids[whole]] += [ids[left], ids[right]]
    pending = list(keep)
    while pending:
        new = set(halves[pending.pop()]) - keep
        keep |= new
        pending += new
    return keep


def _pieces_in(
    tokenizer: Any, model: dict[str, Any], ids: Mapping[str, int], texts: list[str]
) -> set[int]:
    text, normalizer = " ".join(texts), tokenizer.backend_tokenizer.normalizer
    text = normalizer.normalize_str(text) if normalizer else text
    return {n for token, n in ids.items() if _bare(model, token) in text}


def _rebuilt(tokenizer: Any, keep: list[int]) -> Any:
    """By way of a folder, so that what is checked is what stock loading gives."""
    new = {old: index for index, old in enumerate(keep)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save_pretrained(folder)
        for file in [file for pattern in OLD_FILES for file in folder.glob(pattern)]:
            file.unlink()
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        _renumber(spec, new)
        settings = read_json(folder / "tokenizer_config.json")
        if added := settings.get("added_tokens_decoder"):
            settings["added_tokens_decoder"] = {new[int(n)]: token for n, token in added.items()}
        for filename, content in (("tokenizer.json", spec), ("tokenizer_config.json", settings)):
            (folder / filename).write_text(json.dumps(content), encoding="utf-8")
        trimmed = type(tokenizer).from_pretrained(folder)
    trimmed.name_or_path = ""
    return trimmed


def _renumber(spec: dict[str, Any], new: Mapping[int, int]) -> None:
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for old, entry in enumerate(model["vocab"]) if old in new]
        model["unk_id"] = new.get(model["unk_id"])
    else:
        model["vocab"] = {token: new[old] for token, old in model["vocab"].items() if old in new}
    if "merges" in model:
        model["merges"] = [[a, b] for a, b, whole in _merges(model) if whole in model["vocab"]]
    for token in spec["added_tokens"]:
        token["id"] = new[token["id"]]
    spec["padding"] = spec["truncation"] = None  # left over from the last call
    pending = [spec["post_processor"] or {}]
    while pending:
        processor = pending.pop()
        pending += processor.get("processors", [])
        for token in processor.get("special_tokens", {}).values():
            token["ids"] = [new[old] for old in token["ids"]]
        for key in processor.keys() & {"sep", "cls"}:
            processor[key][1] = new[processor[key][1]]
