"""Opens a LeRobot dataset of version 2.0, 2.1 or 3.0."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting, listing, log, warn
from offlinekit.base.types import TEXT, Array, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count
from offlinekit.formats.assemble import assemble
from offlinekit.formats.format import Probe, ReadOptions, RemoteFolder
from offlinekit.formats.lerobot import depth, groot, recorded
from offlinekit.formats.lerobot.episodes import (
    TASK_CHANGES,
    LeRobotEpisodes,
    Place,
    Table,
    find_episodes,
)
from offlinekit.formats.lerobot.layout import DONE, INFO_FILE, MASKS, STEP_LANGUAGE, TRUNCATED
from offlinekit.formats.lerobot.meta import Feature, Meta, splits_in
from offlinekit.storage.inputs import InputFile, Untouchable


def read(probe: Probe) -> Dataset:
    if not (probe.path / INFO_FILE).is_file():
        raise DataError(f"{probe.name}: it has no {INFO_FILE}. Name the dataset's own folder.")
    meta, options = Meta(probe.path, probe.name), probe.options
    places = find_episodes(meta, options.limit)
    if meta.damage and options.on_error == "stop":
        raise DataError(
            "{damage}\nIf the recorder was stopped by force, {skip} keeps every whole episode.",
            damage=meta.damage[0],
            skip=Setting("on_error", "skip"),
        )
    features = _readable_features(meta, places, options)
    wanted = [feature.path for feature in features if options.wants(feature.path)]
    inputs = tuple(map(InputFile, meta.files))
    details: Json = {"codebase_version": meta.version}
    if isinstance(meta.info.get("robot_type"), str):
        details["robot_type"] = meta.info["robot_type"]
    fps = None if meta.noted.get("is_fps_made_up") else meta.fps
    size = sum(file.size for file in inputs)
    source = Source(probe.base_name, "lerobot", size, fps=fps, details=details)
    episodes = LeRobotEpisodes(meta, places, features, wanted)
    dataset = assemble(episodes, source, options, inputs)

    numbers = [places[index].number for index in dataset.columns["source_episode"]]
    features = [feature for feature in features if feature.path in dataset]
    _warn_of_lengths(dataset, meta, numbers)
    keys = {feature.path: feature.key for feature in features}
    if DONE in keys.values() and TRUNCATED not in keys.values() and not probe.record:
        log.info(f"{probe.name}: read {DONE} as terminals, though it may also mark time limits.")
    (source,) = dataset.manifest.sources
    source = replace(source, details=source.details | {"keys": keys})
    described = {each.path: _described(dataset, each, meta, episodes.tasks) for each in features}
    dataset = replace(
        dataset.with_rows(described),
        manifest=replace(dataset.manifest, sources=(source,)),
        metadata=recorded.metadata_of(meta, episodes.tasks),
        inputs=(*dataset.inputs, Untouchable(meta.root / name for name in ("data", "videos"))),
    )
    is_own_field = probe.record is not None and STEP_LANGUAGE in probe.record["arrays"]
    return _with_masks(_with_language(dataset, by_step=is_own_field), meta, numbers)


def _readable_features(meta: Meta, places: Sequence[Place], options: ReadOptions) -> list[Feature]:
    columns: list[str] = []
    for file in dict.fromkeys(place.file for place in places if not place.fault):
        with suppress(DataError):  # The scan reports it.
            columns = Table(meta.root / file, file).columns
            break
    features = []
    for feature in meta.features(columns):
        if feature.is_video and _is_only_declared(feature, meta, places):
            log.info(f"{meta.where}: {feature.key} is declared, but has no videos and is not used.")
        else:
            features.append(feature)
    if features and not paths.under((feature.path for feature in features), "observations"):
        raise DataError(
            f"{meta.where}: none of its features is a camera, `state`, or starts with "
            f"`observation`. They are {listing(feature.key for feature in features)}."
        )
    return features


def _is_only_declared(camera: Feature, meta: Meta, places: Sequence[Place]) -> bool:
    """GR00T's own sample declares a camera that it lacks, and that its modality.json leaves out."""
    if not groot.passes_over(meta.modality, camera.key):
        return False
    listed = [place.number for place in places if not meta.is_v3 or place.number in meta.records]
    return not any((meta.root / meta.video_file(number, camera.key)).is_file() for number in listed)


