"""Lists the packets of a plain MP4 from its header alone (ISO/IEC 14496-12, "sample tables").

FFmpeg lists packets only by reading them all, which takes as long as decoding ten frames of a short
clip. A sampler over many clips would spend most of its time on that. Anything that is not plain,
such as a fragmented or trimmed file, is left to FFmpeg.

Makes MP4 files: by encoding frames, or by copying the packets of others with no loss.
"""

import io
import os
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from offlinekit.base.messages import OfflinekitError
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, origins
from offlinekit.fields.views import offsets_of
from offlinekit.storage.media import clips
from offlinekit.storage.media.clips import Clip, Converter, Size, pyav
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.video import ClipFrames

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


# Each works on one thread, so that its output does not depend on the machine's cores. With its
# AVX-512 code, x264 would even give other bytes from one run to the next.
_ENCODERS = {
    "h264": ("libx264", {"threads": "1", "x264-params": "cpu-independent=1"}),
    "av1": ("libsvtav1", {"preset": "12", "svtav1-params": "lp=1"}),
}


def encode_clip(frames: Field, codec: Codec, fps: float, group: int = 3) -> bytes:
    """Return an MP4 of uint8 RGB frames. An odd side gains a copy of its last row or column.

    Args:
        fps: The rate at which a player shows them.
        group: Every so many frames one is a key frame, so no frame costs more than this many to
            decode. 3 is a quarter smaller than 2, and barely slower to sample.
    """
    encoder, options = _ENCODERS[codec.name]
    if encoder not in pyav().codecs_available:
        raise OfflinekitError(
            f"Encoding {codec.name} needs {encoder}, which this PyAV was built without. "
            "Upgrade it with: pip install --upgrade av"
        )
    os.environ.setdefault("SVT_LOG", "1")  # Or it prints its settings for every clip.
    _, height, width, _ = frames.shape
    padding = (0, height % 2), (0, width % 2), (0, 0)
    file, converter = io.BytesIO(), Converter()
    with pyav().open(file, "w", format="mp4") as container:
        options = {**options, "crf": str(codec.setting), "g": str(group)}
        stream = container.add_stream(encoder, _rate(fps), options)
        context = stream.codec_context
        context.width, context.height = clips.even((width, height))
        context.pix_fmt = "yuv420p"
        context.colorspace, context.color_range = clips.BT601, clips.LIMITED_RANGE
        for pixels in chain.from_iterable(frames.blocks()):
            padded = np.pad(pixels, padding, "edge") if height % 2 or width % 2 else pixels
            container.mux(stream.encode(converter.to_yuv(padded)))
        container.mux(stream.encode())
    return file.getvalue()


def _rate(fps: float) -> Fraction:
    """FFmpeg takes rates as fractions, and the AV1 encoder only those from 1 to 240."""
    return Fraction(min(max(fps, 1), 240)).limit_denominator(1001)


@dataclass(frozen=True, eq=False)
class Packets:
    """Consecutive packets of a clip, from a key frame on, that decode without any others.

    Attributes:
        numbers: Their places in the clip's index.
        is_copy: Whether they are a source's own, and so lose nothing.
    """

    clip: Clip
    numbers: range
    is_copy: bool = True

    @classmethod
    def around(cls, clip: Clip, start: int, stop: int) -> "Packets | None":
        """Return the fewest packets that give frames `start:stop`. None if it cannot be cut."""
        index = clip.index
        if not index.can_be_cut:
            return None
        stamps = index.packets[:, 2]
        first = int(index.first_packets[start])
        # Frames are not decoded in the order shown, but never before their key frame.
        nearby = stamps[first : stop + index.longest_group]
        last = first + int(np.flatnonzero(nearby <= index.stamps[stop - 1])[-1])
        return cls(clip, range(first, last + 1))

    @property
    def _table(self) -> IndexArray:
        return self.clip.index.packets[self.numbers.start : self.numbers.stop]

    @property
    def frames(self) -> int:
        return len(self.numbers)

    @property
    def nbytes(self) -> int:
        return int(self._table[:, 1].sum())

    @property
    def encoding(self) -> str:
        return clips.encoding_of(self.clip.index.settings.decoder)

    @property
    def pix_fmt(self) -> str:
        return self.clip.index.settings.pix_fmt

    @property
    def size(self) -> Size:
        return self.clip.index.settings.size

    @property
    def settings(self) -> Hashable:
        """Packets whose settings are equal can share one file."""
        return self.clip.index.settings


def packets_of(
    field: Field,
    start: int,
    stop: int,
    fps: float,
    encoding: str | None = None,
    crf: int | None = None,
) -> Packets:
    """Return rows `start:stop` of an RGB field as video, with exactly those frames.

    Args:
        encoding: `h264` or `av1`. By default the source's own packets are taken where they give
            just these frames, and else the frames are encoded as AV1, with LeRobot's settings.
    """
    if encoding is None and (own := _own_packets(field, np.arange(start, stop))):
        return own
    frames = views.take(field, np.arange(start, stop))
    file = encode_clip(frames, Codec(encoding or "av1", crf), fps, group=2)
    data = ArrayField(np.frombuffer(file, np.uint8))
    clip = Clip(data, 0, len(file), len(frames), key=None, where="a new video")
    return Packets(clip, range(len(frames)), is_copy=False)


def _own_packets(field: Field, rows: IndexArray) -> Packets | None:
    _, origin, frames = next(origins(field, rows))
    if not isinstance(origin, ClipFrames) or not origin.encoding:
        return None
    first = int(frames[0])
    if not np.array_equal(frames, np.arange(first, first + len(rows))):
        return None
    if origin.checked_index().settings.size != origin.size:
        return None
    packets = Packets.around(origin.clip, first, first + len(rows))
    return packets if packets and packets.frames == len(rows) else None


def write_mp4(target: Path | IO[bytes], parts: Sequence[Packets], fps: float | None = None) -> None:
    """Write packets of equal `settings` end to end, so that frame i is shown at exactly i / fps.

    Args:
        fps: Default: that of the first part's clip.
    """
    with parts[0].clip.open() as source:
        template = source.streams.video[0]
        tick = 1 / Fraction(fps or template.average_rate or 30).limit_denominator(1001)
        file = os.fspath(target) if isinstance(target, Path) else target
        with pyav().open(file, "w", format="mp4") as container:
            # Unless it is opaque, PyAV looks for an encoder with the name of the decoder.
            stream = container.add_stream_from_template(template, opaque=True)
            stream.time_base = tick
            for packet in _retimed(parts):
                packet.stream, packet.time_base = stream, tick
                container.mux(packet)


def _retimed(parts: Sequence[Packets]) -> Iterable[Any]:
    """Yield the packets, with the number of its frame as the time of each."""
    shown = [part._table[:, 2].argsort().argsort() for part in parts]
    # No frame may be decoded after it is shown, so decoding starts this many frames early.
    delay = max(int((np.arange(len(order)) - order).max()) for order in shown)
    first_frames = views.offsets_of([part.frames for part in parts]).tolist()
    for part, order, first in zip(parts, shown, first_frames, strict=False):
        for place, number in enumerate(part.numbers):
            packet = part.clip.packet(number)
            packet.pts, packet.dts = first + int(order[place]), first + place - delay
            packet.duration, packet.is_keyframe = 1, bool(part.clip.index.is_key[number])
            yield packet
