"""The values that an expression works on, and the rules of their arithmetic.

Two rules keep a threshold meaning what its author meant:

- Whole numbers are exact at any size, so a 64-bit seed or a timestamp in nanoseconds is never
  rounded or wrapped.
- A constant takes the type of the floats that it meets, as in NumPy. So `0.1` equals a stored
  float32 0.1, whatever surrounds the two.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.types import TEXT, Array, BoolArray
from offlinekit.measure.resets import scrambled

# Inside an expression text has NumPy's string type, so that objects are always Python integers.
_STRINGS = np.dtypes.StringDType()
# Larger whole numbers become floats, so that `9 ** 9 ** 9` takes no time.
_MOST_BITS = 1000


class Value(NamedTuple):
    """A value for each row. A constant has one row, which stands for all."""

    values: Any
    # The rows that have no value, as in an episode column that only some episodes have.
    missing: Any = False
    # The names of the columns, if they have any.
    names: Sequence[str] | None = None
    # Words that stand for its numbers in a comparison, as in `end == 'cut'`.
    codes: Mapping[str, int] | None = None
    # Whether it is made of constants and truth values alone, and so has no float type of its own.
    is_untyped: bool = False

    def truth(self) -> BoolArray:
        """Return a bool per row. Zero, empty text, NaN and a missing value are false."""
        truth: BoolArray = _is_set(single(self.values)) & np.logical_not(self.missing)
        return truth


def constant(value: float | str) -> Value:
    return Value(np.array([value], _STRINGS if isinstance(value, str) else None), is_untyped=True)


def from_stored(value: Value) -> Value:
    """Prepare a field's rows or an episode column for use in an expression."""
    if value.values.dtype == TEXT:
        return value._replace(values=value.values.astype(_STRINGS))
    return value


def to_stored(value: Value) -> Value:
    """Give an expression's result a type that a file can hold."""
    if is_text(value):
        return value._replace(values=value.values.astype(TEXT))
    return value._replace(values=narrowed(value.values)) if value.values.dtype == object else value


def narrowed(integers: Array) -> Array:
    """Return Python integers as int64 or uint64 or, if they fit neither, as floats."""
    low, high = integers.min(initial=0), integers.max(initial=0)
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return integers.astype(dtype)
    return integers.astype(np.float64)


def single(values: Array) -> Array:
    """Return rows of one value as shape (N,), and refuse wider ones."""
    if math.prod(values.shape[1:]) != 1:
        raise ValueError("it gives several values per row; pick one, as in x[0], or use any(x)")
    return values.reshape(len(values))


def is_text(value: Value) -> bool:
    return bool(value.values.dtype == _STRINGS)


def arithmetic(operation: np.ufunc, left: Value, right: Value) -> Value:
    """Apply `+ - * / // % **`, `minimum` or `maximum`."""
    _require_numbers(left, right)
    a, b = _matched(left, right)
    result = _exactly(operation, a, b) if _is_whole(a) and _is_whole(b) else None
    if result is None:
        result = operation(_as_floats(a), _as_floats(b))
    elif "f" in (left.values.dtype.kind, right.values.dtype.kind):
        result = result.astype(np.float64)
    return _result(result, left, right)


def comparison(operation: np.ufunc, left: Value, right: Value) -> Value:
    """Apply `== != < <= > >=`. A comparison with a missing value is false."""
    left, right = _decoded(left, right.codes), _decoded(right, left.codes)
    if is_text(left) != is_text(right):
        raise ValueError("text and numbers do not mix")
    return _false_where_missing(operation(*_matched(left, right)), left, right)


def contains(part: Value, whole: Value) -> Value:
    """Apply `part in whole` to text."""
    if not (is_text(part) and is_text(whole)):
        raise ValueError("`in` looks for text in text, or for a value in a [list]")
    return _false_where_missing(np.strings.find(*_matched(whole, part)) >= 0, part, whole)


def absolute(value: Value) -> Value:
    if _is_whole(value.values):
        return arithmetic(np.maximum, value, negative(value))
    _require_numbers(value)
    return _result(np.abs(value.values), value)


def negative(value: Value) -> Value:
    if value.values.dtype.kind == "f":
        return _result(-value.values, value)
    return arithmetic(np.subtract, constant(0), value)


def each(function: np.ufunc, value: Value) -> Value:
    """Apply a function of floats, such as `sqrt`, to every number."""
    _require_numbers(value)
    return _result(function(_as_floats(value.values)), value)


