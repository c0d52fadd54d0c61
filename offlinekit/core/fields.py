"""A field: an array that is read in pieces, along its first axis, only when asked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from offlinekit.core.types import TEXT, Array, IndexArray, Shape

Kind: TypeAlias = Literal["float", "integer", "bool", "text", "image"]

BLOCK_BYTES = 4 << 20
# Reading through a gap smaller than this is cheaper than starting another read.
_GAP_BYTES = 128 << 10
_TEXT_BYTES = 256


class Field(ABC):
    """An array with a row per step. Index it like a NumPy array to read some of it.

    Subclasses set `shape` and `dtype` and implement `read`, which must be thread-safe. Callers
    never write into what `read` or `take` returns: it may be shared.
    """

    shape: Shape
    dtype: np.dtype[Any]
    # Set on a field that is read straight from a canonical file: what the manifest records.
    recorded_digest: str | None = None
    # Whether reading is mostly Python, or calls into h5py, so that threads do not speed it up.
    holds_gil = False

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Return rows `start` to `stop`, where 0 <= start <= stop <= len(self)."""

    def take(self, rows: IndexArray) -> Array:
        """Return the given rows, which may repeat and come in any order."""
        if len(rows) == 0:
            return self.empty(0)
        gaps = np.diff(rows)
        if (gaps < 0).any():
            ordered, positions = np.unique(rows, return_inverse=True)
            return self.take(ordered)[positions]
        far = np.flatnonzero(gaps > max(1, _GAP_BYTES // self.row_bytes)) + 1
        step = self.gathered_rows
        edges = np.arange(rows[0] // step + 1, rows[-1] // step + 1) * step
        cuts = sorted({*far.tolist(), *rows.searchsorted(edges).tolist()})
        result = self.empty(len(rows))
        for first, last in pairwise([0, *cuts, len(rows)]):
            start = int(rows[first])
            span = self.read(start, int(rows[last - 1]) + 1)
            # The indices are in range; "clip" spares NumPy a buffered copy.
            span.take(rows[first:last] - start, axis=0, out=result[first:last], mode="clip")
        return result

    def stored_frames(self, start: int, stop: int) -> list[bytes] | None:
        """Return each row as the zlib stream it is stored as, if it is, to be copied as it is."""
        return None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_shape(self) -> Shape:
        return self.shape[1:]

    @property
    def row_bytes(self) -> int:
        item = _TEXT_BYTES if self.dtype == TEXT else self.dtype.itemsize
        return max(1, math.prod(self.row_shape) * item)

    @property
    def block_rows(self) -> int:
        """Rows per block. It depends on shape and dtype alone, so results never vary with it."""
        return max(1, BLOCK_BYTES // self.row_bytes)

    @property
    def gathered_rows(self) -> int:
        """`take` reads within one such stretch of rows at a time."""
        return self.block_rows

    @property
    def kind(self) -> Kind:
        return kind_of(self.row_shape, self.dtype)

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
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"row out of range: there are {len(self)}")
        return np.where(rows < 0, rows + len(self), rows)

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


def channel_axis(row_shape: Shape, dtype: np.dtype[Any]) -> int | None:
    """Return the axis of an image row that holds its channels, or None if it is no image.

    A row of shape (H, W) counts as (H, W, 1). Small grids, such as 7 x 7 tiles, are not images.
    """
    if dtype.kind not in "uif" or len(row_shape) not in (2, 3):
        return None
    smallest = 8 if dtype == np.uint8 and len(row_shape) == 3 else 32
    first, middle, last = (*row_shape, 1)[:3]
    if last <= 16 and last <= first and min(first, middle) >= smallest:
        return 2
    if first <= 16 and min(middle, last) >= smallest:
        return 0
    return None


def kind_of(row_shape: Shape, dtype: np.dtype[Any]) -> Kind:
    if dtype == TEXT:
        return "text"
    if channel_axis(row_shape, dtype) is not None:
        return "image"
    return "bool" if dtype.kind == "b" else "float" if dtype.kind == "f" else "integer"


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype == TEXT else dtype.name
