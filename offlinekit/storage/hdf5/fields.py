"""HDF5 arrays as fields, read around h5py wherever the layout allows.

h5py holds one lock for all threads and inflates with zlib. So contiguous and gzip arrays are
located through it once, then read with `pread` and inflated with libdeflate, in any thread.
"""

import math
import mmap
import operator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import deflate
import numpy as np
from h5py import h5d, h5f, h5i, h5s, h5t, h5z

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.fields.field import Field
from offlinekit.storage import cache
from offlinekit.storage.bands import Bands, Box
from offlinekit.storage.hdf5.tree import Leaf
from offlinekit.storage.inputs import raw_bytes, reading

_GZIP = ((h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE))
# h5py is faster on smaller chunks, and uses less memory on larger slabs (see `bands`).
_SMALLEST_CHUNK_BYTES = 256
_LARGEST_SLAB_BYTES = 128 << 20
# The library reads many smaller bands in one call in less time than it takes to keep them.
_LEAST_KEPT_BAND_BYTES = 256 << 10
# Smaller chunks are cached several together.
_LEAST_CACHED_ROWS = 1000


def field_of(leaf: Leaf) -> "Hdf5Field":
    """Return the fastest field that can read this array."""
    if not leaf.shape:
        raise DataError(
            f"{leaf.where} is a single value, where one per step belongs. Check the file's format."
        )
    row_bytes = math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
    if leaf.shape[0] > limits.MAX_STEPS or row_bytes > limits.MAX_ROW_BYTES:
        raise DataError(
            f"{leaf.where} has shape {leaf.shape}; the limits are {limits.MAX_STEPS:,} rows and "
            "256 MiB a row. Split the file, or leave the field out with " + Setting("drop") + "."
        )
    if leaf.direct:
        offset = leaf.direct.offset
        return Hdf5Field(leaf) if offset is None else ContiguousField(leaf, offset)
    with reading(leaf.where):
        if row_bytes == 0 or leaf.dtype == TEXT:
            return Hdf5Field(leaf)
        if _bytes_are_values(leaf):
            if leaf.plist.get_layout() == h5d.CONTIGUOUS and leaf.id.get_offset() is not None:
                return ContiguousField(leaf, leaf.id.get_offset())
            if leaf.filters in _GZIP and _chunks_suit(leaf):
                return GzipField(leaf)
        if leaf.filters and _has_costly_bands(leaf, row_bytes):
            return CompressedField(leaf)
        return Hdf5Field(leaf)


def cached_field_of(leaf: Leaf) -> Field:
    """As `field_of`, for an array that will be read more than once: it is inflated only once."""
    field = field_of(leaf)
    if field.kind == "image" or not leaf.filters:
        return field
    chunk_rows = leaf.plist.get_chunk()[0]
    return cache.CachedField(field, chunk_rows * math.ceil(_LEAST_CACHED_ROWS / chunk_rows))


def _bytes_are_values(leaf: Leaf) -> bool:
    """Whether the array lies in this very file, in a type that NumPy reads as it is."""
    file = h5i.get_file_id(leaf.id)
    return (
        leaf.id.get_type() == h5t.py_create(leaf.stored_dtype, logical=True)
        and not leaf.plist.get_external_count()
        and h5f.get_name(file) == h5f.get_name(leaf.file.root.id)
        and file.get_create_plist().get_userblock() == 0
    )


def _chunks_suit(leaf: Leaf) -> bool:
    """Whether `GzipField` can read these chunks, and is the faster way to."""
    largest_shape = leaf.id.get_space().get_simple_extent_dims(True)
    unlimited = [size == h5s.UNLIMITED for size in largest_shape]
    if sum(unlimited) == 1 and not unlimited[0]:
        return False  # HDF5 may then list the chunks with their axes in another order.
    chunk = leaf.plist.get_chunk()
    chunk_bytes = math.prod(chunk) * leaf.dtype.itemsize
    return chunk_bytes >= _SMALLEST_CHUNK_BYTES and _least_slab_bytes(leaf) <= _LARGEST_SLAB_BYTES


