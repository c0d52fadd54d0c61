"""What an export's info.json says of each feature. A source's own entry changes only where untrue.

LeRobot merges datasets, and records more into one, only if these entries are equal.
"""

from offlinekit.base.types import TEXT, Json
from offlinekit.fields.meaning import RECORDED, column_count
from offlinekit.formats.lerobot import depth, groot
from offlinekit.formats.lerobot.cameras import Video
from offlinekit.formats.lerobot.features import Column, Features
from offlinekit.formats.lerobot.meta import Feature

_SIDES = ["height", "width", "channels"]
# These facts of a video are settings of the encoder that made it.
_SETTINGS = ("g", "crf", "preset", "fast_decode", "extra_options")
_FACTS_KEYS = ("info", "video_info")


def entries_of(features: Features) -> Json:
    """Return them by key: those that the source had in its order, and then the others."""
    keys = [key for key in features.recorded.entries if key in features.columns]
    keys += [key for key in features.columns if key not in keys]
    entries = {}
    for key in keys:
        column = features.columns[key]
        source = features.recorded.feature(key, column.path)
        if column.camera:
            entries[key] = _camera_entry(column, source, features.is_v3)
        else:
            entries[key] = _table_entry(column, source, features.recorded.modality)
    return entries


def _written_names(column: Column) -> list[str] | None:
    """A target that an edit made a change is renamed: `elbow.pos` becomes `elbow.delta`."""
    meaning = column.values.description
    if not meaning.names or len(column.values.row_shape) > 1:
        return None
    names = list(meaning.names)
    for number, name in enumerate(names):
        is_made_change = meaning.origin != RECORDED and meaning.form_of(number).is_change
        if name and is_made_change and "delta" not in name:
            names[number] = name.removesuffix(".pos") + ".delta"
    return names


def _table_entry(column: Column, source: Feature | None, modality: Json) -> Json:
    values, names = column.values, _written_names(column)
    dtype = "string" if values.dtype == TEXT else values.dtype.name
    entry = {"dtype": dtype, "shape": list(values.row_shape or (1,)), "names": names}
    if source is None or source.stated.get("shape") != entry["shape"]:
        return entry
    if column.holds_messages:
        return source.stated
    names_as_read, _ = groot.columns_of(source, modality, column_count(values.row_shape))
    if names is None or names == names_as_read:
        del entry["names"]
    return source.stated | entry


def _camera_entry(column: Column, source: Feature | None, is_v3: bool) -> Json:
    frames, camera = column.values, column.camera
    assert camera is not None
    dtype = "video" if isinstance(camera, Video) else "image"
    sides = [*frames.row_shape, 1][:3]
    entry: Json = {"dtype": dtype, "shape": sides, "names": _SIDES}
    facts = camera.facts(frames) if isinstance(camera, Video) else {}

    if source and (source.stated.get("dtype"), source.is_depth) == (dtype, camera.is_depth):
        entry = entry | source.stated
        is_channels_first = str(entry["names"]).startswith("['channel")
        entry["shape"] = [sides[2], *sides[:2]] if is_channels_first else sides
        holders = [key for key in _FACTS_KEYS if isinstance(entry.get(key), dict)]
        for key in holders:
            entry[key] = _updated(entry[key], facts | _unit_of(column))
        if holders:
            return entry
    if facts or camera.is_depth:
        facts["is_depth_map" if is_v3 else "video.is_depth_map"] = camera.is_depth
        entry["info"] = facts | _unit_of(column)
    return entry


def _unit_of(column: Column) -> Json:
    unit = column.values.description.units
    return {"depth_unit": unit} if unit in depth.UNITS else {}


def _updated(stated: Json, facts: Json) -> Json:
    """Correct what a source states, and add nothing."""
    updated = {key: facts.get(key, value) for key, value in stated.items()}
    if "depth_unit" not in facts:
        updated.pop("depth_unit", None)
    if updated.get("video.codec") != stated.get("video.codec"):
        for name in _SETTINGS:
            updated.pop(f"video.{name}", None)
    return updated
