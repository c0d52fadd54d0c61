"""Decodes MP4 clips, by frame number. A video's clock is not the robot's.

Where a clip's packets lie is listed once. From then on they are read from the bytes and handed
straight to a decoder, so a random frame costs no opening and no seeking, and one decoder serves any
number of clips.
"""

import io
import os
import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache as remembered
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, OfflinekitError, Setting, import_extra
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.fields.field import Field
from offlinekit.storage import cache
from offlinekit.storage.inputs import reading
from offlinekit.storage.media.sample_tables import plain_samples

# (width, height)
Size: TypeAlias = tuple[int, int]

# Decoders that are not named after their codec.
_CODECS = {"libdav1d": "av1", "libaom-av1": "av1"}
# FFmpeg's numbers for colour matrices and ranges. Its scaler uses the same for the matrices.
_BT709, _BT470, BT601 = 1, 5, 6
_OTHER_THAN_BT601 = (_BT709, 4, 7, 9)
LIMITED_RANGE, FULL_RANGE = 1, 2
# One 12-bit number to a pixel, as LeRobot stores depth. These are no colours, and stay as they are.
CODES = "gray12le"


def pyav() -> ModuleType:
    try:
        return import_extra("av", "video", "Reading or writing video")
    except OfflinekitError as error:
        raise OfflinekitError(
            "{error}\nFor DROID, {none} leaves the videos out.",
            error=error,
            none=Setting("cameras", ["none"]),
        ) from error


@remembered
def _packet_type() -> Any:
    return pyav().Packet


@remembered
def _pyav_version() -> int:
    return int(pyav().__version__.partition(".")[0])


def open_mp4(file: Any) -> Any:
    """Open a path or a file object as an MP4, and as nothing else."""
    # Before version 19, PyAV fails on a tag that is not UTF-8 unless it is told not to.
    lenient = {"metadata_errors": "replace"} if _pyav_version() < 19 else {}
    # Left to guess the format, FFmpeg would also follow playlists to other files.
    # It would also decode a frame, to learn what the header says anyway.
    return pyav().open(file, format="mp4", options={"skip_frame": "all"}, **lenient)


def video_stream(container: Any, where: str) -> Any:
    if not container.streams.video:
        raise DataError(f"{where} holds no video. Copy or export it again.")
    return container.streams.video[0]


def damaged(where: str, fault: str) -> DataError:
    return DataError(f"{where} is damaged: {fault}. Copy or export it again.")


def encoding_of(decoder: str) -> str:
    return _CODECS.get(decoder, decoder)


@dataclass(frozen=True, eq=False)
class Clip:
    """An MP4 file, which is `data[start:stop]`.

    Attributes:
        frames: About how many it has, to weigh its index in the cache.
        key: Equal for clips that are the same file. None if no other can be.
    """

    data: Field
    start: int
    stop: int
    frames: int
    key: Hashable
    where: str

    def read(self, offset: int, size: int) -> Array:
        first = min(self.start + offset, self.stop)
        return self.data.read(first, min(first + size, self.stop))

    def open(self) -> Any:
        return open_mp4(_ClipFile(self))

    @cached_property
    def index(self) -> "Index":
        if self.key is None:
            return Index(self)
        weight = 1500 + 41 * self.frames
        index: Index = cache.recent.get((Index, self.key), lambda: Index(self), weight)
        return index

    def packet(self, number: int) -> Any:
        offset, size, stamp = self.index.packets[number].tolist()
        # A packet of FFmpeg's own making has the padding that its decoders read into.
        packet = _packet_type()(size)
        packet.update(self.read(offset, size))
        packet.pts = stamp
        # Without this mark, FFmpeg adds a PNG frame to the one before it.
        packet.is_keyframe = bool(self.index.is_key[number])
        return packet


class _ClipFile(io.RawIOBase):
    """A clip as a file object, for FFmpeg to open."""

    def __init__(self, clip: Clip) -> None:
        self.clip, self.position = clip, 0

    def readinto(self, buffer: Any) -> int:
        data = self.clip.read(self.position, len(buffer))
        buffer[: len(data)] = data.data
        self.position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self.position
        elif whence == os.SEEK_END:
            offset += self.clip.stop - self.clip.start
        self.position = offset
        return self.position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class Settings(NamedTuple):
    """All that a decoder is told before its first packet."""

    decoder: str
    extradata: bytes | None
    size: Size
    # None where only the first frame tells it, as in H.264.
    pix_fmt: str | None
    matrix: int
    colour_range: int

    @classmethod
    def of(cls, clip: Clip) -> "Settings":
        with reading(clip.where), clip.open() as container:
            codec = video_stream(container, clip.where).codec_context
            size, colours = (codec.width, codec.height), (codec.colorspace, codec.color_range)
            return cls(codec.name, codec.extradata, size, codec.pix_fmt, *colours)


