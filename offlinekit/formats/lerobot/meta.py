"""The `meta` folder: what a LeRobot dataset says of itself, and our names for its features.

Real datasets often have wrong totals and splits, and declare cameras that they lack. So only what
the tables cannot say is taken from here.
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from offlinekit.base.messages import DataError, UsageError, import_extra
from offlinekit.base.types import Json
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.lerobot import layout
from offlinekit.formats.lerobot.layout import DONE, INFO_FILE, POSITIONS, STEP_LANGUAGE, TRUNCATED
from offlinekit.storage.inputs import parse_json, read_json, read_text, reading

_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
# Our path for a key, if no other has taken it. openpi's datasets use the bare names.
_USUAL_KEYS = {
    **dict.fromkeys(("action", "actions"), "actions"),
    **dict.fromkeys(("next.reward", "reward", "rewards"), "rewards"),
    DONE: "terminals",
    TRUNCATED: "timeouts",
    "state": "observations/state",
    "task_index": STEP_LANGUAGE,
    "subtask_index": "infos/subtask",
}


def parquet(where: str) -> Any:
    return import_extra("pyarrow.parquet", "arrow", f"{where}: LeRobot's format")


def open_table(path: Path, where: str) -> Any:
    return parquet(where).ParquetFile(path, page_checksum_verification=True)


def as_object(value: Any) -> Json:
    """Take anything but a JSON object for an empty one."""
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class Feature:
    """A column of the tables, or a camera whose frames are in videos."""

    key: str
    path: str
    # What info.json says of it, and what an export of ours does.
    stated: Json
    noted: Json

    @property
    def is_video(self) -> bool:
        return self.stated.get("dtype") == "video"

    @property
    def holds_messages(self) -> bool:
        return self.stated.get("dtype") == "language"

    @property
    def facts(self) -> Json:
        """What is stated of a camera's files. Older datasets have it under another key."""
        return as_object(self.stated.get("video_info")) | as_object(self.stated.get("info"))

    @cached_property
    def is_depth(self) -> bool:
        return bool(self.facts.get("is_depth_map") or self.facts.get("video.is_depth_map"))

    @property
    def column_names(self) -> list[str] | None:
        """They may be a list, a list in a list, {"motors": a list} or {name: its column}."""
        match self.stated.get("names"):
            case dict(names) if all(type(place) is int for place in names.values()):
                return sorted(names, key=names.__getitem__)
            case dict(groups) if all(isinstance(group, list) for group in groups.values()):
                return [as_text(name) for name in chain(*groups.values())]
            case [list(names)] | list(names):
                return [as_text(name) for name in names]
        return None


