"""Writes a LeRobot dataset, a part on each core, and says what it has no place for."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base.messages import Message, Setting, counted, listing, log
from offlinekit.base.types import TEXT, Array, IndexArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.formats import export as exporting
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.format import LeftOut
from offlinekit.formats.lerobot import groot, layout, statistics
from offlinekit.formats.lerobot.features import Column, Features, features_of
from offlinekit.formats.lerobot.meta import parquet
from offlinekit.storage.media import pictures
from offlinekit.storage.media.mp4 import Packets, packets_of, write_mp4
from offlinekit.storage.outputs import atomic_folder

_VIDEO_FILE_BYTES = 200 << 20
# A dictionary of values only costs time for measurements, which seldom repeat.
_PARQUET = {"compression": "snappy", "use_dictionary": False}
_EXPORTED_FILE = re.compile(
    r"meta/(info|stats|offlinekit|modality)\.json|meta/(tasks|episodes|episodes_stats)\.jsonl"
    r"|meta/tasks\.parquet|(data|meta/episodes)/chunk-\d+/(file-|episode_)\d+\.parquet"
    r"|videos/.+/(file-|episode_)\d+\.mp4"
)


@dataclass(eq=False)
class _Written:
    """What one part holds. Its episodes' records wait in a file, as they may be many."""

    episodes: range
    records: Path
    summaries: dict[str, statistics.Summary] = field(default_factory=dict)
    # By camera: its video files, in order; what info.json says of them; and how many of its
    # episodes had to be encoded.
    videos: dict[str, list[Path]] = field(default_factory=dict)
    facts: dict[str, Json] = field(default_factory=dict)
    encoded: dict[str, int] = field(default_factory=dict)

    def take_records(self) -> Iterator[Json]:
        with self.records.open(encoding="utf-8") as lines:
            yield from map(json.loads, lines)
        self.records.unlink()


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
    def write_meta(self, parts: Sequence[_Written], columns: Mapping[str, Any]) -> Json:
        """Write the lists of episodes and tasks, and return this version's keys of info.json.

        `columns` has an Arrow array of each episode column and mask.
        """


