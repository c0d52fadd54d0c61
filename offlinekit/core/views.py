"""Fields made of other fields. A view copies nothing until it is read."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, IndexArray, Shape

# Up to this many runs are read one by one; more are gathered in one vectorised step.
_FEW_RUNS = 8
_MANY_ROWS = 2048


def offsets_of(lengths: Sequence[int] | Array) -> IndexArray:
    """Return where each of a sequence of lengths starts, and then their total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def overlaps(offsets: IndexArray, start: int, stop: int) -> list[tuple[int, int, int]]:
    """Return (part, start in it, stop in it) for each part that rows `start:stop` touch."""
    first, last = part_range(offsets, start, stop)
    return [
        (part, max(start, low) - low, min(stop, high) - low)
        for part, (low, high) in enumerate(pairwise(offsets[first : last + 1].tolist()), first)
        if high > low
    ]


def part_range(offsets: IndexArray, start: int, stop: int) -> tuple[int, int]:
    """Return the half-open range of the parts that rows `start:stop` touch."""
    first = int(offsets.searchsorted(start, "right")) - 1
    return first, int(offsets.searchsorted(stop, "left")) if stop > start else first


def spread(values: Array, offsets: IndexArray, rows: IndexArray) -> Array:
    """Return, for each row, the value of the part in which it lies."""
    if np.ndim(rows) == 1 and len(rows) > _MANY_ROWS and not (rows[1:] < rows[:-1]).any():
        # For rows in order it is much faster to find the parts among the rows.
        first, last = part_range(offsets, rows[0], rows[-1] + 1)
        if last - first < len(rows):
            counts = np.diff(rows.searchsorted(offsets[first : last + 1]))
            return np.repeat(values[first:last], counts, axis=0)
    return values[offsets.searchsorted(rows, "right") - 1]


def positions(ordered: IndexArray, wanted: IndexArray) -> tuple[IndexArray, BoolArray]:
    """Return where each wanted number is among distinct ordered ones, and whether it is there."""
    if len(ordered) == 0:
        return np.zeros_like(wanted), np.zeros(len(wanted), bool)
    places = ordered.searchsorted(wanted).clip(max=len(ordered) - 1)
    return places, ordered[places] == wanted


class Runs:
    """A list of row numbers, kept as runs of consecutive rows."""

    def __init__(self, starts: IndexArray, lengths: IndexArray) -> None:
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        begins = np.ones(len(starts), bool)
        begins[1:] = starts[1:] != (starts + lengths)[:-1]
        self.offsets = offsets_of(lengths)[np.append(begins, True)]
        self.starts = starts[begins]
        self._shifts = self.starts - self.offsets[:-1]

    @classmethod
    def of_rows(cls, rows: IndexArray) -> "Runs":
        return cls(rows, np.ones(len(rows), np.int64))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def at(self, places: IndexArray) -> IndexArray:
        return places + spread(self._shifts, self.offsets, places)

    def between(self, start: int, stop: int) -> IndexArray:
        return self.at(np.arange(start, stop))

    def spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [
            (int(self.starts[run]) + low, int(self.starts[run]) + high)
            for run, low, high in overlaps(self.offsets, start, stop)
        ]


class Taken(Field):
    """Some rows of another field."""

    def __init__(self, base: Field, runs: Runs) -> None:
        self.base, self.runs, self.holds_gil = base, runs, base.holds_gil
        self.shape, self.dtype = (len(runs), *base.row_shape), base.dtype

    def read(self, start: int, stop: int) -> Array:
        first, last = part_range(self.runs.offsets, start, stop)
        if last - first > _FEW_RUNS:
            return self.take(np.arange(start, stop))
        return _joined([self.base.read(*span) for span in self.runs.spans(start, stop)], self)

    def take(self, rows: IndexArray) -> Array:
        return self.base.take(self.runs.at(rows))

    def stored_frames(self, start: int, stop: int) -> list[bytes] | None:
        return _all_frames([(self.base, *span) for span in self.runs.spans(start, stop)])


def take(base: Field, rows: Runs | IndexArray) -> Field:
    runs = rows if isinstance(rows, Runs) else Runs.of_rows(rows)
    whole = len(runs) == len(base) and runs.starts[:2].tolist() == [0]
    return base if whole else Taken(base, runs)


def first_rows(base: Field, count: int) -> Field:
    return take(base, Runs(np.array([0]), np.array([count])))


class Concatenated(Field):
    """Fields of one row shape and dtype, end to end."""

    def __init__(self, parts: Sequence[Field]) -> None:
        self.parts, self.holds_gil = list(parts), any(part.holds_gil for part in parts)
        self.offsets = offsets_of([len(part) for part in parts])
        self.shape, self.dtype = (int(self.offsets[-1]), *parts[0].row_shape), parts[0].dtype

    def read(self, start: int, stop: int) -> Array:
        touched = overlaps(self.offsets, start, stop)
        return _joined([self.parts[part].read(low, high) for part, low, high in touched], self)

    def take(self, rows: IndexArray) -> Array:
        parts = spread(np.arange(len(self.parts)), self.offsets, rows)
        present = np.flatnonzero(np.bincount(parts))
        if len(present) == 1:
            only = int(present[0])
            return self.parts[only].take(rows - self.offsets[only])
        result = self.empty(len(rows))
        for part in present:
            here = np.flatnonzero(parts == part)
            result[here] = self.parts[part].take(rows[here] - self.offsets[part])
        return result

    def stored_frames(self, start: int, stop: int) -> list[bytes] | None:
        touched = overlaps(self.offsets, start, stop)
        return _all_frames([(self.parts[part], low, high) for part, low, high in touched])


