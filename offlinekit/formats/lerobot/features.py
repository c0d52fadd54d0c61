"""What an export holds: its features by LeRobot's keys, and how each camera is stored."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing, log
from offlinekit.base.types import TEXT, Array, Json
from offlinekit.dataset import timing
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field, joined_description
from offlinekit.fields.meaning import default_kind
from offlinekit.formats import export as exporting
from offlinekit.formats.lerobot.meta import DONE, POSITIONS, STEP_LANGUAGE, TRUNCATED
from offlinekit.storage.media.codecs import Codec

STATE, ACTION = "observation.state", "action"
# The key by which `--field` chooses the instruction. LeRobot gives it under this key too.
_TASK = "task"
_RESERVED = (*POSITIONS, "timestamp", "task_index")
# LeRobot needs a rate. This is its usual one.
_USUAL_FPS = 30.0
_MOST_AXES = 5


@dataclass(frozen=True, eq=False)
class Column:
    """One feature of an export.

    Attributes:
        path: The dataset's field that this is, if it is one.
        parts: The keys of the features that this is made of, if it joins some.
        is_derived: Whether it only repeats what the others say, so that reading leaves it out.
        storage: `table` for values, `image` for a picture file in each row, or `video`.
        codec: The encoding of a camera. None for video that is copied where it can be.
    """

    values: Field
    path: str | None = None
    parts: tuple[str, ...] = ()
    is_derived: bool = False
    storage: Literal["table", "image", "video"] = "table"
    codec: Codec | None = None

    def stated(self) -> Json:
        """Return its entry in info.json."""
        values = self.values
        if self.storage != "table":
            shape = [*values.row_shape, 1][:3]
            return {"dtype": self.storage, "shape": shape, "names": ["height", "width", "channels"]}
        names = values.description.names if len(values.row_shape) < 2 else None
        dtype = "string" if values.dtype == TEXT else values.dtype.name
        return {"dtype": dtype, "shape": list(values.row_shape or (1,)), "names": names}

    def noted(self) -> Json:
        """Return what reading the export could not tell from info.json."""
        values, stated = self.values, self.values.description
        is_declared = values.kind != default_kind(values.row_shape, values.dtype)
        notes = {
            "path": self.path,
            "is_derived": self.is_derived,
            "shape": values.row_shape == (1,) and [1],
            "kind": is_declared and values.kind,
            "units": stated.units,
            "timing": stated.timing,
        }
        return {key: value for key, value in notes.items() if value}


@dataclass(eq=False)
class Features:
    """The features of an export, with the positions and tasks that LeRobot needs among them."""

    fps: float
    is_fps_made_up: bool
    columns: dict[str, Column]
    tasks: list[str] = field(default_factory=list)
    # The fields that LeRobot has no place for.
    lost: list[str] = field(default_factory=list)

    def stored_as(self, *storages: str) -> dict[str, Column]:
        return {key: column for key, column in self.columns.items() if column.storage in storages}


def features_of(dataset: Dataset, image_codec: str | None, carried: Mapping[str, str]) -> Features:
    fps = _fps(dataset)
    columns = _with_carried(_own_columns(dataset), dataset, carried)
    features = Features(fps or _USUAL_FPS, fps is None, {})
    task = columns.pop(_TASK).values
    if task.kind != "text" or task.row_shape:
        raise DataError(f"{dataset.name}: --field {_TASK} needs one text for each step.")

    codec = None if image_codec is None else Codec.parse(image_codec)
    for key, column in columns.items():
        values = column.values
        if values.kind == "image":
            features.columns[key] = _camera(key, column, codec, _native_keys(dataset))
        elif (
            values.is_numeric and 0 not in values.shape and len(values.row_shape) <= _MOST_AXES
        ) or (values.kind == "text" and not values.row_shape):
            features.columns[key] = column
        else:
            features.lost.append(column.path or key)
    _add_joined(features, carried, _native_keys(dataset))
    _add_positions(features, dataset, task)
    return features


def _used_sources(dataset: Dataset) -> list[int]:
    used: list[int] = np.unique(dataset.columns["source"]).tolist()
    return used


def _fps(dataset: Dataset) -> float | None:
    rates = {dataset.manifest.sources[source].fps for source in _used_sources(dataset)} - {None}
    if len(rates) > 1:
        stated = listing(f"{rate:g}" for rate in rates)
        raise DataError(
            f"{dataset.name}: its sources run at {stated} steps per second, and a LeRobot dataset "
            "has one rate. Bring them to one with `resample`."
        )
    return rates.pop() if rates else None


def _native_keys(dataset: Dataset) -> dict[str, str]:
    """Return the key that each field had, if all the sources are LeRobot's. It keeps that key."""
    sources = dataset.manifest.sources
    is_native = all(source.format == "lerobot" for source in sources)
    return dict(sources[0].details.get("keys", {})) if is_native else {}


