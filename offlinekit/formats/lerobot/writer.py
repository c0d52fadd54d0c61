"""Writes a LeRobot dataset, a part on each core, and says what it has no place for."""

import json
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import Message, Setting, counted, listing, log
from offlinekit.base.types import TEXT, Array, IndexArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.take import part_of
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats import export as exporting
from offlinekit.formats import seal
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.format import LeftOut, Written
from offlinekit.formats.lerobot import cameras, groot, layout, messages, recorded, statistics, times
from offlinekit.formats.lerobot.entries import entries_of
from offlinekit.formats.lerobot.features import Features, features_of
from offlinekit.formats.lerobot.meta import features_in, parquet
from offlinekit.storage.media.mp4 import Packets, write_mp4
from offlinekit.storage.outputs import atomic_folder

_VIDEO_FILE_BYTES = 200 << 20
# A dictionary of values only costs time for measurements, which seldom repeat.
_PARQUET = {"compression": "snappy", "use_dictionary": False, "write_page_checksum": True}


@dataclass(eq=False)
class _PartFiles:
    """What one part holds. Its episodes' records wait in a file, as they may be many."""

    episodes: range
    records: Path
    summaries: dict[str, statistics.Summary] = field(default_factory=dict)
    # By camera: its video files, in order, and how many of its episodes had to be encoded.
    videos: dict[str, list[Path]] = field(default_factory=dict)
    encoded: dict[str, int] = field(default_factory=dict)

    def take_records(self) -> Any:
        """Return them as an Arrow table: version 3's list, but for the numbers of the files."""
        import pyarrow as pa

        with pa.OSFile(str(self.records)) as file:
            table = pa.ipc.open_stream(file).read_all()
        self.records.unlink()
        return table


class Version(ABC):
    """How one version of the format lays out its files."""

    name: str
    data_path: str
    video_path: str
    # Whether a table or a video holds several episodes, and whether those have quantiles.
    shares_files: bool

    def __init__(self, folder: Path, features: Features) -> None:
        self.folder, self.features = folder, features

    def file(self, template: str, number: int, key: str = "") -> Path:
        """Return the path of the nth table or video, having made its folder."""
        chunk, place = divmod(number, layout.CHUNK_SIZE)
        names = {"chunk_index": chunk, "file_index": place, "video_key": key}
        file = self.folder / template.format(episode_chunk=chunk, episode_index=number, **names)
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    @abstractmethod
    def write_meta(self, parts: Sequence[_PartFiles], columns: Mapping[str, Any]) -> Json:
        """Write the lists of episodes and tasks, and return this version's keys of info.json.

        `columns` has an Arrow array of each episode column.
        """


