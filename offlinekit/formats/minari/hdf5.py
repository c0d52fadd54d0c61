"""Episodes in main_data.hdf5: a group each."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from offlinekit.core import limits, paths
from offlinekit.core.errors import DataError
from offlinekit.core.types import Array
from offlinekit.formats.episodic.protocol import Rows
from offlinekit.formats.minari import episode
from offlinekit.formats.minari.layout import COMPUTED, EPISODE_GROUP, MEMBERS
from offlinekit.formats.minari.spaces import Declared
from offlinekit.formats.options import ReadOptions
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf
from offlinekit.storage.media.jpeg import JpegFrames, is_jpeg


@dataclass(frozen=True, eq=False)
class Hdf5Episodes:
    """Opens episodes by number."""

    file: Hdf5File
    declared: Mapping[str, Declared]
    absent: tuple[str, ...]
    options: ReadOptions
    # Minari 0.5.3 encoded any array that looked like frames, whatever its space.
    infos_may_be_jpeg: bool

    batch_size = 100
    most_open = 8

    @property
    def root(self) -> Group:
        return self.file.root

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
        root, name, where = self.root, self.label(key), self.where(key)
        if name not in root or isinstance(group := root[name], Leaf):
            raise DataError(f"{where} is missing. Copy or download the dataset again.")
        return _Episode(self, group, where)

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
        self.episodes.file.close()


class _Episode:
    def __init__(self, source: Hdf5Episodes, group: Group, where: str) -> None:
        self._source, self._group, self._where = source, group, where
        self._arrays: dict[str, Rows] = {}
        self._found: list[str] = []
        self._visits = 0
        # Infos that hold one value for the whole episode.
        self._constants: dict[str, Array] = {}

    @cached_property
    def _attributes(self) -> dict[str, Array]:
        found = self._group.attrs(lambda name: name not in COMPUTED)
        # Reset options are flattened into names such as `options/goal/x`.
        return {"/".join(map(_component, name.split("/"))): found[name] for name in sorted(found)}

    @cached_property
    def _steps(self) -> int:
        episode.require_members(self._group.names(), self._where)
        return (*self.array("terminals").shape, 0)[0]

    def length(self) -> int:
        return self._steps

    def paths(self) -> list[str]:
        for path, member in MEMBERS.items():
            if member in self._group and path not in self._source.absent:
                self._visit(path, self._group, member)
        for path in self._arrays.keys() & episode.padded_paths(self._attributes):
            self._arrays[path] = episode.Unpadded(self._arrays[path])
        return self._found

    def _visit(self, path: str, group: Group, name: str) -> None:
        """Find and check the arrays at or under `path`, opening no more than the scan will read."""
        self._visits += 1
        if self._visits > limits.MAX_FIELDS or path.count("/") > limits.MAX_NESTING:
            raise DataError(
                f"{self._where} has over {limits.MAX_FIELDS:,} arrays, or is nested over "
                f"{limits.MAX_NESTING} deep. Check it for a link that leads in a circle."
            )
        is_wanted = self._source.options.wants(path)
        if path in self._arrays or not (is_wanted or _is_named_inside(path, self._source.options)):
            self._found.append(path)
        elif not isinstance(node := group[name], Leaf):
            for member in sorted(node.names(), key=paths.natural_key):
                self._visit(f"{path}/{member}", node, member)
        elif isinstance(node, Leaf) and not node.shape and path.startswith("infos/"):
            self._constants |= {path: node.load()} if is_wanted else {}
        else:
            self._found.append(path)
            if is_wanted:
                episode.require_rows(path, node.shape, self._steps, self._where)
                self._arrays[path] = self._decoded(path, node)

    def array(self, path: str) -> Rows:
        if path not in self._arrays:
            root, *below = path.split("/")
            node: Group | Leaf = self._group[MEMBERS[root]]
            while below and not isinstance(node, Leaf):
                node = node[below.pop(0)]
            if below or not isinstance(node, Leaf):
                raise DataError(f"{self._where}: {path} is not an array. Check the file's format.")
            self._arrays[path] = self._decoded(path, node)
        return self._arrays[path]

    def _decoded(self, path: str, leaf: Leaf) -> Rows:
        """Frames are rows of varying length, or a matrix if they all came to the same size."""
        dtype, rank = leaf.stored_dtype, len(leaf.shape)
        is_matrix = rank == 2 and dtype.char == "B"
        is_ragged = rank == 1 and dtype.hasobject and h5py.check_vlen_dtype(dtype) == np.uint8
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


def _is_named_inside(path: str, options: ReadOptions) -> bool:
    """Whether a pattern of `--keep` or `--drop` may match some, but not all, of a group."""
    for pattern in (*options.keep, *options.drop):
        start, *glob = re.split(r"[*?[]", pattern.strip("/"), maxsplit=1)
        reaches = start.startswith(f"{path}/") or (glob and f"{path}/".startswith(start))
        if reaches and not paths.matches(path, pattern):
            return True
    return False
