"""Rows of tables. The datasets library reads Parquet and the Hub.

CSV and JSON go through Python's own readers, since those of datasets find no header under a title
and do not say which line is bad.
"""

from __future__ import annotations

import csv
import glob
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from prunus.base.errors import PrunusError
from prunus.base.extras import require
from prunus.libraries.base import explaining

MAX_CHARACTERS = 64 * 2**20
MAX_JSON_CHARACTERS = 2**30
MAX_ROWS = 100_000
HEADER_LINES = 30
SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # in a single column, a comma is part of the text
VALUE = re.compile(r"[^\s\ufeff]")
TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
HUB_ID = re.compile(r"(?P<id>[\w.-]+(?:/[\w.-]+)?)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: list[dict[str, Any]]
    lines: Sequence[int] = ()
    """Where each row starts, if the file has lines."""

    @staticmethod
    def of(name: str, rows: list[dict[str, Any]], lines: Sequence[int] = ()) -> Table:
        return Table(name, list(dict.fromkeys(key for row in rows for key in row)), rows, lines)

    def place(self, index: int) -> str:
        return f"line {self.lines[index]}" if self.lines else f"row {index + 1}"

    def column(self, wanted: str | None, usual: Sequence[str], option: str) -> str | None:
        """The column that was asked for, which must exist, else the first of the usual ones."""
        for name in [wanted] if wanted else usual:
            matches = [column for column in self.columns if plain(column) == plain(name)]
            if name in self.columns or len(matches) == 1:
                return name if name in self.columns else matches[0]
        if wanted:
            raise self.no_column(f"has no column {wanted!r}", option)
        return None

    def no_column(self, problem: str, option: str) -> PrunusError:
        found = ", ".join(repr(column[:60]) for column in self.columns[:50])
        return PrunusError(
            f"{self.name} {problem}. Name one of its columns with {option}: {found}."
        )


def plain(name: str) -> str:
    """A column's name, less the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_text(path: Path, most: int | None = None) -> str:
    """The file's whole lines, up to ``most`` characters."""
    most = most or MAX_CHARACTERS
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most)
    except UnicodeDecodeError as error:
        raise PrunusError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise PrunusError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise PrunusError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    if len(text) < most:
        return text
    warnings.warn(f"Only the first {most:,} characters of {path} were read.", stacklevel=2)
    return text.rpartition("\n")[0] or text


def read_delimited(path: Path, expected: Sequence[str], limit: int = 0) -> Table:
    """A CSV or TSV file. ``expected`` names columns by which to know the header."""
    text = read_text(path)
    csv.field_size_limit(MAX_CHARACTERS)
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    separator, start = _find_header(text, default, {plain(name) for name in expected})
    body = "".join(islice(io.StringIO(text), start, None))
    found = _records(path, body, separator, max(limit, MAX_ROWS))
    records = [(line + start, cells) for line, cells in found]
    if not records:
        return Table(str(path), [], [])
    header = [cell.strip() for cell in records[0][1]]
    if twice := [name for name, n in Counter(header).items() if name and n > 1]:
        raise PrunusError(f"{path} has more than one column named {twice[0]!r}. Rename one.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise PrunusError(
                f"Line {line} of {path} has {len(cells)} fields and its header has {len(header)}. "
                f"Put quotes around text that contains {separator!r}."
            )
    rows = [dict(zip(header, cells, strict=False)) for _, cells in records[1:] if cells != ["```"]]
    # A header comes again where exports were joined.
    rows = [row for row in rows if any(key != cell.strip() for key, cell in row.items())]
    if len(header) > 1 and len(rows) > 1 and _is_total(rows[-1]):
        warnings.warn(f"Skipped the last row of {path}, which is a total.", stacklevel=2)
        rows.pop()
    return Table(str(path), [name for name in header if name], rows)


def _is_total(row: dict[str, str]) -> bool:
    """A spreadsheet's last row: that word, and beside it only numbers."""
    words = [cell.strip() for cell in row.values() if any(map(str.isalpha, cell))]
    return len(words) == 1 and bool(TOTAL.fullmatch(words[0]))