class Version2(Version):
    name, data_path, video_path, shares_files = "v2.1", layout.V2_DATA, layout.V2_VIDEO, False

    def write_meta(self, parts: Sequence[_PartFiles], columns: Mapping[str, Any]) -> Json:
        tasks = ({"task_index": n, "task": text} for n, text in enumerate(self.features.tasks))
        (self.folder / "meta/tasks.jsonl").write_text("".join(map(_line, tasks)))
        with (
            (self.folder / "meta/episodes.jsonl").open("w") as listed,
            (self.folder / "meta/episodes_stats.jsonl").open("w") as measured,
        ):
            for part in parts:
                for record in _as_dicts(part.take_records()):
                    number = record["episode_index"]
                    own = {key: record[key] for key in ("episode_index", "tasks", "length")}
                    others = {name: column[number].as_py() for name, column in columns.items()}
                    listed.write(_line(own | {k: v for k, v in others.items() if v is not None}))
                    measured.write(_line({"episode_index": number, "stats": _stats_in(record)}))
        episodes = parts[-1].episodes.stop
        return {
            "total_videos": episodes * len(self.features.videos),
            "total_chunks": -(-episodes // layout.CHUNK_SIZE),
        }


def _as_dicts(table: Any) -> Iterator[Json]:
    for batch in table.to_batches(max_chunksize=256):
        yield from batch.to_pylist()


def _stats_in(record: Json) -> Json:
    stats: Json = {}
    for column, values in record.items():
        if column.startswith("stats/"):
            _, key, name = column.split("/")
            stats.setdefault(key, {})[name] = values
    # The client refuses figures under such a key unless they are of three channels.
    return {
        key: figures
        for key, figures in stats.items()
        if "image" not in key or np.shape(figures["mean"]) == (3, 1, 1)
    }


class Version3(Version):
    name, data_path, video_path, shares_files = "v3.0", layout.V3_DATA, layout.V3_VIDEO, True

    def write_meta(self, parts: Sequence[_PartFiles], columns: Mapping[str, Any]) -> Json:
        import pyarrow as pa
        import pyarrow.parquet as pq

        videos = dict.fromkeys(self.features.videos, 0)
        for number, part in enumerate(parts):
            records = part.take_records()
            listed = {name: records[name] for name in records.column_names}
            own_file = np.full(len(records), number)
            files = {"data": own_file, "meta/episodes": own_file}
            for key, earlier in videos.items():
                files[f"videos/{key}"] = earlier + listed.pop(f"videos/{key}").to_numpy()
            for prefix, numbers in files.items():
                chunks, places = np.divmod(numbers, layout.CHUNK_SIZE)
                listed |= {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": places}
            for name, column in columns.items():
                listed[name] = column[part.episodes.start : part.episodes.stop]
            pq.write_table(pa.table(listed), self.file(layout.V3_EPISODES, number), **_PARQUET)
            for key, waiting in part.videos.items():
                for file in waiting:
                    file.rename(self.file(self.video_path, videos[key], key))
                    videos[key] += 1

        _write_texts(self.folder, "task", self.features.tasks)
        return {"data_files_size_in_mb": 100, "video_files_size_in_mb": _VIDEO_FILE_BYTES >> 20}


def _write_texts(folder: Path, name: str, texts: list[str]) -> None:
    """Write the tasks or the subtasks. LeRobot reads them with pandas, the texts as the index."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = ((f"{name}_index", "int64", "int64"), (name, "unicode", "object"))
    described = [
        {"name": key, "field_name": key, "pandas_type": kind, "numpy_type": held, "metadata": None}
        for key, kind, held in types
    ]
    pandas = {"index_columns": [name], "column_indexes": [], "columns": described}
    table = pa.table({f"{name}_index": range(len(texts)), name: texts})
    table = table.replace_schema_metadata({"pandas": json.dumps(pandas)})
    pq.write_table(table, folder / f"meta/{name}s.parquet")


def write(
    dataset: Dataset,
    target: PathLike,
    training: Dataset,
    kind: type[Version],
    image_codec: str | None,
    carried: Mapping[str, str],
) -> Written:
    parquet(os.fspath(target))  # Imported once, before the work forks.
    fps = times.require_rate(dataset)
    plan = partial(
        features_of, fps=fps, is_v3=kind.shares_files, image_codec=image_codec, carried=carried
    )
    splits, order = _splits(dataset)
    is_training_side = training is dataset
    if order is not None:
        dataset = part_of(dataset, order)
    features = plan(dataset)
    columns, lost_columns = _episode_columns(dataset)
    with atomic_folder(target, dataset.inputs, "a LeRobot export", seal.is_unchanged) as folder:
        version = kind(folder.absolute(), features)
        (folder / "meta").mkdir()
        steps = statistics.part_steps(dataset, features)
        parts = write_parts(dataset, partial(_write_part, version), steps)
        info = _info(dataset, version, splits) | version.write_meta(parts, columns)
        if features.subtasks:
            _write_texts(folder, "subtask", features.subtasks)
        if is_training_side:
            summaries = statistics.merged(part.summaries for part in parts)
        else:
            summaries = statistics.summaries_of(training, plan(training))
        files = {
            layout.INFO_FILE: info | _other_info(features, info),
            "meta/stats.json": _statistics(features, summaries),
        }
        if features.recorded.modality or not features.is_v3:
            files[layout.MODALITY_FILE] = groot.modality_of(dataset, features)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2))
    _report_choices(features, parts, image_codec)
    return replace(_as_read(dataset, features, info["features"], lost_columns), order=order)


def _splits(dataset: Dataset) -> tuple[dict[str, str], IndexArray | None]:
    """Return the splits, each a range of episodes, and the order that makes them so if any must."""
    own = recorded.own_splits(dataset) or {"train": np.ones(dataset.episodes, bool)}
    members = {name: np.flatnonzero(mask) for name, mask in own.items() if mask.any()}
    names = sorted(members, key=lambda name: members[name][0])
    ends = views.offsets_of([len(members[name]) for name in names])
    splits = {paths.unescape(name): f"{ends[n]}:{ends[n + 1]}" for n, name in enumerate(names)}
    order = np.concatenate([members[name] for name in names])
    return splits, None if (np.diff(order) > 0).all() else order


def _as_read(
    dataset: Dataset, features: Features, entries: Json, lost_columns: list[str]
) -> Written:
    """Return how the features that reading will find stand to the dataset's fields."""
    own, derived = {}, []
    for feature in features_in(entries, {}):
        column = features.columns[feature.key]
        if column.is_derived:
            derived.append(feature.path)
        elif column.path and not column.is_shifted:
            own[feature.path] = column.path
    left_out = LeftOut(
        fields=features.lost,
        finals=[path for path in dataset.finals if path in own.values()],
        columns=lost_columns,
        metadata=[key for key in dataset.metadata if not recorded.is_ours(key)],
    )
    return Written(own, derived, left_out)


def _statistics(features: Features, summaries: Mapping[str, statistics.Summary]) -> Json:
    known = {key: summary for key, summary in summaries.items() if key in features.columns}
    figures = statistics.figures(known, features)
    if not features.is_v3:
        # Only GR00T reads this file in version 2.1, and it takes some columns of every figure.
        for of_feature in figures.values():
            del of_feature["count"]
    return figures


def _write_part(version: Version, part: Part) -> _PartFiles:
    import pyarrow as pa
    import pyarrow.parquet as pq

    features, measurer = version.features, statistics.Measurer(version.features)
    episodes = range(part.first_episode, part.first_episode + part.dataset.episodes)
    written = _PartFiles(episodes, version.folder / f"meta/.part-{part.number}")
    videos = [_Videos(version, key, part, written) for key in features.videos]
    shared = listed = None
    with ExitStack() as files:
        for offsets, arrays in statistics.stretches(part, features):
            table, starts = _table(features, offsets, arrays), offsets - offsets[0]
            if not version.shares_files:
                for start, stop in pairwise(starts.tolist()):
                    file = version.file(version.data_path, int(arrays["episode_index"][start]))
                    pq.write_table(table[start:stop], file, **_PARQUET)
            else:
                file = version.file(version.data_path, part.number)
                shared = shared or files.enter_context(
                    pq.ParquetWriter(file, table.schema, **_PARQUET)
                )
                shared.write_table(table)
            records = pa.table(_records(features, offsets, arrays, videos, measurer))
            listed = listed or files.enter_context(
                pa.ipc.new_stream(str(written.records), records.schema)
            )
            listed.write_table(records)
    for video in videos:
        video.flush()
    written.summaries = measurer.summaries
    return written


def _records(
    features: Features,
    offsets: IndexArray,
    arrays: Mapping[str, Array],
    videos: Sequence["_Videos"],
    measurer: statistics.Measurer,
) -> dict[str, Any]:
    """Add some episodes to the videos, and return the columns of their records."""
    starts = offsets - offsets[0]
    numbers = arrays["episode_index"][starts[:-1]]
    # Only the rows at which a task starts need a look.
    changes = np.union1d(starts[:-1], np.flatnonzero(np.diff(arrays["task_index"])) + 1)
    texts = [features.tasks[number] for number in arrays["task_index"][changes].tolist()]
    spans = pairwise(changes.searchsorted(starts).tolist())
    tasks = [list(dict.fromkeys(texts[first:last])) for first, last in spans]
    records = {"episode_index": numbers, "tasks": tasks, "length": np.diff(offsets)}
    records |= {"dataset_from_index": offsets[:-1], "dataset_to_index": offsets[1:]}
    # Where the export has a single part, its cameras and episodes share the cores.
    clips = list(product(videos, pairwise(offsets.tolist())))
    encoded = runner.in_threads(lambda clip: clip[0].packets(*clip[1]), clips)
    for video in videos:
        places = [video.add(number, next(encoded)) for number in numbers.tolist()]
        names = (f"videos/{video.key}{end}" for end in ("", "/from_timestamp", "/to_timestamp"))
        records |= zip(names, zip(*places, strict=True), strict=True)
    for key, figures in measurer.measure(offsets, arrays).items():
        records |= {f"stats/{key}/{name}": _nested(values) for name, values in figures.items()}
    return records


class _Videos:
    """Writes one camera's videos of a part. Episodes share a file while their settings agree."""

    def __init__(self, version: Version, key: str, part: Part, written: _PartFiles) -> None:
        self.key, self._version, self._part, self._written = key, version, part, written
        column = version.features.columns[key]
        assert isinstance(column.camera, cameras.Video)
        self._frames, self._video = column.values, column.camera
        self._waiting: list[Packets] = []
        self._waiting_bytes = self._waiting_frames = 0
        self._files = written.videos.setdefault(key, [])
        written.encoded[key] = 0

    def packets(self, start: int, stop: int) -> Packets:
        """Return the rows of an episode as video. Any thread may call this."""
        return self._video.packets(cameras.episode_of(self._frames, start, stop))

    def add(self, episode: int, packets: Packets) -> tuple[int, float, float]:
        """Return which of this part's videos the episode is in, and from when until when."""
        version, rate = self._version, self._video.rate
        self._written.encoded[self.key] += not packets.is_copy
        if not version.shares_files:
            write_mp4(version.file(version.video_path, episode, self.key), [packets], rate)
            return episode, 0.0, packets.frames / rate
        is_full = self._waiting_bytes + packets.nbytes > _VIDEO_FILE_BYTES
        if self._waiting and (is_full or packets.settings != self._waiting[0].settings):
            self.flush()
        first = self._waiting_frames
        self._waiting.append(packets)
        self._waiting_bytes += packets.nbytes
        self._waiting_frames += packets.frames
        return len(self._files), first / rate, self._waiting_frames / rate

    def flush(self) -> None:
        if self._waiting:
            # It gets its number once the earlier parts' videos can be counted.
            name = f"meta/.part-{self._part.number}-{len(self._files)}-{self.key}"
            self._files.append(self._version.folder / name)
            write_mp4(self._files[-1], self._waiting, self._video.rate, self._video.delay)
            self._waiting, self._waiting_bytes, self._waiting_frames = [], 0, 0


def _table(features: Features, offsets: IndexArray, arrays: Mapping[str, Array]) -> Any:
    import pyarrow as pa

    columns, rows = {}, np.arange(offsets[0], offsets[-1])
    for key, column in features.columns.items():
        if isinstance(column.camera, cameras.Pictures):
            columns[key] = _image_column(column.values, column.camera, rows)
        elif column.holds_messages:
            columns[key] = messages.as_column(key, arrays[key], features.seconds_cut.take(rows))
        elif column.camera is None:
            columns[key] = _arrow(arrays[key])
    # This is how the datasets library knows to decode a column.
    images = {key: {"_type": "Image"} for key in features.pictures}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": images}})})


def _arrow(values: Array, missing: Array | None = None) -> Any:
    """Return scalars as they are, vectors as lists of a fixed size, and others as nested lists."""
    import pyarrow as pa

    column = pa.array(values.ravel(), pa.string() if values.dtype == TEXT else None)
    if values.shape[1:] in ((), (1,)) and missing is None:
        return column
    if values.ndim == 2:
        column = pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    else:
        column = _nested(values)
    if missing is None:
        return column
    return column.take(pa.array(np.arange(len(values)), mask=missing))


def _nested(values: Array) -> Any:
    """Return each row as lists within lists."""
    import pyarrow as pa

    column = pa.array(values.ravel(), pa.string() if values.dtype == TEXT else None)
    for size in reversed(values.shape[1:]):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return column


def _image_column(frames: Field, pictures: cameras.Pictures, rows: IndexArray) -> Any:
    import pyarrow as pa

    files = []
    for block in np.array_split(rows, math.ceil(len(rows) / frames.block_rows)):
        files += pictures.files(frames, block)
    members = [pa.array(files, pa.binary()), pa.nulls(len(files), pa.string())]
    return pa.StructArray.from_arrays(members, ["bytes", "path"])


def _line(record: Json) -> str:
    return json.dumps(record) + "\n"


def _episode_columns(dataset: Dataset) -> tuple[dict[str, Any], list[str]]:
    """Return the episode columns to list with each episode, and those that cannot be."""
    none = np.zeros(dataset.episodes, bool)
    columns: dict[str, Any] = {}
    lost = []
    for column in sorted(exporting.own_columns(dataset), key=lambda c: paths.is_under(c, "attrs")):
        name, values = column.removeprefix("attrs/"), dataset.columns[column]
        if layout.OWN_RECORD_KEY.fullmatch(name) or name in columns or 0 in values.shape:
            lost.append(column)
        elif column != "language":
            columns[name] = _arrow(values, dataset.missing.get(column, none))
    return columns, lost


def _info(dataset: Dataset, version: Version, splits: Json) -> Json:
    features = version.features
    robots = {source.details.get("robot_type") for source in dataset.manifest.sources}
    return {
        "codebase_version": version.name,
        "robot_type": robots.pop() if len(robots) == 1 else None,
        "total_episodes": dataset.episodes,
        "total_frames": dataset.steps,
        "total_tasks": len(features.tasks),
        "chunks_size": layout.CHUNK_SIZE,
        "fps": cameras.plain_rate(features.fps),
        "splits": splits,
        "data_path": version.data_path,
        "video_path": version.video_path if features.videos else None,
        "features": entries_of(features),
    }


def _other_info(features: Features, ours: Json) -> Json:
    """Return the keys of the source's info.json that are neither ours nor the other version's."""
    stated = features.recorded.info
    others = [key for key in stated if key not in ours]
    return {key: stated[key] for key in others if not re.match(r"total_|.*_size_in_mb", key)}


def _report_choices(
    features: Features, parts: Sequence[_PartFiles], image_codec: str | None
) -> None:
    if "" in features.tasks:
        how = Setting("field", {"task": "FIELD"})
        log.info("Steps with no instruction have an empty task. Give one with " + how + ".")
    encoded = []
    for key, column in features.videos.items():
        assert isinstance(column.camera, cameras.Video)
        episodes = sum(part.encoded[key] for part in parts)
        if episodes and not column.camera.is_depth:
            encoded.append(f"{key} in {counted(episodes, 'episode')} as {column.camera.codec.name}")
    if encoded and image_codec in (None, "copy"):
        log.info(
            Message(
                "Encoded {cameras}, which loses detail. With {png}, frames stay exact.",
                cameras=listing(encoded),
                png=Setting("image_codec", "png"),
            )
        )
