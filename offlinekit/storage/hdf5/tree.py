"""The groups and arrays of an HDF5 input.

Every reader comes through here, so this is where the limits and the rule on links are kept. A node
is read from the file's bytes where it is plain enough (see `raw`), and else through h5py's
low-level calls, which cost a fraction of the high-level ones. Both give the same result. To stay
on the quick path, do not touch a node's `id` or `plist`, and ask only for the attributes you need.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np
from h5py import h5a, h5d, h5l, h5o, h5s, h5t

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, warn
from offlinekit.base.types import TEXT, Array, PathLike
from offlinekit.fields.dtypes import as_text, held, held_dtype
from offlinekit.fields.field import Field
from offlinekit.storage.hdf5 import raw
from offlinekit.storage.hdf5.guards import linked_file, open_root, require_sound_heaps, source_files
from offlinekit.storage.hdf5.raw import UNUSUAL, DirectArray, Links, Messages, RawFile
from offlinekit.storage.inputs import InputFile, reading

Key = TypeVar("Key")

# Links followed in a row.
_MOST_LINKS = 16
# The listing of a group with this many members is kept while its file is open.
_MANY_MEMBERS = 64
# Smaller arrays, such as the values of single episodes, do not count towards `MAX_LOADED_BYTES`.
_COUNTED_LOAD_BYTES = 64 << 10


class Hdf5File(InputFile):
    """An HDF5 file to read. Links may lead to files in its own folder, or under `allowed`."""

    descriptor_type = RawFile

    def __init__(
        self, path: PathLike, allowed: Iterable[PathLike] = (), name: str | None = None
    ) -> None:
        super().__init__(path, name)
        self._also_allowed = [Path(folder).absolute() for folder in allowed]
        # The bytes that its arrays declare, and those of them that are loaded whole.
        self.declared, self.loaded = limits.Tally(), limits.Tally()

    @property
    def allowed(self) -> list[Path]:
        folders = [self.path.parent, self.path.resolve().parent, *self._also_allowed]
        return list(dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders))

    @property
    def root(self) -> "Group":
        # The library opens it in any case, and refuses one that is cut short or being written.
        self.handle(open_root)
        return self.unchecked_root

    @property
    def unchecked_root(self) -> "Group":
        """The same in less time, for a file that is known to be whole."""
        root = Group(self, "")
        raw_file = self.handle(RawFile)
        if raw_file.root_header is not None:
            root._raw, root._header = raw_file, raw_file.root_header
        return root


class Node:
    """A group or an array in an open file."""

    # The bytes of the input, unless this node lies in another file or they are unusual.
    _raw: RawFile | None = None
    # Set on a node that was read from the bytes: its header, and the link by which it is opened.
    _header: Messages | None = None
    _link: tuple["Group", bytes]

    def __init__(self, file: Hdf5File, path: str, id: Any = None) -> None:
        self.file, self.path, self._id = file, path, id

    @property
    def id(self) -> Any:
        """The library's handle, which is opened when it is first needed."""
        if self._id is None and not self.path:
            self._id = self.file.handle(open_root)
        elif self._id is None:
            parent, name = self._link
            with reading(self.where):
                self._id = h5o.open(parent.id, name)
        return self._id

    @property
    def where(self) -> str:
        return f"{self.file.name}: {self.path}" if self.path else self.file.name

    def attrs(self, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Array]:
        """Return the attributes that are numbers or text, by name. Unwanted ones are not read."""
        if self._raw and self._header:
            with suppress(*UNUSUAL):
                return raw.attributes(self._raw, self._header, wanted)
        found = {}
        with reading(self.where):
            stored_names: list[bytes] = []
            h5a.iterate(self.id, stored_names.append)
            for stored_name in stored_names:
                name = as_text(stored_name)
                value = self._attr(stored_name) if wanted(name) else None
                if value is not None:
                    found[name] = value
        return found

    def _attr(self, name: bytes) -> Array | None:
        attribute = h5a.open(self.id, name)
        shape, dtype = attribute.shape, attribute.dtype
        if shape is None:
            return None
        if not _is_plain(dtype):
            message = f"{self.where}: left out the attribute {as_text(name)}, of type {dtype}."
            warn("attribute-left-out", message)
            return None
        self._require_safe_to_read(dtype)
        values = np.zeros(shape, dtype)
        if values.size:
            attribute.read(values, _memory_type(dtype))
        return held(values)

    def _require_safe_to_read(self, dtype: np.dtype[Any]) -> None:
        if dtype.hasobject:
            self.file.handle(require_sound_heaps)


