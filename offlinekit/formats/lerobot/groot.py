"""GR00T's `modality.json`, which divides the state and the action into named groups of columns.

{"state": {"left_arm": {"start": 0, "end": 7}, ...}, "action": {...},
 "video": {"ego_view": {"original_key": "observation.images.ego_view"}}, "annotation": {...}}
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.affine import Affine, Undo
from offlinekit.edits.columns import Cast, Join, Relative
from offlinekit.edits.edit import Edit
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.meaning import RECORDED, Form, column_count
from offlinekit.formats.lerobot.features import Features
from offlinekit.formats.lerobot.layout import ACTION, STATE
from offlinekit.formats.lerobot.meta import Feature, as_object

# LeRobot's robots end the name of each motor's column in what it holds.
_MOTIONS = {".pos": "absolute", ".vel": "per-second"}
# The feature that a section's groups divide, unless one names another.
_USUAL_KEYS = {"state": STATE, "action": ACTION}


class Group(NamedTuple):
    """Some columns of the feature `key`, such as those of the left arm."""

    section: str
    name: str
    key: str
    columns: range
    stated: Json

    @property
    def form(self) -> Form:
        """Only what is written out counts: sets of changes often leave `absolute` at its default.

        The file gives no order for a quaternion, and no frame for Euler angles.
        """
        motion, rotation = "", ""
        if self.stated.get("absolute") is True:
            motion = "absolute"
        elif self.stated.get("absolute") is False and self.section == "action":
            motion = "per-step"
        written = str(self.stated.get("rotation_type"))
        if written == "axis_angle":
            rotation = "axis-angle"
        elif written.startswith("euler_angles"):
            rotation = "euler"
        return Form(rotation if len(self.columns) == 3 else "", motion)


def groups_in(modality: Json, section: str | None = None) -> Iterator[Group]:
    """Yield the groups of the state and the action, or of one of them."""
    for each in [section] if section else _USUAL_KEYS:
        for name, stated in as_object(modality.get(each)).items():
            match stated:
                case {"start": int(start), "end": int(end)}:
                    key = stated.get("original_key", _USUAL_KEYS[each])
                    yield Group(each, as_text(name), key, range(start, end), stated)


def columns_of(feature: Feature, modality: Json, count: int) -> tuple[list[str], list[Form]]:
    """Return the names and forms of a feature's columns, by info.json or else by their groups."""
    names, forms = [""] * count, [Form()] * count
    for group in groups_in(modality):
        if group.key != feature.key or group.columns.start < 0:
            continue
        for place, column in enumerate(range(count)[group.columns.start : group.columns.stop]):
            names[column] = f"{group.name}_{place}" if len(group.columns) > 1 else group.name
            forms[column] = group.form
    # Names such as ["state"] for a whole vector are common, and say nothing of its columns.
    if feature.column_names and len(feature.column_names) == count:
        names = feature.column_names
    for column, name in enumerate(names):
        by_name = Form(motion=_MOTIONS.get(name[-4:], ""))
        forms[column] = by_name.updated(forms[column])
    return names, forms


def modality_of(dataset: Dataset, features: Features) -> Json:
    """Return the file of an export: the sources' own, in all the parts that are still true."""
    stated = features.recorded.modality
    modality = dict(stated)
    for section, key in _USUAL_KEYS.items():
        groups = list(groups_in(stated, section))
        if not groups or not all(_has_its_columns(dataset, features, each) for each in groups):
            groups = _joined_groups(dataset, features, section, key)
        modality[section] = {group.name: _entry(features, group) for group in groups}
    modality["video"] = _videos(as_object(stated.get("video")), features)
    modality["annotation"] = _annotations(as_object(stated.get("annotation")), features)
    return modality


def _has_its_columns(dataset: Dataset, features: Features, group: Group) -> bool:
    """Whether a feature is the field that was read from it, with each column where it was."""
    column = features.columns.get(group.key)
    if column is None or column.path is None:
        return False
    source = features.recorded.feature(group.key, column.path)
    if source is None or source.key != group.key:
        return False
    return not any(_moves(edits, column.path) for edits in dataset.manifest.logs)


def _joined_groups(dataset: Dataset, features: Features, section: str, key: str) -> list[Group]:
    """Return a group for each field that an edit joined the feature of, or else one for it all."""
    column = features.columns.get(key)
    if column is None:
        return []
    names, starts = [section], [0, math.prod(column.values.row_shape)]
    moves = [_moves(edits, column.path or "") for edits in dataset.manifest.logs]
    last = moves[0][-1] if moves[0] else None
    if isinstance(last, Join) and all(each[-1:] == [last] for each in moves):
        own = [part.rpartition("/")[2] for part in last.parts]
        if len(set(own)) < len(own):
            own = [part.replace("/", "_") for part in last.parts]
        names, starts = own, last.starts
    groups = []
    for name, (start, end) in zip(names, pairwise(starts), strict=True):
        groups.append(Group(section, name, key, range(start, end), {"start": start, "end": end}))
    return groups


def _moves(edits: Sequence[Edit], path: str) -> list[Edit]:
    """Return the edits of a field that may have moved its columns."""
    own = [edit for edit in edits if edit.concerns([path])]
    return [edit for edit in own if not isinstance(edit, Affine | Undo | Cast | Relative)]


def _entry(features: Features, group: Group) -> Json:
    values, entry = features.columns[group.key].values, dict(group.stated)
    meaning = values.description
    if meaning.origin != RECORDED:
        entry.pop("range", None)
        entry.pop("dtype", None)
    columns = range(column_count(values.row_shape))[group.columns.start : group.columns.stop]
    if any(meaning.form_of(column).is_change for column in columns):
        entry["absolute"] = False
    return entry


def _videos(stated: Json, features: Features) -> Json:
    videos: Json = {}
    for key, column in features.videos.items():
        source = features.recorded.feature(key, column.path)
        if stated and source and source.key == key:
            videos |= {name: stated[name] for name in stated if _video_key(stated, name) == key}
        else:
            name = key.removeprefix("observation.images.").replace(".", "_")
            videos[name] = {"original_key": key}
    return videos


def _video_key(videos: Json, name: str) -> str:
    return str(as_object(videos[name]).get("original_key", f"observation.images.{name}"))


def passes_over(modality: Json, key: str) -> bool:
    """Whether the file lists the cameras to train on, and this is none of them."""
    videos = as_object(modality.get("video"))
    return bool(videos) and all(_video_key(videos, name) != key for name in videos)


def _annotations(stated: Json, features: Features) -> Json:
    kept = {}
    for name, entry in stated.items():
        if as_object(entry).get("original_key", f"annotation.{name}") in features.columns:
            kept[name] = entry
    return kept or {"human.task_description": {"original_key": "task_index"}}
