"""Turns the cells of one column into an array: numbers, flags, vectors, or else text."""

import ast
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import Setting
from offlinekit.base.types import TEXT, Array

STRINGS = np.dtypes.StringDType()

# How pandas, R, Python and spreadsheets write that there is no value, in lower case.
_EMPTY = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "\N{EN DASH}", "\N{EM DASH}")
# Spreadsheets write these in the user's language.
_TRUE = ("1", "true", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar")
_FALSE = ("0", "false", "no", "n", "falsch", "faux", "falso", "onwaar")
_MARKS = {"point": ".", "comma": ","}
# What may stand between thousands, besides the mark that is not the decimal one.
_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}"
# 1.200 and 1,200 are each a thousand and two hundred in some countries, and 1.2 in others.
DOUBTFUL = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)\s*", re.I)
_MEANT_AS_NUMBERS = re.compile(r"[-+\N{MINUS SIGN}($€£]*[.,]?\d|[\[{]|\w+\(\[|true$|false$", re.I)
# What `repr` puts around numbers, as in `array([1., 2.], dtype=float32)` or `[np.float64(1.0)]`.
_WRAPPING = re.compile(r"[A-Za-z_][\w.]*\(|,\s*(?:dtype|device|requires_grad|grad_fn)=[^,)]+|\)")
_SPACE_BETWEEN_ITEMS = re.compile(r"(?<=[^\s,\[])\s+(?=[^\s,\]])")
_OTHER_LENGTH = "which has another length than the cells above it. Give each the same length"
_ITEM = re.compile(r"[^\s,\[\]]+")


@dataclass(frozen=True, eq=False)
class Column:
    # An array with a row per cell; or a list, of dicts or of bytes for example.
    values: Array | list[Any]
    # The first row whose cell was empty. Such cells hold NaN.
    first_empty: int | None = None
    # In a column that seems meant to hold numbers and does not: the row at fault, and the fault.
    spoilt: tuple[int, str] | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """One file's columns."""

    # How messages refer to the file.
    name: str
    columns: dict[str, Column]
    rows: int
    # In a text file or a workbook, the line on which each row is.
    lines: Sequence[object] | None = None
    # The rows before which the header comes again, as it does where files were joined.
    restarts: Sequence[int] = ()
    # Whether a last line that had been cut short was left out.
    is_cut: bool = False

    def place(self, row: int) -> str:
        return f"row {row:,}" if self.lines is None else f"line {self.lines[row]}"


class Marks(NamedTuple):
    """Which of "point" and "comma" is the decimal mark of a table's numbers."""

    # What the user stated.
    stated: str | None = None
    # What holds for a column whose own cells do not show it. None if nothing shows it.
    usual: str | None = "point"
    # Whether commas separate the cells, so that "1,5" in one of them may well be two numbers.
    commas_separate: bool = True


def marks_shown(cells: Sequence[str], *, commas_separate: bool) -> set[str]:
    """Return the decimal marks that some cells prove: 0.5, 1.25 and 1,234.5 each prove a point."""
    shown = set()
    for cell in cells:
        if DOUBTFUL.fullmatch(cell):
            continue
        if re.fullmatch(r"[-+\N{MINUS SIGN}]?\d*(,\d{3})*\.\d+(e[-+]?\d+)?%?", cell, re.I):
            shown.add("point")
        match = re.fullmatch(r"[-+\N{MINUS SIGN}]?\d*(\.\d{3})*,(\d+)(e[-+]?\d+)?%?", cell, re.I)
        # The second number of a pair such as "3,4" is short, and has no zero before it.
        if match and (not commas_separate or match[1] or re.match(r"0\d|\d{3}", match[2])):
            shown.add("comma")
    return shown


def parse_cells(cells: Array, marks: Marks | None = None) -> Column:
    """Return the column that text cells spell. `cells` has the dtype `STRINGS`."""
    marks, cells = marks or Marks(), np.strings.strip(cells)
    is_plain = (marks.stated or marks.usual) == "point" or (np.strings.find(cells, ".") < 0).all()
    numbers = _numbers(cells) if is_plain else None
    if numbers is not None:
        return Column(numbers)
    is_filled = ~np.isin(np.strings.lower(cells), np.array(_EMPTY, STRINGS))
    filled = cells[is_filled]
    if len(filled) and filled[0].startswith("{"):
        dicts = _dicts(cells, is_filled)
        if dicts:
            return Column(dicts)
    numerals = cells.copy()
    numerals[is_filled] = _as_numerals(filled.tolist(), marks)
    numbers = _numbers(numerals[is_filled])
    if numbers is None:
        numbers = _vectors(filled)
    if numbers is not None:
        return _with_gaps(numbers, is_filled)
    return Column(cells.astype(TEXT), spoilt=_first_fault(cells, numerals, is_filled))


