"""Reads one CSV, TSV, JSON Lines or Parquet file into named columns."""

import csv
import gzip
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, counted, import_extra
from offlinekit.base.types import Array
from offlinekit.formats.tables.cells import STRINGS, Column, from_values, is_number, parse_cells
from offlinekit.storage.inputs import decode_text, reading, regular_numbers
from offlinekit.storage.numpy.trees import leaves, stacked

_DELIMITERS = ",;\t| "
# Titles and notes may stand above the column names, on up to this many lines.
_MOST_LINES_ABOVE = 30
_BLOCK_ROWS = 4096
_MOST_PARQUET_BYTES = 16 << 30


@dataclass(frozen=True, eq=False)
class Table:
    # How messages refer to the file.
    name: str
    columns: dict[str, Column]
    rows: int
    # In a text file, the line on which each row is.
    lines: Sequence[int] | None = None

    def place(self, row: int) -> str:
        return f"row {row:,}" if self.lines is None else f"line {self.lines[row]}"


class Nested(NamedTuple):
    """JSON that is no table, such as a dict of arrays or a list of lists of steps."""

    tree: Any


def read_table(path: Path, name: str, is_known: Callable[[str], bool]) -> Table | Nested:
    """`is_known` says whether a text is the name of a column that we look for."""
    table: Table | Nested
    with reading(name):
        with open(path, "rb") as file:
            head = file.read(6)
        ending = Path(path.name.lower().removesuffix(".gz")).suffix
        if head.startswith(b"PAR1") or ending in (".parquet", ".pq"):
            table = _arrow_table(_read_parquet(path, name), name)
        elif head == b"ARROW1" or ending == ".feather":
            feather = import_extra("pyarrow.feather", "arrow", f"{name}: reading Feather")
            table = _arrow_table(feather.read_table(path, use_threads=False), name)
        elif ending in (".jsonl", ".ndjson", ".json"):
            table = _read_json(_text_of(path, name, head), name, is_document=ending == ".json")
        else:
            table = _read_delimited(_text_of(path, name, head), name, is_known)
    if isinstance(table, Table) and not table.rows:
        raise DataError(f"{name} has no rows of data. Record or export it again.")
    return table


def _text_of(path: Path, name: str, head: bytes) -> str:
    with gzip.open(path) if head.startswith(b"\x1f\x8b") else open(path, "rb") as file:
        is_too_large = file.seek(limits.MAX_LOADED_BYTES) and file.read(1)
        if is_too_large:
            raise DataError(
                f"{name} is over 1 GiB, the limit for a table in text. Save it as Parquet, or "
                "split it into files and name their folder."
            )
        file.seek(0)
        return decode_text(file.read())


def _lines_of(text: str) -> Iterator[str]:
    """Split lazily, and only at line feeds: `splitlines` also splits inside cells."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _records(text: str, delimiter: str, name: str | None = None) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, after the number of its first line.

    Given the file's `name`, it refuses a quote that is never closed, which would swallow rows.
    """
    lines, line = _lines_of(text), 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=bool(name))
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}: line {line} opens a quote that does not close at the end of its cell. "
            'Close it, and write a quote inside a cell as "".'
        ) from error


def _read_delimited(text: str, name: str, is_known: Callable[[str], bool]) -> Table:
    # One cell may hold a whole image, as a list.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter, first_line, header = _find_header(text, is_known)
    names = [cell.strip() for cell in (header[0].lstrip("# "), *header[1:])]
    if delimiter == " " and header[0] == "#":  # As `numpy.savetxt` starts its header.
        del names[0]
    numbered = [str(number) for number in range(len(names))]
    # A first row of numbers is data, unless it is the 0, 1, 2 that pandas calls unnamed columns.
    titles = [title for title in names if title]
    if all(map(is_number, titles)) and titles != numbered[: len(titles)]:
        names, header = numbered, []
    # A log that was appended to repeats its header.
    records = (r for r in _records(text, delimiter, name) if r[0] >= first_line and r[1] != header)

    width, lines = len(names), []
    blocks: list[Array] = [np.empty((0, width), STRINGS)]
    while block := list(islice(records, _BLOCK_ROWS)):
        for line, cells in block:
            if len(cells) != width:
                _fit(cells, names, f"{name}: line {line}", first_line)
        lines += [line for line, _ in block]
        blocks.append(np.array([cells for _, cells in block], STRINGS))

    # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
    decimal_comma = delimiter == ";" and re.search(r'(^|;)[ "]*-?\d+,\d', text, re.M) is not None
    columns: dict[str, Column] = {}
    for index, title in enumerate(names):
        texts = np.concatenate([block[:, index] for block in blocks])
        if not title and not any(map(str.strip, texts)):
            continue
        title = title or ("index" if index == 0 else f"unnamed {index + 1}")
        if title in columns:
            raise DataError(f"{name}: line {first_line} names two columns {title}. Rename one.")
        columns[title] = parse_cells(texts, decimal_comma=decimal_comma)
    return Table(name, columns, len(lines), lines)


