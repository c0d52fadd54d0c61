"""What an export holds: its features, by LeRobot's keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.types import TEXT, Array
from offlinekit.dataset import timing
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field, joined_description
from offlinekit.formats import export as exporting
from offlinekit.formats.lerobot import times
from offlinekit.formats.lerobot.cameras import Chooser, Pictures, Video
from offlinekit.formats.lerobot.layout import (
    ACTION,
    DONE,
    POSITIONS,
    STATE,
    STEP_LANGUAGE,
    TRUNCATED,
)
from offlinekit.formats.lerobot.meta import Feature
from offlinekit.formats.lerobot.recorded import Recorded
from offlinekit.storage.media.codecs import Codec

# The key by which `--field` chooses the instruction. LeRobot gives it under this key too.
_TASK = "task"
_RESERVED = (*POSITIONS, "timestamp", "task_index")
# The field of a source's own times, and its key where those are a feature of their own.
_CLOCK, _CLOCK_KEY = "infos/timestamp", "info.timestamp"
_MOST_AXES = 5


@dataclass(frozen=True, eq=False)
class Column:
    """One feature of an export.

    Attributes:
        path: The dataset's field that this is, if it is one.
        is_derived: Whether it only repeats what the others say, so that reading leaves it out.
        is_shifted: Whether its rows are those of `path` from after each step, and not from before.
        camera: How its frames are stored, unless it is plain values in the tables.
        holds_messages: Whether its texts are lists of messages: see `messages`.
    """

    values: Field
    path: str | None = None
    is_derived: bool = False
    is_shifted: bool = False
    camera: Pictures | Video | None = None
    holds_messages: bool = False


@dataclass(eq=False)
class Features:
    """The features of an export, with the positions and tasks that LeRobot needs among them.

    Attributes:
        tasks: The texts that `task_index` numbers, as `subtasks` are those of `subtask_index`.
        seconds_cut: For each row, how much earlier in its episode it is than in the source.
        lost: The fields that LeRobot has no place for.
    """

    fps: float
    is_v3: bool
    recorded: Recorded
    seconds_cut: Field
    columns: dict[str, Column] = field(default_factory=dict)
    tasks: list[str] = field(default_factory=list)
    subtasks: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)

    @property
    def plain(self) -> dict[str, Column]:
        return {key: column for key, column in self.columns.items() if column.camera is None}

    @property
    def pictures(self) -> dict[str, Column]:
        return {key: c for key, c in self.columns.items() if isinstance(c.camera, Pictures)}

    @property
    def videos(self) -> dict[str, Column]:
        return {key: c for key, c in self.columns.items() if isinstance(c.camera, Video)}


def features_of(
    dataset: Dataset,
    fps: float,
    *,
    is_v3: bool,
    image_codec: str | None,
    carried: Mapping[str, str],
) -> Features:
    seconds_cut = views.per_step(dataset.columns["first_step"] / fps, dataset.offsets)
    features = Features(fps, is_v3, Recorded(dataset), seconds_cut)
    columns = _with_carried(_own_columns(dataset, features.recorded), dataset, carried)
    task_column = columns.pop(_TASK)
    if not _is_one_text(task_column.values):
        option = Setting("field", {_TASK: carried[_TASK]})
        raise DataError(f"{dataset.name}: " + option + " must give one text for each step.")

    codec = None if image_codec is None else Codec.parse(image_codec)
    # GR00T reads version 2 with decord, which cannot decode AV1.
    chooser = Chooser(dataset.offsets, fps, codec, usual="av1" if is_v3 else "h264")
    for key, column in columns.items():
        source = features.recorded.feature(key, column.path)
        if column.values.kind == "image":
            features.columns[key] = _as_camera(key, column, chooser, source)
        elif source and source.holds_messages and _is_one_text(column.values):
            features.columns[key] = replace(column, holds_messages=True)
        elif _fits_in_table(column.values):
            features.columns[key] = column
        else:
            features.lost.append(column.path or key)
    _add_inputs(features, dataset, carried)
    task_numbers = _number_texts(features, task_column.values)
    _add_positions(features, dataset)
    features.columns["task_index"] = Column(task_numbers, task_column.path)
    return features


def _is_one_text(values: Field) -> bool:
    return values.kind == "text" and not values.row_shape


def _fits_in_table(values: Field) -> bool:
    if not values.is_numeric:
        return _is_one_text(values)
    return 0 not in values.shape and len(values.row_shape) <= _MOST_AXES


def _own_columns(dataset: Dataset, recorded: Recorded) -> dict[str, Column]:
    """Return the features, unless `--field` says otherwise."""
    columns, success = {_TASK: _instructions(dataset)}, timing.success_path(dataset)
    for path, values in dataset.fields.items():
        if path in paths.FLAGS or (path == STEP_LANGUAGE and _is_one_text(values)):
            continue
        key = "next.success" if path == success else _key_for(path, values)
        key = recorded.keys.get(path, key)
        if path == "infos/subtask" and "subtask_index" in recorded.entries:
            key = "subtask_index"
        if key in _RESERVED:
            key = _key_for(path, values)
        is_shifted = key.startswith("next.") and path in dataset.finals
        if is_shifted:
            values = views.described(timing.after_step(dataset, path), timing="after")
        while key in columns:
            key += "_"
        columns[key] = Column(values, path, is_shifted=is_shifted)
    return columns | _flag_columns(dataset, recorded)


def _flag_columns(dataset: Dataset, recorded: Recorded) -> dict[str, Column]:
    """A source's own features stay, and a flag is added to them only if it says something."""
    terminals, timeouts = dataset["terminals"], exporting.closing_timeouts(dataset)
    done = views.Mapped(np.logical_or, terminals, timeouts)
    truncated = views.Mapped(np.greater, timeouts, terminals)
    has_done = DONE in recorded.entries if recorded.entries else "rewards" in dataset
    has_truncated = TRUNCATED in recorded.entries if recorded.entries else True
    if not has_done and not _is_ever_set(terminals):
        return {TRUNCATED: Column(truncated)} if TRUNCATED in recorded.entries else {}
    if has_truncated:
        return {DONE: Column(done), TRUNCATED: Column(truncated)}
    # With no other flag beside it, `done` is read as a terminal.
    return {DONE: Column(terminals)}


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