class Version2(Version):
    name, data_path, video_path, shares_files = "v2.1", layout.V2_DATA, layout.V2_VIDEO, False

    def write_meta(self, parts: Sequence[_Written], columns: Mapping[str, Any]) -> Json:
        tasks = ({"task_index": n, "task": text} for n, text in enumerate(self.features.tasks))
        (self.folder / "meta/tasks.jsonl").write_text("".join(map(_line, tasks)))
        with (
            (self.folder / "meta/episodes.jsonl").open("w") as listed,
            (self.folder / "meta/episodes_stats.jsonl").open("w") as measured,
        ):
            for record in chain.from_iterable(part.take_records() for part in parts):
                number = record["episode_index"]
                # This client refuses figures under such a key unless they are of three channels.
                stats = {
                    key: figures
                    for key, figures in record["stats"].items()
                    if "image" not in key or np.shape(figures["mean"]) == (3, 1, 1)
                }
                own = {key: record[key] for key in ("episode_index", "tasks", "length")}
                others = {name: column[number].as_py() for name, column in columns.items()}
                listed.write(_line(own | {k: v for k, v in others.items() if v is not None}))
                measured.write(_line({"episode_index": number, "stats": stats}))
        episodes = parts[-1].episodes.stop
        return {
            "total_videos": episodes * len(self.features.stored_as("video")),
            "total_chunks": -(-episodes // layout.CHUNK_SIZE),
        }


class Version3(Version):
    name, data_path, video_path, shares_files = "v3.0", layout.V3_DATA, layout.V3_VIDEO, True

    def write_meta(self, parts: Sequence[_Written], columns: Mapping[str, Any]) -> Json:
        import pyarrow as pa
        import pyarrow.parquet as pq

        videos = dict.fromkeys(self.features.stored_as("video"), 0)
        for number, part in enumerate(parts):
            rows = [self._row(record, number, videos) for record in part.take_records()]
            table = pa.Table.from_pylist(rows)
            for name, column in columns.items():
                table = table.append_column(name, column[part.episodes.start : part.episodes.stop])
            pq.write_table(table, self.file(layout.V3_EPISODES, number))
            for key, files in part.videos.items():
                for file in files:
                    file.rename(self.file(self.video_path, videos[key], key))
                    videos[key] += 1

        # LeRobot reads the tasks with pandas, and needs their texts to be the index.
        tasks = pa.table(
            {"task_index": range(len(self.features.tasks)), "task": self.features.tasks}
        )
        types = (("task_index", "int64", "int64"), ("task", "unicode", "object"))
        described = [
            {"name": n, "field_name": n, "pandas_type": kind, "numpy_type": held, "metadata": None}
            for n, kind, held in types
        ]
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": described}
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(pandas)})
        pq.write_table(tasks, self.folder / "meta/tasks.parquet")
        return {"data_files_size_in_mb": 100, "video_files_size_in_mb": _VIDEO_FILE_BYTES >> 20}

    def _row(self, record: Json, part: int, earlier_videos: Mapping[str, int]) -> Json:
        """Return an episode's row of the list. Its videos are numbered after the earlier parts'."""

        def place(prefix: str, number: int) -> Json:
            chunk, file = divmod(number, layout.CHUNK_SIZE)
            return {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}

        row = {key: record[key] for key in ("episode_index", "tasks", "length")}
        row |= place("data", part)
        row["dataset_from_index"] = record["first_row"]
        row["dataset_to_index"] = record["first_row"] + record["length"]
        for key, (video, first) in record["videos"].items():
            row |= place(f"videos/{key}", earlier_videos[key] + video)
            row[f"videos/{key}/from_timestamp"] = first / self.features.fps
            row[f"videos/{key}/to_timestamp"] = (first + record["length"]) / self.features.fps
        for key, figures in record["stats"].items():
            row |= {f"stats/{key}/{name}": value for name, value in figures.items()}
        return row | place("meta/episodes", part)


def write(
    dataset: Dataset,
    target: PathLike,
    kind: type[Version],
    image_codec: str | None,
    carried: Mapping[str, str],
) -> LeftOut:
    parquet(os.fspath(target))  # Imported once, before the work forks.
    features = features_of(dataset, image_codec, carried)
    columns, lost_columns = _episode_columns(dataset)
    with atomic_folder(target, dataset.inputs, "an earlier LeRobot export", _is_export) as folder:
        version = kind(folder.absolute(), features)
        (folder / "meta").mkdir()
        steps = statistics.part_steps(dataset, features)
        parts = write_parts(dataset, partial(_write_part, version), steps)
        info = _info(dataset, version, parts[0].facts) | version.write_meta(parts, columns)
        summaries = statistics.merged(part.summaries for part in parts)
        noted: Json = {"features": {key: each.noted() for key, each in features.columns.items()}}
        if features.is_fps_made_up:
            noted["is_fps_made_up"] = True
        files = {
            layout.INFO_FILE: info,
            "meta/stats.json": statistics.figures(summaries, features, quantiles=True),
            layout.OUR_FILE: noted,
        }
        if groot.source_modality(dataset) or not version.shares_files:
            files[layout.MODALITY_FILE] = groot.modality_of(dataset, features)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2))
    _report_choices(dataset, features, parts)
    # A `next.` feature holds the rows from after each step, and so the final value.
    before_step = [
        each.path for key, each in features.columns.items() if not key.startswith("next.")
    ]
    return LeftOut(
        fields=features.lost,
        finals=[path for path in dataset.finals if path in before_step],
        columns=lost_columns,
        metadata=[key for key in dataset.metadata if not key.endswith(groot.MODALITY)],
    )


def _is_export(folder: Path) -> bool:
    """Whether a folder holds an earlier export, and nothing else but hidden files such as git's."""
    files = (file.relative_to(folder) for file in folder.rglob("*") if not file.is_dir())
    visible = (
        file for file in files if not file.parts[0].startswith(".") and file.name != ".DS_Store"
    )
    is_ours = (folder / layout.OUR_FILE).is_file()
    return is_ours and all(_EXPORTED_FILE.fullmatch(file.as_posix()) for file in visible)


