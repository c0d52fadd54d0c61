"""What an export holds: its features by LeRobot's keys, and how each camera is stored."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError, listing, log
from offlinekit.base.types import TEXT, Array, Json
from offlinekit.dataset import timing
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field, joined_description
from offlinekit.fields.meaning import RECORDED, default_kind
from offlinekit.formats import export as exporting
from offlinekit.formats.lerobot.layout import (
    ACTION,
    DONE,
    POSITIONS,
    STATE,
    STEP_LANGUAGE,
    TRUNCATED,
)
from offlinekit.storage.media.codecs import Codec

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
        dtype = "string" if values.dtype == TEXT else values.dtype.name
        return {"dtype": dtype, "shape": list(values.row_shape or (1,)), "names": self._names()}

    def _names(self) -> tuple[str, ...] | None:
        """A target that an edit made a change is renamed: `elbow.pos` becomes `elbow.delta`."""
        meaning = self.values.description
        if not meaning.names or len(self.values.row_shape) > 1:
            return None
        names = list(meaning.names)
        for column, name in enumerate(names):
            is_made_change = meaning.origin != RECORDED and meaning.form_of(column).is_change
            if name and is_made_change and "delta" not in name:
                names[column] = name.removesuffix(".pos") + ".delta"
        return tuple(names)

    def noted(self) -> Json:
        """Return what reading the export could not tell from info.json."""
        values, meaning = self.values, self.values.description
        notes: Json = {"path": self.path, "units": meaning.units, "timing": meaning.timing}
        notes["upright"] = meaning.upright
        if self.is_derived:
            notes["is_derived"] = True
        if values.row_shape == (1,):
            notes["shape"] = [1]
        if values.kind != default_kind(values.row_shape, values.dtype):
            notes["kind"] = values.kind
        if meaning.names != self._names():
            notes["names"] = meaning.names
        if meaning.forms:
            notes["forms"] = [str(form) for form in meaning.forms]
        return {key: value for key, value in notes.items() if value is not None}


@dataclass(eq=False)
class Features:
    """The features of an export, with the positions and tasks that LeRobot needs among them.

    Attributes:
        native: If all the sources are LeRobot's, the key that each field was read from.
        lost: The fields that LeRobot has no place for.
    """

    fps: float
    is_fps_made_up: bool
    native: Mapping[str, str]
    columns: dict[str, Column] = field(default_factory=dict)
    tasks: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)

    def stored_as(self, *storages: str) -> dict[str, Column]:
        return {key: column for key, column in self.columns.items() if column.storage in storages}


def features_of(dataset: Dataset, image_codec: str | None, carried: Mapping[str, str]) -> Features:
    fps = _fps(dataset)
    features = Features(fps or _USUAL_FPS, fps is None, _native_keys(dataset))
    columns = _with_carried(_own_columns(dataset, features.native), dataset, carried)
    task = columns.pop(_TASK).values
    if not _is_one_text(task):
        option = Setting("field", {_TASK: carried[_TASK]})
        raise DataError(f"{dataset.name}: " + option + " must give one text for each step.")

    codec = None if image_codec is None else Codec.parse(image_codec)
    for key, column in columns.items():
        if column.values.kind == "image":
            features.columns[key] = _camera(key, column, codec, features.native)
        elif _fits_in_table(column.values):
            features.columns[key] = column
        else:
            features.lost.append(column.path or key)
    _add_joined(features, carried)
    _add_positions(features, dataset, task)
    return features


def _is_one_text(values: Field) -> bool:
    return values.kind == "text" and not values.row_shape


def _fits_in_table(values: Field) -> bool:
    if not values.is_numeric:
        return _is_one_text(values)
    return 0 not in values.shape and len(values.row_shape) <= _MOST_AXES


def _fps(dataset: Dataset) -> float | None:
    used = [dataset.manifest.sources[number] for number in np.unique(dataset.columns["source"])]
    rates = {source.fps for source in used if source.fps}
    if len(rates) > 1:
        stated = listing(f"{rate:g}" for rate in rates)
        raise DataError(
            f"{dataset.name}: its sources run at {stated} steps per second, and a LeRobot dataset "
            "has one rate. Bring them to one with `resample`."
        )
    return rates.pop() if rates else None


def _native_keys(dataset: Dataset) -> dict[str, str]:
    sources = dataset.manifest.sources
    is_native = all(source.format == "lerobot" for source in sources)
    return dict(sources[0].details.get("keys", {})) if is_native else {}


def _own_columns(dataset: Dataset, native: Mapping[str, str]) -> dict[str, Column]:
    """Return the features, unless `--field` says otherwise."""
    columns, success = {_TASK: Column(_instructions(dataset))}, timing.success_path(dataset)
    for path, values in dataset.fields.items():
        if path in paths.FLAGS or (path == STEP_LANGUAGE and _is_one_text(values)):
            continue
        key = "next.success" if path == success else _key_for(path, values)
        key = native.get(path, key)
        if key in _RESERVED:
            key = _key_for(path, values)
        if key.startswith("next.") and path in dataset.finals:
            values = views.described(timing.after_step(dataset, path), timing="after")
        while key in columns:
            key += "_"
        columns[key] = Column(values, path)
    return columns | _flag_columns(dataset, native)


def _flag_columns(dataset: Dataset, native: Mapping[str, str]) -> dict[str, Column]:
    """Demonstrations with no rewards and no terminals get no flags, as LeRobot's own have none."""
    terminals, timeouts = dataset["terminals"], exporting.closing_timeouts(dataset)
    if "rewards" not in dataset and "terminals" not in native and not _is_ever_set(terminals):
        return {}
    columns = {DONE: Column(views.Mapped(np.logical_or, terminals, timeouts))}
    truncated = views.Mapped(np.greater, timeouts, terminals)
    had_done_alone = "terminals" in native and "timeouts" not in native
    if not had_done_alone or _is_ever_set(truncated):
        columns[TRUNCATED] = Column(truncated)
    return columns