def parse_ids(cells: Array) -> Column:
    """Return names of episodes. They are numbers only if that keeps them apart, as 7 and 07 are."""
    cells = np.strings.strip(cells)
    is_empty = np.isin(np.strings.lower(cells), np.array(["", "nan", "n/a", "#n/a"], STRINGS))
    if is_empty.any():
        cells[is_empty] = ""
        above, below = filled_down(cells), filled_down(cells[::-1])[::-1]
        # A merged cell has its text in its first row alone. If ids repeat, none is merged.
        repeats = ((cells[1:] == cells[:-1]) & ~is_empty[1:]).any()
        is_lost = is_empty & ((above == "") | (repeats & (above != below)))
        if is_lost.any() and not is_empty.all():
            fault = "is empty, so the row's episode is not known. Fill it in"
            return Column(cells.astype(TEXT), spoilt=(int(is_lost.argmax()), fault))
        cells = above
    numbers = _numbers(cells)
    if numbers is not None and numbers.dtype.kind != "b" and (numbers == numbers.round()).all():
        has_zeros = any(re.match(r"0\d", cell) for cell in set(cells.tolist()))
        if not has_zeros and len(np.unique(numbers)) == len(set(cells.tolist())):
            return Column(numbers)
    return Column(cells.astype(TEXT))


def filled_down(texts: Array) -> Array:
    """Give each empty cell the text of the last one above it that has any."""
    rows = np.where(texts != "", np.arange(len(texts)), 0)
    filled: Array = texts[np.maximum.accumulate(rows)]
    return filled


def _as_numerals(cells: list[str], marks: Marks) -> list[str]:
    """Rewrite numbers as Python writes them: `1.234,5` as `1234.5`, and `50%` as `50e-2`.

    A cell that could be either of two numbers gets a `?`, so that it is none.
    """
    own = marks_shown(cells, commas_separate=marks.commas_separate)
    mark = marks.stated or (own.pop() if len(own) == 1 else marks.usual)
    decimal = _MARKS[mark or "point"]
    thousands = "," if decimal == "." else "."
    grouped = re.compile(
        rf"[-+]?[1-9]\d{{0,2}}([{thousands}{_SPACES}]\d{{3}})+(?P<rest>\{decimal}\d+)?"
    )
    # Beside 1,5 and nothing like 1.234,5, the cell 1.234 may be a slip of the hand.
    has_fractions = any(decimal in cell for cell in cells)
    has_both = any(decimal in cell and thousands in cell for cell in cells)
    trusts_thousands = marks.stated or has_both or not has_fractions

    numerals = []
    for cell in cells:
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        # Accountants write (2.5) or 2.5- for -2.5. With a comma in it, (2,5) may be a pair.
        negative = re.fullmatch(r"\(([\d.]+)\)|([\d.,]+)-", text)
        if negative:
            text = "-" + (negative[1] or negative[2])
        if text.endswith("%"):
            text = text[:-1].rstrip() + "e-2"
        if DOUBTFUL.fullmatch(text) and (not mark or (thousands in text and not trusts_thousands)):
            text += "?"
        elif grouped.fullmatch(text):
            text = re.sub(f"[{thousands}{_SPACES}]", "", text)
        elif decimal == "," and "." in text:
            text += "?"
        numerals.append(text.replace(",", ".") if decimal == "," else text)
    return numerals


def from_values(values: Sequence[Any]) -> Column:
    """Return the column of Python values, as JSON gives them. None is an empty cell."""
    is_filled = np.array([value is not None for value in values], bool)
    filled = [value for value in values if value is not None]
    kinds = set(map(type, filled))
    if kinds == {str}:
        return Column(np.array([value or "" for value in values], TEXT))
    if bytes in kinds:
        return Column(list(values))
    try:
        array = np.array(filled)
    except ValueError:
        forms = [np.array(value, object).shape for value in filled]
        odd = next((index for index, form in enumerate(forms) if form != forms[0]), 0)
        row = int(np.flatnonzero(is_filled)[odd])
        return Column(list(values), spoilt=(row, f"holds a list {_OTHER_LENGTH}"))
    if array.dtype.kind in "biuf":
        return _with_gaps(array, is_filled)
    if any(isinstance(item, dict | bytes) for item in array.flat):
        return Column(list(values))
    # Text, or numbers with a null or a word among them.
    texts = np.full((len(values), *array.shape[1:]), "", TEXT)
    texts[is_filled] = array.astype(str)
    is_text = all(isinstance(item, str) for item in np.array(filled, object).flat)
    return Column(texts) if is_text else as_numbers(Column(texts))


