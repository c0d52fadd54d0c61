"""Finds each episode's rows in the tables and its frames in the videos."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import TEXT, Array, Json, Shape
from offlinekit.fields import views
from offlinekit.fields.dtypes import as_text, held
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.paths import escape
from offlinekit.formats.assemble import ArrayEpisode, Episode, Episodes
from offlinekit.formats.lerobot import depth, messages, pairing
from offlinekit.formats.lerobot.layout import DONE, OWN_RECORD_KEY, STEP_LANGUAGE, TRUNCATED
from offlinekit.formats.lerobot.meta import Feature, Meta, open_table
from offlinekit.storage import cache
from offlinekit.storage.inputs import InputFile, reading, regular_numbers
from offlinekit.storage.media.pictures import recognised
from offlinekit.storage.media.video import Frames, Video, read_header

# An episode whose instruction changes has this column, for the reader to see.
TASK_CHANGES = "attrs/task_changes"

_MOST_HEADERS, _MOST_TABLES = 20_000, 8
# Pairings of rows with frames are weighed in runs of consecutive frames, and a few more for each.
_MOST_PAIRED_RUNS, _RUNS_PER_PAIRING = 650_000, 12
# What a decoded row group weighs in the cache beside its values. Few are wanted again.
_GROUP_BYTES = 256 << 10
_UNFINISHED = (
    "has no footer, so none of its episodes can be read. If it is a copy, copy it again. If the "
    "recorder crashed, they are lost."
)


@dataclass(frozen=True)
class Place:
    """Where an episode's rows are.

    Attributes:
        number: Its `episode_index`.
        file: The table, by its path within the dataset.
        rows: Its rows there. None means all, as in version 2.
        fault: Why it cannot be read, if that is known already.
    """

    number: int
    file: str
    rows: range | None = None
    fault: str | None = None


def find_episodes(meta: Meta, limit: int | None) -> list[Place]:
    """Return every episode that is listed or is in a table, in order. The tables decide."""
    listed = sorted(meta.records)[:limit]
    if meta.is_v3:
        found = _rows_in_tables(meta, set(listed) if limit and listed else None)
    else:
        found = _numbered_tables(meta)
    for number in listed:
        if number not in found:
            found[number] = _lost(meta, number)
    return [found[number] for number in sorted(found)][:limit]


def _lost(meta: Meta, number: int) -> Place:
    file = meta.data_file(number)
    fault = f"its rows are not in {file}" if (meta.root / file).exists() else f"{file} is missing"
    return Place(number, file, fault=f"{fault}. Copy or download that file again.")


def _numbered_tables(meta: Meta) -> dict[int, Place]:
    """In version 2 each episode has a table, whose path ends in its number."""
    found = {}
    for file in meta.stored_data_files():
        numbers = re.findall(r"\d{1,18}", file)
        if numbers:
            found[int(numbers[-1])] = Place(int(numbers[-1]), file)
    return found


def _rows_in_tables(meta: Meta, wanted: set[int] | None) -> dict[int, Place]:
    """Read `episode_index` from one table after another, until the wanted episodes are found."""
    found: dict[int, Place] = {}
    for file in meta.stored_data_files():
        if wanted is not None and wanted.issubset(found):
            break
        try:
            with reading(file):
                column = open_table(meta.root / file, meta.where).read(["episode_index"])
                numbers = _as_array(column[0].combine_chunks(), file).astype(np.int64)
        except DataError as error:
            lost = [number for number in meta.records if meta.data_file(number) == file]
            # A recorder that was killed leaves a table that nothing lists.
            lost = lost or [max(found, default=-1) + 1]
            fault = f"{file} {_UNFINISHED}" if "magic bytes" in str(error) else error.message
            found |= {number: Place(number, file, fault=fault) for number in lost}
            continue
        starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1)).tolist()
        for start, stop in pairwise([*starts, len(numbers)]):
            number, clash = int(numbers[start]), None
            if number in found and found[number].rows:
                clash = f"it has rows both in {found[number].file} and further on, in {file}."
            found[number] = Place(number, file, range(start, stop), clash)
    return found


class Table:
    """A parquet file. Each column is decoded a row group at a time, and its last one is kept."""

    def __init__(self, path: Path, where: str) -> None:
        self.input, self._lock = InputFile(path, where), cache.Lock()
        with reading(where):
            self._file = open_table(path, where)
            stated = self._file.metadata
            sizes = [stated.row_group(n).num_rows for n in range(stated.num_row_groups)]
            self.columns: list[str] = self._file.schema_arrow.names
        self.offsets: list[int] = views.offsets_of(sizes).tolist()
        self._last: dict[str, tuple[int, Array]] = {}

    def read(self, key: str, start: int, stop: int) -> Array:
        parts = []
        for group in range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop)):
            first = self.offsets[group]
            if self.offsets[group + 1] > first:
                parts.append(self._group(key, group)[max(0, start - first) : stop - first])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _group(self, key: str, group: int) -> Array:
        with self._lock:
            if key not in self._last or self._last[key][0] != group:
                self._last[key] = group, self._recent_or_decoded(key, group)
            return self._last[key][1]

    def _recent_or_decoded(self, key: str, group: int) -> Array:
        """Threads read far apart in one column, and each comes back to its own group."""
        name = Table, self.input.path, self.input.stamp, key, group
        values: Array | None = cache.recent.pop(name)
        if values is None:
            where = f"{self.input.name}: {key}"
            with reading(where):
                # pyarrow takes a dot for the way into a struct, and may bring more than `key`.
                table = self._file.read_row_group(group, [key], use_threads=False)
                values = _as_array(table[key].combine_chunks(), where)
        size = sum(map(len, values.flat)) if values.dtype == TEXT else values.nbytes
        cache.recent.put(name, values, size + _GROUP_BYTES)
        return values


def _as_array(column: Any, where: str) -> Array:
    """Return numbers in their shape, text, or for an image column the bytes of each file."""
    import pyarrow as pa

    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    numbers = regular_numbers(column)
    if numbers is not None:
        # A scalar is declared with the shape [1], and some tools store it as such a list.
        return numbers[:, 0] if numbers.shape[1:] == (1,) else numbers
    if pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type):
        return messages.as_texts(column)
    if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
        column = column.field("bytes")
    values = column.to_pylist()
    if all(isinstance(value, bytes) for value in values):
        return np.fromiter(values, TEXT, len(values))
    if all(isinstance(value, str) for value in values):
        return held(np.fromiter(values, TEXT, len(values)))
    raise DataError(f"{where} has gaps, rows of varying length, or values of type {column.type}.")


class _Column(Field):
    """Some rows of a table's column."""

    def __init__(self, table: Table, key: str, rows: range) -> None:
        self._table, self._key, self._first = table, key, rows.start
        first = table.read(key, rows.start, rows.start + 1)
        self.shape, self.dtype = (len(rows), *first.shape[1:]), first.dtype

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return self.empty(0)
        return self._table.read(self._key, self._first + start, self._first + stop)


