"""Walks an HDF5 input with h5py's low-level calls, which cost a fraction of the high-level ones.

Every reader comes through here, so this is where the limits and the rule on links are kept.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5l, h5o, h5s, h5t

from offlinekit.core import limits
from offlinekit.core.dtypes import as_text, held, held_dtype
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.types import TEXT, Array, PathLike, Shape
from offlinekit.storage.files import InputFile, reading
from offlinekit.storage.hdf5.heaps import require_sound_heaps
from offlinekit.storage.hdf5.links import require_permitted, require_sources_permitted
from offlinekit.storage.hdf5.opening import open_root

_MOST_LINKS = 16


class Hdf5File(InputFile):
    """An HDF5 file to read. Links may lead to files in its own folder, or under `allowed`."""

    def __init__(
        self, path: PathLike, allowed: Iterable[PathLike] = (), name: str | None = None
    ) -> None:
        super().__init__(path, name)
        folders = (self.path.parent, self.path.resolve().parent, *allowed)
        self.allowed = tuple(dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders))

    @property
    def root(self) -> "Group":
        return Group(self, self.handle(open_root), "")


class Node:
    """A group or an array in an open file."""

    def __init__(self, file: Hdf5File, id: Any, path: str) -> None:
        self.file, self.id, self.path = file, id, path

    @property
    def where(self) -> str:
        return f"{self.file.name}: {self.path}" if self.path else self.file.name

    def attrs(self, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Array]:
        """Return the attributes that are numbers or text. Unwanted ones are not read."""
        with reading(self.where):
            names: list[bytes] = []
            h5a.iterate(self.id, names.append)
            values = {as_text(name): self._attr(name) for name in names if wanted(as_text(name))}
        return {name: value for name, value in values.items() if value is not None}

    def _prepare_for(self, dtype: np.dtype[Any]) -> None:
        if dtype.hasobject:
            self.file.handle(require_sound_heaps)

    def _attr(self, name: bytes) -> Array | None:
        attribute = h5a.open(self.id, name)
        shape, dtype = attribute.shape, attribute.dtype
        if shape is None:
            return None
        if _is_plain(dtype):
            self._prepare_for(dtype)
            values = np.zeros(shape, dtype)
            if values.size:
                attribute.read(values, _memory_type(dtype))
            return held(values)
        log.warning(f"{self.where}: left out the attribute {as_text(name)}, of type {dtype}.")
        return None


class Leaf(Node):
    """An array in an open file. `leaf[a:b]` reads rows, as native numbers or `str` objects."""

    def __init__(self, file: Hdf5File, id: Any, path: str) -> None:
        super().__init__(file, id, path)
        self.shape: Shape = (0,) if (shape := id.shape) is None else shape
        self.stored_dtype: np.dtype[Any] = id.dtype
        self.plist = id.get_create_plist()
        if self.plist.get_external_count() or self.plist.get_layout() == h5d.VIRTUAL:
            require_sources_permitted(id, self.plist, file.allowed, self.where)
        else:
            self._require_plausible_size()
        if self.plist.get_nfilters():
            self._require_filters()

    def _require_plausible_size(self) -> None:
        declared = math.prod(self.shape) * self.stored_dtype.itemsize
        if declared > limits.UNQUESTIONED_BYTES:
            size = os.path.getsize(h5f.get_name(self.id))
            if declared > limits.MAX_INFLATION * size:
                raise DataError(
                    f"{self.where} declares {declared:,} bytes in a file of {size:,}. "
                    "The file is damaged or was never filled: make or download it again."
                )

    def _require_filters(self) -> None:
        for code in self.filters:
            if not h5py.h5z.filter_avail(code):
                import hdf5plugin  # noqa: F401  Importing it registers zstd, LZ4, Blosc and more.

            if not h5py.h5z.filter_avail(code):
                raise DataError(
                    f"{self.where} is compressed with HDF5 filter {code}, which is not installed. "
                    "Point HDF5_PLUGIN_PATH at it, or repack the file with h5repack."
                )

    @cached_property
    def filters(self) -> tuple[int, ...]:
        return tuple(self.plist.get_filter(i)[0] for i in range(self.plist.get_nfilters()))

    @property
    def is_plain(self) -> bool:
        """Whether it holds numbers, booleans or text, the types that a field can have."""
        return _is_plain(self.stored_dtype)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        dtype = held_dtype(self.stored_dtype)
        if dtype is None or not self.is_plain:
            raise DataError(
                f"{self.where} has type {self.stored_dtype}, which is neither a real number, "
                "a boolean nor text. Leave it out with --drop."
            )
        return dtype

    def __getitem__(self, rows: slice) -> Array:
        dtype = self.dtype
        values = self.stored(rows)
        return values if values.dtype == dtype and dtype != TEXT else held(values)

    def stored(self, rows: slice = slice(None)) -> Array:
        """Read rows in the file's own type, which may be a variable-length one."""
        start, stop, _ = rows.indices(self.shape[0]) if self.shape else (0, 0, 1)
        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        self._prepare_for(self.stored_dtype)
        with reading(self.where):
            values = np.empty(shape, self.stored_dtype)
            memory = space = h5s.ALL
            if shape != self.shape and values.size:
                memory, space = h5s.create_simple(shape), self.id.get_space()
                space.select_hyperslab((start,) + (0,) * (len(shape) - 1), shape)
            if values.size:
                self.id.read(memory, space, values, _memory_type(self.stored_dtype))
        return values

    def load(self) -> Array:
        """Read it whole, as metadata is read. Fixed-length bytes stay as they are."""
        if math.prod(self.shape) * self.stored_dtype.itemsize > limits.MAX_LOADED_BYTES:
            raise DataError(
                f"{self.where} is over 1 GiB, and is not a per-step field, so it would have to be "
                "held in memory. Remove it from the file."
            )
        return self.stored() if self.stored_dtype.kind == "S" else self[:]


