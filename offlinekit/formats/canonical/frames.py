"""Encoded frames: standard picture or video files, laid end to end in one array of bytes, `data`.

Writing copies every frame that it can. A contiguous array needs its length before it is written,
so frames that must be encoded are first put in a temporary file. `data` is then a view of stretches
of that file and of the inputs.
"""

import io
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.dataset import pieces
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, Route, origins
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.layout import FieldGroup, runs_of
from offlinekit.storage.cache import LruCache
from offlinekit.storage.inputs import InputFile
from offlinekit.storage.media import mp4, pictures
from offlinekit.storage.media.clips import Clip
from offlinekit.storage.media.codecs import Codec
from offlinekit.storage.media.pictures import BYTES, PICTURE_ENCODINGS, PictureFrames
from offlinekit.storage.media.video import ClipFrames
from offlinekit.storage.scratch import ByteSpool

# Clips that keep their decoder between reads. Threads work on neighbouring ones.
_OPEN_CLIPS = 8


def encoded_field(group: FieldGroup, data: Field, file: InputFile, where: str) -> Field:
    """Return the frames that a group holds. Raises ValueError if it is not sound.

    Args:
        data: Its member of that name.
        file: The file that it is in.
    """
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
    return PackedVideo(files, group, file, where)


class PackedFiles(Field):
    """A field of `bytes`, whose row k is `data[offsets[k]:offsets[k + 1]]`."""

    description = BYTES

    def __init__(self, data: Field, offsets: IndexArray) -> None:
        self.data, self.offsets = data, offsets
        self.shape, self.dtype = (len(offsets) - 1,), TEXT

    def read(self, start: int, stop: int) -> Array:
        edges = self.offsets[start : stop + 1]
        data = self.data.read(int(edges[0]), int(edges[-1]))
        spans = pairwise((edges - edges[0]).tolist())
        return np.fromiter((data[low:high].tobytes() for low, high in spans), TEXT, stop - start)

    def take(self, rows: IndexArray) -> Array:
        if len(rows) and (np.diff(rows) == 1).all():
            return self.read(int(rows[0]), int(rows[-1]) + 1)
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return np.fromiter((self.data.read(*span).tobytes() for span in spans), TEXT, len(rows))

    def stamp(self, start: int, stop: int) -> str | None:
        whole = self.data.stamp(0, 0)
        return whole and f"{whole} {start} {stop}"


class PackedVideo(Field):
    """Rows that are frames of clips. `runs` has (clip, first frame, count) for consecutive rows."""

    def __init__(self, files: PackedFiles, group: FieldGroup, file: InputFile, where: str) -> None:
        self.files, self.where = files, where
        # By its digest, the data of a field is known to be that of its final frames too.
        self._key = file.path, file.stamp, files.data.recorded_digest or where
        self.shape, self.dtype, self.encoding = group.shape, group.dtype, group.encoding
        clips, first_frames, counts = group.runs(len(files)).T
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
        start, stop = self.files.offsets[number : number + 2].tolist()
        frames, where = int(self._frames_used[number]), f"{self.where}: clip {number:,}"
        return Clip(self.files.data, start, stop, frames, (self._key, start), where)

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


# The rate at which players show the clips of a source that states none.
_PLAYING_FPS = 30


class _Stretches(Field):
    """Stretches of other arrays of bytes, end to end. `table` has (array, start, size) for each."""

    def __init__(self, arrays: Sequence[Field], table: IndexArray) -> None:
        numbers, starts, sizes = table.T
        carries_on = (numbers[1:] == numbers[:-1]) & (starts[1:] == (starts + sizes)[:-1])
        is_first = np.append(True, ~carries_on)
        self._arrays, self._numbers, self._starts = arrays, numbers[is_first], starts[is_first]
        self._offsets = views.offsets_of(sizes)[np.append(is_first, True)]
        self.shape, self.dtype = (int(self._offsets[-1]),), np.dtype(np.uint8)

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
        if isinstance(origin, PictureFrames) and isinstance(origin.files, PackedFiles):
            packed = origin.files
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
        "Some frames are {name} and others are not, so they cannot all be copied. Choose one "
        "encoding, as with {pixels} or {jpeg}.",
        name=codec.name,
        pixels=Setting("image_codec", "pixels"),
        jpeg=Setting("image_codec", "jpeg:90"),
    )


def video_groups(
    dataset: Dataset, path: str, codec: Codec, spool: ByteSpool, *, cuts_clips: bool
) -> list[FieldGroup]:
    """Return a field as clips, and then its final frames, if it has any, in the very same clips.

    An episode's clips are copied if they hold all its frames, and else it is encoded as one clip.

    Args:
        cuts_clips: Whether to cut our own clips to the frames in use too, as foreign videos are.
    """
    parts = list(layout.with_finals(dataset, path).values())
    whole = views.Concatenated(parts)
    steps, all_episodes = np.arange(dataset.steps), np.arange(dataset.episodes)
    episode_of_row = np.append(dataset.episode_of(steps), all_episodes)[: len(whole)]
    found = _ClipFinder(whole, codec)
    found.cut_shared_videos(pieces.origins(dataset)[episode_of_row], spool, all_clips=cuts_clips)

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
    arrays: dict[Field, int] = {}
    table = []
    for clip in kept:
        number = arrays.setdefault(clip.data, len(arrays))
        table.append((number, clip.start, clip.stop - clip.start))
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

    def cut_shared_videos(self, episodes: IndexArray, spool: ByteSpool, *, all_clips: bool) -> None:
        """Give each source episode a clip of its own, where a video holds much more than it.

        Args:
            episodes: For each row, a number that stands for its source episode.
            all_clips: Whether to look at all clips, and not only at foreign videos.
        """
        numbers = range(len(self.clips)) if all_clips else self._foreign
        candidates = np.flatnonzero(np.isin(self.numbers, list(numbers)))
        pairs = self.numbers[candidates] * (episodes.max() + 1) + episodes[candidates]
        for _, places in views.grouped(pairs):
            rows = candidates[places]
            clip, frames = self.clips[self.numbers[rows[0]]], self.frames[rows]
            start, stop = int(frames.min()), int(frames.max()) + 1
            # A recording often has a frame more than it has steps.
            is_whole = stop - start >= len(clip.index.stamps) - 1
            packets = None if is_whole else mp4.Packets.around(clip, start, stop)
            if packets:
                file = io.BytesIO()
                mp4.write_mp4(file, [packets])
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