class Meta:
    """A dataset's `meta` folder.

    Args:
        where: How messages refer to the dataset.

    Attributes:
        damage: Why some part of the list of episodes cannot be read, once `records` has tried.
    """

    def __init__(self, root: Path, where: str) -> None:
        self.root, self.where = root.absolute(), where
        self.info = self._object(INFO_FILE)
        version = str(self.info.get("codebase_version"))
        if not re.match(r"v?[23]\.", version) or not isinstance(self.info.get("features"), dict):
            raise DataError(
                f"{where}: {INFO_FILE} gives the version {version}, or no features. Versions 2.0, "
                "2.1 and 3.0 are read: convert an older dataset with LeRobot's own scripts."
            )
        self.version, self.is_v3 = version, version.lstrip("v").startswith("3")
        self.damage: list[DataError] = []
        self.modality = self._object(layout.MODALITY_FILE)
        self.noted = self._object(layout.OUR_FILE)

    def _object(self, name: str) -> Json:
        if name != INFO_FILE and not (self.root / name).is_file():
            return {}
        values = read_json(self.root / name)
        if not isinstance(values, dict):
            raise DataError(f"{self.where}: {name} is not a JSON object. Download it again.")
        return values

    @property
    def files(self) -> list[Path]:
        """Those that are read. Statistics are not: they follow from the data."""
        found = (file for file in sorted((self.root / "meta").rglob("*")) if file.is_file())
        return [file for file in found if "stats" not in file.name]

    @property
    def fps(self) -> float:
        fps = self.info.get("fps")
        if not isinstance(fps, int | float) or not 0 < fps < math.inf:
            raise DataError(f"{self.where}: {INFO_FILE} gives {fps} as its fps. Correct it.")
        return float(fps)

    def features(self, columns: Collection[str] = ()) -> list[Feature]:
        """Return those that are declared, and any other of these columns of the tables."""
        stated = dict(self.info["features"])
        for key in columns:
            stated.setdefault(key, {})
        return features_in(stated, as_object(self.noted.get("features")))

    @cached_property
    def tasks(self) -> dict[int, str]:
        """Each task by its number. See `tasks_by_place` for another reading."""
        if self.is_v3:
            return self._texts("task")
        lines = self._lines("meta/tasks.jsonl", "task_index")
        return {number: as_text(line.get("task", "")) for number, line in lines.items()}

    @property
    def tasks_by_place(self) -> dict[int, str]:
        """In version 3, LeRobot's loader goes by a row's place, whatever its `task_index` says."""
        return dict(enumerate(self.tasks.values())) if self.is_v3 else self.tasks

    @cached_property
    def subtasks(self) -> dict[int, str]:
        return self._texts("subtask")

    def _texts(self, name: str) -> dict[int, str]:
        file = self.root / f"meta/{name}s.parquet"
        if not file.is_file():
            return {}
        with reading(f"{self.where}: meta/{file.name}"):
            table = open_table(file, self.where).read().to_pydict()
            texts = table[name] if name in table else table["__index_level_0__"]
        numbers = table.get(f"{name}_index", ())
        if len(set(numbers)) != len(texts) or None in numbers:
            numbers = range(len(texts))
        return dict(zip(numbers, map(as_text, texts), strict=True))

    @cached_property
    def records(self) -> dict[int, Json]:
        """What is listed of each episode, by its `episode_index`."""
        if not self.is_v3:
            return self._lines("meta/episodes.jsonl", "episode_index")
        records: dict[int, Json] = {}
        for file in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            try:
                with reading(f"{self.where}: {file.relative_to(self.root)}"):
                    table = open_table(file, self.where)
                    wanted = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
                    for record in table.read(wanted).to_pylist():
                        records[int(record["episode_index"])] = record
            except DataError as error:
                self.damage.append(error)
        return records

    def _lines(self, name: str, key: str) -> dict[int, Json]:
        """Return the objects of a JSON Lines file, by their number under `key`."""
        file, found = self.root / name, {}
        if not file.is_file():
            return {}
        for number, text in enumerate(read_text(file).split("\n"), 1):
            if not text.strip():
                continue
            where = f"{self.where}: {name}, record {number:,}"
            try:
                line = as_object(parse_json(text, where))
            except DataError as error:
                if key != "episode_index":
                    raise
                self.damage.append(error)  # The tables have all that the line did.
                continue
            if type(line.get(key)) is not int:
                raise DataError(f"{where} has no {key}. Correct it, or download it again.")
            found[line[key]] = line
        return found

    def data_file(self, episode: int) -> str:
        """Return the path, within the dataset, at which an episode's rows should be."""
        return self._filled("data_path", self._places(episode, "data"))

    def video_file(self, episode: int, key: str) -> str:
        places = self._places(episode, f"videos/{key}")
        return self._filled("video_path", {**places, "video_key": key})

    def video_after(self, places: Json, key: str) -> tuple[Json, str] | None:
        """In version 3: return the chunk and file index, and the path, of a camera's next video."""
        chunk, file = places["chunk_index"], places["file_index"]
        for numbers in ((chunk, file + 1), (chunk + 1, 0)):
            following = dict(zip(("chunk_index", "file_index"), numbers, strict=True))
            path = self._filled("video_path", {**following, "video_key": key})
            if (self.root / path).is_file():
                return following, path
        return None

    def _places(self, episode: int, prefix: str) -> dict[str, Any]:
        if self.is_v3:
            record = self.records.get(episode, {})
            return {name: record.get(f"{prefix}/{name}") for name in ("chunk_index", "file_index")}
        size = self.info.get("chunks_size")
        if type(size) is not int or size <= 0:
            size = layout.CHUNK_SIZE
        # Home-made datasets may call the chunk as version 3 does.
        chunk = episode // size
        return {"episode_chunk": chunk, "chunk_index": chunk, "episode_index": episode}

    def _template(self, name: str) -> str:
        if name == "video_path":
            usual = layout.V3_VIDEO if self.is_v3 else layout.V2_VIDEO
        else:
            usual = layout.V3_DATA if self.is_v3 else layout.V2_DATA
        return str(self.info.get(name) or usual)

    def _filled(self, name: str, values: Json) -> str:
        """`str.format` would let a template reach into objects, so only numbers are formatted."""
        try:
            path = _PLACEHOLDER.sub(
                lambda m: format(values[m[1]], m[2] or ""), self._template(name)
            )
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{self.where}: the {name} of {INFO_FILE} cannot be filled in from what meta "
                f"lists of the episode, {json.dumps(values, default=str)}. Download meta again."
            ) from error
        return self._inside(path, name)

    def _inside(self, path: str, name: str) -> str:
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            raise DataError(
                f"{self.where}: the {name} of {INFO_FILE} leads out of the dataset's folder, to "
                f"{path}. Correct it."
            )
        return path

    def stored_data_files(self) -> list[str]:
        """Return the tables that are there, in order."""
        pattern = self._inside(_PLACEHOLDER.sub("*", self._template("data_path")), "data_path")
        found = (file for file in self.root.glob(pattern) if not file.name.startswith("."))
        return sorted((f.relative_to(self.root).as_posix() for f in found), key=paths.natural_key)