class LeRobotEpisodes(Episodes):
    def __init__(
        self, meta: Meta, places: Sequence[Place], features: Sequence[Feature], read: Iterable[str]
    ) -> None:
        """`read` has the paths of the features that `--keep` and `--drop` let be read."""
        super().__init__(meta.where, [f"episode_{place.number:06d}" for place in places])
        self.meta, self.places = meta, places
        self.features = {feature.path: feature for feature in features}
        self._cameras = [self.features[path] for path in read if self.features[path].is_video]
        # A row group may hold a hundred episodes, and each worker that gets one decodes it all.
        self.batch_size = 16 if self._cameras else 128
        self._tables: cache.LruCache[Table] = cache.LruCache(_MOST_TABLES)
        self._videos: cache.LruCache[Frames] = cache.LruCache(3 * len(self._cameras))
        # Random batches come back to each video, and to each episode's frames of each camera.
        self._headers: cache.LruCache[Video] = cache.LruCache(_MOST_HEADERS)
        self.paired: cache.LruCache[tuple[str, views.Runs]] = cache.LruCache(_MOST_PAIRED_RUNS)
        self.tasks = self._tasks()
        # For an episode whose frames another claims too: that one's number, by camera.
        self.rivals: dict[tuple[int, str], int] = {}
        if meta.is_v3:
            self._list_unlisted()
            for camera in self._cameras:
                for first, second in pairing.rivals(meta.records, camera.key, meta.fps):
                    self.rivals |= {(first, camera.key): second, (second, camera.key): first}

    def _tasks(self) -> dict[int, str]:
        """Where the table of tasks can be read in two ways, the list of episodes must decide."""
        meta = self.meta
        readings = [meta.tasks, meta.tasks_by_place]
        if readings[0] == readings[1]:
            return meta.tasks
        used = set()
        for place in self.places:
            listed = meta.records.get(place.number, {}).get("tasks")
            with suppress(DataError):  # The scan reports it.
                numbers = set(self._open(place, "").values("task_index").tolist())
                used.update(numbers)
                if isinstance(listed, list):
                    readings = [each for each in readings if _gives(each, numbers, listed)]
        if len({tuple(map(each.get, used)) for each in readings}) != 1:
            raise DataError(
                f"{self.where}: the rows of meta/tasks.parquet are not in the order of their "
                "task_index, and the list of episodes does not show which is right. Sort them."
            )
        return readings[0]

    def _list_unlisted(self) -> None:
        """Find the frames of episodes whose records a crash lost: each follows the one before."""
        previous: Json | None = {}
        for place in self.places:
            record = self.meta.records.get(place.number)
            if record is None and previous is not None and place.rows and not place.fault:
                with suppress(DataError):  # The scan reports it.
                    record = self._record_after(previous, place.number, len(place.rows))
            if record:
                self.meta.records[place.number] = record
            previous = record

    def _record_after(self, previous: Json, number: int, rows: int) -> Json | None:
        record: Json = {"episode_index": number}
        for camera in self._cameras:
            prefix = f"videos/{camera.key}/"
            places = {"chunk_index": 0, "file_index": -1}
            start = left = 0
            if previous:
                if any(previous.get(prefix + name) is None for name in (*places, "to_timestamp")):
                    return None
                places = {name: previous[prefix + name] for name in places}
                start = round(previous[prefix + "to_timestamp"] * self.meta.fps)
                file = self.meta.video_file(previous["episode_index"], camera.key)
                left = len(self.video(file)) - start
            following = self.meta.video_after(places, camera.key) if left == 0 else None
            if following:
                (places, file), start = following, 0
                left = len(self.video(file))
            if left < rows:
                return None
            record |= {prefix + name: value for name, value in places.items()}
            record[prefix + "from_timestamp"] = start / self.meta.fps
            record[prefix + "to_timestamp"] = (start + rows) / self.meta.fps
        return record

    def open(self, index: int) -> Episode:
        return self._open(self.places[index], self.place(index))

    def _open(self, place: Place, where: str) -> "_Episode":
        if place.fault:
            raise DataError(f"{where}: " + place.fault)
        return _Episode(self, place, where)

    def table(self, file: str) -> Table:
        return self._tables.get(file, lambda: Table(self.meta.root / file, f"{self.where}: {file}"))

    def video(self, file: str) -> Frames:
        def opened() -> Frames:
            path, where = self.meta.root / file, f"{self.where}: {file}"
            header = self._headers.get(file, lambda: read_header(path, where))
            return Frames(header, header.frames)

        return self._videos.get(file, opened)

    def files(self, index: int) -> list[Path]:
        place, names = self.places[index], [self.places[index].file]
        if not self.meta.is_v3 or place.number in self.meta.records:
            names += [self.meta.video_file(place.number, each.key) for each in self._cameras]
        return [self.meta.root / name for name in names]

    def close(self) -> None:
        self._tables.clear()
        self._videos.clear()