def _find_header(text: str, default: str, expected: set[str]) -> tuple[str, int]:
    """The separator, and the number of lines (titles, notes) above the header."""
    lines = list(islice(io.StringIO(text), HEADER_LINES))
    candidates = []
    for separator in dict.fromkeys(default + SEPARATORS):
        for index, line in enumerate(lines):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [plain(cell) for cell in cells if cell.strip()]
            named = not expected.isdisjoint(names)
            # A known name decides. Failing that, take the first line that has several cells.
            rank = not named, len(names) < 2 - named, not names, index, len(cells) < 2
            candidates.append((rank, separator if len(cells) > 1 else NO_SEPARATOR))
    if not candidates:
        return default, 0
    rank, separator = min(candidates, key=lambda pair: pair[0])
    return separator, rank[3]


def _records(path: Path, text: str, separator: str, limit: int) -> list[tuple[int, list[str]]]:
    """The rows that hold something, each with its line."""

    def read(**options: Any) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, **options)
        rows = ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
        return list(islice(rows, limit + 1))

    try:
        return read(strict=True, skipinitialspace=True)
    except csv.Error as error:
        if separator in ("\t", NO_SEPARATOR):  # in most TSV files a quote is just a character
            return read(quoting=csv.QUOTE_NONE)
        # A blank line at the end is a row of its own, unless an open quote swallows it.
        *_, last = csv.reader(
            io.StringIO(f"{text}\n\n"), delimiter=separator, skipinitialspace=True
        )
        if not last or len(text) > MAX_CHARACTERS // 2:  # a long file may have been cut short
            return read(skipinitialspace=True)
        raise PrunusError(f"{path} opens a quote that it never closes. Close it.") from error


def read_json_rows(path: Path, limit: int) -> Table:
    """JSON Lines, or one JSON array. A row is an object, or a string for a column ``text``."""
    text = read_text(path, MAX_JSON_CHARACTERS if path.suffix.lower() == ".json" else None)
    values = list(islice(_json_values(path, text), limit))
    if len(values) == 1 and isinstance(values[0][1], list):
        items, lines = values[0][1][:limit], []
    else:
        items, lines = [value for _, value in values], [line for line, _ in values]
    rows = [{"text": item} if isinstance(item, str) else item for item in items]
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            place = Table("", [], rows, lines).place(index)
            raise PrunusError(f"In {path}, {place} is no JSON object. Correct or remove it.")
    return Table.of(str(path), rows, lines)


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it starts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise PrunusError(
                f"{path} is not valid JSON in the value that starts on line {line} ({error}). "
                "Correct or remove it."
            ) from error
        yield line, value


def read_parquet(paths: Sequence[Path], limit: int) -> Table:
    if not any(path.stat().st_size for path in paths):
        return Table(str(paths[0]), [], [])
    # Unlike load_dataset, this reader sends no usage count when the files are local.
    read = require("datasets").IterableDataset.from_parquet
    with explaining(f"Could not read {paths[0]} as Parquet"):
        rows = read([glob.escape(str(path.resolve())) for path in paths], split="train")
        return _first_rows(str(paths[0]), rows, limit)


def read_hub(name: str, limit: int) -> Table:
    datasets, match = require("datasets"), HUB_ID.fullmatch(name)
    assert match
    with explaining(f"Could not read {name} as a file, a folder or a data set on the Hub"):
        splits = datasets.load_dataset(streaming=True, path=match["id"], name=match["config"])
        split = match["split"] or ("train" if "train" in splits else next(iter(splits)))
        if split not in splits:
            raise PrunusError(f"{name} has no such split. It has: {', '.join(splits)}.")
        return _first_rows(name, splits[split], limit)


def _first_rows(name: str, stream: Any, limit: int) -> Table:
    datasets = require("datasets")
    for column, feature in (stream.features or {}).items():
        if isinstance(feature, datasets.Image | datasets.Audio):
            stream = stream.cast_column(column, type(feature)(decode=False))
    return Table.of(name, list(islice(stream, limit)))