def _write_part(version: Version, part: Part) -> _Written:
    import pyarrow.parquet as pq

    features, measurer = version.features, statistics.Measurer(version.features)
    episodes = range(part.first_episode, part.first_episode + part.dataset.episodes)
    written = _Written(episodes, version.folder / f"meta/.part-{part.number}")
    cameras = [_Videos(version, key, part, written) for key in features.stored_as("video")]
    numbers, shared = iter(episodes), None
    with written.records.open("w", encoding="utf-8") as records:
        for offsets, arrays in statistics.stretches(part, features):
            table = _table(features, offsets, arrays)
            if version.shares_files:
                file = version.file(version.data_path, part.number)
                shared = shared or pq.ParquetWriter(file, table.schema, **_PARQUET)
                shared.write_table(table)
            for start, stop, rows in statistics.episodes_in(offsets, arrays):
                number = next(numbers)
                if not version.shares_files:
                    own = table.slice(start - int(offsets[0]), stop - start)
                    pq.write_table(own, version.file(version.data_path, number), **_PARQUET)
                summaries = measurer.measure(start, stop, rows)
                record = {
                    "episode_index": number,
                    "tasks": [
                        features.tasks[n] for n in dict.fromkeys(rows["task_index"].tolist())
                    ],
                    "length": stop - start,
                    "first_row": start,
                    "videos": {each.key: each.add(number, start, stop) for each in cameras},
                    "stats": statistics.figures(
                        summaries, features, quantiles=version.shares_files
                    ),
                }
                records.write(_line(record))
    if shared:
        shared.close()
    for camera in cameras:
        camera.flush()
    written.summaries = measurer.summaries
    return written


class _Videos:
    """Writes one camera's videos of a part. Episodes share a file while their settings agree."""

    def __init__(self, version: Version, key: str, part: Part, written: _Written) -> None:
        self.key, self._version, self._part, self._written = key, version, part, written
        self._waiting: list[Packets] = []
        self._files = written.videos.setdefault(key, [])
        written.encoded[key] = 0

    def add(self, episode: int, start: int, stop: int) -> tuple[int, int]:
        """Return which of this part's videos the episode is in, and its first frame there."""
        version, column = self._version, self._version.features.columns[self.key]
        codec, fps = column.codec, version.features.fps
        options = (codec.name, codec.quality) if codec else ()
        packets = packets_of(column.values, start, stop, fps, *options)
        self._written.encoded[self.key] += not packets.is_copy
        self._written.facts.setdefault(self.key, _video_facts(packets, fps))
        if not version.shares_files:
            write_mp4(version.file(version.video_path, episode, self.key), [packets], fps)
            return episode, 0
        is_full = sum(each.nbytes for each in self._waiting) + packets.nbytes > _VIDEO_FILE_BYTES
        if self._waiting and (is_full or packets.settings != self._waiting[0].settings):
            self.flush()
        first = sum(each.frames for each in self._waiting)
        self._waiting.append(packets)
        return len(self._files), first

    def flush(self) -> None:
        if self._waiting:
            # It gets its number once the earlier parts' videos can be counted.
            name = f"meta/.part-{self._part.number}-{len(self._files)}-{self.key}"
            self._files.append(self._version.folder / name)
            write_mp4(self._files[-1], self._waiting, self._version.features.fps)
            self._waiting = []


def _video_facts(packets: Packets, fps: float) -> Json:
    return {
        "video.height": packets.size[1],
        "video.width": packets.size[0],
        "video.codec": packets.encoding,
        "video.pix_fmt": packets.pix_fmt,
        "video.is_depth_map": False,
        "video.fps": _rate(fps),
        "video.channels": 3,
        "has_audio": False,
    }


def _rate(fps: float) -> float:
    return int(fps) if fps.is_integer() else fps