def _gives(tasks: Mapping[int, str], numbers: Iterable[int], listed: list[str]) -> bool:
    return all(tasks.get(number) in listed for number in numbers)


class _Episode(Episode):
    def __init__(self, source: LeRobotEpisodes, place: Place, where: str) -> None:
        self._source, self._meta = source, source.meta
        self._number, self._where = place.number, where
        self._place = place
        self._record = source.meta.records.get(place.number, {})

    @cached_property
    def _table(self) -> Table:
        return self._source.table(self._place.file)

    @property
    def _rows(self) -> range:
        return self._place.rows or range(self._table.offsets[-1])

    def length(self) -> int:
        return len(self._rows)

    def paths(self) -> list[str]:
        if self._rows and not self._is_in_order():
            raise DataError(
                f"{self._where}: its rows in {self._table.input.path.name} are not one episode in "
                "order, by their episode_index and frame_index."
            )
        features = self._source.features.values()
        return [each.path for each in features if each.is_video or each.key in self._table.columns]

    def _is_in_order(self) -> bool:
        episodes, frames = map(self.values, ("episode_index", "frame_index"))
        return bool((episodes == episodes[:1]).all() and (frames[1:] > frames[:-1]).all())

    def values(self, key: str) -> Array:
        """Return a column's values, or none if the table lacks it."""
        if key not in self._table.columns:
            return np.empty(0, np.int64)
        return self._table.read(key, self._rows.start, self._rows.stop)

    def array(self, path: str) -> Field:
        feature = self._source.features[path]
        if feature.is_video:
            return self._frames(feature)
        if feature.key == DONE and TRUNCATED in self._table.columns:
            # `done` is set at a timeout too.
            return ArrayField(np.greater(self.values(DONE), self.values(TRUNCATED)))
        try:
            column = _Column(self._table, feature.key, self._rows)
        except DataError as error:
            raise DataError(
                "{error} To go on without it, use {drop}.", error=error, drop=Setting("drop", path)
            ) from error
        where = f"{self._where}: {feature.key}"
        if feature.stated.get("dtype") == "image" and depth.is_tiff(column.read(0, 1)[0]):
            return depth.TiffFrames(column, where)
        frames = recognised(column, where, _stated_shape(feature))
        return column if frames is None else frames

    def _frames(self, camera: Feature) -> Field:
        try:
            key = self._number, camera.key
            file, paired = self._source.paired.pop(key) or self._paired(camera)
            self._source.paired.put(key, (file, paired), len(paired.starts) + _RUNS_PER_PAIRING)
            return views.take(self._as_distances(camera, self._source.video(file)), paired)
        except DataError as error:
            raise DataError(
                "{error} To go on without that camera, use {drop}.",
                error=error,
                drop=Setting("drop", camera.path),
            ) from error

    def _video_file(self, camera: Feature) -> str:
        if self._meta.is_v3 and not pairing.claim_of(self._record, camera.key):
            raise DataError(f"{self._where}: meta does not list where its frames are.")
        rival = self._source.rivals.get((self._number, camera.key))
        file = self._meta.video_file(self._number, camera.key)
        if rival is not None:
            raise DataError(
                f"{self._where} claims the same frames of {file} as episode {rival} does, as after "
                "a faulty merge. Merge the recordings again."
            )
        if not (self._meta.root / file).is_file():
            raise DataError(f"{self._where}: its video {file} is missing.")
        return file

    def _paired(self, camera: Feature) -> tuple[str, views.Runs]:
        """Return the video, and each row's frame. In version 3, episodes share a video."""
        file = self._video_file(camera)
        frames = self._source.video(file)
        fps, rows = self._meta.fps, len(self._rows)
        times, own = self.values("timestamp").astype(np.float64), range(len(frames))
        if times.shape != (rows,):
            times = np.arange(rows) / fps
        claim = pairing.claim_of(self._record, camera.key) if self._meta.is_v3 else None
        frame_times = frames.times
        if claim:
            times, own = times + claim.start, pairing.claimed_frames(frame_times, claim, fps)
        paired = pairing.paired(frame_times[own.start : own.stop], times, fps)
        if paired is None:
            raise DataError(
                f"{self._where} has {rows:,} rows, but {len(own):,} frames in {file}, and not one "
                "at each row's time, so they cannot be paired."
            )
        return file, views.Runs.of_rows(own.start + paired)

    def _as_distances(self, camera: Feature, frames: Frames) -> Field:
        """Older tools stored depth as ordinary video of 8 bits, which is read as it is."""
        if frames.dtype != np.uint16:
            pix_fmt = str(camera.facts.get("video.pix_fmt"))
            if camera.is_depth and pix_fmt.endswith("le"):
                raise DataError(
                    f"{self._where}: its depth is {pix_fmt}, and only gray12le is read."
                )
            return frames
        where = f"{self._source.where}: {camera.key}"
        return depth.DepthFrames(frames, depth.Scale.stated_in(camera.facts, where))

    def columns(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in self._record.items():
            if value is not None and not OWN_RECORD_KEY.fullmatch(key):
                values["/".join(map(escape, as_text(key).split("/")))] = _column_value(value)
        numbers = self.values("task_index")
        tasks = np.unique(numbers).tolist()
        unknown = [task for task in tasks if task not in self._source.tasks]
        if unknown and self._source.tasks:
            raise DataError(f"{self._where} has task {unknown[0]}, which meta does not list.")
        if tasks and self._source.tasks.get(numbers[0]):
            values["language"] = self._source.tasks[numbers[0]]
        if len(tasks) > 1 and STEP_LANGUAGE in self._source.features:
            values[TASK_CHANGES] = True
        return ArrayEpisode({}, values).columns()


def _stated_shape(feature: Feature) -> Shape | None:
    """A picture of one channel does not tell (H, W) from (H, W, 1)."""
    shape = feature.stated.get("shape")
    if feature.is_depth and isinstance(shape, list) and not feature.noted:
        return tuple(shape)
    return None


def _column_value(value: Any) -> Array:
    try:
        return held(value)
    except ValueError:
        return held(json.dumps(value, default=str))