def _warn_of_lengths(dataset: Dataset, meta: Meta, numbers: Sequence[int]) -> None:
    wrong = []
    for number, name, length in zip(numbers, dataset.columns["name"], dataset.lengths, strict=True):
        listed = meta.records.get(number, {}).get("length")
        if listed not in (None, length):
            wrong.append(f"{name} has {length:,} rows, not {listed}")
    if wrong:
        warn(
            "lerobot-lengths",
            f"{dataset.name}: meta disagrees with the tables, which were read as they are: "
            f"{listing(wrong, 4)}.",
        )


def _described(dataset: Dataset, feature: Feature, meta: Meta, tasks: Mapping[int, str]) -> Field:
    """Return a field in the shape, and with the names, units and timing, that `meta` gives it."""
    field = dataset[feature.path]
    if feature.path in paths.FLAGS:
        return field
    if _numbers_tasks(feature, field):
        return views.Mapped(partial(_texts_of, tasks), field)
    if feature.key == "subtask_index" and meta.subtasks and _are_numbers(field):
        return views.Mapped(partial(_texts_of, meta.subtasks), field)
    if feature.noted.get("shape") == [1] and not field.row_shape:
        field = views.reshape_rows(field, (1,))
    facts: list[tuple[str, Any]] = []
    if feature.is_video or field.encoding or feature.is_depth:
        facts.append(("kind", "image" if field.kind != "image" else None))
        if feature.facts.get("depth_unit") in depth.UNITS and field.dtype != np.uint8:
            facts.append(("units", feature.facts["depth_unit"]))
    elif feature.noted:
        facts.append(("names", feature.column_names))
    else:
        names, forms = groot.columns_of(feature, meta.modality, column_count(field.row_shape))
        facts += [("names", names), ("forms", tuple(forms))]
    if feature.key.startswith("next.") and feature.path.startswith("infos/"):
        facts.append(("timing", "after"))
    if feature.key == "timestamp":
        facts.append(("units", "s"))
    facts += [(key, feature.noted.get(key)) for key in ("kind", "units", "timing")]
    for key, value in facts:
        with suppress(ValueError, TypeError):
            if value is not None:
                field = views.described(field, **{key: value})
    return field


def _numbers_tasks(feature: Feature, field: Field) -> bool:
    """GR00T's annotations are numbers of tasks too."""
    is_named = feature.key == "task_index" or feature.key.startswith("annotation.")
    return is_named and _are_numbers(field)


def _are_numbers(field: Field) -> bool:
    return field.dtype.kind in "iu" and not field.row_shape


def _texts_of(tasks: Mapping[int, str], numbers: Array) -> Array:
    return np.array([tasks.get(number, str(number)) for number in numbers.tolist()], TEXT)


def _with_language(dataset: Dataset, *, by_step: bool) -> Dataset:
    """The `language` column says all, unless the instruction changes within some episode."""
    columns, missing = dict(dataset.columns), dict(dataset.missing)
    missing.pop(TASK_CHANGES, None)
    if columns.pop(TASK_CHANGES, None) is None and not by_step:
        dataset = dataset.with_fields(path for path in dataset.fields if path != STEP_LANGUAGE)
    return replace(dataset, columns=columns, missing=missing)


def _with_masks(dataset: Dataset, meta: Meta, numbers: Sequence[int]) -> Dataset:
    masks = {}
    for name, episodes in splits_in(meta.info).items():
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
        if feature.is_video and options.wants(feature.path):
            names += [meta.video_file(number, feature.key) for number in numbers]
            if not (options.limit and numbers):
                names += [name for name in remote.names if feature.key in name.split("/")]
    return list(dict.fromkeys(names))
