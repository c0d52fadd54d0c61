"""Reads rows of cells as people save them: CSV, TSV and workbooks.

A title may stand above the header, a row of units below it, and totals at the end.
"""

import csv
import gzip
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, counted, import_extra, log, suggestion
from offlinekit.base.types import Array
from offlinekit.formats.arrays import aliases
from offlinekit.formats.tables.cells import (
    DOUBTFUL,
    STRINGS,
    Column,
    Marks,
    Table,
    is_number,
    marks_shown,
    parse_cells,
    parse_ids,
)
from offlinekit.formats.tables.listing import WORKBOOKS
from offlinekit.formats.tables.options import TableOptions
from offlinekit.storage.inputs import decode_text, reading

# The line on which a row starts, and its cells.
Record: TypeAlias = tuple[Any, list[str]]
# Says whether a text is the name of a column that we look for.
IsKnown: TypeAlias = Callable[[str], bool]

_DELIMITERS = ",;\t| "
# Titles and notes may stand above the column names, on up to this many lines.
_MOST_LINES_ABOVE = 30
_BLOCK_ROWS = 4096
# How many rows are looked at for a decimal mark.
_SAMPLED_ROWS = 200
_SUMMARY = re.compile(r"(\S+ )?(sub)?totals?:?|sum|summe|gesamt|mean|average|avg", re.IGNORECASE)
_FLOAT = re.compile(r"\s*[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?\s*", re.IGNORECASE)


class _Header(NamedTuple):
    line: Any
    # As they stand in the file. There are none if the first row is data.
    cells: list[str]
    names: list[str]


