"""The few HDF5 structures that make up an episode as h5py writes it, read from their bytes.

Only the oldest form of each is known here (see "HDF5 File Format Specification", levels 1A to 2A).
Anything else, damage included, raises one of `UNUSUAL`, and is then left to the HDF5 library.
"""

import os
import struct
import weakref
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from h5py import h5t

from offlinekit.core.types import Array, Shape

UNUSUAL = (ValueError, TypeError, LookupError, OverflowError, OSError, struct.error)

DATASPACE, DATATYPE, LAYOUT, ATTRIBUTE, SYMBOL_TABLE = 0x01, 0x03, 0x08, 0x0C, 0x11
_CONTINUATION = 0x10
# Padding, fill values and times. Filters, external storage and new-style links are not listed.
_IGNORED = frozenset((0x00, 0x04, 0x05, 0x12))
_KNOWN = frozenset((DATASPACE, DATATYPE, LAYOUT, ATTRIBUTE, SYMBOL_TABLE))
_SHARED = 0x02
_MOST_BLOCKS = 64
_MOST_STRUCTURE_BYTES = 1 << 20

_PREFIX, _MESSAGE = struct.Struct("<BxHII4x"), struct.Struct("<HHB3x")
_NODE, _SYMBOL = struct.Struct("<4sBBH16x"), struct.Struct("<QQI20x")
_HEAP, _PAIR = struct.Struct("<4s4xQ8xQ"), struct.Struct("<QQ")

Messages = dict[int, list[bytes]]


def require(condition: object) -> None:
    if not condition:
        raise ValueError("left to the HDF5 library")


class Bytes:
    """An open file whose addresses are 8 bytes wide and count from its first byte."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def at(self, address: int, size: int) -> bytes:
        require(address + size <= self.size)
        data = os.pread(self._descriptor, size, address)
        require(len(data) == size)
        return data

    def _structure(self, address: int, size: int) -> bytes:
        require(size <= _MOST_STRUCTURE_BYTES)
        return self.at(address, size)

    def messages(self, address: int) -> Messages:
        """Return the messages of an object's header, by type."""
        version, count, _, size = _PREFIX.unpack(self.at(address, _PREFIX.size))
        require(version == 1)
        found: Messages = {}
        blocks = [(address + _PREFIX.size, size)]
        for block in blocks:
            data, at = self._structure(*block), 0
            while at < len(data):
                kind, size, flags = _MESSAGE.unpack_from(data, at)
                at, count = at + _MESSAGE.size + size, count - 1
                if kind == _CONTINUATION:
                    require(len(blocks) < _MOST_BLOCKS)
                    blocks.append(_PAIR.unpack(data[at - size : at]))
                elif kind not in _IGNORED:
                    require(kind in _KNOWN and not flags & _SHARED)
                    found.setdefault(kind, []).append(data[at - size : at])
            require(at == len(data))
        require(count == 0)
        return found

    def links(self, symbol_table: bytes) -> dict[str, int]:
        """Return the address of each member of a group. All must be hard links."""
        tree, heap = _PAIR.unpack(symbol_table)
        signature, kind, level, count = _NODE.unpack(self.at(tree, _NODE.size))
        require((signature, kind, level) == (b"TREE", 0, 0))
        if not count:
            return {}
        signature, size, address = _HEAP.unpack(self.at(heap, _HEAP.size))
        require(signature == b"HEAP")
        names, links = self._structure(address, size), {}
        for _, node in _PAIR.iter_unpack(self.at(tree + _NODE.size, count * _PAIR.size)):
            signature, count = struct.unpack("<4s2xH", self.at(node, 8))
            require(signature == b"SNOD")
            for start, address, cached in _SYMBOL.iter_unpack(self.at(node + 8, count * 40)):
                name = names[start : names.index(0, start)].decode()
                require(cached < 2 and name and "/" not in name and name not in links)
                links[name] = address
        return links

    def chunks(self, node: int, rank: int, above: int = 4) -> Iterator[tuple[int, ...]]:
        """Yield (size, filter mask, *corner, address) for each chunk, in order of their corners."""
        signature, kind, level, count = _NODE.unpack(self.at(node, _NODE.size))
        require((signature, kind) == (b"TREE", 1) and level < above and count)
        entry = _chunk_entry(rank)
        entries = entry.iter_unpack(self._structure(node + _NODE.size, count * entry.size))
        if level == 0:
            yield from entries
        else:
            for *_, child in entries:
                yield from self.chunks(child, rank, level)


@cache
def _chunk_entry(rank: int) -> struct.Struct:
    return struct.Struct(f"<II{rank}Q8xQ")


@lru_cache(1024)
def shape_of(dataspace: bytes) -> Shape:
    require(dataspace[0] == 1)
    return struct.unpack_from(f"<{dataspace[1]}Q", dataspace, 8)


def dtype_of(datatype: bytes) -> np.dtype[Any]:
    return _dtypes()[datatype.rstrip(b"\0")]


@cache
def _dtypes() -> dict[bytes, np.dtype[Any]]:
    """The types whose bytes NumPy takes as they are, by the library's own encoding of each."""
    dtypes = map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
    return {h5t.py_create(d, logical=True).encode()[2:].rstrip(b"\0"): d for d in dtypes}


def attribute_name(message: bytes) -> str:
    require(message[0] == 1)
    return message[8 : message.index(0, 8)].decode()


def attribute_value(message: bytes) -> Array:
    name, datatype, dataspace = (-(-size // 8) * 8 for size in struct.unpack_from("<2x3H", message))
    at = 8 + name + datatype
    dtype, shape = dtype_of(message[8 + name : at]), shape_of(message[at : at + dataspace])
    return np.ndarray(shape, dtype, message[at + dataspace :]).copy()