def _has_costly_bands(leaf: Leaf, row_bytes: int) -> bool:
    """Whether it pays to keep a band that is read in part, and there is room to."""
    rows = leaf.plist.get_chunk()[0]
    if rows == 1 or rows * row_bytes < _LEAST_KEPT_BAND_BYTES:
        return False
    return _least_slab_bytes(leaf) <= _LARGEST_SLAB_BYTES


def _least_slab_bytes(leaf: Leaf) -> int:
    chunk = leaf.plist.get_chunk()
    inner_sides = map(max, leaf.shape[2:], chunk[2:])
    return int(math.prod([*chunk[:2], *inner_sides]) * leaf.dtype.itemsize)


class Hdf5Field(Field):
    """Any array. It is looked up again for each read, so that its file need not stay open."""

    holds_gil = True

    def __init__(self, leaf: Leaf) -> None:
        self.file, self.path, self.where = leaf.file, leaf.path, leaf.where
        self.shape, self.dtype, self.stored_dtype = leaf.shape, leaf.dtype, leaf.stored_dtype

    def read(self, start: int, stop: int) -> Array:
        return self._leaf().read(start, stop)

    def stamp(self, start: int, stop: int) -> str:
        return f"{self.file.stamp} {self.path} {start} {stop}"

    def _leaf(self) -> Leaf:
        return self.file.root.leaf(self.path)


class ContiguousField(Hdf5Field):
    """An uncompressed array that lies in one piece, from byte `offset` of its file."""

    holds_gil = False

    def __init__(self, leaf: Leaf, offset: int) -> None:
        super().__init__(leaf)
        self.offset = offset

    def read(self, start: int, stop: int) -> Array:
        values = np.empty((stop - start, *self.row_shape), self.stored_dtype)
        self.file.read_into(raw_bytes(values), self.offset + start * self.row_bytes)
        return values.astype(self.dtype, copy=False)

    def memory_map(self) -> Array:
        """Map the array, for random access. What is touched counts as the process's memory."""
        with reading(self.where):
            return np.ndarray(self.shape, self.stored_dtype, self.file.handle(_mapped), self.offset)