class Leaf(Node, Field):
    """An array in an open file, which it keeps open. It reads as native numbers or `str` objects.

    It may also be a single value, with the shape `()`, which `load` reads. For an array that stays
    in a dataset, `fields.field_of` gives a field that is faster and holds no file open.
    """

    holds_gil = True

    def __init__(
        self, file: Hdf5File, path: str, id: Any = None, direct: DirectArray | None = None
    ) -> None:
        super().__init__(file, path, id)
        self.direct = direct
        self.filters: tuple[int, ...] = ()
        if direct:
            self.shape, self.dtype, self.stored_dtype = direct.shape, direct.dtype, direct.dtype
            return
        shape = id.shape
        self.shape = (0,) if shape is None else shape
        self.stored_dtype = id.dtype
        if self.plist.get_external_count() or self.plist.get_layout() == h5d.VIRTUAL:
            for source in source_files(id, file.allowed, self.where):
                file.note_link(source)
        self._require_plausible_size()
        self.filters = tuple(self.plist.get_filter(i)[0] for i in range(self.plist.get_nfilters()))
        self._require_filters()

    @cached_property
    def plist(self) -> Any:
        """The library's list of how it is stored."""
        return self.id.get_create_plist()

    @property
    def stored_bytes(self) -> int:
        """Its size in the file's own type, before compression."""
        return math.prod(self.shape) * self.stored_dtype.itemsize

    def _require_plausible_size(self) -> None:
        """Refuse an input whose arrays, taken together, are far larger than its files."""
        if self.stored_bytes <= self.file.size:
            return
        declared = self.file.declared.add(self.path, self.stored_bytes)
        size = self.file.total_size
        if declared > max(limits.UNQUESTIONED_BYTES, limits.MAX_INFLATION * size):
            others = f", and all so far {declared:,}," if declared > self.stored_bytes else ""
            self.file.declared.add(self.path, 0)  # A caller may do without it.
            raise DataError(
                f"{self.where} declares {self.stored_bytes:,} bytes{others} in an input of "
                f"{size:,}. The file is damaged or was never filled: make or download it again."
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

    @property
    def is_plain(self) -> bool:
        """Whether it holds numbers, booleans or text, the types that a field can have."""
        return self.direct is not None or _is_plain(self.stored_dtype)

    @cached_property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        dtype = held_dtype(self.stored_dtype)
        if dtype is None or not self.is_plain:
            raise DataError(
                f"{self.where} has type {self.stored_dtype}, which is neither a real number, "
                "a boolean nor text. Leave it out with " + Setting("drop") + "."
            )
        return dtype

    def read(self, start: int, stop: int) -> Array:
        dtype = self.dtype
        values = self._read_stored(start, stop)
        if dtype == TEXT or values.dtype != dtype:
            return held(values)
        return values

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, slice) and index.step is None:
            return self.read(*self._bounds(index))  # The same, with fewer steps.
        return np.asarray(super().__getitem__(index))

    def stored(self, rows: slice = slice(None)) -> Array:
        """Read rows in the file's own type, which may be a variable-length one."""
        return self._read_stored(*self._bounds(rows))

    def _bounds(self, rows: slice) -> tuple[int, int]:
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 0)
        return start, max(start, stop)

    def _read_stored(self, start: int, stop: int) -> Array:
        direct = self.direct
        if direct:
            try:
                return direct.read(start, stop)
            except UNUSUAL:
                self.direct = None
        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        self._require_safe_to_read(self.stored_dtype)
        with reading(self.where):
            values = np.empty(shape, self.stored_dtype)
            if not values.size:
                return values
            memory = space = h5s.ALL
            if shape != self.shape:
                memory, space = h5s.create_simple(shape), self.id.get_space()
                corner = (start,) + (0,) * (len(shape) - 1)
                space.select_hyperslab(corner, shape)
            self.id.read(memory, space, values, _memory_type(self.stored_dtype))
        return values

    def read_box(self, box: tuple[slice, ...]) -> Array:
        """Read numbers by a slice of each of the first axes, through the library."""
        corner = [part.start for part in box] + [0] * (len(self.shape) - len(box))
        shape = tuple(part.stop - part.start for part in box) + self.shape[len(box) :]
        with reading(self.where):
            values = np.empty(shape, self.stored_dtype)
            space = self.id.get_space()
            space.select_hyperslab(tuple(corner), shape)
            self.id.read(h5s.create_simple(shape), space, values, _memory_type(self.stored_dtype))
        return values if values.dtype == self.dtype else held(values)

    def load(self) -> Array:
        """Read it whole, as metadata is read. Fixed-length bytes stay as they are."""
        self._require_room_to_load()
        return self.stored() if self.stored_dtype.kind == "S" else self[:]

    def _require_room_to_load(self) -> None:
        if self.stored_bytes <= _COUNTED_LOAD_BYTES:
            return
        if self.file.loaded.add(self.path, self.stored_bytes) > limits.MAX_LOADED_BYTES:
            raise DataError(
                f"{self.where} is not a per-step field, so it would be held in memory, and with it "
                "such arrays come to over 1 GiB. Remove it from the file."
            )

    def __bool__(self) -> bool:
        return True  # Like any node, whatever its length.

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.file, self.path), {"description": self.description}


def _reopened(file: Hdf5File, path: str) -> Leaf:
    return file.root.leaf(path)


