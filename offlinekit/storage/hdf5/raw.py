"""Reads an HDF5 file's structure and plain arrays from its bytes, without the HDF5 library.

The library takes about 200 microseconds to open and read a small array, and a file of episodes is
little else. `tree` therefore tries this module first. It knows only what h5py writes by default,
which is the oldest form of each structure ("HDF5 File Format Specification", levels 0A to 2A).
Anything else, damage included, raises one of `UNUSUAL`, and `tree` asks the library after all.

Each group or array has a header, a list of *messages* that give its shape, type, layout and
attributes. A group's members and an array's chunks are each listed in a B-tree.
"""

import math
import os
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from h5py import h5t, string_dtype

from offlinekit.base.types import Array, Shape
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import BLOCK_BYTES
from offlinekit.storage.hdf5.guards import SIGNATURE, padded
from offlinekit.storage.inputs import Descriptor

UNUSUAL = (ValueError, TypeError, LookupError, OverflowError, OSError, struct.error)

# The types of message.
DATASPACE, DATATYPE, LAYOUT, ATTRIBUTE, SYMBOL_TABLE = 0x01, 0x03, 0x08, 0x0C, 0x11
_CONTINUATION = 0x10
_KNOWN = frozenset((DATASPACE, DATATYPE, LAYOUT, ATTRIBUTE, SYMBOL_TABLE))
# Padding, fill values and times. Filters, external storage and new-style links are in neither set.
_IGNORED = frozenset((0x00, 0x04, 0x05, 0x12))
# The flag of a message that only points to one stored elsewhere.
_SHARED = 0x02

# Bounds that keep a damaged file from taking long.
_MOST_HEADER_BLOCKS = 64
_MOST_STRUCTURE_BYTES = 16 << 20
_MOST_TREE_LEVELS = 6

_READ_AHEAD_BYTES = 1024
_MOST_FRAMINGS = 8

# By the superblock's version: the sizes of addresses and lengths, the base address, the root's.
_SUPERBLOCKS = {0: "<13xBB9xQ32xQ", 2: "<9xBBxQ16xQ", 3: "<9xBBxQ16xQ"}
_HEADER = struct.Struct("<BxHII4x")  # Version, messages, references, bytes.
_MESSAGE = struct.Struct("<HHB3x")  # Type, bytes, flags.
_TREE_NODE = struct.Struct("<4sBBH16x")  # Signature, type, level, children.
_SYMBOL_NODE = struct.Struct("<4s2xH")  # Signature, members.
_SYMBOL = struct.Struct("<QQI20x")  # Where its name starts, its address, its cache type.
_NAME_HEAP = struct.Struct("<4s4xQ8xQ")  # Signature, bytes, address.
_PAIR = struct.Struct("<QQ")
_SOFT_LINK = 2
# Variable-length text lies in a "global heap", and its value is a reference to it.
_TEXT_TYPE = b"\x19\x01"
_TEXT_REFERENCE = struct.Struct("<IQI")  # Bytes, the heap's address, the number there.
_TEXT_HEAP = struct.Struct("<4s4xQ")  # Signature, bytes.
_HEAP_OBJECT = struct.Struct("<H6xQ")  # Number, bytes.

# A header's messages, by type.
Messages: TypeAlias = dict[int, list[bytes]]
# A group's members by name: the name as it is stored, and the address if it is a hard link.
Links: TypeAlias = dict[str, tuple[bytes, int | None]]


def require(condition: object) -> None:
    if not condition:
        raise ValueError("left to the HDF5 library")


class _Framing(NamedTuple):
    """Where the messages lie in a block of a header.

    Every episode's `actions` has messages of the same types and sizes, though their content
    differs. So a block is walked once, and the others like it are split in a single call.
    """

    layout: struct.Struct
    prefixes: tuple[bytes, ...]
    # The type of each message that is read, and its body's place among what `layout` unpacks.
    wanted: list[tuple[int, int]]


def _framing_of(block: bytes) -> _Framing:
    prefixes: list[bytes] = []
    layout, wanted, at = "", [], 0
    while at < len(block):
        kind, size, flags = _MESSAGE.unpack_from(block, at)
        if kind not in _IGNORED:
            if kind != _CONTINUATION:
                require(kind in _KNOWN and not flags & _SHARED)
            # Each message unpacks as a prefix and then a body.
            wanted.append((kind, 2 * len(prefixes) + 1))
        prefixes.append(block[at : at + _MESSAGE.size])
        layout += f"{_MESSAGE.size}s{size}s"
        at += _MESSAGE.size + size
    require(at == len(block))
    return _Framing(struct.Struct(layout), tuple(prefixes), wanted)


@lru_cache(256)
def _framings(size: int) -> list[_Framing]:
    """Return the list of the framings that were met last in blocks of this size, in any file."""
    return []


