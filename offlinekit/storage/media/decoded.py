"""Keeps resized frames in a temporary file, for videos that are checked first and read later."""

import math
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array
from offlinekit.storage.inputs import raw_bytes
from offlinekit.storage.media.clips import Size
from offlinekit.storage.media.video import Frames, Video
from offlinekit.storage.scratch import ScratchFile

# The file takes at most this much, and this share of the free room. Later videos are not kept.
MOST_BYTES, _SHARE_OF_FREE_ROOM = 4 << 30, 0.25


class _Slot(NamedTuple):
    """Where a video lies in the file: a mark for each frame, set once it is kept; its pixels."""

    file: ScratchFile
    marks: int
    pixels: int


class DecodedVideos:
    """Gives videos' frames at one size, and decodes those of `videos` only once, as room allows.

    Each frame has its place from the start, so a forked process can keep frames for its parent.
    """

    def __init__(self, videos: Iterable[Video], size: Size | None) -> None:
        self._size = size
        self._slots: dict[Video, _Slot] = {}
        # A video that has the size already is copied as it is stored, without a second decoding.
        resized = [video for video in videos if video.size != size]
        if size and resized:
            with suppress(OSError, DataError):  # With nowhere to keep frames, they are decoded.
                self._slots = _slots(resized, 3 * math.prod(size))

    def frames(self, video: Video, count: int) -> Frames:
        slot = self._slots.get(video)
        if slot:
            return _KeptFrames(video, count, self._size, slot)
        return Frames(video, count, self._size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy may go to another machine, or outlive the file, so it decodes for itself."""
        return DecodedVideos, ((), self._size)


def _slots(videos: list[Video], frame_bytes: int) -> dict[Video, _Slot]:
    free = shutil.disk_usage(tempfile.gettempdir()).free
    room = min(MOST_BYTES, _SHARE_OF_FREE_ROOM * free)
    file, slots, end = ScratchFile(), {}, 0
    for video in videos:
        slot = _Slot(file, end, end + video.frames)
        end = slot.pixels + video.frames * frame_bytes
        if end > room:
            break
        file.write(memoryview(bytes(video.frames)), slot.marks)
        slots[video] = slot
    return slots


class _KeptFrames(Frames):
    def __init__(self, video: Video, count: int, size: Size | None, slot: _Slot) -> None:
        super().__init__(video, count, size)
        self._slot = slot

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return self.empty(0)
        file, marks, pixels = self._slot
        offset = pixels + start * self.row_bytes
        is_kept = np.empty(stop - start, bool)
        file.read_into(raw_bytes(is_kept), marks + start)
        if is_kept.all():
            images = self.empty(stop - start)
            file.read_into(raw_bytes(images), offset)
            return images
        images = super().read(start, stop)
        with suppress(DataError):  # If the disk is full, they stay unmarked.
            file.write(raw_bytes(images), offset)
            file.write(raw_bytes(np.ones(stop - start, bool)), marks + start)
        return images

    def __reduce__(self) -> tuple[Any, ...]:
        return Frames, (self.video, len(self), self.size)
