"""Reads encoded frames: standard files, laid end to end in one array of bytes."""

import numpy as np

from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import Field, Route
from offlinekit.formats.canonical.groups import FieldGroup
from offlinekit.storage.cache import LruCache
from offlinekit.storage.hdf5.fields import Hdf5Field, field_of
from offlinekit.storage.media.clips import Clip
from offlinekit.storage.media.pictures import BYTES, PICTURE_ENCODINGS, PictureFrames
from offlinekit.storage.media.video import ClipFrames

# Clips that keep their decoder between reads. Threads work on neighbouring ones.
_OPEN_CLIPS = 8


def encoded_field(group: FieldGroup, data_digest: str | None, where: str) -> Field:
    """Return the frames that a group holds. Raises ValueError if it is not sound."""
    data = field_of(group.member("data", np.uint8))
    data.recorded_digest = data_digest
    offsets = group.member("offsets", np.int64).load()
    if offsets[:1].tolist() != [0] or offsets[-1] != len(data) or (np.diff(offsets) <= 0).any():
        raise ValueError("needs offsets that rise from 0 to the length of its data")
    files, row_shape = PackedFiles(data, offsets), group.shape[1:]
    if group.encoding in PICTURE_ENCODINGS:
        if len(files) != group.shape[0] or len(row_shape) not in (2, 3):
            raise ValueError("needs one picture for each row")
        suits_jpeg = group.dtype == np.uint8 and row_shape[2:] in ((), (1,), (3,))
        if group.encoding == "jpeg" and not suits_jpeg:
            raise ValueError("is JPEG, so it must be uint8 with 1 or 3 channels")
        return PictureFrames(files, group.encoding, row_shape, group.dtype, where)
    if row_shape[2:] != (3,) or group.dtype != np.uint8:
        raise ValueError("is video, so it must be uint8 with 3 channels")
    return PackedVideo(files, group.runs(len(files)), group, where)


class PackedFiles(Field):
    """A field of `bytes`, whose row k is `data[offsets[k]:offsets[k + 1]]`."""

    description = BYTES

    def __init__(self, data: Hdf5Field, offsets: IndexArray) -> None:
        self.data, self.offsets = data, offsets
        self.shape, self.dtype = (len(offsets) - 1,), TEXT

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return np.fromiter((self.data.read(*span).tobytes() for span in spans), TEXT, len(rows))

    def stamp(self, start: int, stop: int) -> str | None:
        whole = self.data.stamp(0, 0)
        return whole and f"{whole} {start} {stop}"


class PackedVideo(Field):
    """Rows that are frames of clips. `runs` has (clip, first frame, count) for consecutive rows."""

    def __init__(self, files: PackedFiles, runs: IndexArray, group: FieldGroup, where: str) -> None:
        self.files, self.where = files, where
        self.shape, self.dtype, self.encoding = group.shape, group.dtype, group.encoding
        clips, first_frames, counts = runs.T
        self._clips, self._first_frames = clips.copy(), first_frames.copy()
        self._run_offsets = views.offsets_of(counts)
        self._frames_used = np.zeros(len(files), np.int64)
        np.maximum.at(self._frames_used, clips, first_frames + counts)
        self._open: LruCache[ClipFrames] = LruCache(_OPEN_CLIPS)

    def locate(self, rows: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the clip of each row, and its frame there."""
        runs = self._run_offsets.searchsorted(rows, "right") - 1
        return self._clips[runs], self._first_frames[runs] + rows - self._run_offsets[runs]

    def clip(self, number: int) -> Clip:
        data, (start, stop) = self.files.data, self.files.offsets[number : number + 2].tolist()
        # By its digest, the data of a field is known to be that of its final frames too.
        key = data.file.path, data.file.stamp, data.recorded_digest or data.path, start
        return Clip(
            data, start, stop, int(self._frames_used[number]), key, f"{self.where}: clip {number:,}"
        )

    def _frames(self, number: int) -> ClipFrames:
        count, size = int(self._frames_used[number]), (self.shape[2], self.shape[1])
        return self._open.get(
            number, lambda: ClipFrames(self.clip(number), count, size, self.encoding)
        )

    def read(self, start: int, stop: int) -> Array:
        parts = []
        for run, low, high in views.overlaps(self._run_offsets, start, stop):
            first = int(self._first_frames[run])
            parts.append(self._frames(int(self._clips[run])).read(first + low, first + high))
        return parts[0] if len(parts) == 1 else np.concatenate([self.empty(0), *parts])

    def take(self, rows: IndexArray) -> Array:
        return views.gathered(self, self.route(rows))

    def route(self, rows: IndexArray) -> list[Route]:
        clips, frames = self.locate(rows)
        return [
            Route(places, self._frames(clip), frames[places])
            for clip, places in views.grouped(clips)
        ]

    def stamp(self, start: int, stop: int) -> str | None:
        return self.files.stamp(start, stop)
