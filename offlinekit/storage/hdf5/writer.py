"""Writes HDF5 files in bounded memory. The same arrays always give the same bytes.

`Hdf5Writer.write_fields` writes a few long arrays. `NewGroup` writes many short ones, as a format
with a group per episode has. There most of the time goes into making objects, not into writing
their values, so it uses h5py's low-level calls, with their types and property lists made once.
"""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import deflate
import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from offlinekit.base import runner
from offlinekit.base.types import TEXT, Array, Shape
from offlinekit.fields.dtypes import as_byte_string
from offlinekit.fields.field import BLOCK_BYTES, Field, origins
from offlinekit.fields.views import Runs
from offlinekit.storage import placing
from offlinekit.storage.blocks import Span, pieces_of
from offlinekit.storage.hdf5.fields import GzipField
from offlinekit.storage.hdf5.guards import limit_metadata_cache
from offlinekit.storage.inputs import raw_bytes, read_at, write_at
from offlinekit.storage.outputs import is_syncing

# On camera frames, higher levels of libdeflate take much longer and save next to nothing.
GZIP_LEVEL = 2
_CHUNK_BYTES = 256 << 10
# After this much the disk is set to work, so that the sync at the end has little to wait for.
_WRITE_BACK_BYTES = 2 << 20


def filter_for(field: Field, compression: str) -> str | None:
    """Return the HDF5 filter for a field, or None to store it in one piece.

    `auto` compresses only images, so that all other arrays can be memory-mapped.
    """
    if field.dtype == TEXT or 0 in field.shape or compression == "none":
        return None
    if compression == "auto":
        return "gzip" if field.kind == "image" else None
    return compression


