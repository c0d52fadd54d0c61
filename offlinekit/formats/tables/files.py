"""Reads one file into named columns: JSON and Arrow here, and rows of cells in `sheets`."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from offlinekit.base.messages import DataError, import_extra
from offlinekit.formats.tables import sheets
from offlinekit.formats.tables.cells import Column, Table, from_values
from offlinekit.formats.tables.listing import WORKBOOKS
from offlinekit.formats.tables.options import TableOptions
from offlinekit.storage.inputs import reading, regular_numbers
from offlinekit.storage.numpy.trees import leaves, stacked

_MOST_PARQUET_BYTES = 16 << 30


class Nested(NamedTuple):
    """JSON that is no table, such as a dict of arrays or a list of lists of steps."""

    tree: Any


def read_table(
    path: Path, name: str, is_known: sheets.IsKnown, options: TableOptions
) -> Table | Nested:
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
        elif ending in WORKBOOKS and head.startswith((b"PK", b"\xd0\xcf")):
            table = sheets.read_workbook(path, name, is_known, options)
        elif ending in (".jsonl", ".ndjson", ".json"):
            text = sheets.text_of(path, name, options.encoding)
            table = _read_json(text, name, options, is_document=ending == ".json")
        else:
            text = sheets.text_of(path, name, options.encoding)
            table = sheets.read_delimited(text, name, is_known, options)
    if isinstance(table, Table) and not table.rows:
        raise DataError(f"{name} has no rows of data. Record or export it again.")
    return table


def _read_json(text: str, name: str, options: TableOptions, *, is_document: bool) -> Table | Nested:
    """Read one JSON value, or one on each line. In a document, a lone object is not a row."""
    lines, is_cut = None, False
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        if is_document and error.msg != "Extra data" and error.lineno > 1:
            raise DataError(
                f"{name}: line {error.lineno}, column {error.colno} is not valid JSON "
                f"({error.msg}). Correct it, or save the file again."
            ) from error
        is_cut = _ends_early(text)
        if is_cut:
            text = sheets.without_last_line(text, name, options)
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
    if str(rows[0].get("type")).endswith(("SampleBatch", "MultiAgentBatch")):
        _require_unpacked(rows[0], name)
    return Table(name, _columns_of(rows, name), len(rows), lines, is_cut=is_cut)


def _ends_early(text: str) -> bool:
    """Whether JSON Lines stop in the middle of their last line."""
    before, _, last = text.rpartition("\n")
    if not before or not last.startswith("{"):
        return False
    try:
        json.loads(last)
    except json.JSONDecodeError:
        return True
    return False


def _require_unpacked(batch: dict[str, Any], name: str) -> None:
    if "policy_batches" in batch or isinstance(batch.get("obs"), str):
        raise DataError(
            f"{name} holds RLlib's batches, whose observations are packed as Python pickles. Read "
            "it with RLlib's JsonReader and give the arrays to offlinekit.from_arrays, or record "
            "one policy with output_compress_columns=[]."
        )


def _rows_of_pandas(document: dict[str, Any]) -> list[Any] | None:
    """Return the rows, if this is one of the ways in which pandas writes a table as a dict."""
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if not all(isinstance(value, dict) for value in document.values()):
        return None
    rows = _as_list(document)
    if isinstance(rows, list):
        return rows
    # A dict for each column, by the rows' numbers.
    numbers = list(next(iter(document.values()), ()))
    for column in document.values():
        if list(column) != numbers or any(isinstance(cell, dict) for cell in column.values()):
            return None
    if "".join(numbers).isdigit():
        return [{key: column[n] for key, column in document.items()} for n in numbers]
    return None


def _as_list(value: Any) -> Any:
    """Return a dict of dicts whose keys are numbers as a list, and anything else as it is."""
    is_numbered = isinstance(value, dict) and value and all(map(str.isdecimal, value))
    if not (is_numbered and all(isinstance(item, dict) for item in value.values())):
        return value
    return [_as_list(value[number]) for number in sorted(value, key=int)]


def _json_lines(text: str, name: str) -> tuple[list[Any], list[int]]:
    rows, lines = [], []
    for line, content in enumerate(sheets.lines_of(text), 1):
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

    with parquet.ParquetFile(pa.OSFile(os.fspath(path)), page_checksum_verification=True) as file:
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
        members: dict[str, Column] = {}
        for field, member in zip(column.type, column.flatten(), strict=True):
            members |= _arrow_columns(f"{title}/{field.name}", member)
        return members
    numbers = regular_numbers(column)
    return {title: from_values(column.to_pylist()) if numbers is None else Column(numbers)}
