"""Episodes in main_data.hdf5: a group each."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from offlinekit.core import limits, paths
from offlinekit.core.errors import DataError
from offlinekit.core.types import Array
from offlinekit.formats.common.episodes import Rows
from offlinekit.formats.common.options import ReadOptions
from offlinekit.formats.minari import episode
from offlinekit.formats.minari.jpeg import JpegFrames, is_jpeg
from offlinekit.formats.minari.layout import COMPUTED, EPISODE_GROUP, MEMBERS
from offlinekit.formats.minari.spaces import Declared
from offlinekit.storage.cache import Recent
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf


@dataclass(frozen=True, eq=False)
class Hdf5Episodes:
    """Opens episodes by number."""

    file: Hdf5File
    declared: Mapping[str, Declared]
    absent: tuple[str, ...]
    options: ReadOptions
    # Minari 0.5.3 encoded any array that looked like frames, whatever its space.
    infos_may_be_jpeg: bool
    # Listing the root costs as much as reading hundreds of episodes, so it is done once.
    _root: Recent[Group] = field(default_factory=lambda: Recent(1))

    batch_size = 100
    most_open = 8

    @property
    def root(self) -> Group:
        return self._root.get(None, lambda: self.file.root)

    def numbers(self) -> list[int]:
        return [int(m[1]) for m in map(EPISODE_GROUP.fullmatch, self.root.names()) if m]

    def linked_files(self) -> list[Path]:
        """Return the other files that hold episodes, as before 0.5 in combined datasets."""
        found = set()
        for name in filter(EPISODE_GROUP.fullmatch, self.root.names()):
            with suppress(DataError):  # The scan reports it.
                if self.root.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_EXTERNAL:
                    found.add(Path(os.fsdecode(h5py.h5f.get_name(self.root[name].id))))
        return sorted(found)

    def open(self, key: int) -> "_Episode":
        if self.label(key) not in self.root:
            raise DataError(f"{self.where(key)} is missing. Copy or download the dataset again.")
        return _Episode(self, self.root.group(self.label(key)), self.where(key))

    def where(self, key: int) -> str:
        return f"{self.file.name}: {self.label(key)}"

    def label(self, key: int) -> str:
        return f"episode_{key}"

    def files(self, key: int) -> Iterable[Path]:
        return ()


@dataclass(frozen=True, eq=False)
class OpenFile:
    """The input behind `Hdf5Episodes`."""

    episodes: Hdf5Episodes

    @property
    def files(self) -> Iterable[Path]:
        return self.episodes.file.files

    @property
    def stamp(self) -> str:
        return self.episodes.file.stamp

    def close(self) -> None:
        self.episodes._root.clear()
        self.episodes.file.close()


class _Episode:
    def __init__(self, source: Hdf5Episodes, group: Group, where: str) -> None:
        self._source, self._group, self._where = source, group, where
        self._arrays: dict[str, Rows] = {}
        # Infos that hold one value for the whole episode.
        self._constants: dict[str, Array] = {}

    @cached_property
    def _attributes(self) -> dict[str, Array]:
        found = self._group.attrs(lambda name: name not in COMPUTED)
        # Reset options are flattened into names such as `options/goal/x`.
        return {"/".join(map(_component, name.split("/"))): found[name] for name in found}

    def length(self) -> int:
        episode.require_members(self._group.names(), self._where)
        return (*self.array("terminals").shape, 0)[0]

    def paths(self) -> list[str]:
        found: list[str] = []
        steps, padded = self.length(), episode.padded_paths(self._attributes)
        for path, leaf in self._members():
            if len(found) + len(self._constants) >= limits.MAX_FIELDS:
                raise DataError(f"{self._where} has over {limits.MAX_FIELDS:,} arrays, the limit.")
            if isinstance(leaf, Leaf) and self._source.options.wants(path):
                if not leaf.shape and paths.root_of(path) == "infos":
                    self._constants[path] = leaf.load()
                    continue
                episode.require_rows(path, leaf.shape, steps, self._where)
                rows = self._decoded(path, leaf)
                self._arrays[path] = episode.Unpadded(rows) if path in padded else rows
            found.append(path)
        return found

    def _members(self) -> Iterator[tuple[str, Leaf | None]]:
        """Yield each array, with None for one that need not be opened now."""
        for path, member in MEMBERS.items():
            if member not in self._group or path in self._source.absent:
                continue
            if path in (*paths.FLAGS, "rewards") or _is_ignored(path, self._source.options):
                yield path, None
            elif isinstance(node := self._group[member], Leaf):
                yield path, node
            else:
                yield from self._below(path, node)

    def _below(self, prefix: str, group: Group) -> list[tuple[str, Leaf | None]]:
        found: dict[str, Leaf | None] = {}

        def skip(name: str) -> bool:
            if ignored := _is_ignored(f"{prefix}/{name}", self._source.options):
                found[name] = None
            return ignored

        found |= group.leaves(skip)
        return [(f"{prefix}/{name}", found[name]) for name in sorted(found, key=paths.natural_key)]

    def array(self, path: str) -> Rows:
        if path not in self._arrays:
            root, slash, rest = path.partition("/")
            self._arrays[path] = self._decoded(path, self._group.leaf(MEMBERS[root] + slash + rest))
        return self._arrays[path]

    def _decoded(self, path: str, leaf: Leaf) -> Rows:
        """Frames are rows of varying length, or a matrix if they all came to the same size."""
        is_matrix = len(leaf.shape) == 2 and leaf.stored_dtype == np.uint8
        is_ragged = len(leaf.shape) == 1 and h5py.check_vlen_dtype(leaf.stored_dtype) == np.uint8
        if not (is_matrix or is_ragged) or not leaf.shape[0]:
            return leaf
        declared = self._source.declared.get(path)
        stated = declared.row_shape if declared else None
        if stated is None:
            may_be = is_ragged or self._source.infos_may_be_jpeg or paths.root_of(path) != "infos"
            is_frames = may_be and is_jpeg(leaf.stored(slice(1))[0])
        elif leaf.shape[1:] == (math.prod(stated),):
            # A file can chance to be as long as the frame that it holds.
            is_frames = len(stated) > 1 and is_jpeg(leaf.stored(slice(1))[0])
        else:
            is_frames = len(stated) > 1 or is_jpeg(leaf.stored(slice(1))[0])
        return JpegFrames(leaf.stored, leaf.shape[0], stated, leaf.where) if is_frames else leaf

    def columns(self) -> dict[str, Array]:
        return episode.columns_of(self._attributes | self._constants)


def _component(name: str) -> str:
    return paths.escape(name) if name in ("", ".", "..") else name


def _is_ignored(path: str, options: ReadOptions) -> bool:
    """Whether `--keep` and `--drop` leave out all at or under `path`, and name nothing inside."""
    if options.wants(path):
        return False
    for pattern in (*options.keep, *options.drop):
        start, *glob = re.split(r"[*?[]", pattern.strip("/"), maxsplit=1)
        reaches = start.startswith(f"{path}/") or (glob and f"{path}/".startswith(start))
        if reaches and not paths.matches(path, pattern):
            return False
    return True
