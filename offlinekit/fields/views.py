"""Fields made of other fields. A view copies nothing until it is read.

Much here works on `offsets`: where each of several parts (episodes, shards, runs) starts when they
are laid end to end, and then their total. Parts of 3 and 2 rows have the offsets [0, 3, 5].
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from offlinekit.base.types import Array, BoolArray, IndexArray, Shape
from offlinekit.fields.field import Field, Route
from offlinekit.fields.meaning import UNSTATED, Meaning, agreed, column_count

# Up to this many runs are read one by one; more are gathered in one vectorised step.
_FEW_RUNS = 8
# From this many rows on, it pays to look at whether they are in order.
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


def blocks_of_parts(offsets: IndexArray, rows: int) -> list[tuple[int, int]]:
    """Return half-open ranges of whole parts: one starts at or after each multiple of `rows`."""
    firsts = np.flatnonzero(np.diff(offsets[:-1] // max(1, rows), prepend=-1)).tolist()
    return list(pairwise([*firsts, len(offsets) - 1]))


def spread(values: Array, offsets: IndexArray, rows: IndexArray) -> Array:
    """Return, for each row, the value of the part in which it lies."""
    if np.ndim(rows) == 1 and len(rows) > _MANY_ROWS and not (rows[1:] < rows[:-1]).any():
        # For rows in order it is much faster to find the parts among the rows.
        first, last = part_range(offsets, rows[0], rows[-1] + 1)
        if last - first < len(rows):
            counts = np.diff(rows.searchsorted(offsets[first : last + 1]))
            return np.repeat(values[first:last], counts, axis=0)
    return values[offsets.searchsorted(rows, "right") - 1]


def split_rows(offsets: IndexArray, rows: IndexArray) -> list[tuple[int, IndexArray, IndexArray]]:
    """Return (part, places among `rows`, rows within the part) for each part that they touch."""
    parts = spread(np.arange(len(offsets) - 1), offsets, rows)
    return [(part, places, rows[places] - offsets[part]) for part, places in grouped(parts)]


def grouped(numbers: IndexArray) -> list[tuple[int, IndexArray]]:
    """Return each distinct number, with the places at which it stands."""
    if len(numbers) == 1:  # As for a sampler's single item, where the steps below would show.
        return [(int(numbers[0]), np.zeros(1, np.int64))]
    order, ordered = np.arange(len(numbers)), numbers
    if (numbers[1:] < numbers[:-1]).any():
        order = np.argsort(numbers, kind="stable")
        ordered = numbers[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(order)]
    return [(int(ordered[a]), order[a:b]) for a, b in pairwise(edges) if b > a]


def gathered(field: Field, routes: Sequence[Route]) -> Array:
    """Read the rows of `field` that `routes` lead to: the `take` of any field that has `route`."""
    if len(routes) == 1:
        return routes[0].field.take(routes[0].rows)
    result = field.empty(sum(len(route.rows) for route in routes))
    for route in routes:
        result[route.places] = route.field.take(route.rows)
    return result


def positions(ordered: IndexArray, wanted: IndexArray) -> tuple[IndexArray, BoolArray]:
    """Return where each wanted number is among distinct ordered ones, and whether it is there."""
    if len(ordered) == 0:
        return np.zeros_like(wanted), np.zeros(len(wanted), bool)
    places = ordered.searchsorted(wanted).clip(max=len(ordered) - 1)
    return places, ordered[places] == wanted


class Runs:
    """Row numbers, kept as runs of consecutive rows: 4, 5, 6, 9 is 3 from 4, 1 from 9."""

    def __init__(self, starts: IndexArray, lengths: IndexArray) -> None:
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        # A run that carries on where the last one stopped is merged into it.
        begins = np.ones(len(starts), bool)
        begins[1:] = starts[1:] != (starts + lengths)[:-1]
        self.offsets = offsets_of(lengths)[np.append(begins, True)]
        self.starts = starts[begins]
        self._shifts = self.starts - self.offsets[:-1]

    @classmethod
    def of_rows(cls, rows: IndexArray) -> "Runs":
        return cls(rows, np.ones(len(rows), np.int64))

    @classmethod
    def repeating_last(cls, offsets: IndexArray, is_repeated: BoolArray) -> "Runs":
        """Return all the rows of some parts, with the last row twice in those that are marked."""
        starts = np.column_stack([offsets[:-1], offsets[1:] - 1]).ravel()
        return cls(starts, np.column_stack([np.diff(offsets), is_repeated]).ravel())

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def at(self, places: IndexArray) -> IndexArray:
        """Return the row numbers at these places in the list."""
        return places + spread(self._shifts, self.offsets, places)

    def places_of(self, rows: IndexArray) -> IndexArray:
        """Return the places in the list at which any of these increasing rows stands."""
        firsts = rows.searchsorted(self.starts)
        counts = rows.searchsorted(self.starts + np.diff(self.offsets)) - firsts
        hits = Runs(firsts, counts)
        places: IndexArray = rows[hits.between(0, len(hits))] - self._shifts.repeat(counts)
        return places

    def between(self, start: int, stop: int) -> IndexArray:
        return self.at(np.arange(start, stop))

    def spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the rows at places `start:stop`, as the start and stop of each run."""
        return [
            (int(self.starts[run]) + low, int(self.starts[run]) + high)
            for run, low, high in overlaps(self.offsets, start, stop)
        ]