def _instructions(dataset: Dataset) -> Column:
    if STEP_LANGUAGE in dataset and _is_one_text(dataset[STEP_LANGUAGE]):
        return Column(dataset[STEP_LANGUAGE], STEP_LANGUAGE)
    texts = np.full(dataset.episodes, "", TEXT)
    for column in ("task", "language"):
        if column in dataset.columns:
            texts = np.where(dataset.columns[column] != "", dataset.columns[column], texts)
    return Column(views.per_step(texts, dataset.offsets))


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


def _as_camera(key: str, column: Column, chooser: Chooser, source: Feature | None) -> Column:
    frames = column.values
    if frames.channel_axis == 0 and frames.dtype == np.uint8:
        frames = views.described(views.Mapped(_channels_last, frames), kind="image")
    camera = chooser.storage(f"{key} {column.path}", frames, source)
    if isinstance(camera, Video):
        camera = camera.timed_like(frames)
    return Column(frames, column.path, camera=camera) if camera else column


def _channels_last(frames: Array) -> Array:
    return np.moveaxis(frames, 1, -1)


def _add_inputs(features: Features, dataset: Dataset, carried: Mapping[str, str]) -> None:
    """LeRobot's policies read one state and one action. A lone observation or action is that."""
    columns, entries = features.columns, features.recorded.entries
    for key, prefix, bare in ((STATE, "observation.", "state"), (ACTION, "action.", "actions")):
        if key in columns or bare in columns or key in carried:
            continue
        candidates = {}
        for name, column in features.plain.items():
            if name.startswith(prefix) and column.values.kind in ("float", "integer", "bool"):
                candidates[name] = column
        if all(name in entries for name in candidates) and not (candidates and key in entries):
            continue  # There is none, or it goes back as it came.
        exporting.require_one(
            dataset, key, [each.path or name for name, each in candidates.items()]
        )
        (only,) = (column.values for column in candidates.values())
        vector = views.Mapped(side_by_side, only, description=joined_description([only]))
        columns[key] = Column(vector, is_derived=True)


