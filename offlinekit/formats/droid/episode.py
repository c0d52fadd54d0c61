"""One DROID episode as arrays under our names."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.core import views
from offlinekit.core.errors import DataError, listing
from offlinekit.core.fields import Field
from offlinekit.core.types import PathLike
from offlinekit.formats.common.episodes import Rows
from offlinekit.formats.common.options import ReadOptions
from offlinekit.formats.droid.columns import columns_of
from offlinekit.formats.droid.names import IMAGES, our_path, stored_paths
from offlinekit.formats.droid.survey import Fault, Recording, find
from offlinekit.formats.droid.video import Frames, Video, resized
from offlinekit.storage.cache import Recent
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf


class Gap(DataError):
    """An episode lacks something that it need not have."""


class DroidReader:
    batch_size = 4
    most_open = 8

    def __init__(
        self, pictures: Sequence[str], options: ReadOptions, allowed: Sequence[PathLike]
    ) -> None:
        self.pictures, self.options, self.allowed = pictures, options, allowed
        # Kept apart from the episodes, which the reading of small arrays passes through quickly.
        self.videos: Recent[Frames] = Recent(4 * len(pictures))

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
        self._leaves: dict[str, Leaf] = {}

    @cached_property
    def root(self) -> Group:
        return Hdf5File(self.recording.trajectory, self.reader.allowed, self.recording.where).root

    def length(self) -> int:
        """Where a video is one frame short, the last row is no step, but the final values."""
        pictures = map(self.recording.pictures.get, self.reader.pictures)
        frames = [picture.frames for picture in pictures if isinstance(picture, Video)]
        return min([self.recording.rows, *frames])

    def paths(self) -> list[str]:
        wanted = [name for name in self.reader.pictures if self.reader.options.wants(IMAGES + name)]
        if absent := [name for name in wanted if name not in self.recording.pictures]:
            raise Gap(f"{self.recording.where} has no pictures of {listing(absent)}.")
        self._leaves = self.root.leaves()
        ours = (our_path(stored, self.recording.roles) for stored in self._leaves)
        arrays = [path for path in ours if path and not path.startswith(IMAGES)]
        return arrays + [IMAGES + name for name in self.reader.pictures]

    def array(self, path: str) -> Rows:
        if path.startswith(IMAGES):
            return self._picture(path.removeprefix(IMAGES))
        candidates = stored_paths(path, self.recording.roles)
        leaf = self._leaf(next(filter(self._has, candidates), path))
        if leaf.shape[1:] == (1,) and leaf.path.count("/") == 1 and path.startswith("actions/"):
            # convert_droid.py gives scalar commands a column.
            return views.reshape_rows(field_of(leaf), ())
        return leaf

    def _has(self, stored: str) -> bool:
        if stored not in self._leaves and isinstance(node := find(self.root, stored), Leaf):
            self._leaves[stored] = node
        return stored in self._leaves

    def _leaf(self, stored: str) -> Leaf:
        leaf = self._leaves.get(stored) or self.root.leaf(stored)
        if leaf.shape[:1] != (self.recording.rows,):
            raise DataError(
                f"{self.recording.where} has {leaf.shape[0] if leaf.shape else 'no'} rows of "
                f"{stored} for {self.recording.rows:,} steps: the recording was cut off."
            )
        return leaf

    def _picture(self, name: str) -> Rows:
        picture, size = self.recording.pictures[name], self.reader.options.image_size
        if isinstance(picture, Fault):
            raise DataError(picture.message)
        if isinstance(picture, Video):
            return self.reader.videos.get(picture, lambda: Frames(picture, self.length(), size))
        images: Field = field_of(self._leaf(picture))
        if size is None or images.row_shape[:2] == (size[1], size[0]):
            return images
        if images.row_shape[2:] != (3,) or images.dtype != np.uint8:
            raise DataError(f"{self.recording.where}: {picture} is not RGB, so it is not resized.")
        return views.Mapped(partial(resized, size), images)

    def columns(self) -> Mapping[str, Any]:
        return columns_of(self.recording, self.root.attrs())
