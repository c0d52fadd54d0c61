"""The frames of a camera's topic. They stay in the bag, and are read from it a page at a time."""

import struct
from array import array
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, listing
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning
from offlinekit.formats.rosbag.storage import Storage, Topic, decoder_of
from offlinekit.formats.streams.stream import Stream
from offlinekit.storage import cache
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.media.pictures import BYTES, PictureFrames

CAMERAS = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")

# For each raw encoding: the type of a value, the values of a pixel, and which are red, green, blue.
_RAW: dict[str, tuple[str, int, list[int] | int | str]] = {
    "rgb8": ("u1", 3, [0, 1, 2]),
    "rgba8": ("u1", 4, [0, 1, 2]),
    "bgr8": ("u1", 3, [2, 1, 0]),
    "bgra8": ("u1", 4, [2, 1, 0]),
    "8UC3": ("u1", 3, [2, 1, 0]),  # As OpenCV, from which the name comes, has them.
    "rgb16": ("u2", 3, [0, 1, 2]),
    "bgr16": ("u2", 3, [2, 1, 0]),
    **dict.fromkeys(("mono8", "8UC1"), ("u1", 1, 0)),
    **dict.fromkeys(("mono16", "16UC1"), ("u2", 1, 0)),
    "32FC1": ("f4", 1, 0),
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, "uyvy")),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, "yuyv")),
}
# REP 118.
_DEPTH_UNITS = {"16UC1": "mm", "32FC1": "m"}
# `compressedDepth` puts this before its PNG: a mode, and two numbers that undo its quantizing.
_DEPTH_HEADER = struct.Struct("<iff")

_PAGE_BYTES = 4 << 20
_pages: cache.LruCache[list[bytes]] = cache.LruCache(6)


class Camera:
    """Notes where each frame of a topic lies, and that all are stored alike."""

    def __init__(self, name: str, topic: Topic, where: str) -> None:
        self.name, self.topic, self.where = name, topic, where
        self._parts: list[tuple[InputFile, array[int], array[int]]] = []
        self._first: Any = None

    def add(self, file: InputFile, logged: int, message: Any) -> None:
        if self._first is None:
            self._first = message
        elif _layout(message) != _layout(self._first):
            raise DataError(
                f"{self.name} changes from {_layout(self._first)} to {_layout(message)}. Record "
                "each camera on a topic of its own, with one setting."
            )
        if not self._parts or self._parts[-1][0] is not file:
            self._parts.append((file, array("q"), array("q")))
        self._parts[-1][1].append(logged)
        self._parts[-1][2].append(len(message.data))

    def streams(self, times: IndexArray) -> list[Stream]:
        is_raw = hasattr(self._first, "encoding")
        skipped = _DEPTH_HEADER.size if "compressedDepth" in _layout(self._first) else 0
        parts, sizes = [], []
        for file, logged, lengths in self._parts:
            parts.append(_Payloads(file, self.name, np.array(logged), np.array(lengths), skipped))
            sizes.append(np.array(lengths))
        # A driver that has lost a frame may send an empty message in its place.
        rows = np.flatnonzero(np.concatenate(sizes) > skipped)
        if len(rows) == 0:
            raise DataError(f"every frame of {self.name} is empty. Choose another topic.")
        payloads = views.take(views.concatenate(parts), rows)
        frames = self._raw(payloads) if is_raw else self._compressed(payloads)
        return [Stream(self.name, times[rows], frames)]

    def _raw(self, payloads: Field) -> Field:
        first = self._first
        if first.encoding not in _RAW:
            raise DataError(
                f"{self.name} has the encoding {first.encoding}, which is none of "
                f"{listing(_RAW, 20)}. Record the topic that image_proc makes of it."
            )
        sides = (first.height, first.width)
        order, where = ">" if first.is_bigendian else "<", f"{self.where}: {self.name}"
        unpack = partial(_pixels, first.encoding, sides, first.step, order, where)
        meaning = Meaning(kind="image", units=_DEPTH_UNITS.get(first.encoding))
        return views.Mapped(unpack, payloads, description=meaning)

    def _compressed(self, payloads: Field) -> Field:
        stated = self._first.format
        frames = PictureFrames.like_first(payloads, f"{self.where}: {self.name}")
        if frames is None:
            raise DataError(
                f"{self.name} has the format {stated!r}, and holds no JPEG or PNG files. "
                "Record it raw, or with the transport `compressed`."
            )
        original = stated.partition(";")[0]
        if original == "32FC1" and "compressedDepth" in stated:
            _, scale, offset = _DEPTH_HEADER.unpack_from(self._first.data)
            metres = Meaning(kind="image", units="m")
            return views.Mapped(partial(_depth, scale, offset), frames, description=metres)
        if original in _DEPTH_UNITS:
            return views.described(frames, units=_DEPTH_UNITS[original])
        if "compressed rgb" in stated and frames.row_shape[2:] == (3,):
            # The transport's word for RGB that was given to an encoder which expects BGR.
            return views.Mapped(partial(np.flip, axis=-1), frames, description=frames.description)
        return frames


