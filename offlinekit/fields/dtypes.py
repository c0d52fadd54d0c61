"""Rules for single arrays: how a source's values are held, compared and promoted.

Whatever type a file stores, a field holds native-endian numbers, booleans, or `str` objects.
"""

import math
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array, IndexArray, Shape
from offlinekit.fields.field import Field, dtype_name
from offlinekit.fields.views import Mapped

TOLERANCE = 1e-6


@cache
def held_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the dtype in which values are held: native numbers or text. None if neither fits."""
    if dtype.kind in "OSUT":
        return TEXT
    return np.dtype(dtype.name) if dtype.kind in "biuf" and dtype.itemsize <= 8 else None


def as_text(value: object) -> str:
    """Return text that HDF5 can store. Bytes that are not UTF-8, and NUL, show as escapes."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    return str(value).encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def as_byte_string(value: Any) -> bytes:
    """Return a value of the kind `bytes`. Where that was joined with text, it may be a `str`."""
    return value.encode() if isinstance(value, str) else bytes(value)


def as_array(values: Any) -> Array:
    """As `np.asarray`, which would give each text of a list the room of the longest."""
    is_text = isinstance(values, list | tuple) and {*map(type, values)} == {str}
    return np.asarray(values, TEXT if is_text else None)


def held(values: Any) -> Array:
    """Return a source's array, list or scalar in its held dtype.

    Raises ValueError for anything but numbers, booleans and text in a regular shape.
    """
    array = as_array(values)
    dtype = held_dtype(array.dtype)
    if dtype is None:
        raise ValueError(f"its type, {array.dtype}, is neither a real number, a boolean nor text")
    if dtype != TEXT:
        return array.astype(dtype, copy=False)
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, str | bytes):
            raise ValueError(f"it holds {type(item).__name__} objects, not numbers or text")
    return np.array([as_text(item) for item in items], TEXT).reshape(array.shape)


def blank(dtype: np.dtype[Any]) -> Any:
    """The stand-in for a value that is missing."""
    return "" if dtype == TEXT else 0


def differing_rows(first: Array, second: Array) -> tuple[IndexArray, float]:
    """Return the rows in which two arrays differ, and the largest difference let pass.

    Floats differ when over 1e-6 apart (relative and absolute), other types when unequal, and NaN
    equals NaN.
    """
    unequal = (first != second).reshape(len(first), math.prod(first.shape[1:]))
    # `any` along short rows is slow, so a few differences are found by their flat positions.
    if np.count_nonzero(unequal) > len(unequal):
        rows = np.flatnonzero(unequal.any(axis=1))
    else:
        rows = np.flatnonzero(unequal) // max(1, unequal.shape[1])
        rows = rows[np.diff(rows, prepend=-1) > 0]
    if len(rows) == 0:
        return rows, 0.0
    if first.dtype.kind != "f" and second.dtype.kind != "f":
        return rows, 0.0
    # One clear difference settles a row, and the first unequal column usually has it.
    first, second = first.reshape(unequal.shape), second.reshape(unequal.shape)
    columns = unequal[rows].argmax(axis=1)
    differs = ~_close(first[rows, columns], second[rows, columns])
    left, right = first[rows[~differs]].astype(np.float64), second[rows[~differs]]
    close = _close(left, right).all(axis=1)
    differs[~differs] = ~close
    with np.errstate(invalid="ignore"):
        gaps = np.abs(left[close] - right[close])
    return rows[differs], float(gaps[np.isfinite(gaps)].max(initial=0.0))


def _close(first: Array, second: Array) -> Array:
    left, right = first.astype(np.float64), second.astype(np.float64)
    return np.isclose(left, right, TOLERANCE, TOLERANCE, equal_nan=True)


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any] | None:
    """Return the dtype to which all of these promote; None if text meets numbers."""
    distinct = set(dtypes)
    if TEXT in distinct:
        return TEXT if len(distinct) == 1 else None
    return np.result_type(*distinct)


def promote(values: Array, dtype: np.dtype[Any], where: str) -> Array:
    """Cast to a wider dtype. Only 64-bit integers can lose by that, so only they are checked."""
    result = values.astype(dtype, copy=False)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            changed = result.astype(values.dtype) != values
        if changed.any():
            raise DataError(
                f"{where} holds {values[changed][0]}, which would change as "
                f"{dtype_name(dtype)}, the type it has elsewhere. Drop or cast that field first."
            )
    return result


def cast_checked(values: Array, dtype: np.dtype[Any], where: str) -> Array:
    """Cast to any dtype, refusing values that would change. Only rounding of floats is allowed."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            spoiled = np.isinf(result) & np.isfinite(values)
        else:
            spoiled = (result != values) | (result.astype(values.dtype) != values)
    if spoiled.any():
        raise DataError(
            f"{where} holds {values[spoiled][0]}, which {dtype} cannot. "
            "Use a wider type, or scale or clip it with `edit` first."
        )
    return result


def promoted(field: Field, dtype: np.dtype[Any], where: str) -> Field:
    if field.dtype == dtype:
        return field
    return Mapped(partial(promote, dtype=dtype, where=where), field, description=field.description)


def as_flags(values: Array, where: str) -> Array:
    """Return flags stored as bool or as 0 and 1, in shape (N,) or (N, 1), as (N,) bool."""
    if values.shape[1:] not in ((), (1,)) or values.dtype == TEXT:
        raise DataError(
            f"{where} has rows of shape {values.shape[1:]} and type {dtype_name(values.dtype)}; "
            "a flag is one boolean, 0 or 1 per step. Check that this array holds the flags."
        )
    values = values.reshape(len(values))
    flags: Array = values != 0
    odd = values[:0] if values.dtype == bool else values[flags & (values != 1)]
    if len(odd):
        raise DataError(
            f"{where} holds {odd[0]}; a flag must be 0 or 1. "
            "Check that this array holds flags, and not discounts or codes."
        )
    return flags


def fitting_shape(found: Shape, stated: Shape | None) -> Shape:
    """Return the row shape that a source states if it has as many values as the one found.

    A grey image that is stated as (64, 64, 1) decodes as (64, 64), for example.
    """
    return stated if stated is not None and math.prod(stated) == math.prod(found) else found