def _number_texts(features: Features, task: Field) -> Field:
    """Replace the texts that LeRobot lists apart by their numbers. Returns those of the tasks."""
    columns, recorded = features.columns, features.recorded
    keys = [key for key in columns if key.startswith("annotation.")]
    annotations = {
        key: _Runs(columns[key].values) for key in keys if _is_one_text(columns[key].values)
    }
    tasks = _Runs(task)
    used = list(tasks.texts)
    for runs in annotations.values():
        used += runs.texts
    features.tasks = recorded.in_order("task", used)
    for key, runs in annotations.items():
        columns[key] = Column(runs.numbered(features.tasks), columns[key].path)

    subtask = columns.get("subtask_index")
    if subtask and _is_one_text(subtask.values):
        runs = _Runs(subtask.values)
        features.subtasks = recorded.in_order("subtask", runs.texts)
        columns["subtask_index"] = Column(runs.numbered(features.subtasks), subtask.path)
    return tasks.numbered(features.tasks)


class _Runs:
    """A field of texts, as the runs of rows that have the same."""

    def __init__(self, values: Field) -> None:
        self.texts: list[str] = []
        starts = []
        for (start, _), block in zip(values.spans(), values.blocks(), strict=True):
            changes = np.flatnonzero(np.append(True, block[1:] != block[:-1]))
            starts.append(start + changes)
            self.texts += block[changes].tolist()
        self._offsets = np.concatenate([*starts, [len(values)]])

    def numbered(self, listed: list[str]) -> Field:
        numbers = {text: number for number, text in enumerate(listed)}
        return views.per_step(np.array([numbers[text] for text in self.texts]), self._offsets)


def _add_positions(features: Features, dataset: Dataset) -> None:
    rows = views.RowNumbers(dataset.steps)
    frames = views.Mapped(np.subtract, rows, views.per_step(dataset.first_rows, dataset.offsets))
    features.columns["timestamp"] = _timestamps(features, dataset, frames)
    features.columns |= {
        "frame_index": Column(frames),
        "episode_index": Column(views.per_step(np.arange(dataset.episodes), dataset.offsets)),
        "index": Column(rows),
    }


def _timestamps(features: Features, dataset: Dataset, frames: Field) -> Column:
    """Return the source's own times where they find the right frames, and else regular ones.

    A clock from elsewhere then stays as a feature of its own. That of a LeRobot recording does not,
    as LeRobot records into no dataset that has gained a feature.
    """
    own = features.columns.get(_CLOCK_KEY)
    regular = times.regular_times(frames, features.fps, np.dtype(np.float32))
    if own is None or own.path != _CLOCK or own.values.row_shape or own.values.dtype.kind != "f":
        return Column(regular, is_derived=True)
    entries = features.recorded.entries
    if "timestamp" not in entries or _CLOCK_KEY in entries:
        if own.values.dtype == regular.dtype and times.are_close(own.values, regular):
            return features.columns.pop(_CLOCK_KEY)
        return Column(regular, is_derived=True)

    del features.columns[_CLOCK_KEY]
    has_own_rate = features.fps == features.recorded.info.get("fps")
    if has_own_rate and _keep_videos_at(features, dataset, own.values, regular):
        return own
    if not times.are_regular(dataset, own.values, regular) and has_own_rate:
        features.lost.append(_CLOCK)
    regular = times.regular_times(frames, features.fps, own.values.dtype)
    features.seconds_cut = views.Mapped(np.subtract, own.values, regular)
    return Column(views.described(regular, units="s"))


def _keep_videos_at(features: Features, dataset: Dataset, own: Field, regular: Field) -> bool:
    """Store the videos so that the source's times stay true, and say whether that can be done."""
    videos = {}
    for key, column in features.videos.items():
        assert isinstance(column.camera, Video)
        source = features.recorded.feature(key, column.path)
        rate = source.facts.get("video.fps") if source else None
        if not isinstance(rate, int | float) or not rate > 0:
            rate = features.fps
        videos[key] = column.values, replace(column.camera, rate=rate)
    is_regular = times.are_close(own, regular)
    if is_regular and all(video.rate == features.fps for _, video in videos.values()):
        return True
    is_for_groot = bool(features.recorded.modality) and not features.is_v3
    kept = times.videos_at(dataset, own, videos, may_overrun=is_for_groot)
    for key, video in (kept or {}).items():
        features.columns[key] = replace(features.columns[key], camera=video)
    return is_regular or kept is not None
