"""Opens a LeRobot dataset of version 2.0, 2.1 or 3.0."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.types import TEXT, Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import held
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Form, column_count
from offlinekit.formats.assemble import assemble
from offlinekit.formats.format import Probe, ReadOptions, RemoteFolder
from offlinekit.formats.lerobot import groot
from offlinekit.formats.lerobot.episodes import (
    TASK_CHANGES,
    LeRobotEpisodes,
    Place,
    Table,
    find_episodes,
)
from offlinekit.formats.lerobot.layout import DONE, INFO_FILE, MASKS, STEP_LANGUAGE, TRUNCATED
from offlinekit.formats.lerobot.meta import Feature, Meta
from offlinekit.storage.inputs import InputFile, Untouchable

# LeRobot's robots end the name of each motor's column in what it holds.
_MOTIONS = {".pos": "absolute", ".vel": "per-second"}


def read(probe: Probe) -> Dataset:
    if not (probe.path / INFO_FILE).is_file():
        raise DataError(f"{probe.name}: it has no {INFO_FILE}. Name the dataset's own folder.")
    meta, options = Meta(probe.path, probe.name), probe.options
    places = find_episodes(meta, options.limit)
    features = _readable_features(meta, places, options)
    wanted = [feature.path for feature in features if options.wants(feature.path)]
    inputs = tuple(map(InputFile, meta.files))
    details: Json = {"codebase_version": meta.version}
    if isinstance(meta.info.get("robot_type"), str):
        details["robot_type"] = meta.info["robot_type"]
    fps = None if meta.noted.get("is_fps_made_up") else meta.fps
    size = sum(file.size for file in inputs)
    source = Source(probe.base_name, "lerobot", size, fps=fps, details=details)
    dataset = assemble(LeRobotEpisodes(meta, places, features, wanted), source, options, inputs)

    numbers = [places[index].number for index in dataset.columns["source_episode"]]
    features = [feature for feature in features if feature.path in dataset]
    _warn_of_lengths(dataset, meta, numbers)
    keys = {feature.path: feature.key for feature in features}
    if DONE in keys.values() and TRUNCATED not in keys.values():
        log.info(f"{probe.name}: read {DONE} as terminals, though it may also mark time limits.")
    (source,) = dataset.manifest.sources
    source = replace(source, details=source.details | {"keys": keys})
    dataset = replace(
        dataset.with_rows({f.path: _described(dataset, f, meta) for f in features}),
        manifest=replace(dataset.manifest, sources=(source,)),
        metadata={groot.MODALITY: held(json.dumps(meta.modality))} if meta.modality else {},
        inputs=(*dataset.inputs, Untouchable(meta.root / name for name in ("data", "videos"))),
    )
    return _with_masks(_without_constant_language(dataset), meta, numbers)


def _readable_features(meta: Meta, places: Sequence[Place], options: ReadOptions) -> list[Feature]:
    """Leave out, with a warning, what no episode has or no field can hold."""
    columns: list[str] = []
    for file in dict.fromkeys(place.file for place in places if not place.fault):
        with suppress(DataError):  # The scan reports it.
            columns = Table(meta.root / file, file).columns
            break
    features = []
    for feature in meta.features(columns):
        fault = _why_unreadable(feature, meta, places) if options.wants(feature.path) else None
        if fault:
            log.warning(f"{meta.where}: left out {feature.key}: {fault}.")
        else:
            features.append(feature)
    if features and not paths.under((feature.path for feature in features), "observations"):
        raise DataError(
            f"{meta.where}: none of its features is a camera, `state`, or starts with "
            f"`observation`. They are {listing(feature.key for feature in features)}."
        )
    return features


def _why_unreadable(feature: Feature, meta: Meta, places: Sequence[Place]) -> str | None:
    if feature.is_depth_video:
        return "depth that is stored as video is not read"
    if feature.stated.get("dtype") == "language":
        return "its rows are lists of messages"
    if feature.is_video:
        listed = [p.number for p in places if not meta.is_v3 or p.number in meta.records]
        files = (meta.video_file(number, feature.key) for number in listed)
        if listed and not any((meta.root / file).is_file() for file in files):
            first = meta.video_file(listed[0], feature.key)
            return f"none of its videos is there, such as {first}"
    return None


def _warn_of_lengths(dataset: Dataset, meta: Meta, numbers: Sequence[int]) -> None:
    wrong = []
    for number, name, length in zip(numbers, dataset.columns["name"], dataset.lengths, strict=True):
        listed = meta.records.get(number, {}).get("length")
        if listed not in (None, length):
            wrong.append(f"{name} has {length:,} rows, not {listed}")
    if wrong:
        log.warning(
            f"{dataset.name}: meta disagrees with the tables, which were read as they are: "
            f"{listing(wrong, 4)}."
        )


def _described(dataset: Dataset, feature: Feature, meta: Meta) -> Field:
    """Return a field in the shape, and with the names, units and timing, that `meta` gives it."""
    field = dataset[feature.path]
    if feature.path in paths.FLAGS:
        return field
    if _numbers_tasks(feature, field):
        return views.Mapped(partial(_texts_of, meta.tasks), field)
    if feature.noted.get("shape") == [1] and not field.row_shape:
        field = views.reshape_rows(field, (1,))
    facts: list[tuple[str, Any]] = []
    if feature.is_video or field.encoding:
        facts.append(("kind", "image" if field.kind != "image" else None))
    elif feature.noted:
        facts.append(("names", feature.column_names))
    else:
        facts += _column_facts(meta, feature, column_count(field.row_shape))
    if feature.key.startswith("next.") and feature.path.startswith("infos/"):
        facts.append(("timing", "after"))
    if feature.key == "timestamp":
        facts.append(("units", "s"))
    facts += [
        (key, feature.noted.get(key)) for key in ("kind", "names", "units", "timing", "upright")
    ]
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        facts.append(("forms", tuple(map(Form.parse, feature.noted["forms"]))))
    for key, value in facts:
        # Names such as ["state"] for a whole vector are common, and say nothing of its columns.
        with suppress(ValueError, TypeError):
            if value is not None:
                field = views.described(field, **{key: value})
    return field


def _column_facts(meta: Meta, feature: Feature, count: int) -> list[tuple[str, Any]]:
    """Return the names and forms of a feature's columns, by info.json and by GR00T's groups."""
    names, forms = [""] * count, [Form()] * count
    for group in groot.groups_in(meta.modality):
        if group.key != feature.key or group.columns.start < 0:
            continue
        for place, column in enumerate(range(count)[group.columns.start : group.columns.stop]):
            names[column] = f"{group.name}_{place}" if len(group.columns) > 1 else group.name
            forms[column] = group.form
    if feature.column_names and len(feature.column_names) == count:
        names = feature.column_names
    for column, name in enumerate(names):
        by_name = Form(motion=_MOTIONS.get(name[-4:], ""))
        forms[column] = by_name.updated(forms[column])
    return [("names", names), ("forms", tuple(forms))]


def _numbers_tasks(feature: Feature, field: Field) -> bool:
    """GR00T's annotations are numbers of tasks too."""
    is_named = feature.key == "task_index" or feature.key.startswith("annotation.")
    return is_named and field.dtype.kind in "iu" and not field.row_shape


