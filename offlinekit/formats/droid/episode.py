"""DROID's episodes as arrays and columns under our names."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, listing
from offlinekit.base.types import Array, PathLike
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats.assemble import Episode, Episodes, IncompleteError
from offlinekit.formats.droid.names import IMAGES, our_path, stored_paths
from offlinekit.formats.droid.options import DroidOptions
from offlinekit.formats.droid.survey import Fault, Recording
from offlinekit.storage.cache import LruCache
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf
from offlinekit.storage.inputs import read_json
from offlinekit.storage.media.decoded import DecodedVideos
from offlinekit.storage.media.video import Frames, Video, resized

# Per thread: more rows than a writer takes of the small arrays at a time.
_REVISITED_ROWS = 6000
_LARGEST_AHEAD_BYTES = 1 << 20
# The collector, who is a real person; and copies of the controller's last row.
_LEFT_OUT = ("user", "user_id", "failure", "controller_on", "movement_enabled")
_FROM_METADATA = ("uuid", "lab", "timestamp", "building", "scene_id", "success", "current_task")


@dataclass
class _Visits:
    """How often an episode was opened lately, and the arrays that were read before being asked for.

    A writer goes through the same episodes once for each of some 70 arrays, and opening a file
    costs more than reading an array. So the second visit reads all the small ones.
    """

    count: int = 0
    ahead: dict[str, Array] = field(default_factory=dict)


class DroidEpisodes(Episodes):
    """The recordings that the survey found.

    Args:
        pictures: The cameras to read, such as `wrist`.
        allowed: The folders into which links may lead.
    """

    batch_size = 4

    def __init__(
        self,
        where: str,
        recordings: Sequence[Recording],
        pictures: Sequence[str],
        options: DroidOptions,
        allowed: Sequence[PathLike],
    ) -> None:
        super().__init__(where, [recording.name for recording in recordings])
        self.recordings, self.pictures = recordings, pictures
        self.options, self.allowed = options, allowed
        self.videos: LruCache[Frames] = LruCache(3 * len(pictures))
        self.visits: LruCache[_Visits] = LruCache(_REVISITED_ROWS * min(runner.current().jobs, 8))
        # The cameras that `keep` and `drop` leave.
        self.wanted = [name for name in pictures if options.wants(IMAGES + name)]
        checked = self._decoded_by_scan()
        if checked:
            self.batch_size = 1  # An episode then takes seconds, so even a few are shared out.
        self.decoded = DecodedVideos(checked, options.image_size)

    def _decoded_by_scan(self) -> list[Video]:
        """Return the videos that the scan will decode on this machine, to look for damage."""
        if self.options.on_error != "skip" or runner.current().cluster:
            return []
        videos = []
        for recording in self.recordings:
            videos += recording.videos(self.wanted)
        return videos

    def open(self, index: int) -> Episode:
        recording = self.recordings[index]
        if recording.fault:
            raise DataError(recording.fault.message)
        return _Episode(self, recording)

    def place(self, index: int) -> str:
        return self.recordings[index].where

    def files(self, index: int) -> Iterable[Path]:
        recording = self.recordings[index]
        return filter(None, (recording.trajectory, recording.metadata, *recording.video_files))

    def close(self) -> None:
        self.videos.clear()


class _Episode(Episode):
    def __init__(self, source: DroidEpisodes, recording: Recording) -> None:
        self.source, self.recording = source, recording
        # The arrays by our path, once `paths` has listed them. Only the scan calls that.
        self._listed: dict[str, Leaf] = {}

    @cached_property
    def root(self) -> Group:
        return Hdf5File(self.recording.trajectory, self.source.allowed, self.recording.where).root

    def length(self) -> int:
        """The rows, or one fewer if a video that is read is one frame short."""
        frames = [video.frames for video in self.recording.videos(self.source.pictures)]
        return min([self.recording.rows, *frames])

    def paths(self) -> list[str]:
        absent = [name for name in self.source.wanted if name not in self.recording.pictures]
        if absent:
            raise IncompleteError(f"{self.recording.where} has no pictures of {listing(absent)}.")
        self._listed = self._leaves()
        return [*self._listed, *(IMAGES + name for name in self.source.pictures)]

    def _leaves(self) -> dict[str, Leaf]:
        """Return the arrays that are not pictures, by our path."""

        def is_skipped(stored: str) -> bool:
            path = our_path(stored, self.recording.roles)
            return path is None or path.startswith(IMAGES)

        leaves = self.root.leaves(is_skipped).items()
        return {our_path(stored, self.recording.roles) or "": leaf for stored, leaf in leaves}

    def array(self, path: str) -> Field:
        if path.startswith(IMAGES):
            return self._picture(path.removeprefix(IMAGES))
        if path in self._listed:
            return self._rows(path, self._listed[path])
        visits = self.source.visits.get(self.recording.where, _Visits, self.recording.rows)
        visits.count += 1
        if visits.count == 2:
            visits.ahead = self._small_arrays()
        values = visits.ahead.pop(path, None)
        if values is not None:
            return ArrayField(values)
        return self._rows(path, self._find(path))

    def _small_arrays(self) -> dict[str, Array]:
        return {
            path: self._rows(path, leaf)[:]
            for path, leaf in self._leaves().items()
            if self.source.options.wants(path) and leaf.stored_bytes < _LARGEST_AHEAD_BYTES
        }

    def _find(self, path: str) -> Leaf:
        *likely, last = stored_paths(path, self.recording.roles)
        for stored in likely:
            with suppress(DataError):
                return self.root.leaf(stored)
        return self.root.leaf(last)

    def _rows(self, path: str, leaf: Leaf) -> Field:
        """Where the last row is no step, only the robot's state keeps it, as its final value."""
        self._require_all_rows(leaf)
        values: Field = leaf
        if not paths.is_under(path, "observations") and self.length() < len(leaf):
            values = views.first_rows(leaf, self.length())
        # convert_droid.py gives scalar commands a column.
        is_scalar = path == f"actions/{leaf.path.rpartition('/')[2]}" and leaf.shape[1:] == (1,)
        return views.reshape_rows(values, ()) if is_scalar else values

    def _require_all_rows(self, leaf: Leaf) -> None:
        if leaf.shape[:1] != (self.recording.rows,):
            raise DataError(
                f"{self.recording.where} has {leaf.shape[0] if leaf.shape else 'no'} rows of "
                f"{leaf.path} for {self.recording.rows:,} steps: the recording was cut off."
            )

    def _picture(self, name: str) -> Field:
        picture, size = self.recording.pictures[name], self.source.options.image_size
        if isinstance(picture, Fault):
            raise DataError(picture.message)
        if isinstance(picture, Video):
            frames = partial(self.source.decoded.frames, picture, self.length())
            return self.source.videos.get(picture, frames)
        leaf = self.root.leaf(picture)
        self._require_all_rows(leaf)
        images: Field = field_of(leaf)
        if size is None or images.row_shape[:2] == (size[1], size[0]):
            return images
        if images.row_shape[2:] != (3,) or images.dtype != np.uint8:
            raise DataError(
                "{where} is not RGB, so it cannot be resized. Leave it out with {cameras}.",
                where=leaf.where,
                cameras=Setting("cameras"),
            )
        return views.Mapped(partial(resized, size), images)

    def columns(self) -> Mapping[str, Any]:
        return _columns_of(self.recording, self.root.attrs())