class _Rearranged(Field):
    """A view whose rows are all rows of the fields below it, so they stay encoded as they are."""

    def __init__(self, rows: int, below: Sequence[Field], description: Meaning) -> None:
        self.below, self.description = tuple(below), description
        self.shape, self.dtype = (rows, *below[0].row_shape), below[0].dtype
        encodings = {part.encoding for part in below if len(part)}
        self.encoding = encodings.pop() if len(encodings) == 1 else None


class Described(_Rearranged):
    """Another field under a new description."""

    def __init__(self, base: Field, description: Meaning) -> None:
        super().__init__(len(base), [base], description)
        self.recorded_digest = base.recorded_digest

    def read(self, start: int, stop: int) -> Array:
        return self.below[0].read(start, stop)

    def take(self, rows: IndexArray) -> Array:
        return self.below[0].take(rows)

    def route(self, rows: IndexArray) -> list[Route]:
        return [Route(np.arange(len(rows)), self.below[0], rows)]


def with_description(base: Field, description: Meaning) -> Field:
    """Return `base` under this description. Raises ValueError, with the cause, if it cannot be."""
    if description == base.description:
        return base
    cause = description.misfit(base.row_shape, base.dtype)
    if cause:
        raise ValueError(cause)
    return Described(base, description)


def described(base: Field, **changes: Any) -> Field:
    """Return `base` with a part of its description changed: `described(field, units="m")`."""
    kind = base.description.kind and base.kind
    return with_description(base, replace(base.description, **{"kind": kind, **changes}))


class Taken(_Rearranged):
    """Some rows of another field."""

    def __init__(self, base: Field, runs: Runs) -> None:
        super().__init__(len(runs), [base], base.description)
        self.runs = runs

    def read(self, start: int, stop: int) -> Array:
        first, last = part_range(self.runs.offsets, start, stop)
        if last - first > _FEW_RUNS:
            return self.take(np.arange(start, stop))
        return _joined([self.below[0].read(*span) for span in self.runs.spans(start, stop)], self)

    def take(self, rows: IndexArray) -> Array:
        return self.below[0].take(self.runs.at(rows))

    def route(self, rows: IndexArray) -> list[Route]:
        return [Route(np.arange(len(rows)), self.below[0], self.runs.at(rows))]


def take(base: Field, rows: Runs | IndexArray) -> Field:
    """Return a view of these rows, or `base` itself if they are all its rows, in order."""
    runs = rows if isinstance(rows, Runs) else Runs.of_rows(rows)
    is_whole = len(runs) == len(base) and runs.starts.tolist() == [0]
    return base if is_whole else Taken(base, runs)


def first_rows(base: Field, count: int) -> Field:
    return take(base, Runs(np.array([0]), np.array([count])))


class Concatenated(_Rearranged):
    """Fields of one row shape and dtype, end to end."""

    def __init__(self, parts: Sequence[Field]) -> None:
        self.offsets = offsets_of([len(part) for part in parts])
        description = agreed((part.description for part in parts), parts[0].row_shape)
        if description.kind == "bytes":
            parts = [part if part.kind == "bytes" else as_bytes(part) for part in parts]
        super().__init__(int(self.offsets[-1]), parts, description)

    def read(self, start: int, stop: int) -> Array:
        touched = overlaps(self.offsets, start, stop)
        return _joined([self.below[part].read(low, high) for part, low, high in touched], self)

    def take(self, rows: IndexArray) -> Array:
        return gathered(self, self.route(rows))

    def route(self, rows: IndexArray) -> list[Route]:
        split = split_rows(self.offsets, rows)
        return [Route(places, self.below[part], inner) for part, places, inner in split]


def concatenate(parts: Sequence[Field]) -> Field:
    if len(parts) == 1:
        return parts[0]
    # Nesting would grow without bound when one dataset is appended to again and again.
    nested = (p.below if isinstance(p, Concatenated) and not p.location else (p,) for p in parts)
    return Concatenated([inner for part in nested for inner in part])


