"""GR00T's `modality.json`, which divides the state and the action into named groups of columns.

{"state": {"left_arm": {"start": 0, "end": 7}, ...}, "action": {...},
 "video": {"ego_view": {"original_key": "observation.images.ego_view"}}, "annotation": {...}}
"""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.join import source_metadata
from offlinekit.edits.affine import Affine, Undo
from offlinekit.edits.columns import Cast, Relative
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.meaning import RECORDED, Form, column_count
from offlinekit.formats.lerobot.features import Features
from offlinekit.formats.lerobot.layout import ACTION, STATE
from offlinekit.formats.lerobot.meta import as_object

# The metadata that holds a source's file, as text.
MODALITY = "lerobot/modality.json"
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


def source_modality(dataset: Dataset) -> Json:
    """Return the file that the dataset's sources came with, if they all have the same."""
    sources = range(len(dataset.manifest.sources))
    texts = {str(source_metadata(dataset, source).get(MODALITY, "{}")) for source in sources}
    return as_object(json.loads(texts.pop())) if len(texts) == 1 else {}


def modality_of(dataset: Dataset, features: Features) -> Json:
    """Return the file of an export: the sources' own, in all the parts that are still true."""
    stated = source_modality(dataset)
    modality = dict(stated)
    for section, key in _USUAL_KEYS.items():
        groups = list(groups_in(stated, section))
        if not groups or not all(_has_its_columns(dataset, features, each) for each in groups):
            groups = list(_groups_of_parts(features, section, key))
        modality[section] = {group.name: _entry(features, group) for group in groups}
    modality["video"] = _videos(as_object(stated.get("video")), features)
    modality["annotation"] = _annotations(as_object(stated.get("annotation")), features)
    return modality


def _has_its_columns(dataset: Dataset, features: Features, group: Group) -> bool:
    """Whether a feature is the field that was read from it, with each column where it was."""
    column = features.columns.get(group.key)
    if column is None or column.path is None or features.native.get(column.path) != group.key:
        return False
    for edits in dataset.manifest.logs:
        own = [edit for edit in edits if edit.concerns([column.path])]
        if not all(isinstance(edit, Affine | Undo | Cast | Relative) for edit in own):
            return False
    return True


def _groups_of_parts(features: Features, section: str, key: str) -> Iterator[Group]:
    """Yield a group for each feature that the state or the action was joined of."""
    if key not in features.columns:
        return
    start = 0
    for part in features.columns[key].parts or (key,):
        end = start + math.prod(features.columns[part].values.row_shape)
        name = part.split(".", 1)[-1].replace(".", "_")
        yield Group(section, name, key, range(start, end), {"start": start, "end": end})
        start = end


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
    cameras, videos, unlisted = features.stored_as("video"), {}, features.stored_as("video")
    for name, entry in stated.items():
        key = as_object(entry).get("original_key", f"observation.images.{name}")
        if key in cameras:
            videos[name] = entry
            unlisted.pop(key, None)
    for key, camera in unlisted.items():
        # A camera that the source's file passes over stays so.
        if not stated or features.native.get(camera.path or "") != key:
            name = key.removeprefix("observation.images.").replace(".", "_")
            videos[name] = {"original_key": key}
    return videos


def _annotations(stated: Json, features: Features) -> Json:
    kept = {}
    for name, entry in stated.items():
        if as_object(entry).get("original_key", f"annotation.{name}") in features.columns:
            kept[name] = entry
    return kept or {"human.task_description": {"original_key": "task_index"}}