def clip(value: Value, low: Value, high: Value) -> Value:
    return arithmetic(np.minimum, arithmetic(np.maximum, value, low), high)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Choose between two values: row by row or, if the condition has columns, one by one."""
    if is_text(if_true) != is_text(if_false):
        raise ValueError("text and numbers do not mix")
    holds = _false_where_missing(_is_set(condition.values), condition).values
    a, b = _by_rows(*_with_common_type([if_true, if_false]))
    chosen = np.where(*_by_rows(holds, a, b))
    holds_somewhere, holds_throughout = _flat(holds).any(axis=1), _flat(holds).all(axis=1)
    missing = (holds_somewhere & if_true.missing) | (~holds_throughout & if_false.missing)
    return _result(chosen, if_true, if_false)._replace(missing=missing)


def side_by_side(members: Sequence[Value]) -> Value:
    """Make `[a, b]`: the columns of all the members, in order."""
    if not members:
        raise ValueError("an empty list has no value")
    _require_numbers(*members)
    parts = [_flat(values) for values in _with_common_type(members)]
    (rows,) = np.broadcast_shapes(*(len(part) for part in parts))
    joined = np.hstack([np.broadcast_to(part, (rows, part.shape[1])) for part in parts])
    return _result(joined, *members)._replace(names=None)


def over_columns(function: Callable[..., Array], value: Value) -> Value:
    """Reduce the columns of each row to one of them, or to a bool: `min`, `max`, `any`, `all`."""
    _require_numbers(value)
    return _result(function(_flat(value.values), axis=1), value)._replace(names=None)


def summed(function: Callable[..., Array], value: Value) -> Value:
    """Apply `sum`, `mean` or `norm` to each row. Floats are added in float64, then rounded."""
    _require_numbers(value)
    rows = _flat(value.values)
    if function is np.sum and _is_whole(rows):
        total = function(rows.astype(_whole_type(_magnitude(rows) * rows.shape[1])), axis=1)
    else:
        total = function(rows.astype(np.float64), axis=1).astype(_float_type(rows))
    return _result(total, value)._replace(names=None)


def normal(mean: Value, std: Value, keys: Value) -> Value:
    """Draw a number for each column of each row. `keys` has a uint64 per row, which decides it."""
    # By the method of Box and Muller.
    radii = np.sqrt(-2 * np.log1p(-_fractions(keys, 0, mean, std)))
    draws = radii * np.cos(2 * np.pi * _fractions(keys, 1, mean, std))
    return arithmetic(np.add, mean, arithmetic(np.multiply, std, Value(draws, is_untyped=True)))


def uniform(low: Value, high: Value, keys: Value) -> Value:
    """As `normal`, evenly between two bounds."""
    draws = Value(_fractions(keys, 0, low, high), is_untyped=True)
    width = arithmetic(np.subtract, high, low)
    return arithmetic(np.add, low, arithmetic(np.multiply, width, draws))


def _fractions(keys: Value, stream: int, *shaped: Value) -> Array:
    """Return numbers from 0 up to 1, in rows as wide as those of the `shaped` values.

    Each is a hash of its row's key and its column, so no block depends on the ones before it.
    """
    _require_numbers(*shaped)
    lined_up = _by_rows(*(each.values for each in shaped))
    row_shape = np.broadcast_shapes(*(each.shape[1:] for each in lined_up))
    columns = scrambled(2 * np.arange(math.prod(row_shape), dtype=np.uint64) + np.uint64(stream))
    bits = scrambled(keys.values[:, None] ^ columns)
    return np.asarray((bits >> np.uint64(11)) / 2**53).reshape(len(bits), *row_shape)


def _result(values: Array, *operands: Value) -> Value:
    """Return `values`, with what follows from the operands that they were computed from."""
    missing: Any = False
    for operand in operands:
        missing = missing | operand.missing
    fitting = (each.names for each in operands if each.values.shape[1:] == values.shape[1:])
    names = next(filter(None, fitting), None) if values.ndim > 1 else None
    is_untyped = all(each.is_untyped or each.values.dtype == bool for each in operands)
    return Value(values, missing, names, is_untyped=is_untyped)


def _false_where_missing(flags: Array, *operands: Value) -> Value:
    result = _result(flags, *operands)
    present = np.atleast_1d(np.logical_not(result.missing))
    return result._replace(values=np.logical_and(*_by_rows(flags, present)), missing=False)


def _decoded(value: Value, codes: Mapping[str, int] | None) -> Value:
    """Turn a word into its number, if the other side of the comparison has such words."""
    if codes is None or not is_text(value) or value.values.size != 1:
        return value
    word = value.values.item()
    if word not in codes:
        raise ValueError(f"{word!r} is not one of {', '.join(map(repr, codes))}")
    return constant(codes[word])


def _exactly(operation: np.ufunc, a: Array, b: Array) -> Array | None:
    """Return the result on whole numbers, or None where it is no whole number of a sane size."""
    size_a, size_b = _magnitude(a), _magnitude(b)
    if operation is np.divide:
        return None
    if operation is np.power:
        if b.min(initial=0) < 0 or size_a.bit_length() * size_b > _MOST_BITS:
            return None
        largest = size_a**size_b
    else:
        largest = size_a * size_b if operation is np.multiply else size_a + size_b
    if largest.bit_length() > _MOST_BITS:
        return None
    dtype = _whole_type(max(largest, size_a, size_b))
    a, b = a.astype(dtype), b.astype(dtype)
    if operation in (np.floor_divide, np.mod) and not b.all():
        # Division by zero gives NaN or infinity, as it does for floats.
        exact = operation(a, np.where(b == 0, 1, b)).astype(np.float64)
        return np.where(b == 0, operation(_as_floats(a), 0.0), exact)
    result: Array = operation(a, b)
    return result


def _magnitude(whole: Array) -> int:
    return max(-int(whole.min(initial=0)), int(whole.max(initial=0)))


def _whole_type(largest: int) -> type:
    return np.int64 if largest < 2**63 else object


def _matched(left: Value, right: Value) -> list[Array]:
    """Return two operands in types and shapes in which NumPy gives the intended result."""
    return _by_rows(_adapted(left, right), _adapted(right, left))


def _adapted(value: Value, other: Value) -> Array:
    """Return the values of one operand, as the other one needs them."""
    values, beside = value.values, other.values
    if values.dtype == bool and beside.dtype.kind == "f":
        return np.asarray(values, beside.dtype)
    if not value.is_untyped or other.is_untyped or is_text(value):
        return np.asarray(values)
    if values.ndim == 2 and beside.ndim > 2:
        # A vector such as [r, g, b] goes along the last axis.
        values = np.expand_dims(values, tuple(range(1, beside.ndim - 1)))
    if beside.dtype.kind == "f":
        return np.asarray(values, beside.dtype)
    is_wide = _is_whole(beside) and beside.dtype.itemsize == 8
    if is_wide and values.dtype.kind == "f" and values.size == 1 and values.item().is_integer():
        # 1e9 is a whole number too, and must not turn a timestamp into a float.
        return np.full(values.shape, int(values.item()))
    return np.asarray(values)


def _with_common_type(values: Sequence[Value]) -> list[Array]:
    """Return the arrays in one type. Constants take that of the floats among them."""
    typed = [each.values.dtype for each in values if not each.is_untyped]
    dtype = np.result_type(*(each.values.dtype for each in values))
    if any(each.kind == "f" for each in typed):
        dtype = np.result_type(*typed)
    elif dtype.kind == "f" and all(_is_whole(each.values) for each in values):
        # NumPy would make floats of signed and unsigned 64-bit integers.
        dtype = np.dtype(object)
    return [each.values.astype(dtype, copy=False) for each in values]


def _by_rows(*arrays: Array) -> list[Array]:
    """Line arrays up by their rows, where NumPy would line up their last axes."""
    rank = max(array.ndim for array in arrays)
    lined_up = [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]
    try:
        np.broadcast_shapes(*(array.shape[1:] for array in lined_up))
    except ValueError:
        shapes = " and ".join(str(array.shape[1:]) for array in arrays if array.ndim > 1)
        raise ValueError(
            f"rows of the shapes {shapes} do not go together; pick columns, as in x[0:2]"
        ) from None
    return lined_up


def _flat(values: Array) -> Array:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _is_set(values: Array) -> Array:
    if values.dtype == _STRINGS:
        return np.asarray(values != "")
    return np.asarray(values.astype(bool) & (values == values))


def _is_whole(values: Array) -> bool:
    return values.dtype.kind in "biuO"


def _float_type(values: Array) -> np.dtype[Any]:
    """float16 overflows at 65,504, so it is worked on as float32."""
    is_float = values.dtype.kind == "f"
    return np.promote_types(values.dtype, np.float32) if is_float else np.dtype(np.float64)


def _as_floats(values: Array) -> Array:
    return values.astype(_float_type(values), copy=False)


def _require_numbers(*values: Value) -> None:
    if any(map(is_text, values)):
        raise ValueError("text and numbers do not mix")