class Mapped(Field):
    """A function of the same rows of other fields. It must treat each row on its own.

    Pass a module-level function or a `partial` of one, so that the view can be pickled. Only the
    caller knows which names and units still hold after the function, so none do by default.
    """

    def __init__(
        self, function: Callable[..., Array], *inputs: Field, description: Meaning = UNSTATED
    ) -> None:
        self.function, self.below, self.description = function, inputs, description
        sample = function(*(field.empty(0) for field in inputs))
        self.shape, self.dtype = (len(inputs[0]), *sample.shape[1:]), sample.dtype

    def read(self, start: int, stop: int) -> Array:
        step = self._most_rows
        if step and stop - start > step:
            pieces = pairwise([*range(start, stop, step), stop])
            return np.concatenate([self.read(*piece) for piece in pieces])
        return self.function(*(field.read(start, stop) for field in self.below))

    def take(self, rows: IndexArray) -> Array:
        step = self._most_rows
        if step and len(rows) > step:
            return np.concatenate(
                [self.take(rows[i : i + step]) for i in range(0, len(rows), step)]
            )
        return self.function(*(field.take(rows) for field in self.below))

    @cached_property
    def _most_rows(self) -> int | None:
        """How many rows to compute at once, where the inputs are much larger than the result.

        One block of 64 x 64 frames is made from a gigabyte of 720p ones, for example.
        """
        if not self.is_numeric:
            return None  # The size of its rows is found by reading some, which asks this.
        widest = max(self.below, key=lambda field: field.row_bytes)
        return widest.block_rows if widest.row_bytes > 2 * self.row_bytes else None


class Patched(_Rearranged):
    """A field with some rows, given in increasing order, replaced by the rows of another."""

    def __init__(self, base: Field, rows: IndexArray, patches: Field) -> None:
        super().__init__(len(base), [base, patches], base.description)
        self.rows = rows

    def read(self, start: int, stop: int) -> Array:
        base, patches = self.below
        values = base.read(start, stop)
        first, last = self.rows.searchsorted([start, stop]).tolist()
        if last > first:
            values = values.copy()
            values[self.rows[first:last] - start] = patches.read(first, last)
        return values

    def take(self, rows: IndexArray) -> Array:
        base, patches = self.below
        places, numbers = self._patches_among(rows)
        if len(places) == len(rows):
            return patches.take(numbers)
        values = base.take(rows)
        if len(places):
            values = values.copy()
            values[places] = patches.take(numbers)
        return values

    def route(self, rows: IndexArray) -> list[Route]:
        base, patches = self.below
        places, numbers = self._patches_among(rows)
        others = np.delete(np.arange(len(rows)), places)
        return [Route(others, base, rows[others]), Route(places, patches, numbers)]

    def _patches_among(self, rows: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return which of `rows` are patched, by their places, and the number of each patch."""
        if len(rows) and (rows[1:] > rows[:-1]).all():
            # Patches are few, so where possible they are looked up among the rows.
            first, last = self.rows.searchsorted([rows[0], rows[-1] + 1])
            places, is_wanted = positions(rows, self.rows[first:last])
            return places[is_wanted], first + np.flatnonzero(is_wanted)
        numbers, is_patched = positions(self.rows, rows)
        return np.flatnonzero(is_patched), numbers[is_patched]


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
    """Few flags are set, so they are followed through views, rather than read through them."""
    if isinstance(flags, Constant):
        return np.arange(len(flags) if flags.value else 0)
    if isinstance(flags, Concatenated):
        parts = zip(flags.offsets, flags.below, strict=False)
        return np.concatenate([first + true_rows(part) for first, part in parts])
    if isinstance(flags, Patched):
        base, patches = map(true_rows, flags.below)
        kept = base[~positions(flags.rows, base)[1]]
        return np.sort(np.concatenate([kept, flags.rows[patches]]))
    if isinstance(flags, Taken) and _is_made_of_constants(flags):
        return flags.runs.places_of(true_rows(flags.below[0]))
    # A whole block of flags has millions of rows, and a view takes 8 bytes a row to number them.
    edges = [*range(0, len(flags), 1 << 18), len(flags)]
    found = [start + np.flatnonzero(flags.read(start, stop)) for start, stop in pairwise(edges)]
    return np.concatenate([np.empty(0, np.int64), *found])


def _is_made_of_constants(field: Field) -> bool:
    """Then the rows that a view leaves out cost nothing to look at, and cannot be faulty."""
    if isinstance(field, _Rearranged):
        return all(map(_is_made_of_constants, field.below))
    return isinstance(field, Constant)


def cast(base: Field, dtype: DTypeLike) -> Field:
    if base.dtype == dtype:
        return base
    return Mapped(partial(np.asarray, dtype=dtype), base, description=base.description)


def as_bytes(base: Field) -> Field:
    """Return a field of the kind `bytes`, with any text in `base` as its UTF-8."""
    return Mapped(_utf8, base, description=replace(base.description, kind="bytes"))


def _utf8(values: Array) -> Array:
    items = (item.encode() if isinstance(item, str) else item for item in values.flat)
    return np.fromiter(items, values.dtype, values.size).reshape(values.shape)


def reshape_rows(base: Field, row_shape: Shape) -> Field:
    if base.row_shape == row_shape:
        return base
    description = replace(base.description, space=None)
    if column_count(row_shape) != column_count(base.row_shape):
        description = Meaning(timing=description.timing, origin=description.origin)
    return Mapped(partial(_reshaped, row_shape), base, description=description)


def _reshaped(row_shape: Shape, values: Array) -> Array:
    return values.reshape(len(values), *row_shape)


def _joined(pieces: list[Array], field: Field) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces) if pieces else field.empty(0)
