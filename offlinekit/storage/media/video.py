"""Videos as image fields: a file of its own, as DROID has them, or a clip inside another file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields.field import Field
from offlinekit.storage import cache
from offlinekit.storage.inputs import InputFile, StoredRows, reading
from offlinekit.storage.media import clips
from offlinekit.storage.media.clips import Clip, Converter, Decoder, Index, Size, pyav

# With key frames at least this often, it costs little to start afresh for each read.
_SHORT_GROUP = 4


@dataclass(frozen=True)
class Video:
    """One eye of a video file."""

    path: Path
    where: str
    frames: int
    size: Size
    encoding: str
    pix_fmt: str
    # In seconds: when the first frame is shown, and the unit of the time stamps.
    start: float
    tick: float
    # Of a video with both eyes side by side: 0 for the left half, 1 for the right.
    half: int | None = None


def read_header(path: Path, where: str) -> Video:
    with reading(where), clips.open_mp4(str(path.absolute())) as container:
        stream = clips.video_stream(container, where)
        context = stream.codec_context
        encoding = clips.encoding_of(context.name)
        frames = stream.frames
        if not _count_is_sound(stream):
            frames = len(_clip(path, frames, where).index.stamps)
        size, tick = (context.width, context.height), float(stream.time_base)
        start = (stream.start_time or 0) * tick
        return Video(path, where, frames, size, encoding, context.pix_fmt, start, tick)


def _count_is_sound(stream: Any) -> bool:
    """Whether the header's count of frames agrees with the length and rate that it gives.

    It also counts frames that an edit list hides, and of a fragmented file only the first part.
    """
    if not (stream.frames and stream.duration and stream.average_rate):
        return False
    return bool(stream.duration * stream.time_base * stream.average_rate == stream.frames)


def _clip(path: Path, frames: int, where: str) -> Clip:
    file = InputFile(path, where)
    data = StoredRows(file, 0, (file.size,), np.dtype(np.uint8))
    return Clip(data, 0, file.size, frames, (file.path, file.stamp), where)


class ClipFrames(Field):
    """The first `count` frames of a clip. Reading in order decodes each of them once.

    Args:
        size: Of the frames, which may have been padded to an even size in the clip.
        encoding: The clip's codec, or None if the frames are not the clip's as they stand.
    """

    def __init__(self, clip: Clip, count: int, size: Size, encoding: str | None) -> None:
        self.clip, self.size, self.encoding = clip, size, encoding
        self.shape, self.dtype = (count, size[1], size[0], 3), np.dtype(np.uint8)
        self._lock = cache.Lock()
        # Under the lock: the decoder, paused where the last read ended, and that read's frames.
        # A field and its successors are read in blocks that overlap.
        self._paused: cache.LruCache[tuple[Decoder, dict[int, Array]]] = cache.LruCache(1)

    def checked_index(self) -> Index:
        """Return the clip's index, having made sure that the clip has these frames."""
        index = self.clip.index
        if len(index.stamps) < len(self):
            fault = f"it has {len(index.stamps):,} frames, where {len(self):,} are needed"
            raise clips.damaged(self.clip.where, fault)
        size = index.settings.size
        if size not in (self.size, clips.even(self.size)):
            raise clips.damaged(self.clip.where, f"its size is {size}, not {self.size}")
        return index

    def read(self, start: int, stop: int) -> Array:
        return self._frames(range(start, stop), keeps_passed=True)

    def take(self, rows: IndexArray) -> Array:
        if (rows[1:] <= rows[:-1]).any():
            distinct, places = np.unique(rows, return_inverse=True)
            return self.take(distinct)[places]
        return self._frames(rows.tolist(), keeps_passed=False)

    def _frames(self, numbers: Sequence[int], *, keeps_passed: bool) -> Array:
        images = self.empty(len(numbers))
        if not numbers:
            return images
        has_short_groups = self.checked_index().longest_group <= _SHORT_GROUP
        with reading(self.clip.where):
            if has_short_groups:
                self._fill_afresh(images, numbers)
            else:
                with self._lock:
                    self._fill_from_pause(images, numbers, keeps_passed)
        return images

    def _fill_afresh(self, images: Array, numbers: Sequence[int]) -> None:
        decoder = Decoder.borrow(self.clip)
        for image, number in zip(images, numbers, strict=True):
            image[:] = self._decode(decoder, number, keeps_passed=False)
        decoder.give_back()

    def _fill_from_pause(self, images: Array, numbers: Sequence[int], keeps_passed: bool) -> None:
        # A decoder that fails stands nowhere, so it is put back only after it has succeeded.
        decoder, last_read = self._paused.pop(None) or (Decoder.borrow(self.clip), {})
        for image, number in zip(images, numbers, strict=True):
            pixels = last_read.get(number)
            if pixels is None:
                pixels = cache.recent.pop(self._key(number))
            if pixels is None:
                pixels = self._decode(decoder, number, keeps_passed)
            image[:] = pixels
        if numbers[-1] == len(self) - 1:
            decoder.give_back()
        else:
            self._paused.put(None, (decoder, dict(zip(numbers, images, strict=True))))
            images.flags.writeable = False

    def _key(self, number: int) -> tuple[Any, ...]:
        return self._lock, number

    def _decode(self, decoder: Decoder, number: int, keeps_passed: bool) -> Array:
        """Threads read neighbouring blocks out of turn, so frames on the way are kept for them."""
        decoder.approach(number)
        most_kept = cache.recent.capacity // self.row_bytes if keeps_passed else 0
        while decoder.position < number:
            passed = decoder.position
            frame = decoder.next_frame()
            if number - passed <= most_kept:
                pixels = self._pixels(decoder.converter, frame).copy()
                cache.recent.put(self._key(passed), pixels, pixels.nbytes)
        return self._pixels(decoder.converter, decoder.next_frame())

    def _pixels(self, converter: Converter, frame: Any) -> Array:
        width, height = self.size
        return converter.to_rgb(frame, (frame.width, frame.height))[:height, :width]


