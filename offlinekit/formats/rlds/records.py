"""The two containers of a shard: TFRecord framing, around `tf.train.Example` messages.

    record    length (8 bytes), its CRC (4), an Example, its CRC (4)
    Example   field 1: Features       Features  field 1, repeated: (1: key, 2: Feature)
    Feature   field 1, 2 or 3: a list of bytes, of floats or of integers
    list      field 1: repeated for bytes; else the numbers, packed

Every protobuf field here is a tag, a length and that many bytes, so no library is needed.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import IO, Any

import numpy as np

from offlinekit.base.messages import import_extra
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views

BYTES, FLOATS, INTEGERS = 1, 2, 3
HEADER_BYTES, FOOTER_BYTES = 12, 4
# Protobuf's own limit.
MOST_RECORD_BYTES = (1 << 31) - 1


@cache
def crc_library() -> Any:
    return import_extra("google_crc32c", "rlds", "Reading or writing RLDS")


def checksum(data: bytes) -> bytes:
    """Return a CRC-32C as TFRecord stores it: rotated, and with a constant added."""
    crc = crc_library().value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_record(file: IO[bytes], example: bytes) -> None:
    length = struct.pack("<Q", len(example))
    file.writelines([length, checksum(length), example, checksum(example)])


def fields_in(data: bytes, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the number, start and stop of each field of the message in `data[start:stop]`."""
    while start < stop:
        tag, size, shift = data[start], 0, 0
        while True:
            start += 1
            size |= (data[start] & 0x7F) << shift
            shift += 7
            if data[start] < 0x80 or shift > 35:
                break
        start += 1
        if tag & 0x87 != 2 or start + size > stop:
            raise ValueError("it is not a tf.train.Example")
        yield tag >> 3, start, start + size
        start += size


def lists_in(example: bytes) -> Iterator[tuple[str, int, int, int]]:
    """Yield each key of an Example, with its list's kind, start and stop."""
    for _, *features in fields_in(example, 0, len(example)):
        for _, *entry in fields_in(example, *features):
            parts = {number: span for number, *span in fields_in(example, *entry)}
            key = example[slice(*parts[1])].decode()
            for kind, start, stop in fields_in(example, *parts.get(2, (0, 0))):
                yield key, kind, start, stop


def byte_strings(stored: bytes) -> list[bytes]:
    """Return the items of a list of bytes."""
    return [stored[start:stop] for _, start, stop in fields_in(stored, 0, len(stored))]


def floats(stored: bytes) -> Array:
    return np.frombuffer(b"".join(byte_strings(stored)), "<f4")


def integers(stored: bytes) -> Array:
    """Unpack varints: seven bits to a byte, the lowest first, and the top bit if more follow."""
    packed = np.frombuffer(b"".join(byte_strings(stored)), np.uint8)
    is_last = packed < 0x80
    if is_last.all():
        return packed.astype(np.int64)
    stops = np.flatnonzero(is_last) + 1
    sizes = np.diff(stops, prepend=0)
    starts = stops - sizes
    shifts = 7 * (np.arange(len(packed)) - np.repeat(starts, sizes))
    parts = (packed & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.bitwise_or.reduceat(parts, starts).view(np.int64)


@lru_cache(1 << 12)
def _head(number: int, size: int) -> bytes:
    """Return what stands before the `size` bytes of a field."""
    head = bytearray([number << 3 | 2])
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)


def byte_lists(items: Sequence[bytes], edges: IndexArray) -> list[bytes]:
    """Return the content of a list for each run of items, given where the runs meet."""
    # Every step of an episode usually has the same text.
    fields = {item: _head(1, len(item)) + item for item in set(items)}
    spans = pairwise(edges.tolist())
    return [b"".join(map(fields.__getitem__, items[start:stop])) for start, stop in spans]


def float_lists(values: Array, edges: IndexArray) -> list[bytes]:
    """As `byte_lists`, for numbers along one axis."""
    return _packed_lists(np.ascontiguousarray(values, "<f4"), edges)


def integer_lists(values: Array, edges: IndexArray) -> list[bytes]:
    """As `byte_lists`, for numbers along one axis."""
    if values.min(initial=0) >= 0 and values.max(initial=0) < 0x80:
        return _packed_lists(values.astype(np.uint8), edges)
    # A negative number is stored as its 64 bits, which take ten bytes.
    bits = values.astype(np.int64).view(np.uint64)[:, None]
    most_bytes = -(-int(bits.max()).bit_length() // 7)
    rests = bits >> (7 * np.arange(most_bytes, dtype=np.uint64))
    packed = ((rests & 0x7F) | (rests > 0x7F) * np.uint64(0x80)).astype(np.uint8)
    is_used = rests > 0
    is_used[:, 0] = True
    return _packed_lists(packed[is_used], views.offsets_of(is_used.sum(axis=1))[edges])


def _packed_lists(packed: Array, edges: IndexArray) -> list[bytes]:
    data, spans = packed.view(np.uint8).data, pairwise((edges * packed.itemsize).tolist())
    return [_head(1, stop - start) + data[start:stop] for start, stop in spans]


def example_of(lists: Iterable[tuple[str, int, bytes]]) -> bytes:
    """Return an Example, given each key with the kind and the content of its list."""
    parts = []
    for key, kind, content in lists:
        parts += [_entry_head(key, kind, len(content)), content]
    return b"".join([_head(1, sum(map(len, parts))), *parts])


@lru_cache(1 << 12)
def _entry_head(key: str, kind: int, size: int) -> bytes:
    """Return all that stands before a list of `size` bytes, in its entry of an Example."""
    name, feature = key.encode(), _head(kind, size)
    entry = _head(1, len(name)) + name + _head(2, len(feature) + size) + feature
    return _head(1, len(entry) + size) + entry
