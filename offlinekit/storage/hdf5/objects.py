"""Makes many small HDF5 groups, arrays and attributes quickly.

With a group per episode, most of the time goes into making objects, not into writing their
values. h5py's low-level calls, with their types and property lists made once, cost far less.
"""

from functools import cache, lru_cache
from typing import Any, TypeAlias

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array, Shape
from offlinekit.storage.hdf5.compression import GZIP_LEVEL, chunk_rows_for, deflated, filter_for

# Rows that are ready to be written: an array, or a compressed chunk for each row.
Prepared: TypeAlias = Array | list[bytearray]
# HDF5's strings end at a zero, so bytes are stored as arrays of varying length.
_BYTES = h5py.vlen_dtype(np.uint8)


class ArrayLayout:
    """The type, chunks and compression of the arrays that are made of one field."""

    def __init__(self, field: Field, compression: str) -> None:
        self.row_shape, self.dtype = field.row_shape, field.dtype
        self.filter, self.chunk_rows = filter_for(field, compression), chunk_rows_for(field)
        self.holds_bytes = field.kind == "bytes"
        self._by_frame = field.kind == "image" and self.filter == "gzip"

    def prepare(self, rows: Array) -> Prepared:
        """Compress each frame of an image. This needs no HDF5 call, so any thread can do it."""
        if self._by_frame:
            return [deflated(frame) for frame in rows]
        if self.holds_bytes:
            return _as_byte_arrays(rows)
        return np.ascontiguousarray(rows)


class NewGroup:
    """A group being written. Groups on the way to a member are made as they are needed."""

    def __init__(self, parent: Any, name: str, *, large_attributes: bool) -> None:
        """`large_attributes` lets attributes pass 64 KiB, but makes the group slower to read."""
        self._properties = _group_list(large_attributes)
        self._groups = {"": h5g.create(parent, name.encode(), _link_list(name), self._properties)}
        self._arrays: dict[str, tuple[Any, Shape]] = {}

    def group(self, path: str) -> Any:
        if path not in self._groups:
            parent, _, name = path.rpartition("/")
            made = h5g.create(self.group(parent), name.encode(), _link_list(name), self._properties)
            self._groups[path] = made
        return self._groups[path]

    def create(self, path: str, rows: int, layout: ArrayLayout) -> None:
        shape = (rows, *layout.row_shape)
        chunk = (min(layout.chunk_rows, rows), *shape[1:]) if layout.filter else None
        dtype = _BYTES if layout.holds_bytes else layout.dtype
        self._create(path, shape, dtype, _array_list(chunk, layout.filter))

    def _create(self, path: str, shape: Shape, dtype: np.dtype[Any], properties: Any) -> None:
        parent, _, name = path.rpartition("/")
        stored, space = _types(dtype)[0], _space(shape)
        made = h5d.create(
            self.group(parent), name.encode(), stored, space, properties, _link_list(name)
        )
        self._arrays[path] = made, shape

    def write(self, path: str, start: int, rows: Prepared) -> None:
        """Write what `ArrayLayout.prepare` gave, from row `start` on."""
        array, shape = self._arrays[path]
        corner = (0,) * (len(shape) - 1)
        if isinstance(rows, list):
            for row, stream in enumerate(rows, start):
                array.write_direct_chunk((row, *corner), stream)
        elif rows.size:
            memory = space = h5s.ALL
            if rows.shape != shape:
                memory, space = _space(rows.shape), array.get_space()
                space.select_hyperslab((start, *corner), rows.shape)
            array.write(memory, space, rows, _types(rows.dtype)[1])

    def set_array(self, path: str, value: Any) -> None:
        values = _as_array(value)
        self._create(path, values.shape, values.dtype, _array_list(None, None))
        self.write(path, 0, values)

    def set_attribute(self, name: str, value: Any, of: str = "") -> None:
        values = _as_array(value)
        stored, memory = _types(values.dtype)
        attribute = h5a.create(self.group(of), name.encode(), stored, _space(values.shape))
        if values.size:
            attribute.write(values, memory)


def _as_byte_arrays(rows: Array) -> Array:
    arrays = np.empty(rows.shape, _BYTES)
    for index, data in np.ndenumerate(rows):
        arrays[index] = np.frombuffer(data, np.uint8)
    return arrays


def _as_array(value: Any) -> Array:
    values = np.asarray(value, order="C")
    return values.astype(TEXT) if values.dtype.kind == "U" else values


@lru_cache(256)
def _space(shape: Shape) -> Any:
    return h5s.create_simple(shape)


def _types(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return HDF5's types for values in the file and in memory."""
    # NumPy takes all object types for equal, so the cache must be told which this is.
    return _made_types(dtype, dtype.metadata == _BYTES.metadata)


@cache
def _made_types(dtype: np.dtype[Any], is_bytes: bool) -> tuple[Any, Any]:
    if dtype == TEXT:
        dtype = _BYTES if is_bytes else h5py.string_dtype()
    return h5t.py_create(dtype, logical=True), h5t.py_create(dtype)


def _link_list(name: str) -> Any:
    # A name marked as UTF-8 gives its group a newer layout, which is slower to read.
    return None if name.isascii() else _utf8_link_list()


@cache
def _utf8_link_list() -> Any:
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_UTF8)
    return properties


@cache
def _group_list(large_attributes: bool) -> Any:
    properties = h5p.create(h5p.GROUP_CREATE)
    properties.set_obj_track_times(False)
    if large_attributes:
        properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    return properties


@lru_cache(64)
def _array_list(chunk: Shape | None, filter: str | None) -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if chunk:
        properties.set_chunk(chunk)
    if filter == "gzip":
        properties.set_deflate(GZIP_LEVEL)
    elif filter:
        properties.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL)
    return properties
