"""Makes MP4 files: by encoding frames, or by copying the packets of others with no loss."""

import io
import os
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from offlinekit.base.messages import OfflinekitError
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.storage.media import clips
from offlinekit.storage.media.clips import Clip, Converter, Size, pyav
from offlinekit.storage.media.codecs import Codec

# Each works on one thread, so that its output does not depend on the machine's cores. With its
# AVX-512 code, x264 would even give other bytes from one run to the next.
_X265 = "pools=none:frame-threads=1:log-level=none:open-gop=0:scenecut=0:repeat-headers=1:info=0"
_ENCODERS = {
    "hevc": ("libx265", {"x265-params": _X265}),
    "h264": ("libx264", {"threads": "1", "x264-params": "cpu-independent=1"}),
    "av1": ("libsvtav1", {"preset": "12", "svtav1-params": "lp=1"}),
}
# The types of HEVC's IDR pictures.
_RESETTING_PICTURES = (19, 20)


def encode_clip(frames: Field, codec: Codec, fps: float, group: int = 3) -> bytes:
    """Return an MP4 of uint8 RGB frames. An odd side gains a copy of its last row or column.

    HEVC also takes uint16 frames of one channel with values under 4096, and keeps them exactly.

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
    holds_codes = frames.dtype == np.uint16
    options = {**options, "g": str(group)}
    if holds_codes:
        options["x265-params"] += ":lossless=1"
    else:
        options["crf"] = str(codec.setting)
    if codec.name == "hevc" and width < 64:
        # On frames this narrow, that analysis of x265 writes outside its memory.
        options["x265-params"] += ":cutree=0"
    file = io.BytesIO()
    with pyav().open(file, "w", format="mp4") as container:
        stream = container.add_stream(encoder, _rate(fps), options)
        context = stream.codec_context
        if holds_codes:
            context.width, context.height = width, height
            context.pix_fmt, context.color_range = clips.CODES, clips.FULL_RANGE
        else:
            context.width, context.height = clips.even((width, height))
            context.pix_fmt = "yuv420p"
            context.colorspace, context.color_range = clips.BT601, clips.LIMITED_RANGE
        with keeping_priority():
            container.start_encoding()
        to_frame = clips.frame_of_codes if holds_codes else partial(_colour_frame, Converter())
        for pixels in chain.from_iterable(frames.blocks()):
            container.mux(stream.encode(to_frame(pixels)))
        for packet in stream.encode():
            # x265 leaves the decoding times of so short a clip to whatever was in its memory.
            if codec.name == "hevc" and len(frames) <= 2:
                packet.dts = packet.pts
            container.mux(packet)
    return file.getvalue()


def _colour_frame(converter: Converter, pixels: Array) -> Any:
    height, width, _ = pixels.shape
    if height % 2 or width % 2:
        pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    return converter.to_yuv(pixels)


@contextmanager
def keeping_priority() -> Iterator[None]:
    """Give this thread, and those started inside this block, the priority that it had before.

    Opened by root, as in most containers, SVT-AV1 takes the highest real-time priority for its
    caller. Later threads and processes would inherit that, and could starve the whole machine.
    """
    if sys.platform != "linux":
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    others = _thread_ids() - {threading.get_native_id()}
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            for thread in _thread_ids() - others:
                with suppress(ProcessLookupError):  # It has ended meanwhile.
                    os.sched_setscheduler(thread, policy, parameters)


def _thread_ids() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/task")}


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
            return cls(clip, range(start, stop)) if _stands_alone(clip, start, stop) else None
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
    def size(self) -> Size:
        return self.clip.index.settings.size

    @property
    def settings(self) -> Hashable:
        """Packets whose settings are equal can share one file."""
        return self.clip.index.settings


def _stands_alone(clip: Clip, start: int, stop: int) -> bool:
    """Whether some frames of an HEVC video with open groups were encoded as a video of their own.

    So are the episodes of LeRobot's depth. Each starts with a picture that resets the decoder.
    """
    index = clip.index
    if index.settings.decoder != "hevc" or len(index.stamps) != len(index.packets):
        return False
    if not np.array_equal(np.sort(index.packets[start:stop, 2]), index.stamps[start:stop]):
        return False
    # A packet is a row of units, each after four bytes of its length. Types from 32 are no picture.
    data, at = bytes(clip.packet(start)), 0
    while at + 4 < len(data) and data[at + 4] >> 1 >= 32:
        at += 4 + int.from_bytes(data[at : at + 4], "big")
    return at + 4 < len(data) and data[at + 4] >> 1 in _RESETTING_PICTURES


def packets_of(
    field: Field, start: int, stop: int, fps: float, encoding: str, crf: int | None = None
) -> Packets:
    """Encode rows `start:stop` of an image field as `h264`, `hevc` or `av1`, as LeRobot does."""
    frames = views.take(field, np.arange(start, stop))
    file = encode_clip(frames, Codec(encoding, crf), fps, group=2)
    data = ArrayField(np.frombuffer(file, np.uint8))
    clip = Clip(data, 0, len(file), len(frames), key=None, where="a new video")
    return Packets(clip, range(len(frames)), is_copy=False)


def write_mp4(
    target: Path | IO[bytes],
    parts: Sequence[Packets],
    fps: float | None = None,
    delay: int | None = None,
) -> None:
    """Write packets of equal `settings` end to end, so that frame i is shown at exactly i / fps.

    Args:
        fps: Default: that of the first part's clip.
        delay: See `decoding_delay`. Default: that of the first part's clip.
    """
    with parts[0].clip.open() as source:
        template = source.streams.video[0]
        tick = 1 / Fraction(fps or template.average_rate or 30).limit_denominator(1001)
        delay = _delay_in(source) if delay is None else delay
        file = os.fspath(target) if isinstance(target, Path) else target
        with pyav().open(file, "w", format="mp4") as container:
            # Unless it is opaque, PyAV looks for an encoder with the name of the decoder.
            stream = container.add_stream_from_template(template, opaque=True)
            stream.time_base = tick
            for packet in _retimed(parts, delay):
                packet.stream, packet.time_base = stream, tick
                container.mux(packet)


def decoding_delay(clip: Clip) -> int:
    """Return how many frames before it shows its first a clip starts to decode.

    FFmpeg joins two videos, as LeRobot's merge has it do, only if they agree in this.
    """
    with clip.open() as container:
        return _delay_in(container)


def _delay_in(container: Any) -> int:
    first = next(container.demux(container.streams.video[0]))
    return round((first.pts - first.dts) / first.duration) if first.duration else 0


def _retimed(parts: Sequence[Packets], least_delay: int) -> Iterable[Any]:
    """Yield the packets, with the number of its frame as the time of each."""
    # For each part: the rank of each packet's time stamp, which is the number of its frame.
    shown = [part._table[:, 2].argsort().argsort() for part in parts]
    # No frame may be decoded after it is shown, so decoding starts this many frames early.
    delay = max(int((np.arange(len(order)) - order).max()) for order in shown)
    delay = max(delay, least_delay)
    first_frames = views.offsets_of([part.frames for part in parts]).tolist()
    for part, order, first in zip(parts, shown, first_frames, strict=False):
        for place, number in enumerate(part.numbers):
            packet = part.clip.packet(number)
            packet.pts = first + int(order[place])
            packet.dts = first + place - delay
            packet.duration = 1
            yield packet
