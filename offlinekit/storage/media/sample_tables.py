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
    is_whole = len(sizes) and offsets.min() >= 0 and sizes.min() > 0
    return samples if is_whole and (offsets + sizes).max() <= size else None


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
        heading, (length,) = 16, struct.unpack_from(">Q", data, offset + 8)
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
    return np.frombuffer(box, dtype, count * columns, 8).astype(np.int64).reshape(count, columns)


def _expanded(runs: IndexArray, total: int) -> IndexArray:
    """Turn rows of (count, value) into `total` values."""
    if runs[:, 0].min() < 0 or runs[:, 0].sum() != total:
        raise ValueError("the tables disagree")
    return np.repeat(runs[:, 1], runs[:, 0])


def _samples(header: bytes) -> Samples:
    movie = list(_boxes(header))
    (track,) = (dict(_boxes(box)) for kind, box in movie if kind == b"trak")
    media = dict(_boxes(track[b"mdia"]))
    tables = dict(_boxes(dict(_boxes(media[b"minf"]))[b"stbl"]))
    if media[b"hdlr"][8:12] != b"vide" or b"mvex" in dict(movie):
        raise ValueError("no video, or a fragmented one")

    if tables[b"stsz"][4:8] != bytes(4):
        raise ValueError("it gives one size for all its packets")
    sizes = _table(tables[b"stsz"][4:])[:, 0]
    durations = _expanded(_table(tables[b"stts"], 2), len(sizes))
    stamps = offsets_of(durations)[:-1]
    if b"ctts" in tables:
        stamps += _expanded(_table(tables[b"ctts"], 2, ">i4"), len(sizes))
    if len(np.unique(stamps)) < len(stamps):
        raise ValueError("two frames are shown at once")
    if b"edts" in track:
        scale = _time_scale(media[b"mdhd"]) / max(1, _time_scale(dict(movie)[b"mvhd"]))
        _require_all_shown(dict(_boxes(track[b"edts"]))[b"elst"], stamps, scale)

    is_key = np.full(len(sizes), b"stss" not in tables)
    if b"stss" in tables:
        is_key[_table(tables[b"stss"])[:, 0] - 1] = True
    packets = np.stack([_offsets(tables, sizes), sizes, stamps], axis=1)
    return Samples(packets, is_key, _description(tables[b"stsd"]))


def _time_scale(box: bytes) -> int:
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
    # `btrt` holds the bit rate, which differs from clip to clip and means nothing to a decoder.
    parts = (kind + part for kind, part in _boxes(entry[_VIDEO_ENTRY_BYTES:]) if kind != b"btrt")
    return b"".join([codec, entry[:_VIDEO_ENTRY_BYTES], *parts])
