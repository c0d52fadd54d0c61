"""Recognises arrays whose rows are files or other bytes, rather than text or numbers.

People store a JPEG per step in many ways: as fixed-length strings, as variable-length bytes, or as
rows of uint8 that are padded with zeros. A reader passes each per-step array to `recognised`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import h5py
import numpy as np

from offlinekit.core.description import Description
from offlinekit.core.dtypes import as_byte_string
from offlinekit.core.fields import BLOCK_BYTES, Field
from offlinekit.core.types import TEXT, Array, IndexArray, Shape
from offlinekit.core.views import Runs
from offlinekit.storage.hdf5.tree import Leaf
from offlinekit.storage.media.pictures import PictureFrames

Stored: TypeAlias = Leaf | Field | Array | Sequence[Any]

BYTES = Description(kind="bytes")
# No JPEG or PNG file is shorter than this.
_SHORTEST_PICTURE = 64
# Strings are read this many rows at a time at first, when nothing is known of their size.
_FIRST_ROWS = 64


def recognised(stored: Stored, where: str, shape: Shape | None = None) -> Field | None:
    """Return the field that an array holds if it is pictures or bytes, and None for any other.

    Args:
        stored: The array as its file has it, before any bytes are turned into text.
        where: How messages refer to it.
        shape: The shape of one frame, if the source states it.
    """
    if isinstance(stored, list | tuple):
        stored = _objects(stored)
    if not isinstance(stored, Leaf | Field | np.ndarray) or not stored.shape or not stored.shape[0]:
        return None
    dtype = stored.stored_dtype if isinstance(stored, Leaf) else stored.dtype
    if dtype == np.uint8 and len(stored.shape) == 2 and stored.shape[1] >= _SHORTEST_PICTURE:
        return PictureFrames.like_first(ByteRows(stored, is_padded=True), where, shape)
    if dtype.kind not in "SVO" or dtype.names or stored.shape[1:] not in ((), (1,)):
        return None

    sample = _stored_rows(stored, 0, min(_FIRST_ROWS if dtype.kind == "O" else 1, stored.shape[0]))
    if dtype.kind == "O" and not all(map(_is_bytes, sample.flat)):
        return None
    if frames := PictureFrames.like_first(ByteRows(stored, is_padded=True), where, shape):
        return frames
    if dtype.kind != "V" and _holds_text(stored, dtype):
        return None
    return ByteRows(stored, is_padded=False)


def _holds_text(stored: Leaf | Field | Array, dtype: np.dtype[Any]) -> bool:
    """Whether every row is UTF-8. An HDF5 array that says so is believed if its first rows are."""
    is_declared = getattr(h5py.check_string_dtype(dtype), "encoding", None) == "utf-8"
    rows = min(stored.shape[0], _FIRST_ROWS) if is_declared else stored.shape[0]
    start, count = 0, _FIRST_ROWS
    while start < rows:
        items = _stored_rows(stored, start, min(start + count, rows)).ravel().tolist()
        if any(isinstance(item, np.ndarray | bytearray) for item in items[:_FIRST_ROWS]):
            return False
        content = b"\n".join(item for item in items if isinstance(item, bytes))
        if not _is_text(content):
            return False
        start += count
        count = max(
            1, min(4 * count, BLOCK_BYTES * count // (len(content) + count * dtype.itemsize))
        )
    return True


def holds_byte_rows(leaf: Leaf) -> bool:
    """Whether an HDF5 array is of variable-length uint8, which is how we store bytes."""
    return len(leaf.shape) == 1 and h5py.check_vlen_dtype(leaf.stored_dtype) == np.dtype(np.uint8)


class ByteRows(Field):
    """Each row of an array as one `bytes` object.

    Args:
        is_padded: Whether zeros at the end of a row are padding. No JPEG or PNG ends in one.
    """

    description = BYTES

    def __init__(self, stored: Leaf | Field | Array, *, is_padded: bool) -> None:
        self.shape, self.dtype, self._is_padded = stored.shape[:1], TEXT, is_padded
        # A leaf would keep its file open, so it is found again for each read.
        self._leaf = (stored.file, stored.path) if isinstance(stored, Leaf) else None
        self._array = None if isinstance(stored, Leaf) else stored

    @property
    def holds_gil(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> Array:
        stored = self._leaf[0].root.leaf(self._leaf[1]) if self._leaf else self._array
        assert stored is not None
        values = _stored_rows(stored, start, stop)
        if values.dtype.kind == "O":
            items = list(map(as_byte_string, values.flat))
        else:
            # Not `tolist`, which drops the zeros at the end of a fixed-length string.
            items = [values[row : row + 1].tobytes() for row in range(len(values))]
        return _objects([item.rstrip(b"\0") for item in items] if self._is_padded else items)

    def stamp(self, start: int, stop: int) -> str | None:
        return f"{self._leaf[0].stamp} {self._leaf[1]} {start} {stop}" if self._leaf else None

    def take(self, rows: IndexArray) -> Array:
        spans = Runs.of_rows(rows).spans(0, len(rows))
        return np.concatenate([self.empty(0), *(self.read(*span) for span in spans)])


def _stored_rows(stored: Leaf | Field | Array, start: int, stop: int) -> Array:
    if isinstance(stored, Leaf):
        return stored.stored(slice(start, stop))
    return stored.read(start, stop) if isinstance(stored, Field) else stored[start:stop]


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, TEXT, len(items))


def _is_bytes(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return bool(item.dtype == np.uint8 and item.ndim == 1)
    return isinstance(item, bytes | bytearray)


def _is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False