def as_numbers(column: Column) -> Column:
    """Return a column of text as the numbers that it spells, if it does: "0.5" as 0.5."""
    texts = column.values
    if column.spoilt or isinstance(texts, list) or texts.dtype != TEXT:
        return column
    parsed = parse_cells(texts.ravel().astype(STRINGS))
    if texts.ndim == 1:
        return parsed
    if isinstance(parsed.values, list) or parsed.values.ndim > 1:
        return column
    per_row = texts[0].size
    return Column(
        parsed.values.reshape(texts.shape),
        first_empty=parsed.first_empty and parsed.first_empty // per_row,
        spoilt=parsed.spoilt and (parsed.spoilt[0] // per_row, parsed.spoilt[1]),
    )


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.strip().lower() in ("true", "false")


def _with_gaps(numbers: Array, is_filled: Array) -> Column:
    if is_filled.all():
        return Column(numbers)
    values = np.full((len(is_filled), *numbers.shape[1:]), np.nan)
    values[is_filled] = numbers
    return Column(values, first_empty=int(is_filled.argmin()))


def _numbers(cells: Array) -> Array | None:
    """Return whole numbers, floats or booleans, whichever every cell is; None if none."""
    # Python reads 3_1 as 31, but in a table that is a name.
    if (np.strings.find(cells, "_") >= 0).any():
        return None
    for dtype in (np.int64, np.uint64):
        try:
            return cells.astype(dtype)
        except OverflowError:
            continue
        except ValueError:
            break
    try:
        return cells.astype(np.float64)
    except ValueError:
        words = np.strings.lower(cells)
    is_true: Array = np.isin(words, np.array(_TRUE, STRINGS))
    return is_true if (is_true | np.isin(words, np.array(_FALSE, STRINGS))).all() else None


def _vectors(cells: Array) -> Array | None:
    """Return cells that each hold a list, as JSON, Python, NumPy or torch prints one."""
    if not all(cell.endswith(("]", ")")) for cell in cells):
        # Without brackets, only a second decimal point shows that 1,234.5 is not one number.
        if not any(cell.count(".") > 1 for cell in cells[:1]):
            return None
        cells = np.array([f"[{cell.replace(';', ',')}]" for cell in cells], STRINGS)
    try:
        rows = json.loads(f"[{','.join(map(_with_quoted_items, cells))}]")
        items = np.array(rows, STRINGS)
    except (ValueError, RecursionError):
        return None
    return _numbers(items) if items.shape[:1] == cells.shape else None


def _with_quoted_items(cell: str) -> str:
    """Return `array([1. nan])` as the JSON `["1.","nan"]`."""
    # A tuple has a comma. Without one, (2.5) is how accountants write a negative number.
    if cell.startswith("(") and "," in cell:
        cell = f"[{cell[1:-1].rstrip(', ')}]"
    if "(" in cell:
        cell = _WRAPPING.sub("", cell)
    return _ITEM.sub(r'"\g<0>"', _SPACE_BETWEEN_ITEMS.sub(",", cell))


def _dicts(cells: Array, is_filled: Array) -> list[Any] | None:
    """Return cells that each hold a dict, as Gym's `info` is often logged."""
    rows = []
    for cell in np.where(is_filled, cells, "{}").tolist():
        try:
            is_json = "'" not in cell
            rows.append(json.loads(cell) if is_json else ast.literal_eval(cell))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    return rows if all(isinstance(row, dict) for row in rows) else None


def _first_fault(cells: Array, numerals: Array, is_filled: Array) -> tuple[int, str] | None:
    """Find the cell that keeps a column from being numbers. None if it is plainly text."""
    rows = np.flatnonzero(is_filled)
    if 2 * sum(bool(_MEANT_AS_NUMBERS.match(cell)) for cell in cells[rows]) < len(rows):
        return None

    def are_sound(count: int) -> bool:
        first = rows[:count]
        return _numbers(numerals[first]) is not None or _vectors(cells[first]) is not None

    counts = range(1, len(rows) + 1)
    row = int(rows[bisect_left(counts, True, key=lambda count: not are_sound(count))])
    cell = str(cells[row])
    if "..." in cell:
        fault = "which NumPy cut short as it printed it. Log array.tolist() in its place"
    elif re.fullmatch(r"[-+]?\d+[.,]\d+", cell):
        point, comma = Setting("decimal", "point"), Setting("decimal", "comma")
        fault = "and the other numbers do not settle what its mark means. Say what the decimal "
        fault += "mark is, with " + point + " or " + comma
    elif _vectors(cells[row : row + 1]) is not None:
        fault = _OTHER_LENGTH
    else:
        fault = "which is no number. Write it plainly, as in -1234.5, or leave the cell empty"
    return row, f"holds {cell[:60]!r}, " + fault