def _own_columns(dataset: Dataset) -> dict[str, Column]:
    native, columns = _native_keys(dataset), {_TASK: Column(_instructions(dataset))}
    success = timing.success_path(dataset)
    for path, values in dataset.fields.items():
        key = native.get(path) or ("next.success" if path == success else _key_for(path, values))
        if path in paths.FLAGS or _is_step_language(path, values):
            continue
        if key in _RESERVED:
            key = _key_for(path, values)
        if key.startswith("next.") and path in dataset.finals:
            values = views.described(timing.after_step(dataset, path), timing="after")
        while key in columns:
            key += "_"
        columns[key] = Column(values, path)

    terminals, timeouts = dataset["terminals"], exporting.closing_timeouts(dataset)
    if "rewards" in dataset or len(views.true_rows(terminals)) or "terminals" in native:
        truncated = views.Mapped(np.greater, timeouts, terminals)
        columns[DONE] = Column(views.Mapped(np.logical_or, terminals, timeouts))
        if "terminals" not in native or "timeouts" in native or len(views.true_rows(truncated)):
            columns[TRUNCATED] = Column(truncated)
    return columns


def _key_for(path: str, values: Field) -> str:
    root, *inner = (
        re.sub(r"[^\w.-]", "_", paths.unescape(part)) or "_" for part in path.split("/")
    )
    if root == "observations" and values.kind == "image":
        name = inner[1:] if inner[:1] == ["images"] else inner
        return ".".join(["observation.images", *name]) if name else "observation.image"
    if root == "observations":
        return ".".join(["observation", *(inner or ["state"])])
    prefixes = {"actions": ACTION, "rewards": "next.reward", "infos": "info"}
    return ".".join([prefixes.get(root, root), *inner])


def _is_step_language(path: str, values: Field) -> bool:
    return path == STEP_LANGUAGE and values.kind == "text" and not values.row_shape


def _instructions(dataset: Dataset) -> Field:
    if STEP_LANGUAGE in dataset and _is_step_language(STEP_LANGUAGE, dataset[STEP_LANGUAGE]):
        return dataset[STEP_LANGUAGE]
    texts = np.full(dataset.episodes, "", TEXT)
    for column in ("task", "language"):
        if column in dataset.columns:
            texts = np.where(dataset.columns[column] != "", dataset.columns[column], texts)
    return views.per_step(texts, dataset.offsets)


def _with_carried(
    own: dict[str, Column], dataset: Dataset, carried: Mapping[str, str]
) -> dict[str, Column]:
    """Apply `--field`. A field that it names goes under that key alone."""
    for key in carried:
        if "/" in key:
            raise UsageError(f"--field cannot name a LeRobot feature {key}. Use dots for slashes.")
    more = exporting.carried_fields(dataset, carried, _RESERVED)
    # The joined features are not made yet, but can be left out like any other.
    known = {key: column.values for key, column in own.items()}
    known |= dict.fromkeys({STATE, ACTION} - known.keys(), dataset["terminals"])
    exporting.with_carried(known, carried, more, dataset.name)

    path_of = {id(values): path for path, values in dataset.fields.items()}
    added = {k.replace("/", "."): Column(v, path_of.get(id(v))) for k, v in more.items()}
    renamed = {column.path for key, column in added.items() if key != _TASK} - {None}
    kept = {k: c for k, c in own.items() if k not in carried and c.path not in renamed}
    no_task = Column(views.Constant((dataset.steps,), "", TEXT))
    return {_TASK: no_task} | kept | added


