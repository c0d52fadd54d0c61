"""Reads an MP4 by frame number. Its clock is not the robot's, so seconds are never used."""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from offlinekit.core.errors import DataError, import_extra
from offlinekit.core.types import Array
from offlinekit.storage.files import reading

# (width, height)
Size: TypeAlias = tuple[int, int]

# Threads read neighbouring blocks out of turn. This much is kept for those that come late.
_WAITING_BYTES = 48 << 20


def pyav() -> ModuleType:
    return import_extra("av", "video", "Reading DROID's videos (--cameras none leaves them out)")


def _pyav_version() -> int:
    return int(pyav().__version__.partition(".")[0])


@dataclass(frozen=True)
class Video:
    """One eye of a video file."""

    path: Path
    where: str
    frames: int
    size: Size
    # Of a video with both eyes side by side: 0 for the left half, 1 for the right.
    half: int | None = None


def _open(path: Path) -> Any:
    # Before version 19, PyAV fails on a tag that is not UTF-8 unless it is told not to.
    lenient = {"metadata_errors": "replace"} if _pyav_version() < 19 else {}
    # Left to guess the format, FFmpeg would also follow playlists to other files.
    # It would also decode a frame, to learn what the header says anyway.
    return pyav().open(str(path.absolute()), format="mp4", options={"skip_frame": "all"}, **lenient)


def read_header(path: Path, where: str) -> Video:
    with reading(where), _open(path) as container:
        if not container.streams.video:
            raise DataError(f"{where} holds no video. Copy or export it again.")
        stream = container.streams.video[0]
        frames = stream.frames or len(_index(container)[0])
        return Video(path, where, frames, (stream.codec_context.width, stream.codec_context.height))


def _index(container: Any) -> tuple[list[int], list[int]]:
    """Return the stamps of all frames, in the order shown, and the numbers of the key frames."""
    packets = container.demux(container.streams.video[0])
    found = sorted((p.pts, p.is_keyframe) for p in packets if p.size and not p.is_discard)
    return [stamp for stamp, _ in found], [n for n, (_, is_key) in enumerate(found) if is_key]


class Scaler:
    """Turns frames into RGB of one size. For one thread at a time."""

    def __init__(self, size: Size, half: int | None = None) -> None:
        self.size, self.half = size, half
        self._reformatter = pyav().video.reformatter.VideoReformatter()
        # The callers are threads already. PyAV starts its own from version 17.
        self._options = {"threads": 1} if _pyav_version() >= 17 else {}

    def __call__(self, frame: Any) -> Array:
        width, height = self.size
        whole = (width if self.half is None else 2 * width, height)
        # Averaging by area does not alias, and does not blend one eye into the other.
        method = None if whole == (frame.width, frame.height) else "AREA"
        scaled = self._reformatter.reformat(
            frame, *whole, "rgb24", interpolation=method, **self._options
        )
        left = width * (self.half or 0)
        pixels: Array = scaled.to_ndarray()[:, left : left + width]
        return pixels


def resized(size: Size, images: Array) -> Array:
    """Resize RGB images that are in memory."""
    scale, result = Scaler(size), np.empty((len(images), size[1], size[0], 3), np.uint8)
    for row, image in enumerate(images):
        result[row] = scale(pyav().VideoFrame.from_ndarray(image, "rgb24"))
    return result


class _Decoder:
    """An open video, and the number of the frame that it gives next."""

    def __init__(self, video: Video) -> None:
        self.video, self.container = video, _open(video.path)
        self.stream = self.container.streams.video[0]
        # The callers are threads already. FFmpeg's default is to paint over damage.
        self.stream.codec_context.thread_count = 1
        self.stream.codec_context.options = {"err_detect": "explode"}
        self.stamps, self.key_frames = _index(self.container)
        if len(self.stamps) != video.frames:
            raise self._damaged(f"it lists {video.frames:,} frames but has {len(self.stamps):,}")
        self._seek(0)

    def approach(self, number: int) -> None:
        """Stand at or before a frame, and as near to it as can be reached without decoding."""
        before = bisect_right(self.key_frames, number)
        key_frame = self.key_frames[before - 1] if before else 0
        if not key_frame <= self.position <= number:
            self._seek(key_frame)

    def _seek(self, key_frame: int) -> None:
        self.container.seek(self.stamps[key_frame], stream=self.stream)
        self._frames: Iterator[Any] = self.container.decode(self.stream)
        self.position = self._started_at = key_frame

    def next_frame(self) -> Any:
        try:
            return self._next_frame()
        except (DataError, pyav().FFmpegError):
            if self._started_at == 0:
                raise
        # In some videos the frames after a key frame still lean on those before it.
        self.key_frames, position = [0], self.position
        self._seek(0)
        self.position = position
        return self._next_frame()

    def _next_frame(self) -> Any:
        stamp = self.stamps[self.position]
        frame = next((frame for frame in self._frames if frame.pts >= stamp), None)
        if frame is None or frame.pts != stamp or frame.is_corrupt:
            raise self._damaged(f"frame {self.position:,} does not decode")
        self.position += 1
        return frame

    def _damaged(self, fault: str) -> DataError:
        return DataError(f"{self.video.where} is damaged: {fault}. Copy or export it again.")

    def __del__(self) -> None:
        # PyAV's objects refer to each other, so they would wait for the garbage collector.
        if container := vars(self).get("container"):
            container.close()


class Frames:
    """The first `count` frames of a video, as an array. Reading in order decodes each once."""

    dtype = np.dtype(np.uint8)

    def __init__(self, video: Video, count: int, size: Size | None = None) -> None:
        self.video, self.size = video, size or video.size
        self.shape = (count, self.size[1], self.size[0], 3)
        self._most_waiting = _WAITING_BYTES // (3 * self.size[0] * self.size[1]) + 1
        self._lock = threading.Lock()
        self._decoder: _Decoder | None = None
        # Frames that were decoded on the way to a later one, and not yet asked for.
        self._waiting: dict[int, Array] = {}
        # The last block given: a field and its successors are read in overlapping blocks.
        self._given: dict[int, Array] = {}

    def __getitem__(self, rows: slice, /) -> Array:
        numbers = range(*rows.indices(self.shape[0]))
        images = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        with self._lock, reading(self.video.where):
            for image, number in zip(images, numbers, strict=True):
                ready = self._waiting.pop(number, self._given.get(number))
                image[:] = self._decode(number) if ready is None else ready
            if numbers.stop == self.shape[0]:
                self._decoder = None
            self._given = dict(zip(numbers, images, strict=True)) if self._decoder else {}
        return images

    def _decode(self, number: int) -> Array:
        if self._decoder is None:
            self._decoder, self._scale = _Decoder(self.video), Scaler(self.size, self.video.half)
        # A decoder that fails stands nowhere, so it is put back only after it has succeeded.
        decoder, self._decoder = self._decoder, None
        decoder.approach(number)
        while (passed := decoder.position) < number:
            frame = decoder.next_frame()
            if number - passed <= self._most_waiting:
                self._waiting[passed] = self._scale(frame).copy()
                if len(self._waiting) > self._most_waiting:
                    del self._waiting[next(iter(self._waiting))]
        image = self._scale(decoder.next_frame())
        self._decoder = decoder
        return image