def _split(block: bytes) -> tuple[_Framing, tuple[bytes, ...]]:
    """Return a block's framing, and each of its messages' prefix and body in turn."""
    known = _framings(len(block))
    for framing in known:
        parts = framing.layout.unpack(block)
        if parts[::2] == framing.prefixes:
            return framing, parts
    framing = _framing_of(block)
    known[:] = [framing, *known[: _MOST_FRAMINGS - 1]]
    return framing, framing.layout.unpack(block)


class RawFile(Descriptor):
    """An open HDF5 file, as bytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.size = os.fstat(self.number).st_size
        # The members of its large groups, by path: listing one costs as much as many episodes.
        self.listings: dict[Hashable, Links] = {}
        # The address and the objects of the heap that was read last. Neighbours share one.
        self._heap: tuple[int, dict[int, bytes]] = -1, {}
        # The address and the bytes of the last read. A structure's parts follow one another.
        self._window = 0, b""

    @cached_property
    def root_header(self) -> Messages | None:
        """None if this module cannot read the file at all. Empty if only the root is unusual."""
        header: Messages | None = None
        with suppress(*UNUSUAL):
            block = self._structure(0, 72)
            require(block.startswith(SIGNATURE))
            *sizes, base, root = struct.unpack_from(_SUPERBLOCKS[block[8]], block)
            require(sizes == [8, 8] and base == 0)
            header = {}
            header = self.messages(root)
        return header

    def read_into(self, buffer: Array, address: int) -> None:
        require(os.preadv(self.number, [buffer.data], address) == buffer.nbytes)

    def _structure(self, address: int, size: int) -> bytes:
        start, data = self._window
        if not start <= address <= start + len(data) - size:
            if size > _MOST_STRUCTURE_BYTES:
                raise ValueError("it is too large")
            start, data = address, os.pread(self.number, size + _READ_AHEAD_BYTES, address)
            if len(data) < size:
                raise ValueError("it is cut short")
            self._window = start, data
        return data[address - start : address - start + size]

    def messages(self, address: int) -> Messages:
        """Read the header of a group or an array."""
        version, remaining, _, size = _HEADER.unpack(self._structure(address, _HEADER.size))
        require(version == 1)
        found: Messages = {}
        blocks = [(address + _HEADER.size, size)]
        for block in blocks:
            framing, parts = _split(self._structure(*block))
            remaining -= len(framing.prefixes)
            for kind, place in framing.wanted:
                if kind == _CONTINUATION:
                    require(len(blocks) < _MOST_HEADER_BLOCKS)
                    blocks.append(_PAIR.unpack(parts[place]))
                else:
                    found.setdefault(kind, []).append(parts[place])
        require(remaining == 0)
        return found

    def links(self, symbol_table: bytes) -> Links:
        """List a group, all of whose members must be hard links, in order of their names."""
        tree, heap = _PAIR.unpack(symbol_table)
        signature, size, address = _NAME_HEAP.unpack(self._structure(heap, _NAME_HEAP.size))
        require(signature == b"HEAP")
        names = self._structure(address, size)
        links: Links = {}
        for _, node in self._tree_entries(tree, 0, _PAIR):
            signature, count = _SYMBOL_NODE.unpack(self._structure(node, _SYMBOL_NODE.size))
            require(signature == b"SNOD" and count)
            symbols = self._structure(node + _SYMBOL_NODE.size, count * _SYMBOL.size)
            for start, address, cache_type in _SYMBOL.iter_unpack(symbols):
                stored = names[start : names.index(0, start)]
                name = stored.decode()
                is_sound_name = name and "/" not in name and name not in links
                require(is_sound_name and cache_type < _SOFT_LINK)
                links[name] = stored, address
        return links

    def text(self, reference: bytes) -> bytes:
        size, address, number = _TEXT_REFERENCE.unpack_from(reference)
        heap = self._heap
        if heap[0] != address:
            heap = self._heap = address, self._heap_objects(address)
        text = heap[1][number]
        require(len(text) == size and b"\0" not in text)
        return text

    def _heap_objects(self, address: int) -> dict[int, bytes]:
        signature, size = _TEXT_HEAP.unpack(self._structure(address, _TEXT_HEAP.size))
        require(signature == b"GCOL")
        data = self._structure(address, size)
        objects = {}
        at = _TEXT_HEAP.size
        while at + _HEAP_OBJECT.size <= len(data):
            number, size = _HEAP_OBJECT.unpack_from(data, at)
            if number == 0:  # The free space, which comes last.
                break
            at += _HEAP_OBJECT.size
            objects[number] = data[at : at + size]
            at += padded(size)
        return objects

    def chunks(self, tree: int, rank: int) -> Iterator[tuple[int, ...]]:
        """Yield (size, filter mask, *corner, address) for each chunk, in order of their corners."""
        return self._tree_entries(tree, 1, _chunk_entry(rank))

    def _tree_entries(
        self, node: int, tree_type: int, entry: struct.Struct, above: int = _MOST_TREE_LEVELS
    ) -> Iterator[tuple[int, ...]]:
        """Go through the entries at the bottom of a B-tree. Each is a key and then an address."""
        header = self._structure(node, _TREE_NODE.size)
        signature, found_type, level, count = _TREE_NODE.unpack(header)
        is_sound = signature == b"TREE" and found_type == tree_type and level < above
        require(is_sound and (count or above == _MOST_TREE_LEVELS))  # Only a root may be empty.
        entries = entry.iter_unpack(self._structure(node + _TREE_NODE.size, count * entry.size))
        if level == 0:
            return entries
        below = (self._tree_entries(child, tree_type, entry, level) for *_, child in entries)
        return chain.from_iterable(below)


@cache
def _chunk_entry(rank: int) -> struct.Struct:
    return struct.Struct(f"<II{rank}Q8xQ")


@lru_cache(1024)
def shape_of(dataspace: bytes) -> Shape:
    version, rank = dataspace[:2]
    require(version == 1)
    return struct.unpack_from(f"<{rank}Q", dataspace, 8)


def dtype_of(datatype: bytes) -> np.dtype[Any]:
    return _native_dtypes()[datatype.rstrip(b"\0")]


@cache
def _native_dtypes() -> dict[bytes, np.dtype[Any]]:
    """The types whose bytes NumPy takes as they are, by the library's own message for each."""
    dtypes = {}
    for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"):
        encoded = h5t.py_create(np.dtype(code), logical=True).encode()
        message = encoded[2:]  # It follows two bytes that say what was encoded.
        dtypes[message.rstrip(b"\0")] = np.dtype(code)
    return dtypes