def _texts_of(tasks: dict[int, str], numbers: Array) -> Array:
    return np.array([tasks.get(number, str(number)) for number in numbers.tolist()], TEXT)


def _without_constant_language(dataset: Dataset) -> Dataset:
    """The `language` column says all, unless the instruction changes within some episode."""
    columns, missing = dict(dataset.columns), dict(dataset.missing)
    missing.pop(TASK_CHANGES, None)
    if columns.pop(TASK_CHANGES, None) is None:
        dataset = dataset.with_fields(path for path in dataset.fields if path != STEP_LANGUAGE)
    return replace(dataset, columns=columns, missing=missing)


def _with_masks(dataset: Dataset, meta: Meta, numbers: Sequence[int]) -> Dataset:
    masks = {}
    for name, episodes in meta.splits().items():
        masks[name] = np.array([number in episodes for number in numbers])
    columns, missing = dict(dataset.columns), dict(dataset.missing)
    for column in paths.under(dataset.columns, f"attrs/{MASKS}".rstrip("/")):
        name = column.removeprefix(f"attrs/{MASKS}")
        if "/" not in name and columns[column].dtype == bool and columns[column].ndim == 1:
            masks[name] = columns.pop(column)
            missing.pop(column, None)
    return replace(dataset, columns=columns, missing=missing, episode_masks=masks)


def files_needed(remote: RemoteFolder, options: ReadOptions) -> list[str]:
    """Return `meta`, and the tables and videos of the episodes and cameras that are wanted."""
    names = [name for name in remote.names if name.startswith("meta/") and "stats" not in name]
    meta = Meta(remote.fetch(names), INFO_FILE)
    numbers = sorted(meta.records)[: options.limit]
    if options.limit and numbers:
        names += map(meta.data_file, numbers)
    else:  # The tables may hold episodes that are not listed.
        names += [name for name in remote.names if name.endswith(".parquet")]
    for feature in meta.features():
        if feature.is_video and not feature.is_depth_video and options.wants(feature.path):
            names += [meta.video_file(number, feature.key) for number in numbers]
            if not (options.limit and numbers):
                names += [name for name in remote.names if feature.key in name.split("/")]
    return list(dict.fromkeys(names))