def _find_header(text: str, is_known: Callable[[str], bool]) -> tuple[str, int, list[str]]:
    """Return the delimiter, and the line and cells of the row that names the columns.

    That is the row with the most names that we know; where none has any, the first row.
    """
    start = "".join(islice(_lines_of(text), _MOST_LINES_ABOVE))

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
        delimiter, line, cells = candidate
        known = sum(is_known(cell.strip("# ")) for cell in cells)
        # A word in a title is no column name, and nor is the text "a" in a row of numbers.
        if known and (any(map(is_number, cells)) or (delimiter == " " and known < 2)):
            known = 0
        if delimiter == " " and re.search(r"[,;\t|]", "".join(cells)):
            return -1, 0, 0
        return known, -line, len(cells)

    candidates = ((d, *record) for d in _DELIMITERS for record in _records(start, d))
    return max(candidates, key=merit, default=(",", 1, [""]))


def _fit(cells: list[str], names: list[str], where: str, header_line: int) -> None:
    """Give a row as many cells as there are names, if it differs only in empty ones at its end."""
    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
        raise DataError(
            f"{where} has {counted(len(cells), 'cell')}, but line {header_line} has {len(names)}. "
            "Remove lines that are not part of the table, and put quotes around a cell that holds "
            "a list or a comma."
        )
    cells[:] = (cells + [""] * len(names))[: len(names)]


def _read_json(text: str, name: str, *, is_document: bool) -> Table | Nested:
    """Read one JSON value, or one on each line. In a document, a lone object is not a row."""
    lines = None
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        if is_document and error.msg != "Extra data" and error.lineno > 1:
            raise DataError(
                f"{name}: line {error.lineno}, column {error.colno} is not valid JSON "
                f"({error.msg}). Correct it, or save the file again."
            ) from error
        rows, lines = _json_lines(text, name)
    if isinstance(rows, dict):
        if not is_document:
            rows, lines = [rows], [1]
        else:
            rows = _rows_of_pandas(rows) or {k: _as_list(v) for k, v in rows.items()}
    if not isinstance(rows, list) or not any(isinstance(row, dict) for row in rows):
        return Nested(rows)
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            place = f"line {lines[number]}" if lines else f"item {number:,}"
            raise DataError(f"{name}: {place} is not a JSON object. Correct or remove it.")
    return Table(name, _columns_of(rows, name), len(rows), lines)


def _rows_of_pandas(document: dict[str, Any]) -> list[Any] | None:
    """Return the rows, if this is one of the ways in which pandas writes a table as a dict."""
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if not all(isinstance(value, dict) for value in document.values()):
        return None
    if isinstance(rows := _as_list(document), list):
        return rows
    cells = [cell for column in document.values() for cell in column.values()]
    numbers = {tuple(column) for column in document.values()}  # A dict for each column.
    if len(numbers) == 1 and "".join(*numbers).isdigit() and dict not in map(type, cells):
        return [{key: column[n] for key, column in document.items()} for n in numbers.pop()]
    return None


def _as_list(value: Any) -> Any:
    """Return a dict of dicts whose keys are numbers as a list, and anything else as it is."""
    is_numbered = isinstance(value, dict) and value and all(map(str.isdecimal, value))
    if not (is_numbered and all(isinstance(item, dict) for item in value.values())):
        return value
    return [_as_list(value[number]) for number in sorted(value, key=int)]


def _json_lines(text: str, name: str) -> tuple[list[Any], list[int]]:
    rows, lines = [], []
    for line, content in enumerate(_lines_of(text), 1):
        if content.isspace():
            continue
        try:
            rows.append(json.loads(content))
        except json.JSONDecodeError as error:
            raise DataError(
                f"{name}: line {line}, column {error.colno} is not valid JSON ({error.msg}). "
                "Each line must be one whole object: correct or remove it."
            ) from error
        lines.append(line)
    return rows, lines


def _columns_of(rows: list[Any], name: str) -> dict[str, Column]:
    """Return a column for each key of these dicts. Nested keys are joined with slashes."""
    return {k: from_values(v) for k, v in leaves(stacked(rows), name, stacking=True).items()}


def _read_parquet(path: Path, name: str) -> Any:
    parquet = import_extra("pyarrow.parquet", "arrow", f"{name}: reading Parquet")
    import pyarrow as pa

    with parquet.ParquetFile(pa.OSFile(os.fspath(path))) as file:
        groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > _MOST_PARQUET_BYTES:
            raise DataError(f"{name} declares over 16 GiB, the limit for one table. Split it.")
        return file.read(use_threads=False)


def _arrow_table(table: Any, name: str) -> Table:
    import pyarrow as pa

    table.validate(full=True)
    columns: dict[str, Column] = {}
    for title, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.combine_chunks()
        if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
            column = column.cast(pa.string() if pa.types.is_temporal(column.type) else pa.float64())
        columns |= _arrow_columns(title, column)
    columns.pop("__index_level_0__", None)  # The row numbers of a pandas frame.
    return Table(name, columns, table.num_rows)


def _arrow_columns(title: str, column: Any) -> dict[str, Column]:
    import pyarrow as pa

    if pa.types.is_struct(column.type):
        members = zip(column.type, column.flatten(), strict=True)
        parts = (_arrow_columns(f"{title}/{field.name}", member) for field, member in members)
        return {path: member for part in parts for path, member in part.items()}
    numbers = regular_numbers(column)
    return {title: from_values(column.to_pylist()) if numbers is None else Column(numbers)}