def attributes(file: RawFile, header: Messages, wanted: Callable[[str], bool]) -> dict[str, Array]:
    """Return the attributes whose names are `wanted`, in order of their names."""
    messages = {}
    for message in header.get(ATTRIBUTE, ()):
        require(message[0] == 1)  # Its version.
        name = message[8 : message.index(0, 8)].decode()
        if wanted(name):
            messages[name] = message
    return {name: _attribute_value(file, messages[name]) for name in sorted(messages)}


def _attribute_value(file: RawFile, message: bytes) -> Array:
    """The message holds a name, a type and a shape, each padded to 8 bytes, and then the value."""
    sizes = struct.unpack_from("<2x3H", message)
    name_bytes, type_bytes, shape_bytes = map(padded, sizes)
    type_at = 8 + name_bytes
    shape_at = type_at + type_bytes
    value_at = shape_at + shape_bytes
    datatype, shape = message[type_at:shape_at], shape_of(message[shape_at:value_at])
    if datatype.startswith(_TEXT_TYPE) and shape == ():
        return held(np.array(file.text(message[value_at:]), string_dtype()))
    return np.ndarray(shape, dtype_of(datatype), message[value_at:]).copy()


# Arrays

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
        self._file, self._layout = file, messages[LAYOUT][0]
        self.shape = shape_of(messages[DATASPACE][0])
        self.dtype = dtype_of(messages[DATATYPE][0])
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
        if stop == start:
            return values
        if self.offset is None:
            self._fill_from_chunks(values, start, stop)
        else:
            row_bytes = values.nbytes // len(values)
            self._file.read_into(values, self.offset + start * row_bytes)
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
            chunk = np.ndarray(sides, self.dtype, data, address - first)
            values[in_values] = chunk[in_chunk]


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
    no_filters_skipped = 0
    index = [(chunk_bytes, no_filters_skipped, *corner) for corner in product(*grid)]
    return tuple(sides), chunk_bytes, index


@lru_cache(64)
def _overlaps(shape: Shape, sides: Shape, start: int, stop: int) -> list[tuple[int, Box, Box]]:
    """For each chunk that holds some of these rows: its number, that part, and where it goes."""
    rows = _cut_axis(start, stop, sides[0])
    inner_axes = [
        _cut_axis(0, length, side) for length, side in zip(shape[1:], sides[1:], strict=True)
    ]
    chunks_in_a_band = math.prod(map(len, inner_axes))
    first_chunk = start // sides[0] * chunks_in_a_band
    overlaps = []
    for number, cuts in enumerate(product(rows, *inner_axes), first_chunk):
        in_chunk, in_values = zip(*cuts, strict=True)
        overlaps.append((number, in_chunk, in_values))
    return overlaps


def _cut_axis(start: int, stop: int, side: int) -> list[tuple[slice, slice]]:
    """Cut a range where chunks meet. Returns each part as a slice of its chunk and of the range."""
    cuts = []
    for corner in range(start // side * side, stop, side):
        low, high = max(corner, start), min(corner + side, stop)
        cuts.append((slice(low - corner, high - corner), slice(low - start, high - start)))
    return cuts