def splits_in(info: Json) -> dict[str, range]:
    """Return the episode numbers of each split, unless there is only the usual `train`."""
    splits = {}
    for name, text in as_object(info.get("splits")).items():
        match = re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(text))
        if match:
            splits[paths.escape(as_text(name))] = range(int(match[1]), int(match[2]))
    return splits if len(splits) > 1 else {}


def features_in(entries: Json, noted: Json) -> list[Feature]:
    """Give each feature of info.json its path. `noted` is what an export of version 0.1 says."""
    stated = {key: as_object(entry) for key, entry in entries.items()}
    notes = {key: as_object(noted.get(key)) for key in stated}
    keys = [key for key in stated if key not in POSITIONS and not notes[key].get("is_derived")]

    chosen = {key: _noted_path(notes[key]) for key in keys}
    # An array cannot also be a group, so `action` is placed before `action.gripper`.
    for key in sorted(keys, key=lambda key: (not chosen[key], key not in _USUAL_KEYS, key)):
        taken = [path for other, path in chosen.items() if path and other != key]
        candidates = chain([chosen[key]], _paths_for(key, stated[key]))
        chosen[key] = next(path for path in candidates if path and _is_free(path, taken))
    return [Feature(key, chosen[key], stated[key], notes[key]) for key in keys]


def _noted_path(noted: Json) -> str:
    """Return the path that an export noted, or "" if there is none that a field can have."""
    path = as_text(noted.get("path", ""))
    with suppress(UsageError):
        if path != "absorbing":
            paths.require_field_name(path)
        return path
    return ""


def _paths_for(key: str, stated: Json) -> Iterator[str]:
    """Yield the paths that a key may have, the best first."""
    if key in _USUAL_KEYS:
        yield _USUAL_KEYS[key]
    first, *rest = (paths.escape(part) for part in as_text(key).split("."))
    if first == "observation":
        yield "/".join(["observations", *rest])
        yield f"observations/{'.'.join(rest) or first}"
    elif first in ("action", "actions") and rest:
        yield "/".join(["actions", *rest])
    elif stated.get("dtype") in ("image", "video"):
        yield "/".join(["observations", first, *rest])
    if first in ("next", "info") and rest:
        yield "/".join(["infos", *rest])
    else:
        yield "/".join(["infos", first, *rest])
    whole = paths.escape(as_text(key))
    while True:
        yield f"infos/{whole}"
        whole += "_"


def _is_free(path: str, taken: Collection[str]) -> bool:
    return not any(paths.is_under(path, other) or paths.is_under(other, path) for other in taken)
