"""Turns an image field into the arrays of an encoded one, copying every frame that it can.

A contiguous array needs its length before it is written. So frames that must be encoded are first
put in a temporary file, and `data` is then a view of stretches of that file and of the inputs.
"""

import io
import os
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import IO

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset import pieces
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, Route, origins
from offlinekit.formats.canonical.frames import PackedFiles, PackedVideo
from offlinekit.formats.canonical.groups import FieldGroup, runs_of
from offlinekit.storage.media import mp4, pictures
from offlinekit.storage.media.clips import Clip
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.pictures import PictureFrames
from offlinekit.storage.media.video import ClipFrames

# The rate at which players show the clips of a source that states none.
_PLAYING_FPS = 30


class ByteSpool(Field):
    """A temporary file as an array of bytes that grows."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.shape, self.dtype = file, (0,), np.dtype(np.uint8)

    def append(self, files: Sequence[bytes]) -> IndexArray:
        """Add files, and return their offsets here."""
        offsets = len(self) + views.offsets_of([len(file) for file in files])
        self._file.writelines(files)
        self._file.flush()
        self.shape = (int(offsets[-1]),)
        return offsets

    def read(self, start: int, stop: int) -> Array:
        return np.frombuffer(os.pread(self._file.fileno(), stop - start, start), np.uint8)


class _Stretches(Field):
    """Stretches of other arrays of bytes, end to end. `table` has (array, start, size) for each."""

    def __init__(self, arrays: Sequence[Field], table: IndexArray) -> None:
        numbers, starts, sizes = table.T
        carries_on = (numbers[1:] == numbers[:-1]) & (starts[1:] == (starts + sizes)[:-1])
        is_first = np.append(True, ~carries_on)
        self._arrays, self._numbers, self._starts = arrays, numbers[is_first], starts[is_first]
        self._offsets = views.offsets_of(sizes)[np.append(is_first, True)]
        self.shape, self.dtype = (int(self._offsets[-1]),), np.dtype(np.uint8)
        first = arrays[self._numbers[0]]
        if len(self._numbers) == 1 and len(first) == len(self):
            self.recorded_digest = first.recorded_digest

    def read(self, start: int, stop: int) -> Array:
        parts = []
        for stretch, low, high in views.overlaps(self._offsets, start, stop):
            first = int(self._starts[stretch])
            parts.append(self._arrays[self._numbers[stretch]].read(first + low, first + high))
        return parts[0] if len(parts) == 1 else np.concatenate([self.empty(0), *parts])


def _packed(arrays: Sequence[Field], table: IndexArray) -> dict[str, Field]:
    return {"data": _Stretches(arrays, table), "offsets": ArrayField(views.offsets_of(table[:, 2]))}


def picture_group(field: Field, codec: Codec, spool: ByteSpool) -> FieldGroup:
    """Return a field as one JPEG or PNG file per row."""
    arrays: list[Field] = [spool]
    table = np.zeros((len(field), 3), np.int64)
    for places, origin, rows in _copyable(field, np.arange(len(field)), codec):
        if isinstance(origin, PictureFrames) and isinstance(packed := origin.files, PackedFiles):
            starts, stops = packed.offsets[rows], packed.offsets[rows + 1]
            table[places, 0], table[places, 1] = len(arrays), starts
            table[places, 2] = stops - starts
            arrays.append(packed.data)

    others = np.flatnonzero(table[:, 0] == 0)
    blocks = [others[i : i + field.block_rows] for i in range(0, len(others), field.block_rows)]
    made = runner.in_threads(partial(_pictures, field, codec), blocks, "Encoding frames")
    for rows, files in zip(blocks, made, strict=True):
        offsets = spool.append(files)
        table[rows, 1], table[rows, 2] = offsets[:-1], np.diff(offsets)
    return FieldGroup(codec.name, field.shape, field.dtype, _packed(arrays, table))


def _copyable(field: Field, rows: IndexArray, codec: Codec) -> Iterator[Route]:
    """Yield the origins of those rows that are stored in this codec already."""
    if not codec.reencodes:
        found = origins(field, rows, stop_at=lambda each: isinstance(each, PackedVideo))
        yield from (route for route in found if codec.copies(route.field))


def _pictures(field: Field, codec: Codec, rows: IndexArray) -> list[bytes]:
    if codec.copies(field) and sum(len(r.rows) for r in _copyable(field, rows, codec)) < len(rows):
        raise _mixed_encodings(codec)
    return pictures.files_of(field, rows, codec)


def _mixed_encodings(codec: Codec) -> DataError:
    """A field that claims to be all in one codec is copied unasked, so it is never encoded."""
    return DataError(
        f"Some frames are {codec.name} and others are not, so they cannot all be copied. "
        "Choose one encoding, as with --image-codec pixels or --image-codec jpeg:90."
    )


def video_groups(dataset: Dataset, path: str, codec: Codec, spool: ByteSpool) -> list[FieldGroup]:
    """Return a field as clips, and then its final frames, if it has any, in the very same clips.

    An episode's clips are copied if they hold all its frames, and else it is encoded as one clip.
    """
    parts = [dataset[path], *([dataset.finals[path].values] if path in dataset.finals else [])]
    whole = views.Concatenated(parts)
    steps, all_episodes = np.arange(dataset.steps), np.arange(dataset.episodes)
    episode_of_row = np.append(dataset.episode_of(steps), all_episodes)[: len(whole)]
    found = _ClipFinder(whole, codec)
    found.cut_shared_videos(pieces.origins(dataset)[episode_of_row], spool)

    def rows_of(episode: int) -> IndexArray:
        rows = np.arange(*dataset.offsets[episode : episode + 2])
        return np.append(rows, dataset.steps + episode) if len(parts) > 1 else rows

    def encode(episode: int) -> bytes:
        source = dataset.manifest.sources[dataset.columns["source"][episode]]
        frames = views.take(whole, rows_of(episode))
        return mp4.encode_clip(frames, codec, source.fps or _PLAYING_FPS)

    episodes = np.unique(episode_of_row[found.numbers < 0]).tolist()
    if episodes and codec.copies(whole):
        raise _mixed_encodings(codec)
    encoded = runner.in_threads(encode, episodes, "Encoding video")
    for episode, file in zip(episodes, encoded, strict=True):
        rows = rows_of(episode)
        found.move(rows, file, np.arange(len(rows)), spool)

    runs = [runs_of(found.numbers[a:b], found.frames[a:b]) for a, b in pairwise(whole.offsets)]
    packed = _pack_clips(found.clips, runs)
    return [
        FieldGroup(codec.name, part.shape, part.dtype, {**packed, "runs": ArrayField(its_runs)})
        for part, its_runs in zip(parts, runs, strict=True)
    ]


def _pack_clips(known: Sequence[Clip], runs: list[IndexArray]) -> dict[str, Field]:
    """Pack the clips that the runs use, in the order of first use, and renumber them in `runs`."""
    used = list(dict.fromkeys(np.concatenate([each[:, 0] for each in runs]).tolist()))
    renumbered = np.zeros(len(known), np.int64)
    renumbered[used] = np.arange(len(used))
    for each in runs:
        each[:, 0] = renumbered[each[:, 0]]
    kept = [known[number] for number in used]
    arrays = {data: number for number, data in enumerate(dict.fromkeys(c.data for c in kept))}
    table = [(arrays[clip.data], clip.start, clip.stop - clip.start) for clip in kept]
    return _packed(list(arrays), np.array(table, np.int64))


class _ClipFinder:
    """Finds the rows of a field that are frames of clips in one codec.

    Attributes:
        numbers: For each row, its clip's place in `clips`, or -1.
        frames: For each row, its frame in that clip.
    """

    def __init__(self, field: Field, codec: Codec) -> None:
        self.clips: list[Clip] = []
        self._by_key: dict[Hashable, int] = {}
        # The numbers of the clips that are videos of a foreign source.
        self._foreign: set[int] = set()
        self.numbers, self.frames = np.full(len(field), -1), np.zeros(len(field), np.int64)
        for places, origin, rows in _copyable(field, np.arange(len(field)), codec):
            if isinstance(origin, PackedVideo):
                clips, self.frames[places] = origin.locate(rows)
                distinct, which = np.unique(clips, return_inverse=True)
                numbers = [self.number_of(origin.clip(clip)) for clip in distinct.tolist()]
                self.numbers[places] = np.array(numbers)[which]
            elif isinstance(origin, ClipFrames):
                if origin.clip.key not in self._by_key:
                    origin.checked_index()
                self.numbers[places], self.frames[places] = self.number_of(origin.clip), rows
                self._foreign.add(self.number_of(origin.clip))

    def cut_shared_videos(self, episodes: IndexArray, spool: ByteSpool) -> None:
        """Give each source episode a clip of its own, where a video holds much more than it.

        Args:
            episodes: For each row, a number that stands for its source episode.
        """
        candidates = np.flatnonzero(np.isin(self.numbers, list(self._foreign)))
        pairs = self.numbers[candidates] * (episodes.max() + 1) + episodes[candidates]
        for _, places in views.grouped(pairs):
            rows = candidates[places]
            clip, frames = self.clips[self.numbers[rows[0]]], self.frames[rows]
            start, stop = int(frames.min()), int(frames.max()) + 1
            # A recording often has a frame more than it has steps.
            is_whole = stop - start >= len(clip.index.stamps) - 1
            if not is_whole and (packets := mp4.Packets.around(clip, start, stop)):
                mp4.write_mp4(file := io.BytesIO(), [packets])
                # In a clip that can be cut, a key frame has the same number as its packet.
                self.move(rows, file.getvalue(), frames - packets.numbers.start, spool)

    def move(self, rows: IndexArray, file: bytes, frames: IndexArray, spool: ByteSpool) -> None:
        """Make these rows be the given frames of a new clip."""
        start, stop = spool.append([file]).tolist()
        clip = Clip(spool, start, stop, len(frames), (spool, start), "a new clip")
        self.numbers[rows], self.frames[rows] = self.number_of(clip), frames

    def number_of(self, clip: Clip) -> int:
        if clip.key not in self._by_key:
            self._by_key[clip.key] = len(self.clips)
            self.clips.append(clip)
        return self._by_key[clip.key]