def concatenate(parts: Sequence[Field]) -> Field:
    return parts[0] if len(parts) == 1 else Concatenated(parts)


class Mapped(Field):
    """A function of the same rows of other fields. It must treat each row on its own.

    Pass a module-level function or a `partial` of one, so that the view can be pickled.
    """

    def __init__(self, function: Callable[..., Array], *inputs: Field) -> None:
        self.function, self.inputs = function, inputs
        self.holds_gil = any(field.holds_gil for field in inputs)
        sample = function(*(field.empty(0) for field in inputs))
        self.shape, self.dtype = (len(inputs[0]), *sample.shape[1:]), sample.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.function(*(field.read(start, stop) for field in self.inputs))

    def take(self, rows: IndexArray) -> Array:
        return self.function(*(field.take(rows) for field in self.inputs))


class Patched(Field):
    """A field with some rows, given in increasing order, replaced by the rows of another."""

    def __init__(self, base: Field, rows: IndexArray, patches: Field) -> None:
        self.base, self.rows, self.patches = base, rows, patches
        self.shape, self.dtype, self.holds_gil = base.shape, base.dtype, base.holds_gil

    def read(self, start: int, stop: int) -> Array:
        values = self.base.read(start, stop)
        first, last = self.rows.searchsorted([start, stop]).tolist()
        if last > first:
            values = values.copy()
            values[self.rows[first:last] - start] = self.patches.read(first, last)
        return values

    def take(self, rows: IndexArray) -> Array:
        if (rows[1:] > rows[:-1]).all() and len(rows):
            first, last = self.rows.searchsorted([rows[0], rows[-1] + 1])
            places, wanted = positions(rows, self.rows[first:last])
            places, patches = places[wanted], first + np.flatnonzero(wanted)
        else:
            patches, patched = positions(self.rows, rows)
            places, patches = np.flatnonzero(patched), patches[patched]
        if len(places) == len(rows):
            return self.patches.take(patches)
        values = self.base.take(rows)
        if len(places):
            values = values.copy()
            values[places] = self.patches.take(patches)
        return values


class Constant(Field):
    """The same value in every row."""

    def __init__(self, shape: Shape, value: Any, dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.value = np.asarray(value, self.dtype)

    def read(self, start: int, stop: int) -> Array:
        return np.broadcast_to(self.value, (stop - start, *self.row_shape))

    def take(self, rows: IndexArray) -> Array:
        return self.read(0, len(rows))


class RowNumbers(Field):
    """0, 1, 2 and so on: the input of a `Mapped` view that depends on position."""

    def __init__(self, rows: int) -> None:
        self.shape, self.dtype = (rows,), np.dtype(np.int64)

    def read(self, start: int, stop: int) -> Array:
        return np.arange(start, stop)

    def take(self, rows: IndexArray) -> Array:
        return rows


def filled(base: Field, rows: IndexArray, value: Any) -> Field:
    """Return `base` with `value` in the given rows, which are in increasing order."""
    if len(rows) == 0:
        return base
    return Patched(base, rows, Constant((len(rows), *base.row_shape), value, base.dtype))


def flags_at(rows: IndexArray, length: int) -> Field:
    """Return a bool field that is true in the given rows alone."""
    return filled(Constant((length,), False, bool), rows, True)


def per_step(values: Array, offsets: IndexArray) -> Field:
    """Return a field that repeats each episode's value on all its rows."""
    return Mapped(partial(spread, values, offsets), RowNumbers(int(offsets[-1])))


def true_rows(flags: Field) -> IndexArray:
    found = [start + np.flatnonzero(flags.read(start, stop)) for start, stop in flags.spans()]
    return np.concatenate([np.empty(0, np.int64), *found])


def cast(base: Field, dtype: DTypeLike) -> Field:
    return base if base.dtype == dtype else Mapped(partial(np.asarray, dtype=dtype), base)


def reshape_rows(base: Field, row_shape: Shape) -> Field:
    return base if base.row_shape == row_shape else Mapped(partial(_reshaped, row_shape), base)


def _reshaped(row_shape: Shape, values: Array) -> Array:
    return values.reshape(len(values), *row_shape)


def _joined(pieces: list[Array], field: Field) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces) if pieces else field.empty(0)


def _all_frames(spans: list[tuple[Field, int, int]]) -> list[bytes] | None:
    frames: list[bytes] = []
    for field, start, stop in spans:
        if (stored := field.stored_frames(start, stop)) is None:
            return None
        frames += stored
    return frames
