"""Reads a compressed array by rows, and decodes each of its stored chunks once.

A *band* is all the chunks that hold the same rows. To give one row, its whole band must be decoded,
so that is kept for the rows that follow. A camera's band can be large: h5py's usual chunks hold 32
frames or more. Several of those would push each other out of memory, so they are kept on disk, and
are decoded a *slab* at a time: some of the chunks along the second axis.
"""

import math
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, Shape
from offlinekit.storage import cache
from offlinekit.storage.inputs import StoredRows, raw_bytes
from offlinekit.storage.scratch import ScratchFile

# A slice of the rows and, unless each is a single number, one of the second axis.
Box: TypeAlias = tuple[slice, ...]
# Returns `array[box]`. The box starts and ends where chunks do, or where the array ends.
Decode: TypeAlias = Callable[[Box], Array]

# A band of up to this size stays in memory. A larger one is cut into slabs of about this size.
SLAB_BYTES = 4 << 20
_MOST_BYTES_ON_DISK = 2 << 30
_MOST_BANDS_ON_DISK = 64

_on_disk: cache.LruCache["_Band"] = cache.LruCache(_MOST_BYTES_ON_DISK)
_owner_keys: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
_naming = cache.Lock()


class Bands:
    """The bands of one array. Those of text always stay in memory.

    Args:
        owner: The array's file. Its bands go when it does.
        name: Of the array in that file. Two of these objects with one name share their bands.
        chunk: The shape of a chunk.
    """

    def __init__(
        self, owner: object, name: str, shape: Shape, dtype: np.dtype[Any], chunk: Shape
    ) -> None:
        self._owner, self._name = owner, name
        self._shape, self._dtype, self._rows = shape, dtype, chunk[0]
        self._bytes = min(chunk[0], shape[0]) * math.prod(shape[1:]) * dtype.itemsize
        self.is_large = self._bytes > SLAB_BYTES and chunk[0] > 1 and not dtype.hasobject
        # What follows the rows in the box of each slab.
        self._slabs: list[Box] = [()]
        if len(shape) > 1:
            width = max(1, shape[1])
            if self.is_large:
                chunks = SLAB_BYTES * shape[1] // (self._bytes * chunk[1])
                width = chunk[1] * max(1, chunks)
            starts = range(0, shape[1], width)
            self._slabs = [(slice(start, min(start + width, shape[1])),) for start in starts]

    def read(self, start: int, stop: int, decode: Decode) -> Array:
        if start == stop:
            return np.empty((0, *self._shape[1:]), self._dtype)
        numbers = range(start // self._rows, math.ceil(stop / self._rows))
        if len(numbers) == 1 and self._is_just(numbers[0], start, stop):
            return decode((slice(start, stop), *self._slabs[0]))
        values = np.empty((stop - start, *self._shape[1:]), self._dtype)
        for number in numbers:
            rows = self._rows_of(number)
            low, high = max(start, rows.start), min(stop, rows.stop)
            out = values[low - start : high - start]
            if self._is_just(number, low, high):
                out[:] = decode((rows, *self._slabs[0]))
            else:
                self._band(number).read(low - rows.start, out, decode)
        return values

    def _rows_of(self, number: int) -> slice:
        return slice(number * self._rows, min((number + 1) * self._rows, self._shape[0]))

    def _is_just(self, number: int, start: int, stop: int) -> bool:
        """Whether these rows are all of a band that is one slab, so that nothing need be kept."""
        return len(self._slabs) == 1 and self._rows_of(number) == slice(start, stop)

    def _band(self, number: int) -> "_Band":
        owner = _key_of(self._owner)
        weight = max(self._bytes, _MOST_BYTES_ON_DISK // _MOST_BANDS_ON_DISK)

        def key(number: int) -> Hashable:
            return owner, self._name, number

        def make() -> _Band:
            # Reading in order never comes back this far. A sampler does, and leaves rows unread.
            if self.is_large and key(number - 1) in _on_disk:
                earlier = _on_disk.pop(key(number - 2))
                if earlier is not None and earlier.unread_rows > 0:
                    _on_disk.put(key(number - 2), earlier, weight)
            return _Band(self._rows_of(number), self._slabs, on_disk=self.is_large)

        if not self.is_large:
            band: _Band = cache.recent.get(key(number), make, self._bytes)
            return band
        return _on_disk.get(key(number), make, weight)


def _key_of(owner: object) -> object:
    """Return what stands for an owner in the caches, without keeping it alive."""
    with _naming:
        if owner not in _owner_keys:
            _owner_keys[owner] = object()
            weakref.finalize(owner, _forget, _owner_keys[owner])
        return _owner_keys[owner]


def _forget(owner_key: object) -> None:
    keys: list[Any] = _on_disk.keys()
    for key in keys:
        if key[0] is owner_key:
            _on_disk.pop(key)


class _Band:
    """A band that is decoded when it is first read. The threads that want it share the work."""

    def __init__(self, rows: slice, slabs: list[Box], *, on_disk: bool) -> None:
        self._rows, self._slabs, self._on_disk = rows, slabs, on_disk
        self._decoded: list[Array | StoredRows | None] = [None] * len(slabs)
        self._locks = [threading.Lock() for _ in slabs]
        self._writing = threading.Lock()
        self._file: ScratchFile | None = None
        # Only roughly: a row that is read twice counts twice.
        self.unread_rows = rows.stop - rows.start

    def read(self, start: int, out: Array, decode: Decode) -> None:
        """Fill `out` with the band's rows from `start` on."""
        self.unread_rows -= len(out)
        # A slab that another thread is decoding is left for last.
        waiting = list(range(len(self._slabs)))
        while waiting:
            free = (number for number in waiting if not self._locks[number].locked())
            number = next(free, waiting[0])
            waiting.remove(number)
            slab = self._slab(number, decode)
            stop = start + len(out)
            rows = slab.read(start, stop) if isinstance(slab, StoredRows) else slab[start:stop]
            out[:, *self._slabs[number]] = rows

    def _slab(self, number: int, decode: Decode) -> Array | StoredRows:
        with self._locks[number]:
            slab = self._decoded[number]
            if slab is not None:
                return slab
            values = decode((self._rows, *self._slabs[number]))
            with suppress(DataError):  # With no room on disk, it is decoded again when wanted.
                self._decoded[number] = self._written(values) if self._on_disk else values
            return values

    def _written(self, values: Array) -> StoredRows:
        with self._writing:
            if self._file is None:
                self._file = ScratchFile()
            offset = self._file.write(raw_bytes(values))
        return StoredRows(self._file, offset, values.shape, values.dtype)