def _columns_of(recording: Recording, attrs: Mapping[str, Array]) -> dict[str, Any]:
    """Return the columns from the trajectory's attributes and from the metadata file."""
    values = _metadata(recording.metadata) if recording.metadata else {}
    for name, value in attrs.items():
        if name not in _LEFT_OUT:
            values[name] = _scalar_or_json(value)
    for serial, role in recording.roles.items():
        values[f"{role}_serial"] = serial

    columns: dict[str, Any] = {}
    success = values.pop("success", None)
    if success not in (True, False):
        success = _success_by_folder(recording.trajectory)
    if success is not None:
        columns["success"] = bool(success)
    if "current_task" in values:
        columns["task"] = str(values.pop("current_task"))
    if "version_number" in values:
        values["version_number"] = str(values["version_number"])
    return columns | {f"attrs/{paths.escape(name)}": value for name, value in values.items()}


def _scalar_or_json(value: Array) -> Any:
    # Lists, such as those of tasks, differ in length and even in type from episode to episode.
    return json.dumps(value.tolist(), ensure_ascii=False) if value.ndim else value.item()


def _metadata(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict):
        raise DataError(f"{path}: this is not a JSON object. Correct it, or remove it.")
    values: dict[str, Any] = {"uuid": path.stem[len("metadata_") :]}
    for name in _FROM_METADATA:
        if isinstance(stored.get(name), str | int | float):
            values[name] = stored[name]
    return values


def _success_by_folder(trajectory: Path) -> bool | None:
    """An aborted recording has no attribute, but lies under success/ or failure/<date>/<time>/."""
    for folder in trajectory.absolute().parents[1:3]:
        if folder.name.lower() in ("success", "failure"):
            return folder.name.lower() == "success"
    return None