class Index:
    """Where a clip's packets lie, and from which of them each frame can be decoded.

    Attributes:
        packets: (offset, size, time stamp) of each, in the order of decoding.
        stamps: The time stamp of each frame, in the order shown. An edit list may hide some.
        first_packets: For each frame, the packet of the last key frame that is not after it.
        longest_group: The most packets from one key frame to the next.
        can_be_cut: Whether the packets from any key frame on decode without those before.
    """

    packets: IndexArray
    is_key: BoolArray
    settings: Settings

    def __init__(self, clip: Clip) -> None:
        plain = plain_samples(clip.read, clip.stop - clip.start)
        if plain:
            self.packets, self.is_key, description = plain
            is_hidden = np.zeros_like(self.is_key)
            self.settings = cache.recent.get(
                (Settings, description), lambda: Settings.of(clip), 1000
            )
        else:
            self.settings = Settings.of(clip)
            self.packets, self.is_key, is_hidden = _demuxed(clip)
        packet_stamps = self.packets[:, 2]
        key_packets = np.flatnonzero(self.is_key)
        self.stamps: IndexArray = np.sort(packet_stamps[~is_hidden])
        keys_so_far = packet_stamps[key_packets].searchsorted(self.stamps, "right")
        # A frame that comes before any key frame is decoded from the first packet.
        self.first_packets = np.append(0, key_packets)[keys_so_far]
        group_lengths = np.diff(key_packets, prepend=0, append=len(packet_stamps))
        self.longest_group = int(group_lengths.max())
        self.can_be_cut = _has_closed_groups(packet_stamps, self.is_key) and not is_hidden.any()


def _has_closed_groups(stamps: IndexArray, is_key: BoolArray) -> bool:
    """Whether the first packet is a key frame, and no frame is shown before its key frame.

    In an "open" group some are, and they lean on the group before.
    """
    if not is_key[:1].all():
        return False
    latest_key_stamps = np.maximum.accumulate(np.where(is_key, stamps, stamps.min(initial=0)))
    return bool((stamps >= latest_key_stamps).all())


def _demuxed(clip: Clip) -> tuple[IndexArray, BoolArray, BoolArray]:
    """Have FFmpeg list the packets, and say which are key frames and which are hidden."""
    places, is_key, is_hidden = [], [], []
    with reading(clip.where), clip.open() as container:
        for packet in container.demux(container.streams.video[0]):
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise damaged(clip.where, "it is cut short")
            places.append((packet.pos, packet.size, packet.pts))
            is_key.append(packet.is_keyframe)
            is_hidden.append(packet.is_discard)
        table = np.array(places, np.int64).reshape(-1, 3)
    return table, np.array(is_key, bool), np.array(is_hidden, bool)