def load_all(leaves: Mapping[Key, Leaf]) -> dict[Key, Array]:
    """Load several arrays. If they are too large together, that is said before any is read."""
    for leaf in leaves.values():
        leaf._require_room_to_load()
    return {key: leaf.load() for key, leaf in leaves.items()}


class Group(Node):
    """`group["a/b"]` is a member at any depth; `leaf` and `group` also check which kind it is."""

    _listed: Links | None = None

    @property
    def _links(self) -> Links:
        if self._listed is None:
            listings = self._raw.listings if self._raw else {}
            self._listed = listings.get(self.path) or self._list()
            if len(self._listed) >= _MANY_MEMBERS:
                listings[self.path] = self._listed
        return self._listed

    def _list(self) -> Links:
        if self._raw and self._header:
            with suppress(*UNUSUAL):
                return self._raw.links(self._header[raw.SYMBOL_TABLE][0])
        links: Links = {}

        def note(name: bytes, info: Any) -> None:
            address = info.u if info.type == h5l.TYPE_HARD else None
            links[as_text(name)] = name, address

        with reading(self.where):
            self.id.links.iterate(note, info=True)
        return links

    def names(self) -> list[str]:
        """Return the members' names, sorted as text."""
        return list(self._links)

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def __getitem__(self, path: str) -> "Group | Leaf":
        if path in self._links:
            return self._member(path, _MOST_LINKS)
        return self._find(path, _MOST_LINKS)

    def _find(self, path: str, links_left: int) -> "Group | Leaf":
        node: Group | Leaf = self
        for name in path.split("/"):
            if name in ("", "."):
                continue
            if not isinstance(node, Group) or name not in node._links:
                raise DataError(
                    f"{self.where}: {path} is missing. The file is incomplete: "
                    "make or download it again."
                )
            node = node._member(name, links_left)
        return node

    def _member(self, name: str, links_left: int) -> "Group | Leaf":
        stored_name, address = self._links[name]
        path = f"{self.path}/{name}" if self.path else name
        if self._raw and address is not None:
            try:
                return self._direct_member(self._raw, stored_name, address, path)
            except UNUSUAL:
                pass
        with reading(f"{self.file.name}: {path}"):
            if address is None:
                return self._follow(stored_name, path, links_left)
            member = h5o.open(self.id, stored_name)
            if isinstance(member, h5d.DatasetID):
                return Leaf(self.file, path, member)
        group = Group(self.file, path, member)
        group._raw = self._raw
        return group

    def _direct_member(self, file: RawFile, name: bytes, address: int, path: str) -> "Group | Leaf":
        header = file.messages(address)
        node: Group | Leaf
        if raw.SYMBOL_TABLE in header:
            node = Group(self.file, path)
        else:
            node = Leaf(self.file, path, direct=DirectArray(file, header))
        node._raw, node._header, node._link = file, header, (self, name)
        return node

    def _follow(self, name: bytes, path: str, links_left: int) -> "Group | Leaf":
        """Follow a link one hop at a time; HDF5 itself would follow it to any file at all."""
        where = f"{self.file.name}: {path}"
        if links_left == 0:
            raise DataError(f"{where} is a link that leads in a circle. Remove it from the file.")
        value = self.id.links.get_val(name)
        if isinstance(value, bytes):
            start = h5o.open(self.id, b"/") if value.startswith(b"/") else self.id
        else:
            file_name, value = value
            target = linked_file(self.id, file_name, self.file.allowed, where)
            self.file.note_link(target)
            start = open_root(target)
        node = Group(self.file, path, start)._find(as_text(value), links_left - 1)
        # It goes by the link's path from here on, and must not be counted under both.
        self.file.declared.add(node.path, 0)
        return type(node)(self.file, path, node.id)

    def group(self, path: str) -> "Group":
        node = self[path]
        if isinstance(node, Group):
            return node
        raise DataError(f"{node.where} is an array where a group belongs. Check the file's format.")

    def leaf(self, path: str) -> Leaf:
        node = self[path]
        if isinstance(node, Leaf):
            return node
        raise DataError(f"{node.where} is a group where an array belongs. Check the file's format.")

    def leaves(
        self, skip: Callable[[str], bool] = lambda path: False, most: int | None = None
    ) -> dict[str, Leaf]:
        """Return every array below this group, by path from it, without opening what is skipped.

        Args:
            most: The limit on its arrays and groups. Default: `limits.MAX_FIELDS`.
        """
        most = most or limits.MAX_FIELDS
        found = {}
        for count, (path, node) in enumerate(self._walk("", skip)):
            if count >= most:
                raise DataError(
                    f"{self.where} has over {most:,} arrays and groups, the most "
                    "that are read. Check the file's format, or name it with "
                    + Setting("format")
                    + "."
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
            if skip(prefix + name):
                continue
            node = self._member(name, _MOST_LINKS)
            yield prefix + name, node
            # A named type is neither an array nor a group, and has no members.
            if isinstance(node, Group) and not isinstance(node._id, h5t.TypeID):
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
