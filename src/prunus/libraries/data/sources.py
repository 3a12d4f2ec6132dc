"""Find the texts, images or audio clips that --data names, with their labels if it has any."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from prunus.base.errors import PrunusError
from prunus.libraries.data import tables
from prunus.libraries.data.tables import Table

Medium = Literal["text", "image", "audio"]

SUFFIXES = {
    "text": (".txt", ".md", ".rst", ".text"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
FILE_COLUMNS = ("file", "file_name", "filename", "path")
COLUMNS = {
    "text": ("text", "sentence", "content", "document", "review", "messages", "conversations"),
    "image": ("image", "img", *FILE_COLUMNS),
    "audio": ("audio", *FILE_COLUMNS),
}
PAIR_COLUMNS = (
    "query,passage",
    "query,document",
    "sentence1,sentence2",
    "premise,hypothesis",
    "question,answer",
    "anchor,positive",
)
LABEL_COLUMNS = ("label", "labels", "class_index", "class", "target")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
DELIMITED = (".csv", ".tsv")
TABLES = (*DELIMITED, ".jsonl", ".ndjson", ".json", ".parquet")
INDEX_FILES = ("labels.csv", "metadata.csv", "metadata.jsonl")
MEDIA_ROWS = 2_000
TEXT_ROWS = 20_000


@dataclass(frozen=True)
class DataSource:
    """Where the data is, and how much of it to take."""

    path: str | None = None
    column: str | None = None
    samples: int | None = None
    length: int = 256
    batch_size: int = 8


@dataclass
class Samples:
    name: str
    items: list[Any]
    """Texts, pairs of texts, conversations, images, or the paths or bytes of media files."""
    labels: list[Any] | None = None
    running_text: bool = False
    """The items are the lines of whole files."""
    folder_labels: bool = False
    rows: Table | None = None
    """The row of each item, if they come from a table."""

    def label(self, column: str | None) -> None:
        """Take the labels from this column, or from the usual one."""
        if self.rows and (found := self.rows.column(column, LABEL_COLUMNS, "--label-column")):
            self.labels = [row.get(found) for row in self.rows.rows]
        elif column:
            raise _no_columns(self.name)


def read_samples(medium: Medium, options: DataSource) -> Samples:
    name = options.path or ""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        samples = _from_folder(path, medium, options)
    elif path.suffix.lower() in TABLES and path.exists():
        samples = _from_table(_read_table(path, medium, options), path.parent, medium, options)
    elif name and path.exists():
        samples = _from_files(name, [path], medium, options)
    elif _is_hub_id(name):
        table = tables.read_hub(name, _row_limit(medium, options))
        samples = _from_table(table, Path(), medium, options)
    else:
        raise PrunusError(f"There is no file or folder {name!r}. Check --data.")
    if not any(map(_filled, samples.items)):
        raise PrunusError(f"{name} is empty: it holds no {medium}. Check --data.")
    return samples


def _is_hub_id(name: str) -> bool:
    """A mistyped path must not become a request to the Hub."""
    files = (*TABLES, *(suffix for suffixes in SUFFIXES.values() for suffix in suffixes))
    local = name.lower().endswith(files) or ("/" in name and Path(name).parent.is_dir())
    return bool(tables.HUB_ID.fullmatch(name)) and not local


def _row_limit(medium: Medium, options: DataSource) -> int:
    return max(TEXT_ROWS if medium == "text" else MEDIA_ROWS, options.samples or 0)


def _read_table(path: Path, medium: Medium, options: DataSource) -> Table:
    if path.suffix.lower() in DELIMITED:
        asked = [options.column, *options.column.split(",")] if options.column else []
        pairs = ",".join(PAIR_COLUMNS).split(",") if medium == "text" else []
        expected = asked or [*COLUMNS[medium], *pairs]
        return tables.read_delimited(path, expected, _row_limit(medium, options))
    if path.suffix.lower() == ".parquet":
        return tables.read_parquet([path], _row_limit(medium, options))
    return tables.read_json_rows(path, _row_limit(medium, options))


def _from_table(table: Table, folder: Path, medium: Medium, options: DataSource) -> Samples:
    if not table.rows:
        return Samples(table.name, [])
    columns = _columns(table, medium, options.column)
    names = " or ".join(map(repr, columns))
    rows, items = [], []
    for index, row in enumerate(table.rows):
        if not all(_filled(row.get(column)) for column in columns):
            continue
        values = [row[column] for column in columns]
        rows.append(row)
        items.append(as_item(values if len(values) > 1 else values[0], folder, medium))
        if items[-1] is None:
            problem = f"has something other than {medium} in {names}, in {table.place(index)}"
            raise table.no_column(problem, "--column")
    blank = Counter({f"with nothing in {names}": len(table.rows) - len(rows)})
    _report_skipped(len(table.rows), f"rows of {table.name}", blank)
    return Samples(table.name, items, rows=replace(table, rows=rows))


def _columns(table: Table, medium: Medium, wanted: str | None) -> list[str]:
    """One, or two for pairs of texts."""
    if wanted and medium == "text" and wanted.count(",") == 1 and wanted not in table.columns:
        return [str(table.column(name.strip(), (), "--column")) for name in wanted.split(",")]
    if column := table.column(wanted, COLUMNS[medium], "--column"):
        return [column]
    for pair in PAIR_COLUMNS if medium == "text" else ():
        first, second = (table.column(None, [name], "--column") for name in pair.split(","))
        if first and second:
            return [first, second]
    raise table.no_column(f"does not say which column holds the {medium}", "--column")


def _report_skipped(total: int, what: str, reasons: Counter[str]) -> None:
    if reasons.total():
        why = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common(8))
        warnings.warn(f"Skipped {reasons.total()} of {total} {what}: {why}.", stacklevel=2)


def _filled(value: Any) -> bool:
    return (value.strip() if isinstance(value, str) else value) not in (None, "", [])


def is_pair(value: Any) -> bool:
    is_two = isinstance(value, list | tuple) and len(value) == 2
    return is_two and all(isinstance(text, str) for text in value)


def as_item(value: Any, folder: Path, medium: Medium) -> Any:
    """None if the value is not of this medium."""
    if medium == "text" and is_pair(value):
        return tuple(text.strip() for text in value)
    if medium == "text" and isinstance(value, list):
        turns = [_as_turn(turn) for turn in value]
        return turns if all(turns) else None
    if medium == "text":
        return value.strip() if isinstance(value, str) else None
    if isinstance(value, dict):  # how the datasets library stores a file
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        return folder / value.strip().replace("\\", "/")
    return value if isinstance(value, bytes) else None


def _as_turn(turn: Any) -> dict[str, Any] | None:
    """Templates write out a role as it is spelt, or drop its turn, and raise no error."""
    if isinstance(turn, dict) and {"from", "value"} <= set(turn):
        turn = {"role": turn["from"], "content": turn["value"]}
    if not isinstance(turn, dict) or "content" not in turn or not isinstance(turn.get("role"), str):
        return None
    role = unicodedata.normalize("NFKC", turn["role"]).strip(" .:").lower()
    content = "" if turn["content"] is None else turn["content"]  # or it may be written "None"
    return turn | {"role": SHAREGPT_ROLES.get(role, role), "content": content} if role else None


def _from_folder(folder: Path, medium: Medium, options: DataSource) -> Samples:
    files = sorted(_visible_files(folder))
    for file in files:
        if medium != "text" and file.parent == folder and file.name.lower() in INDEX_FILES:
            return _from_table(_read_table(file, medium, options), folder, medium, options)
    wanted = [file for file in files if file.suffix.lower() in SUFFIXES[medium]]
    shards = [file for file in files if file.suffix.lower() == ".parquet"]
    if shards and not any(file.stem.lower() != "readme" for file in wanted):
        table = tables.read_parquet(shards, _row_limit(medium, options))
        return _from_table(table, folder, medium, options)
    if not wanted:
        raise PrunusError(
            f"The model takes {medium}, and {folder} holds no such files "
            f"({', '.join(SUFFIXES[medium])}). Check --data, and name a table by its file."
        )
    others = (file.suffix.lower() for file in files if file.suffix.lower() not in SUFFIXES[medium])
    reasons = Counter(f"ending in {end}" if end else "with no ending" for end in others)
    _report_skipped(len(files), f"files in {folder}, as they are not read as {medium}", reasons)
    samples = _from_files(str(folder), wanted, medium, options)
    if medium != "text" and all(file.parent != folder for file in wanted):
        samples.labels = [file.relative_to(folder).parts[0] for file in wanted]
        samples.folder_labels = True
    return samples


def _visible_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise PrunusError(f"Cannot read {error.filename}: {error.strerror}.") from error

    found: list[Path] = []
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        above = Path(root).parents[: len(Path(root).parts) - len(folder.parts)]
        if any(parent.samefile(root) for parent in above):  # a link that leads in a circle
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(root, name) for name in files if not name.startswith(".")]
    return found


def _from_files(name: str, files: Sequence[Path], medium: Medium, options: DataSource) -> Samples:
    if options.column:
        raise _no_columns(name)
    other = [kind for kind in SUFFIXES if files[0].suffix.lower() in SUFFIXES[kind]]
    if other and other != [medium]:
        raise PrunusError(f"The model takes {medium}, and {name} is {other[0]}. Check --data.")
    if medium != "text":
        return Samples(name, list(files))
    lines: list[str] = []
    size = 0
    for done, file in enumerate(files, 1):
        text = tables.read_text(file)
        lines += text.split("\n")
        size += len(text)
        if size >= tables.MAX_CHARACTERS:
            late = Counter({f"past {tables.MAX_CHARACTERS:,} characters": len(files) - done})
            _report_skipped(len(files), f"files in {name}", late)
            break
    return Samples(name, lines, running_text=True)


def _no_columns(name: str) -> PrunusError:
    return PrunusError(f"{name} has no columns. Those are read from: {', '.join(TABLES)}.")
