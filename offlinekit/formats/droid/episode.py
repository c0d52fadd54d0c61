"""One DROID episode as arrays under our names."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.errors import DataError, listing
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, PathLike, Shape
from offlinekit.formats.droid.columns import columns_of
from offlinekit.formats.droid.names import IMAGES, our_path, stored_paths
from offlinekit.formats.droid.options import DroidOptions
from offlinekit.formats.droid.survey import Fault, Recording
from offlinekit.formats.episodic.protocol import Gap, Rows
from offlinekit.storage import runner
from offlinekit.storage.cache import Recent
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf
from offlinekit.storage.media.video import Frames, Video, resized

# Per thread: more rows than a writer takes of the small arrays at a time.
_REVISITED_ROWS = 6000
_LARGEST_AHEAD_BYTES = 1 << 20


@dataclass
class _Visits:
    """A writer goes through the same episodes once for each of some 70 arrays.

    Opening a file costs more than reading an array of it, so a second visit soon after the first
    reads all the rest, to be handed out once each.
    """

    count: int = 0
    ahead: dict[str, Array] = field(default_factory=dict)


class DroidReader:
    batch_size = 4
    most_open = 4

    def __init__(
        self, pictures: Sequence[str], options: DroidOptions, allowed: Sequence[PathLike]
    ) -> None:
        self.pictures, self.options, self.allowed = pictures, options, allowed
        self.videos: Recent[Frames] = Recent(3 * len(pictures))
        self.visits: Recent[_Visits] = Recent(_REVISITED_ROWS * min(runner.current().jobs, 8))

    def open(self, key: Recording) -> "DroidEpisode":
        if key.fault:
            raise DataError(key.fault.message)
        return DroidEpisode(self, key)

    def where(self, key: Recording) -> str:
        return key.where

    def label(self, key: Recording) -> str:
        return key.label

    def files(self, key: Recording) -> Iterable[Path]:
        return filter(None, (key.trajectory, key.metadata, *key.video_files))


class DroidEpisode:
    def __init__(self, reader: DroidReader, recording: Recording) -> None:
        self.reader, self.recording = reader, recording
        self._scanned: dict[str, Leaf] = {}

    @cached_property
    def root(self) -> Group:
        return Hdf5File(self.recording.trajectory, self.reader.allowed, self.recording.where).root

    def length(self) -> int:
        """Where a video is one frame short, the last row is no step."""
        pictures = map(self.recording.pictures.get, self.reader.pictures)
        frames = [picture.frames for picture in pictures if isinstance(picture, Video)]
        return min([self.recording.rows, *frames])

    def paths(self) -> list[str]:
        wanted = [name for name in self.reader.pictures if self.reader.options.wants(IMAGES + name)]
        if absent := [name for name in wanted if name not in self.recording.pictures]:
            raise Gap(f"{self.recording.where} has no pictures of {listing(absent)}.")
        self._scanned = self._leaves()
        return [*self._scanned, *(IMAGES + name for name in self.reader.pictures)]

    def _leaves(self) -> dict[str, Leaf]:
        """Return the arrays that are not pictures, by our path."""

        def is_skipped(stored: str) -> bool:
            return (our_path(stored, self.recording.roles) or IMAGES).startswith(IMAGES)

        leaves = self.root.leaves(is_skipped).items()
        return {our_path(stored, self.recording.roles) or "": leaf for stored, leaf in leaves}

    def array(self, path: str) -> Rows:
        if path.startswith(IMAGES):
            return self._picture(path.removeprefix(IMAGES))
        if path in self._scanned:
            return self._rows(path, self._scanned[path])
        visits = self.reader.visits.get(self.recording.where, _Visits, self.recording.rows)
        visits.count += 1
        if visits.count == 2:
            visits.ahead = self._small_arrays()
        if (values := visits.ahead.pop(path, None)) is not None:
            return values
        return self._rows(path, self._find(path))

    def _small_arrays(self) -> dict[str, Array]:
        return {
            path: self._rows(path, leaf)[:]
            for path, leaf in self._leaves().items()
            if self.reader.options.wants(path) and leaf.id.get_storage_size() < _LARGEST_AHEAD_BYTES
        }

    def _find(self, path: str) -> Leaf:
        *likely, last = stored_paths(path, self.recording.roles)
        for stored in likely:
            with suppress(DataError):
                return self.root.leaf(stored)
        return self.root.leaf(last)

    def _rows(self, path: str, leaf: Leaf) -> Rows:
        """The row after the last step, if there is one, is kept of the robot's state alone."""
        self._require_all_rows(leaf)
        rows = self.recording.rows if paths.is_under(path, "observations") else self.length()
        # convert_droid.py gives scalar commands a column.
        is_scalar = path == f"actions/{leaf.path.rpartition('/')[2]}" and leaf.shape[1:] == (1,)
        return _Head(leaf, (rows,) if is_scalar else (rows, *leaf.shape[1:]))

    def _require_all_rows(self, leaf: Leaf) -> None:
        if leaf.shape[:1] != (self.recording.rows,):
            raise DataError(
                f"{self.recording.where} has {leaf.shape[0] if leaf.shape else 'no'} rows of "
                f"{leaf.path} for {self.recording.rows:,} steps: the recording was cut off."
            )

    def _picture(self, name: str) -> Rows:
        picture, size = self.recording.pictures[name], self.reader.options.image_size
        if isinstance(picture, Fault):
            raise DataError(picture.message)
        if isinstance(picture, Video):
            return self.reader.videos.get(picture, lambda: Frames(picture, self.length(), size))
        self._require_all_rows(leaf := self.root.leaf(picture))
        images: Field = field_of(leaf)
        if size is None or images.row_shape[:2] == (size[1], size[0]):
            return images
        if images.row_shape[2:] != (3,) or images.dtype != np.uint8:
            raise DataError(f"{leaf.where} is not RGB, so it cannot be resized. Use --cameras.")
        return views.Mapped(partial(resized, size), images)

    def columns(self) -> Mapping[str, Any]:
        return columns_of(self.recording, self.root.attrs())


@dataclass(frozen=True, eq=False)
class _Head:
    """The first rows of an array, in another shape."""

    leaf: Leaf
    shape: Shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.leaf.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        values = self.leaf[slice(*rows.indices(self.shape[0]))]
        return values.reshape(len(values), *self.shape[1:])
