"""A field: an array that is read in pieces, along its first axis, only when asked.

Fields form trees. A leaf reads from a file or from memory, and a view (see `views`) is made of
the fields `below` it. `walk`, `rebuilt` and `origins` answer questions about a whole tree.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from offlinekit.base.types import TEXT, Array, IndexArray, Shape
from offlinekit.fields.meaning import (
    UNSTATED,
    Kind,
    Meaning,
    channel_axis,
    column_count,
    conflict,
    default_kind,
    joined,
    possible_kinds,
)

BLOCK_BYTES = 4 << 20
# Reading through a gap smaller than this is cheaper than starting another read.
_GAP_BYTES = 128 << 10
# Blocks of text are sized by the longest text in this many evenly spaced rows.
_SAMPLED_TEXTS = 32
_LEAST_TEXT_BYTES = 256


class Route(NamedTuple):
    """Where some of the rows that were asked for come from: `asked[places]` is `field[rows]`."""

    places: IndexArray
    field: "Field"
    rows: IndexArray


class Location(NamedTuple):
    """An array in a canonical file or folder of shards, which a thin file can refer to."""

    path: Path
    # Of the file's manifest, or of the folder's index.
    digest: str
    array: str


class Field(ABC):
    """An array with a row per step. Index it like a NumPy array to read some of it.

    Subclasses set `shape` and `dtype` and implement `read`, which must be thread-safe. Callers
    never write into what `read` or `take` returns: it may be shared.
    """

    shape: Shape
    dtype: np.dtype[Any]
    description: Meaning = UNSTATED
    # The fields that this one is made of, if it is a view.
    below: tuple["Field", ...] = ()
    # The codec, such as "jpeg" or "av1", if every row is a frame that is stored in it.
    encoding: str | None = None
    # Set on a field that is read straight from a canonical file: where it lies, and the digest
    # that the manifest records for its values.
    location: Location | None = None
    recorded_digest: str | None = None

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Return rows `start` to `stop`, where 0 <= start <= stop <= len(self)."""

    def take(self, rows: IndexArray) -> Array:
        """Return the given rows, which may repeat and come in any order."""
        if len(rows) == 0:
            return self.empty(0)
        if (rows[1:] < rows[:-1]).any():
            lowest, highest = int(rows.min()), int(rows.max())
            if highest - lowest < len(rows) // 2:  # As in windows that overlap.
                return self.read(lowest, highest + 1).take(rows - lowest, axis=0)
            ordered, positions = np.unique(rows, return_inverse=True)
            return self.take(ordered)[positions]
        result = self.empty(len(rows))
        for first, last in pairwise([0, *self._cuts(rows), len(rows)]):
            start = int(rows[first])
            span = self.read(start, int(rows[last - 1]) + 1)
            # The indices are in range; "clip" spares NumPy a buffered copy.
            span.take(rows[first:last] - start, axis=0, out=result[first:last], mode="clip")
        return result

    def _cuts(self, rows: IndexArray) -> list[int]:
        """Split ordered rows into groups that are read at once: close together, and bounded."""
        after_gaps = np.flatnonzero(np.diff(rows) > max(1, _GAP_BYTES // self.row_bytes)) + 1
        step = self.gathered_rows
        edges = np.arange(rows[0] // step + 1, rows[-1] // step + 1) * step
        return sorted({*after_gaps.tolist(), *rows.searchsorted(edges).tolist()})

    def route(self, rows: IndexArray) -> Iterable[Route] | None:
        """Say from which fields these rows are passed on unchanged. None if they are made here."""
        return None

    def stamp(self, start: int, stop: int) -> str | None:
        """Return text that stays the same only if these rows do, without reading them.

        `--resume` relies on it. None means that this field cannot tell.
        """
        return None

    @property
    def holds_gil(self) -> bool:
        """Whether reading is mostly Python, or calls into h5py, so that threads do not help."""
        return any(field.holds_gil for field in self.below)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_shape(self) -> Shape:
        return self.shape[1:]

    @property
    def row_bytes(self) -> int:
        item = self._text_bytes if self.dtype == TEXT else self.dtype.itemsize
        return max(1, math.prod(self.row_shape) * item)

    @cached_property
    def _text_bytes(self) -> int:
        rows = range(0, len(self), len(self) // _SAMPLED_TEXTS + 1)
        longest = max(
            (len(text) for row in rows for text in self.read(row, row + 1).flat), default=0
        )
        return max(_LEAST_TEXT_BYTES, 1 << longest.bit_length())

    @property
    def block_rows(self) -> int:
        """Rows per block. It depends on the data alone, so results never vary with the machine."""
        return max(1, BLOCK_BYTES // self.row_bytes)

    @property
    def gathered_rows(self) -> int:
        """The most rows that `take` reads at once. Its reads never cross a multiple of this."""
        return self.block_rows

    @property
    def kind(self) -> Kind:
        """`float`, `integer`, `bool`, `text`, `bytes` or `image`: as declared, or by the shape."""
        declared = self.description.kind
        if declared is None:
            return default_kind(self.row_shape, self.dtype)
        # Tokens that were declared float, and then cast, are integers and still no image.
        kinds = possible_kinds(self.row_shape, self.dtype)
        return declared if declared in kinds else kinds[0]

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers or booleans, as images do, rather than text or bytes."""
        return self.dtype != TEXT

    @property
    def channel_axis(self) -> int | None:
        """The axis of a row that holds an image's channels: 0 or 2. None if it is no image."""
        if self.kind != "image":
            return None
        axis = channel_axis(self.row_shape, self.dtype)
        if axis is not None:
            return axis
        first, _, last = (*self.row_shape, 1)[:3]
        return 0 if last > max(first, 4) else 2

    def column_label(self, column: int) -> str:
        """Return a column's name, or else its number."""
        return self.description.name_of(column) or str(column)

    def empty(self, rows: int) -> Array:
        return np.empty((rows, *self.row_shape), self.dtype)

    def spans(self) -> list[tuple[int, int]]:
        """Return the start and stop of each block."""
        return list(pairwise([*range(0, len(self), self.block_rows), len(self)]))

    def blocks(self) -> Iterator[Array]:
        for start, stop in self.spans():
            yield self.read(start, stop)

    def __getitem__(self, index: Any) -> Any:
        rows, *inner = index if isinstance(index, tuple) and index else (index,)
        if rows is Ellipsis or (isinstance(rows, tuple) and not rows):
            return self[:][index]
        if isinstance(rows, slice):
            span = range(*rows.indices(len(self)))
            if span.step == 1:
                values = self.read(span.start, span.start + len(span))
            else:
                values = self.take(np.arange(span.start, span.stop, span.step))
            return np.require(values, requirements="W")[(slice(None), *inner)]
        wanted = self._row_numbers(np.asarray(rows))
        values = np.require(self.take(wanted.ravel()), requirements="W")
        if wanted.ndim == 1 and not inner:
            return values
        return values[(np.arange(wanted.size).reshape(wanted.shape)[()], *inner)]

    def _row_numbers(self, index: Array) -> IndexArray:
        if index.dtype == bool and index.shape == (len(self),):
            return np.flatnonzero(index)
        if index.size and index.dtype.kind not in "iu":
            raise IndexError(f"index rows with integers, a slice, or {len(self)} booleans")
        rows = index.astype(np.int64)
        if not rows.size:
            return rows
        lowest = rows.min()
        if lowest < -len(self) or rows.max() >= len(self):
            raise IndexError(f"row out of range: there are {len(self)}")
        return rows if lowest >= 0 else np.where(rows < 0, rows + len(self), rows)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype=dtype)

    def __repr__(self) -> str:
        return f"<Field {self.shape} {dtype_name(self.dtype)}>"


class ArrayField(Field):
    """A field that is already in memory."""

    def __init__(self, values: Array) -> None:
        self.values = values.view()
        self.values.flags.writeable = False
        self.shape, self.dtype = values.shape, values.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.values[start:stop]

    def take(self, rows: IndexArray) -> Array:
        return self.values[rows]


def walk(field: Field) -> Iterator[Field]:
    """Yield a field and all those under it."""
    yield field
    for part in field.below:
        yield from walk(part)


def rebuilt(field: Field, replace_leaf: Callable[[Field], Field]) -> Field:
    """Return the same views over other leaves, such as memory maps of the same arrays."""
    if not field.below:
        return replace_leaf(field)
    view = copy(field)
    view.below = tuple(rebuilt(part, replace_leaf) for part in field.below)
    return view


def origins(
    field: Field, rows: IndexArray, stop_at: Callable[[Field], bool] = lambda field: False
) -> Iterator[Route]:
    """Follow rows down through the views that leave them unchanged, to the fields that make them.

    This is how a writer finds frames that it can copy without decoding them.

    Args:
        stop_at: Whether to go no further down than a field, though it passes rows on.
    """
    routes = None if stop_at(field) else field.route(rows)
    if routes is None:
        yield Route(np.arange(len(rows)), field, rows)
        return
    for route in routes:
        if len(route.rows):
            for origin in origins(route.field, route.rows, stop_at):
                yield origin._replace(places=route.places[origin.places])


def disagreement(first: Field, second: Field) -> str | None:
    """Return what two fields of one row shape state differently: `the units m against mm`."""
    return conflict(first.description, second.description, column_count(first.row_shape))


def joined_description(parts: Sequence[Field]) -> Meaning:
    """Return the description of these fields, flattened and joined into one vector per row."""
    return joined([(part.description, part.row_shape) for part in parts])


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype == TEXT else dtype.name
