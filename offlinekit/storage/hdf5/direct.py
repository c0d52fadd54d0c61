"""Groups and arrays that are read without the HDF5 library, where they are plain enough.

The library takes about 200 microseconds to open and read a small array, and a Minari file is
little else. Whatever `headers` does not know goes to the library after all, with the same result.
"""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice, product
from typing import TypeAlias

import numpy as np
from h5py import h5i, h5l

from offlinekit.core.fields import BLOCK_BYTES
from offlinekit.core.types import Array, Shape
from offlinekit.storage.hdf5 import headers
from offlinekit.storage.hdf5.headers import UNUSUAL, Bytes, Messages, require
from offlinekit.storage.hdf5.tree import Group, Leaf

AnyGroup: TypeAlias = "QuickGroup | Group"
AnyLeaf: TypeAlias = "QuickLeaf | Leaf"
Box: TypeAlias = tuple[slice, ...]

_CONTIGUOUS, _CHUNKED = b"\x03\x01", b"\x03\x02"
# With more, the chunks cost more than the opening, and the library is quicker with those.
_MOST_CHUNKS = 512
# Chunks are read in one call, if no more than this and their own size lies between them.
_SLACK_BYTES = 256 << 10


class QuickRoot:
    """The root group, which the library lists: its index may be of any kind."""

    def __init__(self, group: Group) -> None:
        self.group = group
        made = h5i.get_file_id(group.id).get_create_plist()
        is_usual = made.get_sizes() == (8, 8) and not made.get_userblock()
        self.bytes = group.file.handle(Bytes) if is_usual else None

    def member(self, name: str) -> "AnyGroup | AnyLeaf":
        with suppress(*UNUSUAL, RuntimeError):
            link = self.group.id.links.get_info(name.encode())
            if self.bytes and link.type == h5l.TYPE_HARD:
                return _node(self.group, self.bytes, name, link.u)
        return self.group[name]


def _node(root: Group, file: Bytes, path: str, address: int) -> "QuickGroup | QuickLeaf":
    messages = file.messages(address)
    kind = QuickGroup if headers.SYMBOL_TABLE in messages else QuickLeaf
    return kind(root, file, path, messages)


class QuickGroup:
    """Like `Group`, for one member at a time."""

    def __init__(self, root: Group, file: Bytes, path: str, messages: Messages) -> None:
        self._root, self._file, self._path = root, file, path
        self._attributes = messages.get(headers.ATTRIBUTE, [])
        self._links = file.links(messages[headers.SYMBOL_TABLE][0])

    @cached_property
    def _slow(self) -> Group:
        return self._root.group(self._path)

    def names(self) -> list[str]:
        return list(self._links)

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def __getitem__(self, name: str) -> "AnyGroup | AnyLeaf":
        try:
            return _node(self._root, self._file, f"{self._path}/{name}", self._links[name])
        except UNUSUAL:
            return self._slow[name]

    def attrs(self, wanted: Callable[[str], bool]) -> dict[str, Array]:
        try:
            messages = {headers.attribute_name(message): message for message in self._attributes}
            return {n: headers.attribute_value(messages[n]) for n in messages if wanted(n)}
        except UNUSUAL:
            return self._slow.attrs(wanted)


class QuickLeaf:
    """Like `Leaf`, for unfiltered native numbers with at least one row."""

    def __init__(self, root: Group, file: Bytes, path: str, messages: Messages) -> None:
        self._root, self._file, self._path = root, file, path
        self.shape = headers.shape_of(messages[headers.DATASPACE][0])
        self.dtype = self.stored_dtype = headers.dtype_of(messages[headers.DATATYPE][0])
        self._size = math.prod(self.shape) * self.dtype.itemsize
        require(self.shape and 0 < self._size <= file.size)
        self._layout = messages[headers.LAYOUT][0]

    @property
    def where(self) -> str:
        return f"{self._root.file.name}: {self._path}"

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        try:
            is_chunked = self._layout.startswith(_CHUNKED)
            return self._from_chunks(start, stop) if is_chunked else self._contiguous(start, stop)
        except UNUSUAL:
            return self._root.leaf(self._path)[rows]

    stored = __getitem__

    def _contiguous(self, start: int, stop: int) -> Array:
        kind, address, size = struct.unpack_from("<2sQQ", self._layout)
        require((kind, size) == (_CONTIGUOUS, self._size))
        row_bytes = size // self.shape[0]
        data = self._file.at(address + start * row_bytes, (stop - start) * row_bytes)
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, data)

    def _from_chunks(self, start: int, stop: int) -> Array:
        rank = len(self.shape)
        axes, tree, *lengths, item_bytes = struct.unpack_from(f"<2xBQ{rank + 1}I", self._layout)
        require((axes, item_bytes) == (rank + 1, self.dtype.itemsize))
        sides, size = tuple(lengths), math.prod(lengths) * item_bytes
        require(size <= BLOCK_BYTES)  # The library can read a part of a chunk.
        chunks = list(islice(self._file.chunks(tree, rank), _MOST_CHUNKS + 1))
        # Every chunk must be there: one that was never written stands for the fill value.
        require([chunk[:-1] for chunk in chunks] == _whole_index(self.shape, sides, size))
        if sides == self.shape:
            return np.ndarray(sides, self.dtype, self._file.at(chunks[0][-1], size))[start:stop]

        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        if not (pieces := _pieces(self.shape, sides, start, stop)):
            return values
        addresses = [chunks[index][-1] for index, _, _ in pieces]
        first, span = min(addresses), max(addresses) + size - min(addresses)
        require(span <= 2 * size * len(pieces) + _SLACK_BYTES)
        data = self._file.at(first, span)
        for address, (_, part, place) in zip(addresses, pieces, strict=True):
            values[place] = np.ndarray(sides, self.dtype, data, address - first)[part]
        return values


@lru_cache(64)
def _whole_index(shape: Shape, sides: Shape, size: int) -> list[tuple[int, ...]]:
    """Return what `Bytes.chunks` gives, but for the addresses, when no chunk is absent."""
    grid = [range(0, length, side) for length, side in zip(shape, sides, strict=True)]
    require(math.prod(map(len, grid)) <= _MOST_CHUNKS)
    return [(size, 0, *corner) for corner in product(*grid)]


@lru_cache(64)
def _pieces(shape: Shape, sides: Shape, start: int, stop: int) -> list[tuple[int, Box, Box]]:
    """For each chunk that holds some of these rows: its number, that part, and where it goes."""
    axes = []
    for axis, (length, side) in enumerate(zip(shape, sides, strict=True)):
        first, last = (0, length) if axis else (start, stop)
        ends = [(at, max(at, first), min(at + side, last)) for at in range(0, length, side)]
        axes.append([(slice(a - at, b - at), slice(a - first, b - first)) for at, a, b in ends])
    return [
        (index, tuple(part for part, _ in chunk), tuple(place for _, place in chunk))
        for index, chunk in enumerate(product(*axes))
        if chunk[0][0].start < chunk[0][0].stop
    ]