def chunk_rows_for(field: Field) -> int:
    """Return the rows of a chunk. Each frame has its own, so a random one inflates no others."""
    if field.kind == "image":
        return 1
    return max(1, min(len(field), _CHUNK_BYTES // field.row_bytes))


def deflated(chunk: Array) -> bytearray:
    """Return a chunk as HDF5's gzip filter stores it. This runs in any thread."""
    return deflate.zlib_compress(raw_bytes(chunk), GZIP_LEVEL)


# Many short arrays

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
        arrays[index] = np.frombuffer(as_byte_string(data), np.uint8)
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


# The file, and its long arrays

# Called with (array's name, first row, rows) for each block, in order within each array.
Observer = Callable[[str, int, Array], None]
# Called with (array's name, compressed chunks) for each block of a gzip array, in the same order.
ChunkObserver = Callable[[str, Sequence[bytes | bytearray]], None]


class _Sink:
    """The file as HDF5 sees it: one whose writes never fail.

    After a failed write, as on a full disk, HDF5 cannot close the file and may crash. So the first
    error is kept here, for `check` to raise, and later writes go to memory, where HDF5 finds them.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.position = descriptor, 0
        self.error: OSError | None = None
        self.unwritten: list[tuple[int, bytes]] = []
        self._writes_back = is_syncing()
        self._waiting_bytes = 0

    def write_at(self, data: memoryview, offset: int) -> None:
        """Any thread or fork may call this. A miscount only moves the moment of a write-back."""
        write_at(self.descriptor, data, offset)
        self._waiting_bytes += len(data)
        if self._writes_back and self._waiting_bytes >= _WRITE_BACK_BYTES:
            self._waiting_bytes = 0
            placing.start_write_back(self.descriptor)

    def check(self) -> None:
        if self.error:
            raise self.error

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            self.check()
            self.write_at(view, self.position)
        except OSError as error:
            self.error = error
            self.unwritten.append((self.position, bytes(view)))
        self.position += len(view)
        return len(view)

    def read(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        data = bytearray(os.pread(self.descriptor, size, start).ljust(size, b"\0"))
        for offset, written in self.unwritten:
            low, high = max(start, offset), min(start + size, offset + len(written))
            if low < high:
                data[low - start : high - start] = written[low - offset : high - offset]
        return bytes(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        end = os.fstat(self.descriptor).st_size if whence == os.SEEK_END else 0
        self.position = end + offset
        return self.position

    def tell(self) -> int:
        return self.position

    def truncate(self, size: int) -> None:
        try:
            os.ftruncate(self.descriptor, size)
        except OSError as error:
            self.error = self.error or error

    def flush(self) -> None:
        """Nothing is buffered."""


class Hdf5Writer:
    """An output file. `file` is the h5py file, for groups and attributes."""

    def __init__(self, file: Any, sink: _Sink, compression: str) -> None:
        self.file, self._sink, self._compression = file, sink, compression

    def check(self) -> None:
        """Raise the first failed write. For callers that write through `file` themselves."""
        self._sink.check()

    def write_array(self, path: str, values: Any) -> None:
        """Write a small array or a scalar that is in memory."""
        array = np.asarray(values)
        if array.dtype.kind in "OU":
            self.file.create_dataset(path, data=array.astype(TEXT), dtype=h5py.string_dtype())
        else:
            self.file.create_dataset(path, data=array)
        self._sink.check()

    def write_fields(
        self,
        arrays: Mapping[str, Field],
        observer: Observer | None = None,
        *,
        compression: str | None = None,
        unobserved: Container[str] = (),
        piece_bytes: int | None = None,
        chunk_observer: ChunkObserver | None = None,
    ) -> None:
        """Write fields, reading and compressing their blocks in threads.

        Args:
            observer: Is shown every block, as for hashing.
            compression: Replaces that of the file, for these arrays.
            unobserved: Images that the observer is not shown. If they are stored as gzip frames
                already, they are then copied without being inflated.
            piece_bytes: How much a thread takes at once, if less than usual.
            chunk_observer: Is shown the gzip chunks as they are stored, those of `unobserved` too.
        """
        targets = {
            path: _Target(self, path, field, compression or self._compression, path in unobserved)
            for path, field in arrays.items()
        }
        # Frames that are only copied go in whole blocks, where decoding wants smaller pieces.
        multiples = {
            path: target.field.block_rows if path in unobserved else target.chunk_rows
            for path, target in targets.items()
        }
        pieces = pieces_of(arrays, multiples, piece_bytes)
        forks = _gains_from_forks(targets.values())
        run = runner.in_processes if forks else runner.in_threads
        prepare = partial(_prepare, targets, observer is not None and not forks)
        for piece, blocks in zip(pieces, run(prepare, pieces, "Writing"), strict=True):
            for (path, start, stop), block in zip(piece, blocks, strict=True):
                target = targets[path]
                target.finish(start, block)
                self.check()
                if chunk_observer and block.streams:
                    chunk_observer(path, block.streams)
                if observer and path not in unobserved:
                    values = target.written(start, stop) if block.values is None else block.values
                    observer(path, start, values)


def _gains_from_forks(targets: Iterable["_Target"]) -> bool:
    """Processes pay where reading holds the GIL, but only if they write their blocks themselves."""
    large = [each for each in targets if len(each.field) * each.field.row_bytes > BLOCK_BYTES]
    if not all(target.is_contiguous for target in large):
        return False
    # Each fork would decode a camera's chunks for itself, where threads share them.
    if any(target.field.kind == "image" for target in large):
        return False
    return any(target.field.holds_gil for target in large)


class _Block(NamedTuple):
    """Rows on their way to the file."""

    # None once they are written and no longer needed, or if they were never decoded.
    values: Array | None
    # The compressed chunks, for a gzip array.
    streams: Sequence[bytes | bytearray] = ()


def _prepare(targets: dict[str, "_Target"], keeps_written: bool, piece: list[Span]) -> list[_Block]:
    return [targets[path].prepare(start, stop, keeps_written) for path, start, stop in piece]


class _Target:
    """One array of the output. `prepare` runs in any thread; `finish` runs in order."""

    def __init__(
        self, writer: Hdf5Writer, path: str, field: Field, compression: str, is_unobserved: bool
    ) -> None:
        self.field, self.sink, self.is_unobserved = field, writer._sink, is_unobserved
        self.filter = filter_for(field, compression)
        self.chunk_rows = chunk_rows_for(field) if self.filter else 1
        options: dict[str, Any] = {"dtype": field.dtype}
        if field.dtype == TEXT:
            options["dtype"] = _BYTES if field.kind == "bytes" else h5py.string_dtype()
        elif self.filter:
            options |= {"chunks": (self.chunk_rows, *field.row_shape), "compression": self.filter}
        else:
            # With its place fixed now, any thread can write the array without HDF5.
            options |= {"dcpl": h5p.create(h5p.DATASET_CREATE), "fill_time": "never"}
            options["dcpl"].set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self.dataset = writer.file.create_dataset(path, field.shape, **options)
        offset = self.dataset.id.get_offset() if "dcpl" in options else None
        self.is_contiguous = offset is not None
        self.offset = offset or 0
        if self.is_contiguous:
            placing.reserve_room(self.sink.descriptor, self.offset, len(field) * field.row_bytes)

    def prepare(self, start: int, stop: int, keeps_written: bool) -> _Block:
        is_gzip_image = self.filter == "gzip" and self.field.kind == "image"
        stored = _gzip_streams(self.field, start, stop) if is_gzip_image else None
        if stored and self.is_unobserved:
            return _Block(None, stored)
        values = np.ascontiguousarray(self.field.read(start, stop))
        expected = (stop - start, *self.field.row_shape), self.field.dtype
        if (values.shape, values.dtype) != expected:
            raise AssertionError(f"{self.field} gave a block of {values.shape} {values.dtype}")
        if self.is_contiguous:
            self.sink.write_at(raw_bytes(values), self._offset_of(start))
            return _Block(values if keeps_written else None)
        if self.filter != "gzip":
            return _Block(values)
        return _Block(values, stored or self._deflated_chunks(values))

    def _offset_of(self, row: int) -> int:
        return int(self.offset + row * self.field.row_bytes)

    def written(self, start: int, stop: int) -> Array:
        """Read back rows of a contiguous array."""
        values = self.field.empty(stop - start)
        read_at(self.sink.descriptor, raw_bytes(values), self._offset_of(start))
        return values

    def _deflated_chunks(self, values: Array) -> list[bytearray]:
        streams = []
        for start in range(0, len(values), self.chunk_rows):
            chunk = values[start : start + self.chunk_rows]
            if len(chunk) < self.chunk_rows:
                padding = np.zeros((self.chunk_rows - len(chunk), *chunk.shape[1:]), chunk.dtype)
                chunk = np.concatenate([chunk, padding])
            streams.append(deflated(chunk))
        return streams

    def finish(self, start: int, block: _Block) -> None:
        values, corner = block.values, (0,) * len(self.field.row_shape)
        for index, stream in enumerate(block.streams):
            self.dataset.id.write_direct_chunk((start + index * self.chunk_rows, *corner), stream)
        is_written = block.streams or self.is_contiguous
        if is_written or values is None or not values.size:
            return
        rows = np.s_[start : start + len(values)]
        if self.field.kind == "bytes":
            # Plain assignment would take rows of equal length for a matrix.
            self.dataset.write_direct(_as_byte_arrays(values), None, rows)
        else:
            self.dataset[rows] = values


def _gzip_streams(field: Field, start: int, stop: int) -> list[bytes] | None:
    """Return each row as the zlib stream that it is stored as, if all of them are."""
    streams = [b""] * (stop - start)
    for places, origin, rows in origins(field, np.arange(start, stop)):
        if not isinstance(origin, GzipField):
            return None
        found: list[bytes] = []
        for span in Runs.of_rows(rows).spans(0, len(rows)):
            stored = origin.stored_frames(*span)
            if stored is None:
                return None
            found += stored
        for place, stream in zip(places.tolist(), found, strict=True):
            streams[place] = stream
    return streams


@contextmanager
def hdf5_output(path: Path, compression: str = "auto") -> Iterator[Hdf5Writer]:
    """Write a file that HDF5 1.10 can open. `path` is inside an atomic output, or is one."""
    # Not "w": ext4 writes a truncated file out to the disk as it is closed, which takes long.
    path.touch()
    with open(path, "r+b", buffering=0) as raw:
        sink = _Sink(raw.fileno())
        with h5py.File(sink, "w", libver=("earliest", "v110")) as file:
            limit_metadata_cache(file.id)
            yield Hdf5Writer(file, sink, compression)
        sink.check()