def _table(features: Features, offsets: IndexArray, arrays: Mapping[str, Array]) -> Any:
    import pyarrow as pa

    columns, rows = {}, np.arange(offsets[0], offsets[-1])
    for key, column in features.stored_as("table", "image").items():
        columns[key] = _arrow(arrays[key]) if key in arrays else _image_column(column, rows)
    # This is how the datasets library knows to decode a column.
    images = {key: {"_type": "Image"} for key in features.stored_as("image")}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": images}})})


def _arrow(values: Array, missing: Array | None = None) -> Any:
    """Return scalars as they are, vectors as lists of a fixed size, and others as nested lists."""
    import pyarrow as pa

    column = pa.array(values.ravel(), pa.string() if values.dtype == TEXT else None)
    if values.shape[1:] in ((), (1,)) and missing is None:
        return column
    for size in reversed(values.shape[1:]):
        if values.ndim == 2:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    if missing is None:
        return column
    return column.take(pa.array(np.arange(len(values)), mask=missing))


def _image_column(column: Column, rows: IndexArray) -> Any:
    import pyarrow as pa

    assert column.codec is not None
    blocks = np.array_split(rows, -(-len(rows) // column.values.block_rows))
    files = []
    for block in blocks:
        files += pictures.files_of(column.values, block, column.codec)
    members = [pa.array(files, pa.binary()), pa.nulls(len(files), pa.string())]
    return pa.StructArray.from_arrays(members, ["bytes", "path"])


def _line(record: Json) -> str:
    return json.dumps(record) + "\n"


def _episode_columns(dataset: Dataset) -> tuple[dict[str, Any], list[str]]:
    """Return the episode columns and masks to list with each episode, and those that cannot be."""
    none = np.zeros(dataset.episodes, bool)
    columns = {layout.MASKS + name: _arrow(mask) for name, mask in dataset.episode_masks.items()}
    lost = []
    for column in sorted(exporting.own_columns(dataset), key=lambda c: paths.is_under(c, "attrs")):
        name, values = column.removeprefix("attrs/"), dataset.columns[column]
        if layout.OWN_RECORD_KEY.fullmatch(name) or name in columns or 0 in values.shape:
            lost.append(column)
        elif column != "language":
            columns[name] = _arrow(values, dataset.missing.get(column, none))
    return columns, lost


def _info(dataset: Dataset, version: Version, facts: Mapping[str, Json]) -> Json:
    features = version.features
    robots = {source.details.get("robot_type") for source in dataset.manifest.sources}
    stated = {key: column.stated() for key, column in features.columns.items()}
    return {
        "codebase_version": version.name,
        "robot_type": robots.pop() if len(robots) == 1 else None,
        "total_episodes": dataset.episodes,
        "total_frames": dataset.steps,
        "total_tasks": len(features.tasks),
        "chunks_size": layout.CHUNK_SIZE,
        "fps": _rate(features.fps),
        "splits": {"train": f"0:{dataset.episodes}"},
        "data_path": version.data_path,
        "video_path": version.video_path if facts else None,
        "features": stated | {key: stated[key] | {"info": facts[key]} for key in facts},
    }


def _report_choices(dataset: Dataset, features: Features, parts: Sequence[_Written]) -> None:
    if features.is_fps_made_up:
        log.warning(
            f"{dataset.name} states no rate, and LeRobot needs one, so it was written as "
            f"{features.fps:g} steps per second. Give the true one with " + Setting("fps") + "."
        )
    if "" in features.tasks:
        how = Setting("field", {"task": "FIELD"})
        log.info("Steps with no instruction have an empty task. Give one with " + how + ".")
    encoded = []
    for key, camera in features.stored_as("video").items():
        episodes = sum(part.encoded[key] for part in parts)
        if episodes and camera.codec is None:
            encoded.append(f"{key} in {counted(episodes, 'episode')}")
    if encoded:
        log.info(
            Message(
                "Encoded {cameras} as AV1, which loses detail. With {png}, frames stay exact.",
                cameras=listing(encoded),
                png=Setting("image_codec", "png"),
            )
        )