def _camera(key: str, column: Column, asked: Codec | None, native: Mapping[str, str]) -> Column:
    """Choose video where it can hold the frames, then PNG, and else plain numbers."""
    frames, name = column.values, f"{key} {column.path}"
    if frames.channel_axis == 0 and frames.dtype == np.uint8:
        frames = views.described(views.Mapped(_channels_last, frames), kind="image")
    copies = asked is None or asked.name == "copy"
    # A recording that chose pictures over video keeps them. JPEG from elsewhere becomes video.
    keeps_jpeg = asked is not None or column.path in native
    if copies and (frames.encoding == "png" or (frames.encoding == "jpeg" and keeps_jpeg)):
        return Column(frames, column.path, storage="image", codec=Codec(frames.encoding))
    codec = Codec("av1") if asked is None or copies else asked
    codec = Codec("png") if codec.name == "pixels" else codec
    if codec.name in ("av1", "h264"):
        has_even_sides = frames.row_shape[0] % 2 == frames.row_shape[1] % 2 == 0
        if has_even_sides and not codec.objection(name, frames):
            copies = copies or codec.copies(frames)
            return Column(frames, column.path, storage="video", codec=None if copies else codec)
        codec = Codec("png")
    for each in (codec, Codec("png")):
        if not each.objection(name, frames):
            return Column(frames, column.path, storage="image", codec=each)
    return column


def _channels_last(frames: Array) -> Array:
    return np.moveaxis(frames, 1, -1)


def _add_joined(features: Features, carried: Mapping[str, str], native: Mapping[str, str]) -> None:
    """LeRobot's policies read one state and one action, so groups are also given side by side."""
    columns = features.columns
    for key, prefix, bare in ((STATE, "observation.", "state"), (ACTION, "action.", "actions")):
        parts = {
            name: column.values
            for name, column in features.stored_as("table").items()
            if name.startswith(prefix) and column.values.kind in ("float", "integer", "bool")
        }
        if not parts or key in columns or bare in columns or key in carried:
            continue
        if native and all(columns[name].path in native for name in parts):
            continue  # It goes back as it came.
        values = [*parts.values()]
        joined = views.Mapped(side_by_side, *values, description=joined_description(values))
        columns[key] = Column(joined, parts=tuple(parts), is_derived=True)
        log.info(
            f"{key} is {listing(parts, len(parts))}, side by side. Choose another with "
            f"--field {key}=FIELD."
        )


def _add_positions(features: Features, dataset: Dataset, task: Field) -> None:
    """Add the columns that LeRobot needs, and replace each text of a task by its number."""
    annotations = {
        key: column.values
        for key, column in features.columns.items()
        if key.startswith("annotation.") and column.values.dtype == TEXT
    }
    numbers: dict[str, int] = {}
    for key, texts in {"task_index": task, **annotations}.items():
        path = features.columns[key].path if key in annotations else None
        features.columns[key] = Column(_numbered(texts, numbers), path)
    features.tasks = list(numbers)

    rows = views.RowNumbers(dataset.steps)
    frames = views.Mapped(np.subtract, rows, views.per_step(dataset.first_rows, dataset.offsets))
    # LeRobot finds frames by these times. The source's own stay beside them if they differ.
    timestamps = Column(views.Mapped(partial(_seconds, features.fps), frames), is_derived=True)
    own = features.columns.get("info.timestamp")
    if own and _are_equal(own.values, timestamps.values):
        timestamps = features.columns.pop("info.timestamp")
    features.columns |= {
        "timestamp": timestamps,
        "frame_index": Column(frames),
        "episode_index": Column(views.per_step(np.arange(dataset.episodes), dataset.offsets)),
        "index": Column(rows),
        "task_index": features.columns.pop("task_index"),
    }


def _seconds(fps: float, frames: Array) -> Array:
    return (frames / fps).astype(np.float32)


def _are_equal(first: Field, second: Field) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and all(map(np.array_equal, first.blocks(), second.blocks()))


def _numbered(texts: Field, numbers: dict[str, int]) -> Field:
    """Return the number of each step's text, adding to `numbers` those that are new."""
    starts, found = [], []
    for (start, _), block in zip(texts.spans(), texts.blocks(), strict=True):
        changes = np.flatnonzero(np.append(True, block[1:] != block[:-1]))
        starts.append(start + changes)
        found += [numbers.setdefault(text, len(numbers)) for text in block[changes]]
    return views.per_step(np.array(found), np.concatenate([*starts, [len(texts)]]))