def _is_ever_set(flags: Field) -> bool:
    return len(views.true_rows(flags)) > 0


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


def _instructions(dataset: Dataset) -> Field:
    if STEP_LANGUAGE in dataset and _is_one_text(dataset[STEP_LANGUAGE]):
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
            raise UsageError(
                Setting("field") + f" cannot name a LeRobot feature {key}. Use dots for slashes."
            )
    more = exporting.carried_fields(dataset, carried, _RESERVED)
    # The joined features are not made yet, but can be left out like any other.
    known = dict.fromkeys((STATE, ACTION), dataset["terminals"])
    known |= {key: column.values for key, column in own.items()}
    exporting.with_carried(known, carried, more, dataset.name)

    path_of = {id(values): path for path, values in dataset.fields.items()}
    added = {}
    for key, values in more.items():
        added[key.replace("/", ".")] = Column(values, path_of.get(id(values)))
    renamed = {column.path for key, column in added.items() if column.path and key != _TASK}
    columns = {_TASK: Column(views.Constant((dataset.steps,), "", TEXT))}
    for key, column in own.items():
        if key not in carried and column.path not in renamed:
            columns[key] = column
    return columns | added


def _camera(key: str, column: Column, asked: Codec | None, native: Mapping[str, str]) -> Column:
    """Choose video where it can hold the frames, then PNG, and else plain numbers."""
    frames, name = column.values, f"{key} {column.path}"
    if frames.channel_axis == 0 and frames.dtype == np.uint8:
        frames = views.described(views.Mapped(_channels_last, frames), kind="image")
    if asked is None or asked.name == "copy":
        # A recording that chose pictures over video keeps them. JPEG from elsewhere becomes video.
        keeps_jpeg = asked is not None or column.path in native
        if frames.encoding == "png" or (frames.encoding == "jpeg" and keeps_jpeg):
            return Column(frames, column.path, storage="image", codec=Codec(frames.encoding))
        if _can_be_video(name, frames):
            return Column(frames, column.path, storage="video")
    elif asked.name in ("av1", "h264") and _can_be_video(name, frames):
        codec = None if asked.copies(frames) else asked
        return Column(frames, column.path, storage="video", codec=codec)
    elif asked.name == "jpeg" and not asked.objection(name, frames):
        return Column(frames, column.path, storage="image", codec=asked)
    if not Codec("png").objection(name, frames):
        return Column(frames, column.path, storage="image", codec=Codec("png"))
    return column


def _can_be_video(name: str, frames: Field) -> bool:
    has_even_sides = frames.row_shape[0] % 2 == frames.row_shape[1] % 2 == 0
    return has_even_sides and not Codec("av1").objection(name, frames)


def _channels_last(frames: Array) -> Array:
    return np.moveaxis(frames, 1, -1)


def _add_joined(features: Features, carried: Mapping[str, str]) -> None:
    """LeRobot's policies read one state and one action, so groups are also given side by side."""
    columns, native = features.columns, features.native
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
            + Setting("field", {key: "FIELD"})
            + "."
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