class Decoder:
    """Decodes the frames of clips that share their settings. For one thread at a time.

    Attributes:
        position: The number of the frame that `next_frame` gives.
    """

    position: int
    _clip: Clip
    _index: Index
    # Whether this clip's key frames have proved not to be enough to start from.
    _from_start: bool

    def __init__(self, settings: Settings) -> None:
        self._context = pyav().CodecContext.create(settings.decoder, "r")
        self._context.extradata = settings.extradata
        self._context.width, self._context.height = settings.size
        # A stream that does not state its colours has them from its file's header.
        self._context.colorspace, self._context.color_range = settings.matrix, settings.colour_range
        # The callers are threads already. FFmpeg's default is to paint over damage.
        self._context.thread_count = 1
        self._context.options = {"err_detect": "explode"}
        self.converter = Converter()

    @classmethod
    def borrow(cls, clip: Clip) -> "Decoder":
        """Return a decoder for `clip`: one that this thread gave back, if it suits."""
        index = clip.index
        spare = _spare_decoders.pop((threading.get_ident(), index.settings))
        decoder = spare or cls(index.settings)
        decoder._clip, decoder._index, decoder._from_start = clip, index, False
        decoder.position = len(index.stamps)
        return decoder

    def give_back(self) -> None:
        key = threading.get_ident(), self._index.settings
        del self._clip, self._index
        _spare_decoders.put(key, self)

    def approach(self, number: int) -> None:
        """Stand at or before a frame, and as near to it as can be reached without decoding."""
        first_packets = self._index.first_packets
        if self.position > number:
            self._restart(0 if self._from_start else int(first_packets[number]))
        elif not self._from_start and first_packets[number] > first_packets[self.position]:
            self._restart(int(first_packets[number]))

    def _restart(self, packet: int) -> None:
        self._context.flush_buffers()
        self._first_packet = self._next_packet = packet
        self._ready: deque[Any] = deque()
        self.position = int(self._index.first_packets.searchsorted(packet))

    def next_frame(self) -> Any:
        try:
            return self._next_frame()
        except (DataError, pyav().FFmpegError):
            if self._first_packet == 0:
                raise
        # In some videos the frames after a key frame still lean on those before it.
        position, self._from_start = self.position, True
        self._restart(0)
        self.position = position
        return self._next_frame()

    def _next_frame(self) -> Any:
        stamp = self._index.stamps[self.position]
        frame = self._decoded()
        while frame is not None and frame.pts < stamp:
            frame = self._decoded()
        if frame is None or frame.pts != stamp or frame.is_corrupt:
            raise damaged(self._clip.where, f"frame {self.position:,} does not decode")
        self.position += 1
        return frame

    def _decoded(self) -> Any:
        """Return whichever frame comes out next, or None after the last."""
        while not self._ready and self._next_packet <= len(self._index.packets):
            self._ready.extend(self._context.decode(self._read_packet()))
        return self._ready.popleft() if self._ready else None

    def _read_packet(self) -> Any:
        """After the last packet comes None, which makes the decoder give up what it holds."""
        number = self._next_packet
        self._next_packet += 1
        return self._clip.packet(number) if number < len(self._index.packets) else None


_spare_decoders: cache.LruCache[Decoder] = cache.LruCache(16)


class Converter:
    """Changes the pixel format and size of PyAV's frames. For one thread at a time."""

    def __init__(self) -> None:
        self._reformatter = pyav().video.reformatter.VideoReformatter()
        # The callers are threads already. PyAV starts its own from version 17.
        self._options = {"threads": 1} if _pyav_version() >= 17 else {}

    def to_rgb(self, frame: Any, size: Size) -> Array:
        # Averaging by area does not alias, nor blend one eye of a stereo pair into the other.
        method = None if size == (frame.width, frame.height) else "AREA"
        options = self._options or _stated_colours(frame)
        rgb = self._reformatter.reformat(frame, *size, "rgb24", interpolation=method, **options)
        pixels: Array = rgb.to_ndarray()
        return pixels

    def to_yuv(self, pixels: Array) -> Any:
        frame = pyav().VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        return self._reformatter.reformat(frame, format="yuv420p", **self._options)


def codes_in(frame: Any) -> Array:
    """Return the numbers in a frame of `CODES`, as uint16 of shape (H, W, 1)."""
    plane = frame.planes[0]
    lines = np.frombuffer(plane, "<u2").reshape(frame.height, plane.line_size // 2)
    return lines[:, : frame.width, None]


def frame_of_codes(codes: Array) -> Any:
    frame = pyav().VideoFrame(codes.shape[1], codes.shape[0], CODES)
    codes_in(frame)[:] = codes
    return frame


def _stated_colours(frame: Any) -> dict[str, int]:
    """Before version 17, PyAV reads every frame as BT.601 unless it is told otherwise.

    It heeds the source's matrix and range only if the target's differs, though RGB has none.
    """
    matrix = frame.colorspace if frame.colorspace in _OTHER_THAN_BT601 else _BT470
    is_full = frame.color_range == FULL_RANGE
    if frame.format.is_rgb or (matrix == _BT470 and not is_full):
        return {}
    return {
        "src_colorspace": matrix,
        "dst_colorspace": _BT709 if matrix == _BT470 else _BT470,
        "src_color_range": FULL_RANGE if is_full else LIMITED_RANGE,
    }


def even(size: Size) -> Size:
    """Return the size at which frames are encoded: colour is stored for blocks of 2 x 2."""
    return size[0] + size[0] % 2, size[1] + size[1] % 2