class Frames(ClipFrames):
    """The first `count` frames of one eye of a video file, resized if a `size` is given.

    A video of 12-bit `clips.CODES` gives those, as uint16 of shape (H, W, 1).
    """

    def __init__(self, video: Video, count: int, size: Size | None = None) -> None:
        is_unchanged = video.half is None and size in (None, video.size)
        encoding = video.encoding if is_unchanged else None
        super().__init__(
            _clip(video.path, video.frames, video.where), count, size or video.size, encoding
        )
        self.video = video
        if video.pix_fmt == clips.CODES:
            if not is_unchanged:
                raise DataError(f"{video.where} holds depth, which is not resized or cut in two.")
            self.shape, self.dtype = (*self.shape[:3], 1), np.dtype(np.uint16)

    @property
    def times(self) -> Array:
        """When each frame is shown, in seconds, as FFmpeg gives it."""
        stamps = self.checked_index().stamps[: len(self)]
        return self.video.start + (stamps - stamps[:1]) * self.video.tick

    def checked_index(self) -> Index:
        index, listed = self.clip.index, self.video.frames
        if len(index.stamps) != listed:
            fault = f"it lists {listed:,} frames but has {len(index.stamps):,}"
            raise clips.damaged(self.clip.where, fault)
        return index

    def _pixels(self, converter: Converter, frame: Any) -> Array:
        if self.video.pix_fmt == clips.CODES:
            return clips.codes_in(frame)
        if self.video.half is None:
            return converter.to_rgb(frame, self.size)
        width, height = self.size
        left = width * self.video.half
        return converter.to_rgb(frame, (2 * width, height))[:, left : left + width]


def resized(size: Size, images: Array) -> Array:
    """Resize RGB images that are in memory."""
    converter = Converter()
    result = np.empty((len(images), size[1], size[0], 3), np.uint8)
    for row, image in enumerate(images):
        result[row] = converter.to_rgb(pyav().VideoFrame.from_ndarray(image, "rgb24"), size)
    return result
