"""Turns the cells of one column into an array: numbers, flags, vectors, or else text."""

import ast
import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offlinekit.base.types import TEXT, Array

STRINGS = np.dtypes.StringDType()

# How pandas, R, Python and spreadsheets write that there is no value, in lower case.
_EMPTY = ("", "na", "n/a", "#n/a", "<na>", "null", "none")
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


def parse_cells(cells: Array, *, decimal_comma: bool = False) -> Column:
    """Return the column that text cells spell. `cells` has the dtype `STRINGS`."""
    cells = np.strings.strip(cells)
    numerals = _with_decimal_point(cells) if decimal_comma else cells
    if (numbers := _numbers(numerals)) is not None:
        return Column(numbers)
    is_filled = ~np.isin(np.strings.lower(cells), np.array(_EMPTY, STRINGS))
    filled = numerals[is_filled]
    if len(filled) and filled[0].startswith("{") and (dicts := _dicts(cells, is_filled)):
        return Column(dicts)
    numbers = _numbers(filled)
    if numbers is None:
        numbers = _vectors(filled)
    if numbers is not None:
        return _with_gaps(numbers, is_filled)
    return Column(cells.astype(TEXT), spoilt=_first_fault(cells, numerals, is_filled))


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
    return _numbers(np.array([cell.strip()], STRINGS)) is not None


def _with_gaps(numbers: Array, is_filled: Array) -> Column:
    if is_filled.all():
        return Column(numbers)
    values = np.full((len(is_filled), *numbers.shape[1:]), np.nan)
    values[is_filled] = numbers
    return Column(values, first_empty=int(is_filled.argmin()))


def _with_decimal_point(cells: Array) -> Array:
    """Swap commas and points in numbers, so that 1.234 fails where 1,5 means one and a half."""
    is_list = np.strings.find(cells, "[") >= 0
    swapped = np.strings.replace(np.strings.replace(cells, ".", "'"), ",", ".")
    return np.where(is_list, cells, swapped)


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
    is_true: Array = (words == "true") | (words == "1")
    return is_true if (is_true | (words == "false") | (words == "0")).all() else None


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
        first = numerals[rows[:count]]
        return _numbers(first) is not None or _vectors(first) is not None

    counts = range(1, len(rows) + 1)
    row = int(rows[bisect_left(counts, True, key=lambda count: not are_sound(count))])
    cell = str(cells[row])
    if "..." in cell:
        fault = "which NumPy cut short as it printed it. Log array.tolist() in its place"
    elif _vectors(numerals[row : row + 1]) is not None:
        fault = _OTHER_LENGTH
    else:
        fault = "which is no number. Write it plainly, as in -1234.5, or leave the cell empty"
    return row, f"holds {cell[:60]!r}, {fault}"