def _mapped(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class CompressedField(Hdf5Field):
    """An array of numbers under any filter, read by `bands`."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.chunk: tuple[int, ...] = leaf.plist.get_chunk()
        self._bands = Bands(self.file, self.path, self.shape, self.dtype, self.chunk)
        # Forks would each decode a large band for themselves, where threads share it.
        self.holds_gil = not self._bands.is_large

    def read(self, start: int, stop: int) -> Array:
        return self._bands.read(start, stop, self._decode)

    def _decode(self, box: Box) -> Array:
        return self._leaf().read_box(box)


class GzipField(CompressedField):
    """A gzip array, which is inflated without the library.

    D4RL's chunks are strips one column wide. Inflating a whole band and transposing it once is much
    faster than scattering each strip into the rows.
    """

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.holds_gil = False
        self.shuffled = h5z.FILTER_SHUFFLE in leaf.filters
        # How many chunks there are along each axis.
        sides = zip(self.shape, self.chunk, strict=True)
        self.grid = tuple(math.ceil(size / side) for size, side in sides)

    @cached_property
    def _table(self) -> IndexArray:
        """(offset, size) for each chunk. The size is 0 where only the library can read it.

        That is a chunk that is absent or skipped a filter; or one that has its full size, since
        HDF5 has an option to leave the chunks at the edges uncompressed, with no mark on them.
        """
        found: list[Any] = []
        full_size = math.prod(self.chunk) * self.dtype.itemsize
        with reading(self.where):
            self._leaf().id.chunk_iter(found.append)
            table = np.zeros((*self.grid, 2), np.int64)
            plain = [chunk for chunk in found if not chunk.filter_mask and chunk.size != full_size]
            if plain:
                places = np.array([chunk.chunk_offset for chunk in plain]) // self.chunk
                table[tuple(places.T)] = [(chunk.byte_offset, chunk.size) for chunk in plain]
        return table

    def read(self, start: int, stop: int) -> Array:
        streams = self._streams_of_frames(start, stop)
        if streams is None:
            return super().read(start, stop)
        frames = [self._inflate(stream, row) for row, stream in enumerate(streams, start)]
        data = frames[0] if len(frames) == 1 else bytearray().join(frames)
        values = np.frombuffer(data, self.stored_dtype).reshape(-1, *self.row_shape)
        return values.astype(self.dtype, copy=False)

    def _decode(self, box: Box) -> Array:
        band = box[0].start // self.chunk[0]
        table = self._table[band]
        if len(box) > 1:
            table = table[box[1].start // self.chunk[1] : math.ceil(box[1].stop / self.chunk[1])]
        places = table.reshape(-1, 2)
        if not places[:, 1].all():
            return super()._decode(box)
        chunks = [self._inflate(stream, band) for stream in self._streams(places)]
        data = np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), np.uint8)
        if self.shuffled:
            data = data.reshape(len(chunks), self.dtype.itemsize, -1).transpose(0, 2, 1).ravel()
        tiles = data.view(self.stored_dtype).reshape(*table.shape[:-1], *self.chunk)
        shape = tuple(part.stop - part.start for part in box) + self.shape[len(box) :]
        if shape == self.chunk:
            return tiles.reshape(shape).astype(self.dtype, copy=False)
        out = np.empty(shape, self.dtype)
        _arrange(tiles, out)
        return out

    def _streams(self, places: IndexArray) -> list[memoryview]:
        """Read chunks as they are stored: in one call, if they lie together."""
        offsets, sizes = places.T.tolist()
        if max(sizes) > self.file.size:
            raise self._damaged("its chunk index")
        first = min(offsets)
        span = int(places.sum(axis=1).max()) - first
        if span > 2 * sum(sizes):
            return list(map(self._bytes, offsets, sizes))
        data = self._bytes(first, span)
        return [data[at - first : at - first + size] for at, size in places.tolist()]

    def _bytes(self, offset: int, size: int) -> memoryview:
        data = np.empty(size, np.uint8).data
        self.file.read_into(data, offset)
        return data

    def _inflate(self, stream: memoryview, band: int) -> bytearray:
        size = math.prod(self.chunk) * self.dtype.itemsize
        try:
            data = deflate.zlib_decompress(stream, size)
        except deflate.DeflateError:
            data = bytearray()
        if len(data) != size:
            raise self._damaged(f"the compressed data from row {band * self.chunk[0]:,}")
        return data

    def _damaged(self, part: str) -> DataError:
        return DataError(f"{self.where}: {part} is damaged. Copy or download the file again.")

    def stored_frames(self, start: int, stop: int) -> list[bytes] | None:
        streams = self._streams_of_frames(start, stop)
        return None if streams is None else list(map(bytes, streams))

    def _streams_of_frames(self, start: int, stop: int) -> list[memoryview] | None:
        """Return each row as it is stored, if each is a plain chunk of its own."""
        by_frame = self.chunk == (1, *self.row_shape) and self.stored_dtype.isnative
        if self.shuffled or not by_frame or start == stop:
            return None
        places = self._table[start:stop].reshape(-1, 2)
        return self._streams(places) if places[:, 1].all() else None


def _arrange(tiles: Array, out: Array) -> None:
    """Lay the chunks of a band side by side. `tiles` has their grid's axes, and then a chunk's."""
    rank = out.ndim - 1
    grid, sides = tiles.shape[:rank], tiles.shape[rank + 1 :]
    if tuple(map(operator.mul, grid, sides)) == out.shape[1:]:
        # From (tiles..., rows, sides...) to (rows, tile, side, tile, side, ...).
        order = [rank]
        for axis in range(rank):
            order += [axis, rank + 1 + axis]
        arranged = tiles.transpose(order)[: len(out)]
        target = out.reshape(arranged.shape)
        if rank > 1 and sides[-1] == 1 and grid[-1] <= 4:
            # NumPy's inner loop would run over one pixel's channels, which is several times slower.
            for channel in range(grid[-1]):
                target[..., channel, 0] = arranged[..., channel, 0]
        else:
            target[:] = arranged
        return
    # The last chunks stick out beyond the array, so each is cut to fit.
    for tile in product(*map(range, grid)):
        box = [slice(n * side, (n + 1) * side) for n, side in zip(tile, sides, strict=True)]
        part = out[:, *box]
        part[:] = tiles[tile][tuple(map(slice, part.shape))]