def _layout(message: Any) -> str:
    if hasattr(message, "encoding"):
        return f"{message.width}x{message.height} {message.encoding} in lines of {message.step}"
    return str(message.format)


def _pixels(
    encoding: str, sides: tuple[int, int], line: int, order: str, where: str, payloads: Array
) -> Array:
    kind, count, channels = _RAW[encoding]
    shape = sides if isinstance(channels, int) else (*sides, 3)
    frames = np.empty((len(payloads), *shape), kind)
    size = frames.itemsize
    for frame, payload in zip(frames, payloads, strict=True):
        if len(payload) != line * sides[0] or line < sides[1] * count * size:
            raise DataError(f"{where}: a frame has {len(payload):,} bytes, which is not its size.")
        pixels = np.ndarray((*sides, count), order + kind, payload, 0, (line, count * size, size))
        if isinstance(channels, str):
            frame[:] = _rgb_of_yuv(pixels, channels)
        elif isinstance(channels, int):
            frame[:] = pixels[..., channels]
        else:
            for place, channel in enumerate(channels):
                frame[..., place] = pixels[..., channel]
    return frames


def _rgb_of_yuv(pixels: Array, order: str) -> Array:
    """Two pixels share their colour. The numbers are those of BT.601, in its limited range."""
    luma = order.index("y")
    light = 1.164 * (pixels[..., luma].astype(np.float32) - 16).clip(min=0)
    colour = pixels[..., 1 - luma].astype(np.float32) - 128
    blue, red = colour[:, 0::2].repeat(2, axis=1), colour[:, 1::2].repeat(2, axis=1)
    rgb = [light + 1.596 * red, light - 0.813 * red - 0.391 * blue, light + 2.018 * blue]
    result: Array = np.rint(np.stack(rgb, axis=-1)).clip(0, 255)
    return result


def _depth(scale: float, offset: float, inverse: Array) -> Array:
    """Zero stands for a pixel that has no depth."""
    with np.errstate(divide="ignore"):
        return np.where(inverse > 0, scale / (inverse - offset), np.nan).astype(np.float32)


class _Payloads(Field):
    """The `data` of each message of a topic, in one file, without its first `skipped` bytes."""

    description = BYTES

    def __init__(
        self, file: InputFile, topic: str, logged: IndexArray, sizes: IndexArray, skipped: int
    ) -> None:
        self._file, self._topic, self._logged, self._skipped = file, topic, logged, skipped
        self.shape, self.dtype = (len(logged),), TEXT
        pages = sizes.cumsum() // _PAGE_BYTES
        self._offsets = np.append(np.flatnonzero(np.diff(pages, prepend=-1)), len(sizes))

    @property
    def holds_gil(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        values = self.empty(len(rows))
        for page, places, inner in views.split_rows(self._offsets, rows):
            key = (self._file.path, self._file.stamp, self._topic, page)
            payloads = _pages.get(key, partial(self._page, page))
            for place, row in zip(places.tolist(), inner.tolist(), strict=True):
                values[place] = payloads[row]
        return values

    def stamp(self, start: int, stop: int) -> str:
        return f"{self._file.stamp} {self._topic} {start} {stop}"

    def _page(self, page: int) -> list[bytes]:
        """A bag is asked by time. Messages that have the same one are told by their turn."""
        first, stop = self._offsets[page : page + 2]
        times = self._logged[first:stop]
        earlier = self._logged[:first]
        turns = Counter(earlier[earlier >= times.min()].tolist())
        found: dict[int, list[bytes]] = {}
        storage = self._file.handle(Storage)
        with reading(self._file.name), storage.lock:
            decode = decoder_of(storage.topics[self._topic])
            span = int(times.min()), int(times.max()) + 1
            for _, logged, data in storage.messages([self._topic], *span):
                found.setdefault(logged, []).append(decode(data).data[self._skipped :].tobytes())
            payloads = []
            for logged in times.tolist():
                payloads.append(found[logged][turns[logged]])
                turns[logged] += 1
        return payloads
