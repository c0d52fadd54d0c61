"""Reads an uncompressed array of numbers straight from an HDF5 file's bytes.

As in `headers`, whatever is not of the plainest kind raises one of `headers.UNUSUAL`.
"""

import math
import struct
from functools import lru_cache
from itertools import islice, product
from typing import TypeAlias

import numpy as np

from offlinekit.core.fields import BLOCK_BYTES
from offlinekit.core.types import Array, Shape
from offlinekit.storage.hdf5 import headers
from offlinekit.storage.hdf5.headers import Messages, RawFile, require

Box: TypeAlias = tuple[slice, ...]

# How a layout message starts: its version, then its class.
_CONTIGUOUS, _CHUNKED = b"\x03\x01", b"\x03\x02"
# A chunked one goes on with the number of axes and the address of its index, then a chunk's sides.
_CHUNK_TREE = struct.Struct("<2xBQ")
# With more, the chunks cost more than the opening, and the library is quicker with those.
_MOST_CHUNKS = 512
# Chunks are read in one call, if no more than this and their own size lies between them.
_SLACK_BYTES = 256 << 10


class DirectArray:
    """An array of native numbers with at least one row, stored in one piece or in chunks."""

    def __init__(self, file: RawFile, messages: Messages) -> None:
        self._file, self._layout = file, messages[headers.LAYOUT][0]
        self.shape = headers.shape_of(messages[headers.DATASPACE][0])
        self.dtype = headers.dtype_of(messages[headers.DATATYPE][0])
        size = math.prod(self.shape) * self.dtype.itemsize
        require(self.shape and 0 < size <= file.size)
        # Where its bytes start, if they are in one piece.
        self.offset: int | None = None
        if not self._layout.startswith(_CHUNKED):
            layout, address, stored = struct.unpack_from("<2sQQ", self._layout)
            require((layout, stored) == (_CONTIGUOUS, size) and address + size <= file.size)
            self.offset = address

    def read(self, start: int, stop: int) -> Array:
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        if stop > start and self.offset is not None:
            self._file.read_into(values, self.offset + start * (values.nbytes // len(values)))
        elif stop > start:
            self._fill_from_chunks(values, start, stop)
        return values

    def _fill_from_chunks(self, values: Array, start: int, stop: int) -> None:
        axes, tree = _CHUNK_TREE.unpack_from(self._layout)
        stated = self._layout[_CHUNK_TREE.size :]
        sides, chunk_bytes, index = _chunking(self.shape, self.dtype.itemsize, axes, stated)
        chunks = list(islice(self._file.chunks(tree, len(sides)), len(index) + 1))
        # Every chunk must be there: one that was never written stands for the fill value.
        require([chunk[:-1] for chunk in chunks] == index)
        if sides == values.shape == self.shape:
            self._file.read_into(values, chunks[0][-1])
            return

        overlaps = _overlaps(self.shape, sides, start, stop)
        addresses = [chunks[number][-1] for number, _, _ in overlaps]
        first = min(addresses)
        span = max(addresses) + chunk_bytes - first
        require(span <= 2 * chunk_bytes * len(overlaps) + _SLACK_BYTES)
        data = np.empty(span, np.uint8)
        self._file.read_into(data, first)
        for address, (_, in_chunk, in_values) in zip(addresses, overlaps, strict=True):
            values[in_values] = np.ndarray(sides, self.dtype, data, address - first)[in_chunk]


@lru_cache(64)
def _chunking(
    shape: Shape, item_bytes: int, axes: int, stated: bytes
) -> tuple[Shape, int, list[tuple[int, ...]]]:
    """Return a chunk's shape and bytes, and the index of an array that lacks no chunk.

    The index is what `RawFile.chunks` gives, but for the addresses.
    """
    # HDF5 counts the bytes of an element as one more axis of a chunk.
    *sides, last = struct.unpack_from(f"<{axes}I", stated)
    require((len(sides), last) == (len(shape), item_bytes))
    chunk_bytes = math.prod(sides) * item_bytes
    require(chunk_bytes <= BLOCK_BYTES)  # The library can read a part of a chunk.
    grid = [range(0, length, side) for length, side in zip(shape, sides, strict=True)]
    require(math.prod(map(len, grid)) <= _MOST_CHUNKS)
    return tuple(sides), chunk_bytes, [(chunk_bytes, 0, *corner) for corner in product(*grid)]


@lru_cache(64)
def _overlaps(shape: Shape, sides: Shape, start: int, stop: int) -> list[tuple[int, Box, Box]]:
    """For each chunk that holds some of these rows: its number, that part, and where it goes."""
    wanted = [(start, stop), *((0, length) for length in shape[1:])]
    axes = [_cut_axis(low, high, side) for (low, high), side in zip(wanted, sides, strict=True)]
    first_chunk = start // sides[0] * math.prod(map(len, axes[1:]))
    return [
        (number, tuple(inside for inside, _ in cuts), tuple(place for _, place in cuts))
        for number, cuts in enumerate(product(*axes), first_chunk)
    ]


def _cut_axis(start: int, stop: int, side: int) -> list[tuple[slice, slice]]:
    """Cut a range where chunks meet. Returns each part as a slice of its chunk and of the range."""
    cuts = []
    for corner in range(start // side * side, stop, side):
        low, high = max(corner, start), min(corner + side, stop)
        cuts.append((slice(low - corner, high - corner), slice(low - start, high - start)))
    return cuts