class Group(Node):
    @cached_property
    def _links(self) -> dict[str, tuple[bytes, int]]:
        links: dict[str, tuple[bytes, int]] = {}

        def note(name: bytes, info: Any) -> None:
            links[as_text(name)] = name, info.type

        with reading(self.where):
            self.id.links.iterate(note, info=True)
        return links

    def names(self) -> list[str]:
        """Return the members' names, sorted as text."""
        return list(self._links)

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def __getitem__(self, path: str) -> "Group | Leaf":
        return self._find(path, _MOST_LINKS)

    def _find(self, path: str, links_left: int) -> "Group | Leaf":
        node: Group | Leaf = self
        for name in path.split("/"):
            if name in ("", "."):
                continue
            if not isinstance(node, Group) or name not in node:
                raise DataError(
                    f"{self.where}: {path} is missing. The file is incomplete: "
                    "make or download it again."
                )
            node = node._member(name, links_left)
        return node

    def _member(self, name: str, links_left: int) -> "Group | Leaf":
        stored_name, link_type = self._links[name]
        path = f"{self.path}/{name}" if self.path else name
        with reading(f"{self.file.name}: {path}"):
            if link_type == h5l.TYPE_HARD:
                member = h5o.open(self.id, stored_name)
            else:
                member = self._follow(stored_name, link_type, path, links_left).id
            kind = Leaf if isinstance(member, h5d.DatasetID) else Group
            return kind(self.file, member, path)

    def _follow(self, name: bytes, link_type: int, path: str, links_left: int) -> Node:
        """Follow a link one hop at a time; HDF5 itself would follow it to any file at all."""
        where = f"{self.file.name}: {path}"
        if links_left == 0:
            raise DataError(f"{where} is a link that leads in a circle. Remove it from the file.")
        value = self.id.links.get_val(name)
        if link_type == h5l.TYPE_SOFT:
            start = h5o.open(self.id, b"/") if value.startswith(b"/") else self.id
        else:
            target, value = value
            start = open_root(require_permitted(self.id, target, self.file.allowed, where))
        return Group(self.file, start, path)._find(as_text(value), links_left - 1)

    def group(self, path: str) -> "Group":
        if isinstance(node := self[path], Group):
            return node
        raise DataError(f"{node.where} is an array where a group belongs. Check the file's format.")

    def leaf(self, path: str) -> Leaf:
        if isinstance(node := self[path], Leaf):
            return node
        raise DataError(f"{node.where} is a group where an array belongs. Check the file's format.")

    def leaves(self, skip: Callable[[str], bool] = lambda path: False) -> dict[str, Leaf]:
        """Return every array below this group, by path from it, without opening what is skipped."""
        found = {}
        for count, (path, node) in enumerate(self._walk("", skip)):
            if count >= limits.MAX_FIELDS:
                raise DataError(
                    f"{self.where} has over {limits.MAX_FIELDS:,} arrays and groups, the most "
                    "that are read. Check the file's format, or name it with --from."
                )
            if isinstance(node, Leaf):
                found[path] = node
        return found

    def _walk(self, prefix: str, skip: Callable[[str], bool]) -> Iterator[tuple[str, Node]]:
        if prefix.count("/") > limits.MAX_NESTING:
            raise DataError(
                f"{self.file.name}: {prefix[:60]}... is nested over {limits.MAX_NESTING} deep, "
                "the most that is read. Check it for a link that leads in a circle."
            )
        for name in self._links:
            if not skip(prefix + name):
                node = self._member(name, _MOST_LINKS)
                yield prefix + name, node
                if isinstance(node, Group) and not isinstance(node.id, h5t.TypeID):
                    yield from node._walk(f"{prefix}{name}/", skip)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "O":
        return h5py.check_string_dtype(dtype) is not None
    return held_dtype(dtype) is not None


_memory_types: dict[np.dtype[Any], Any] = {}


def _memory_type(dtype: np.dtype[Any]) -> Any:
    # Making the type costs more than reading a short array.
    if dtype.metadata:
        return h5t.py_create(dtype)
    if dtype not in _memory_types:
        _memory_types[dtype] = h5t.py_create(dtype)
    return _memory_types[dtype]