def text_of(path: Path, name: str, encoding: str | None) -> str:
    """Return the text of a file, which may be gzipped."""
    with open(path, "rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        if file.seek(limits.MAX_LOADED_BYTES) and file.read(1):
            raise DataError(
                f"{name} is over 1 GiB, the limit for a table in text. Save it as Parquet, or "
                "split it into files and name their folder."
            )
        file.seek(0)
        data = file.read()
    example = Setting("encoding", "cp1252")
    advice = "Save it as UTF-8, or name its encoding: " + example + " for Western Windows, gbk for "
    advice += "Chinese, cp932 for Japanese."
    text = decode_text(data, name, encoding, advice)
    if "\0" in text[:2]:
        utf_16 = Setting("encoding", "utf-16-le")
        raise DataError(f"{name} is no text in UTF-8. If it is UTF-16, use " + utf_16 + ".")
    return text


def lines_of(text: str) -> Iterator[str]:
    """Split lazily, and only at line feeds: `splitlines` also splits inside cells."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def read_rows(path: Path, encoding: str | None = None) -> list[list[str]]:
    """Return the cells of each row that is not blank: of a text file, or of a first sheet."""
    name = str(path)
    with reading(name):
        if path.suffix.lower() in WORKBOOKS:
            records: Iterable[Record] = next(iter(_sheets_of(path, name).values()), [])
        else:
            text = text_of(path, name, encoding)
            records = _records(text, _commonest_delimiter(text), name)
        return [[cell.strip() for cell in cells] for _, cells in records]


def _commonest_delimiter(text: str) -> str:
    """Return the one that most lines have. A comma may be a decimal mark, so it loses a tie."""
    start = "".join(islice(lines_of(text), _MOST_LINES_ABOVE))
    lines = re.sub(r'"[^"]*"', "", start).splitlines()
    return max("\t;,", key=lambda delimiter: sum(delimiter in line for line in lines))


def read_delimited(text: str, name: str, is_known: IsKnown, options: TableOptions) -> Table:
    # One cell may hold a whole image, as a list.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start = "".join(islice(lines_of(text), _MOST_LINES_ABOVE))
    candidates = {}
    for delimiter in _DELIMITERS:
        if delimiter == "," or delimiter in start:
            candidates[delimiter] = list(_records(start, delimiter))
    delimiter = max(candidates, key=lambda each: _best_row(candidates[each], each, is_known)[0])
    _refuse_row_per_field(candidates[delimiter], name, is_known)
    header = _header_of(candidates[delimiter], delimiter, is_known)

    is_cut = _ends_early(text, delimiter, header)
    if is_cut:
        text = without_last_line(text, name, options)
    table = None
    if not is_cut and options.decimal != "comma":
        table = _read_plain(text, name, delimiter, header)
    if table is None:
        records = (each for each in _records(text, delimiter, name) if each[0] >= header.line)
        table = _table_of(records, name, header, delimiter, options, is_cut=is_cut)
    return table


def without_last_line(text: str, name: str, options: TableOptions) -> str:
    """Leave out a last line that was cut short, as by a crash, if the user allows it."""
    if options.on_error == "stop":
        raise DataError(
            "{name}: line {line}, the last, is cut short. To keep the episodes before it, use "
            "{skip}.",
            name=name,
            line=text.count("\n") + 1,
            skip=Setting("on_error", "skip"),
        )
    return text[: text.rfind("\n") + 1]


def read_workbook(path: Path, name: str, is_known: IsKnown, options: TableOptions) -> Table:
    """Several sheets with the same header are read as if they had been joined."""
    sheets = _sheets_of(path, name)
    if options.sheet is not None:
        if options.sheet not in sheets:
            known = suggestion(options.sheet, sheets)
            raise DataError(f"{name} has no sheet {options.sheet!r} with cells in it. {known}")
        sheets = {options.sheet: sheets[options.sheet]}
    headers = {}
    for title, records in sheets.items():
        header = _header_of(records[:_MOST_LINES_ABOVE], "", is_known)
        if len(sheets) == 1 or sum(map(is_known, header.names)) > 1:
            headers[title] = header
    if not sheets:
        return Table(name, {}, 0)
    if len({tuple(header.names) for header in headers.values()}) != 1:
        raise DataError(
            "{name} has the sheets {titles}, which are not parts of one table. Name the one that "
            "holds the steps, as in {example}.",
            name=name,
            titles=", ".join(map(repr, sheets)),
            example=Setting("sheet", next(iter(headers or sheets))),
        )
    if len(sheets) > 1:
        log.info(f"{name}: read the sheets {', '.join(map(repr, headers))}.")
    joined: list[Record] = []
    for title, header in headers.items():
        _refuse_row_per_field(sheets[title][:_MOST_LINES_ABOVE], name, is_known)
        for line, cells in sheets[title]:
            if line >= header.line:
                joined.append((f"{line} of {title!r}" if len(sheets) > 1 else line, cells))
    return _table_of(joined, name, next(iter(headers.values())), "", options)


def _sheets_of(path: Path, name: str) -> dict[str, list[Record]]:
    """Return the rows of each sheet that has any, with their cells as text."""
    calamine = import_extra("python_calamine", "excel", f"{name}: reading a workbook")
    sheets: dict[str, list[Record]] = {}
    try:
        with open(path, "rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        for title in book.sheet_names:
            sheet = book.get_sheet_by_name(title, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False)
            for line, row in enumerate(rows, 1):
                cells = [_as_typed(value) for value in row]
                if any(map(str.strip, cells)):
                    sheets.setdefault(title, []).append((line, cells))
    except calamine.CalamineError as error:
        raise DataError(
            f"{name}: the workbook cannot be read ({error}). Save it again, with no password."
        ) from error
    return sheets


def _as_typed(value: object) -> str:
    """A workbook holds every number as a float, also those that it shows as whole."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(value).removesuffix(".0") if is_whole else str(value)


def _records(text: str, delimiter: str, name: str | None = None) -> Iterator[Record]:
    """Yield each row that is not blank.

    Given the file's `name`, it refuses a quote that is never closed, which would swallow rows.
    """
    lines, line = lines_of(text), 1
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


def _best_row(
    records: list[Record], delimiter: str, is_known: IsKnown
) -> tuple[tuple[int, int, int], Record]:
    """Return the row that has the most names that we know, or else the first, after its merit."""
    best: tuple[tuple[int, int, int], Record] = (-1, 0, 0), (1, [""])
    for line, cells in records:
        if delimiter == " " and re.search(r"[,;\t|]", "".join(cells)):
            continue
        # The text "a" in a row of numbers is no column name, and nor is a word in a title.
        known = 0
        if not any(map(is_number, cells)):
            known = sum(is_known(cell.strip("# ")) for cell in cells)
        if delimiter == " " and known < 2:
            known = 0
        merit = known, -line, len(cells)
        if merit > best[0]:
            best = merit, (line, cells)
    return best


def _header_of(records: list[Record], delimiter: str, is_known: IsKnown) -> _Header:
    _, (line, cells) = _best_row(records, delimiter, is_known)
    names = [" ".join(cell.split()) for cell in (cells[0].lstrip("# "), *cells[1:])]
    if delimiter == " " and cells[0] == "#":  # As `numpy.savetxt` starts its header.
        del names[0]
    numbered = [str(number) for number in range(len(names))]
    # A first row of numbers is data, unless it is the 0, 1, 2 that pandas calls unnamed columns.
    titles = [title for title in names if title]
    if all(map(is_number, titles)) and titles != numbered[: len(titles)]:
        return _Header(line, [], numbered)
    return _Header(line, cells, names)


def _refuse_row_per_field(records: list[Record], name: str, is_known: IsKnown) -> None:
    labels = [cells[0].strip() for _, cells in records if len(cells) > 1 and is_number(cells[1])]
    fields = [label for label in labels if len(label) > 1 and is_known(label)]
    if len(set(fields)) == len(fields) > 1 and 2 * len(fields) >= len(labels):
        raise DataError(
            f"{name} has a row for each field, such as {fields[0]} and {fields[1]}. Transpose it, "
            "so that each row is a step."
        )


def _ends_early(text: str, delimiter: str, header: _Header) -> bool:
    """Whether the text stops in the middle of a row."""
    last = text[text.rfind("\n") + 1 :]
    if not last.strip() or last == text:
        return False
    if last.count('"') % 2:
        return text.count('"') % 2 == 1
    cells = next(csv.reader([last], delimiter=delimiter, skipinitialspace=True))
    return (
        not _is_summary(cells)
        and not last.startswith(("#", "```"))
        and any(header.names[len(cells) :])
    )


def _read_plain(text: str, name: str, delimiter: str, header: _Header) -> Table | None:
    """Read a table with NumPy's parser, if it is as plain as programs write them.

    Columns that start with a float are parsed at once. Any row that is not a step has something
    else in those, and so sends the table the slow way.
    """
    first_line = header.line + bool(header.cells)
    lines = text.rstrip("\n").split("\n")[first_line - 1 :]
    cells = lines[0].split(delimiter) if lines else []
    if '"' in text or len(cells) != len(header.names) or _is_summary(lines[-1].split(delimiter)):
        return None
    types: list[tuple[str, type]] = []
    for title, cell in zip(header.names, cells, strict=True):
        is_float = bool(_FLOAT.fullmatch(cell)) and not is_id(title)
        if is_float and delimiter != "," and DOUBTFUL.fullmatch(cell.strip()):
            return None
        types.append((f"column{len(types)}", np.float64 if is_float else object))
    if all(kind is object for _, kind in types):
        return None
    with suppress(ValueError):
        rows = np.loadtxt(lines, types, comments=None, delimiter=delimiter, ndmin=1)
        if len(rows) == len(lines):
            cells_by_column = [rows[key] for key, _ in types]
            columns = _columns_of(cells_by_column, name, header, Marks())
            return Table(name, columns, len(rows), range(first_line, first_line + len(rows)))
    return None


def _table_of(
    records: Iterable[Record],
    name: str,
    header: _Header,
    delimiter: str,
    options: TableOptions,
    *,
    is_cut: bool = False,
) -> Table:
    """`records` start at the header."""
    width, lines, restarts = len(header.names), list[object](), list[int]()
    steps = _steps(records, name, header, restarts)
    blocks: list[Array] = [np.empty((0, width), STRINGS)]
    for block in iter(lambda: list(islice(steps, _BLOCK_ROWS)), []):
        lines += [line for line, _ in block]
        blocks.append(np.array([cells for _, cells in block], STRINGS))
    cells = np.concatenate(blocks)

    commas_separate = delimiter in (",", "")
    sample = np.strings.strip(cells[:_SAMPLED_ROWS]).ravel().tolist()
    shown = marks_shown(sample, commas_separate=commas_separate)
    # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
    usual = None if delimiter == ";" else "point"
    if len(shown) == 1:
        usual = shown.pop()
    columns = _columns_of(cells.T, name, header, Marks(options.decimal, usual, commas_separate))
    return Table(name, columns, len(lines), lines, restarts, is_cut)


def _steps(
    records: Iterable[Record], name: str, header: _Header, restarts: list[int]
) -> Iterator[Record]:
    """Yield the rows that are steps, and note in `restarts` where the header comes again."""
    width, count, is_below_header = len(header.names), 0, False
    rows = iter(records)
    previous = next(rows, None)
    for following in chain(rows, [None]):
        if previous is None:
            break
        (line, cells), previous = previous, following
        # Each of several files that were joined may start with a byte-order mark.
        if header.cells and [cells[0].lstrip("\ufeff"), *cells[1:]] == header.cells:
            if count:
                restarts.append(count)
            is_below_header = True
        elif is_below_header and following and _are_units(cells, following[1]):
            log.info(f"{name}: line {line} holds units or notes, and is no step.")
        elif _is_note(cells, width) or _is_total(cells, following):
            log.info(f"{name}: line {line} holds a total or a note, and is no step.")
        else:
            if len(cells) != width:
                _fit(cells, header, f"{name}: line {line}")
            count, is_below_header = count + 1, False
            yield line, cells


def _are_units(cells: list[str], below: list[str]) -> bool:
    """Whether a row has no number, and has words above numbers."""
    if any(re.match(r"[-+(\[]*[.,]?\d[\d.,]*($|[\s\]),e])", cell.strip()) for cell in cells):
        return False
    for cell, lower in zip(cells, below, strict=False):
        if cell.strip() and not is_number(cell) and is_number(lower.replace(",", ".")):
            return True
    return False


def _is_note(cells: list[str], width: int) -> bool:
    return (
        cells[0].startswith(("# ", "```"))
        and (len(cells) != width or not any(cells[1:]))
        and width > 1
    )


def _is_summary(cells: list[str]) -> bool:
    first = next((cell.strip() for cell in cells if cell.strip()), "")
    return bool(_SUMMARY.fullmatch(first))


def _is_total(cells: list[str], following: Record | None) -> bool:
    """Steps of a task that is called `sum` are none: a total is the last row, or has gaps."""
    if not _is_summary(cells):
        return False
    has_gaps = not all(map(str.strip, cells))
    is_last = following is None or _is_summary(following[1])
    says_total = "total" in "".join(cells).lower()
    return (has_gaps and (is_last or says_total)) or (following is None and says_total)


def _fit(cells: list[str], header: _Header, where: str) -> None:
    """Give a row as many cells as there are names, if it differs only in empty ones at its end."""
    names = header.names
    if any(map(str.strip, cells[len(names) :])) or any(names[len(cells) :]):
        raise DataError(
            f"{where} has {counted(len(cells), 'cell')}, but line {header.line} has {len(names)}. "
            "Remove lines that are not part of the table, and put quotes around a cell that holds "
            "a list or a comma."
        )
    cells[:] = (cells + [""] * len(names))[: len(names)]


def is_id(title: str) -> bool:
    return aliases.spelling(title) in aliases.EPISODE_IDS


def _columns_of(
    arrays: Sequence[Array] | Array, name: str, header: _Header, marks: Marks
) -> dict[str, Column]:
    """`arrays` has each column's cells as text, or as floats if those are parsed already."""
    columns: dict[str, Column] = {}
    for index, (title, cells) in enumerate(zip(header.names, arrays, strict=True)):
        is_parsed = cells.dtype == np.float64
        if not title and not is_parsed and not any(map(str.strip, cells)):
            continue
        title = title or ("index" if index == 0 else f"unnamed {index + 1}")
        if title in columns:
            raise DataError(f"{name}: line {header.line} names two columns {title}. Rename one.")
        if is_parsed:
            columns[title] = Column(np.ascontiguousarray(cells))
        elif is_id(title):
            columns[title] = parse_ids(cells.astype(STRINGS))
        else:
            columns[title] = parse_cells(cells.astype(STRINGS), marks)
    return columns
