"""Lists the packets of a plain MP4 from its header alone (ISO/IEC 14496-12, "sample tables").

FFmpeg lists packets only by reading them all, which takes as long as decoding ten frames of a short
clip. A sampler over many clips would spend most of its time on that. Anything that is not plain,
such as a fragmented or trimmed file, is left to FFmpeg.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.fields.views import offsets_of

_LARGEST_HEADER = 64 << 20
# The fixed part of a description of video samples. Boxes with the codec's settings follow it.
_VIDEO_ENTRY_BYTES = 78


class Samples(NamedTuple):
    """The packets of a video, in the order of decoding."""

    # (offset, size, time stamp) of each.
    packets: IndexArray
    is_key: BoolArray
    # Bytes that are equal for videos of the same codec, size and settings.
    description: bytes


def plain_samples(read: Callable[[int, int], Array], size: int) -> Samples | None:
    """Return the packets of a file's video, or None unless it is whole and shows each of them once.

    Args:
        read: Gives the file's bytes, by offset and size.
    """
    try:
        samples = _samples(_header(read, size))
    except (ValueError, LookupError, struct.error):
        return None
    offsets, sizes, _ = samples.packets.T
    if len(sizes) == 0 or sizes.min() <= 0:
        return None
    lie_inside = offsets.min() >= 0 and (offsets + sizes).max() <= size
    return samples if lie_inside else None


def _header(read: Callable[[int, int], Array], size: int) -> bytes:
    offset = 0
    for _ in range(16):
        kind, start, length = _box_at(read(offset, 16).tobytes(), 0)
        if kind == b"moov" and length <= min(_LARGEST_HEADER, size - offset):
            return read(offset + start, length - start).tobytes()
        offset += length
    raise ValueError("no header")


def _box_at(data: bytes, offset: int) -> tuple[bytes, int, int]:
    """Return a box's kind, the length of its heading, and its whole length."""
    length, kind = struct.unpack_from(">I4s", data, offset)
    heading = 8
    if length == 1:
        heading = 16
        (length,) = struct.unpack_from(">Q", data, offset + 8)
    if length < heading:
        raise ValueError("a box of no stated length")
    return kind, heading, length


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset < len(data):
        kind, heading, length = _box_at(data, offset)
        yield kind, data[offset + heading : offset + length]
        offset += length


def _table(box: bytes, columns: int = 1, dtype: str = ">u4") -> IndexArray:
    """Most boxes are a version, a count, and that many rows of numbers."""
    (count,) = struct.unpack_from(">I", box, 4)
    numbers = np.frombuffer(box, dtype, count * columns, offset=8)
    return numbers.astype(np.int64).reshape(count, columns)


def _expanded(runs: IndexArray, total: int) -> IndexArray:
    """Turn rows of (count, value) into `total` values."""
    counts, values = runs.T
    if counts.min() < 0 or counts.sum() != total:
        raise ValueError("the tables disagree")
    return np.repeat(values, counts)


def _inside(box: bytes) -> dict[bytes, bytes]:
    """Return the boxes in a box, by their kind."""
    return dict(_boxes(box))


def _samples(header: bytes) -> Samples:
    movie = _inside(header)
    if b"mvex" in movie:
        raise ValueError("it is fragmented")
    if sum(kind == b"trak" for kind, _ in _boxes(header)) != 1:
        raise ValueError("it has several tracks")
    track = _inside(movie[b"trak"])
    media = _inside(track[b"mdia"])
    if media[b"hdlr"][8:12] != b"vide":
        raise ValueError("it is no video")
    tables = _inside(_inside(media[b"minf"])[b"stbl"])

    sizes = _sizes(tables[b"stsz"])
    stamps = _stamps(tables, len(sizes))
    if b"edts" in track:
        scale = _time_scale(media[b"mdhd"]) / max(1, _time_scale(movie[b"mvhd"]))
        _require_all_shown(_inside(track[b"edts"])[b"elst"], stamps, scale)
    packets = np.stack([_offsets(tables, sizes), sizes, stamps], axis=1)
    return Samples(packets, _key_frames(tables, len(sizes)), _description(tables[b"stsd"]))


def _sizes(box: bytes) -> IndexArray:
    if box[4:8] != bytes(4):
        raise ValueError("it gives one size for all its packets")
    return _table(box[4:])[:, 0]


def _stamps(tables: dict[bytes, bytes], count: int) -> IndexArray:
    """`stts` has the time from decoding one packet to the next; `ctts`, until each is shown."""
    durations = _expanded(_table(tables[b"stts"], 2), count)
    stamps = offsets_of(durations)[:-1]
    if b"ctts" in tables:
        stamps += _expanded(_table(tables[b"ctts"], 2, ">i4"), count)
    if len(np.unique(stamps)) < len(stamps):
        raise ValueError("two frames are shown at once")
    return stamps


def _key_frames(tables: dict[bytes, bytes], count: int) -> BoolArray:
    """`stss` lists them, counting from 1. Without it, every frame is one."""
    if b"stss" not in tables:
        return np.ones(count, bool)
    is_key = np.zeros(count, bool)
    is_key[_table(tables[b"stss"])[:, 0] - 1] = True
    return is_key


def _time_scale(box: bytes) -> int:
    """Return the ticks in a second. Version 1 of a box has wider numbers before that."""
    return int.from_bytes(box[20:24] if box[0] else box[12:16])


def _require_all_shown(edits: bytes, stamps: IndexArray, scale: float) -> None:
    """An edit list says which stretches of the frames a player shows."""
    count, duration, start = struct.unpack_from(">IQq" if edits[0] else ">IIi", edits, 4)
    if count != 1 or start != stamps.min() or start + duration * scale <= stamps.max():
        raise ValueError("it may hide frames")


def _offsets(tables: dict[bytes, bytes], sizes: IndexArray) -> IndexArray:
    """Packets lie end to end in chunks, and the header gives the offset of each chunk."""
    chunks = _table(tables[b"stco"]) if b"stco" in tables else _table(tables[b"co64"], 1, ">u8")
    first_chunks, packets_in_each, _ = _table(tables[b"stsc"], 3).T
    repeats = np.diff(first_chunks, append=len(chunks) + 1)
    counts = _expanded(np.stack([repeats, packets_in_each], axis=1), len(chunks))
    starts = offsets_of(sizes)
    shifts = chunks[:, 0] - starts[offsets_of(counts)[:-1]]
    return starts[:-1] + _expanded(np.stack([counts, shifts], axis=1), len(sizes))


def _description(box: bytes) -> bytes:
    ((codec, entry),) = _boxes(box[8:])
    description = codec + entry[:_VIDEO_ENTRY_BYTES]
    for kind, content in _boxes(entry[_VIDEO_ENTRY_BYTES:]):
        # `btrt` holds the bit rate, which differs from clip to clip and means nothing to a decoder.
        if kind != b"btrt":
            description += kind + content
    return description
