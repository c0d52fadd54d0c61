"""Episodes in main_data.hdf5: a group each."""

import math
import re
from functools import cached_property

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError
from offlinekit.base.types import Array
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import Field
from offlinekit.formats.assemble import Episode, Episodes
from offlinekit.formats.format import ReadOptions
from offlinekit.formats.minari import episode
from offlinekit.formats.minari.layout import COMPUTED, EPISODE_GROUP, MEMBERS, PADDED
from offlinekit.formats.minari.meta import Description
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf
from offlinekit.storage.media.pictures import recognised

# A member of the recorder's own that has no row per step is an episode column up to this size.
_LARGEST_VALUE_BYTES = 64 << 10


class Hdf5Episodes(Episodes):
    batch_size = 50
    most_open = 8

    def __init__(self, file: Hdf5File, description: Description, options: ReadOptions) -> None:
        matches = map(EPISODE_GROUP.fullmatch, file.root.names())
        count = episode.episode_count([int(match[1]) for match in matches if match], description)
        super().__init__(file.name, [f"episode_{number}" for number in range(count)])
        self.file, self.options = file, options
        self.declared, self.absent = description.declared(as_text), description.absent

    def open(self, index: int) -> Episode:
        root, name, where = self.file.unchecked_root, self.names[index], self.place(index)
        if name in root:
            group = root[name]
            if isinstance(group, Group):
                return _Episode(self, group, where)
        raise DataError(f"{where} is missing. Copy or download the dataset again.")


class _Episode(Episode):
    def __init__(self, source: Hdf5Episodes, group: Group, where: str) -> None:
        self._source, self._group, self._where = source, group, where
        self._arrays: dict[str, Field] = {}
        self._found: list[str] = []
        self._visits = 0
        # Infos that hold a value of the whole episode, rather than one per step.
        self._constants: dict[str, Array] = {}

    @cached_property
    def _attributes(self) -> dict[str, Array]:
        found = self._group.attrs(lambda name: name not in COMPUTED)
        # Reset options are flattened into names such as `options/goal/x`.
        return {"/".join(map(_component, name.split("/"))): found[name] for name in sorted(found)}

    @cached_property
    def _others(self) -> dict[str, str]:
        """The members that Minari does not define, by our path."""
        if all(name in MEMBERS.values() for name in self._group.names()):
            return {}
        if "infos" not in self._group:
            return episode.other_members(self._group.names(), ())
        infos = self._group["infos"]
        if isinstance(infos, Leaf):  # Nothing can be put under an array.
            return {}
        return episode.other_members(self._group.names(), infos.names())

    @cached_property
    def _steps(self) -> int:
        episode.require_members(self._group.names(), self._where)
        shape = self.array("terminals").shape
        return shape[0] if shape else 0

    def length(self) -> int:
        return self._steps

    def paths(self) -> list[str]:
        for path, member in MEMBERS.items():
            if member in self._group and path not in self._source.absent:
                self._visit(path, self._group, member)
        for path, member in self._others.items():
            self._visit(path, self._group, member)
        padded = self._attributes[PADDED].ravel().tolist() if PADDED in self._attributes else []
        for path in [path for path in self._arrays if path in padded]:
            self._arrays[path] = views.first_rows(self._arrays[path], self._steps)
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
            return
        node = group[name]
        if isinstance(node, Group):
            for member in sorted(node.names(), key=paths.natural_key):
                self._visit(f"{path}/{member}", node, member)
        elif self._is_constant(path, node):
            if is_wanted:
                self._constants[path] = node.load()
        else:
            self._found.append(path)
            if is_wanted:
                episode.require_rows(path, node.shape, self._steps, self._where)
                self._arrays[path] = self._decoded(path, node)

    def _is_constant(self, path: str, leaf: Leaf) -> bool:
        if not leaf.shape:
            return path.startswith("infos/")
        if leaf.shape[0] in (0, self._steps, self._steps + 1):
            return False
        is_small = leaf.stored_bytes <= _LARGEST_VALUE_BYTES
        return is_small and any(paths.is_under(path, other) for other in self._others)

    def array(self, path: str) -> Field:
        if path not in self._arrays:
            root, *inner = path.split("/")
            stored = [MEMBERS[root], *inner]
            if inner and root == "infos" and f"infos/{inner[0]}" in self._others:
                stored = [self._others[f"infos/{inner[0]}"], *inner[1:]]
            self._arrays[path] = self._decoded(path, self._group.leaf("/".join(stored)))
        return self._arrays[path]

    def _decoded(self, path: str, leaf: Leaf) -> Field:
        """JPEG frames are rows of varying length, or a matrix if all came to the same size."""
        declared = self._source.declared.get(path)
        stated = declared.row_shape if declared else None
        if stated == leaf.row_shape:
            return leaf  # Its space says what the rows are, whatever they look like.
        frames = recognised(leaf, leaf.where, stated)
        if stated is not None and (frames is None or not frames.encoding):
            is_matrix = leaf.stored_dtype == np.uint8 and len(leaf.shape) == 2
            is_files = frames is not None or (is_matrix and leaf.shape[1] != math.prod(stated))
            if len(stated) > 1 and is_files:
                raise episode.not_frames(leaf.where)
        return leaf if frames is None else frames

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
