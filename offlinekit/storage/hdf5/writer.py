"""Writes fields to an HDF5 file in bounded memory. The same arrays always give the same bytes."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p

from offlinekit.core.errors import require_choice
from offlinekit.core.fields import BLOCK_BYTES, Field, origins
from offlinekit.core.types import TEXT, Array
from offlinekit.core.views import Runs
from offlinekit.storage import runner
from offlinekit.storage.blocks import Span, pieces_of
from offlinekit.storage.digests import raw_bytes
from offlinekit.storage.hdf5.compression import COMPRESSIONS, chunk_rows_for, deflated, filter_for
from offlinekit.storage.hdf5.fields import GzipField
from offlinekit.storage.hdf5.opening import limit_metadata_cache

# Called with (array's name, first row, rows) for each block, in order within each array.
Observer = Callable[[str, int, Array], None]


class _Sink:
    """The file as HDF5 sees it: one whose writes never fail.

    After a failed write, as on a full disk, HDF5 cannot close the file and may crash. So the first
    error is kept here, for `check` to raise, and later writes go to memory, where HDF5 finds them.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.position = descriptor, 0
        self.error: OSError | None = None
        self.unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        if self.error:
            raise self.error

    def write_at(self, data: memoryview, offset: int) -> None:
        while len(data):
            count = os.pwrite(self.descriptor, data[: 1 << 30], offset)  # macOS takes under 2 GiB.
            data, offset = data[count:], offset + count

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
        is_text = array.dtype.kind in "OU"
        data = array.astype(TEXT) if is_text else array
        self.file.create_dataset(path, data=data, dtype=h5py.string_dtype() if is_text else None)
        self._sink.check()

    def write_fields(self, arrays: Mapping[str, Field], observer: Observer | None = None) -> None:
        """Write fields, reading and compressing their blocks in threads."""
        targets = {path: _Target(self, path, field) for path, field in arrays.items()}
        pieces = pieces_of(arrays, {path: target.chunk_rows for path, target in targets.items()})
        # Processes pay where reading holds the GIL, if nearly nothing need be sent back.
        bulk = [t for t in targets.values() if len(t.field) * t.field.row_bytes > BLOCK_BYTES]
        in_place = all(target.offset is not None for target in bulk)
        forks = in_place and any(target.field.holds_gil for target in bulk)
        run = runner.in_processes if forks else runner.in_threads
        prepared = run(partial(_prepare, targets, forks or observer is None), pieces, "Writing")
        for piece, blocks in zip(pieces, prepared, strict=True):
            for (path, start, stop), (values, streams) in zip(piece, blocks, strict=True):
                if values is not None:
                    targets[path].finish(start, values, streams)
                    self.check()
                if observer:
                    observer(
                        path,
                        start,
                        targets[path].written(start, stop) if values is None else values,
                    )


def _prepare(
    targets: dict[str, "_Target"], drops_written: bool, piece: list[Span]
) -> list[tuple[Array | None, list[Any]]]:
    """Rows that are already written are not held if no one wants them, or sent back by a fork."""
    blocks = ((targets[path], *targets[path].prepare(start, stop)) for path, start, stop in piece)
    return [
        (None if drops_written and t.offset is not None else rows, streams)
        for t, rows, streams in blocks
    ]


class _Target:
    """One array of the output. `prepare` runs in any thread; `finish` runs in order."""

    def __init__(self, writer: Hdf5Writer, path: str, field: Field) -> None:
        self.field, self.sink = field, writer._sink
        self.filter = filter_for(field, writer._compression)
        self.chunk_rows, self.offset = 1, None
        options: dict[str, Any] = {"dtype": field.dtype}
        if field.dtype == TEXT:
            options["dtype"] = h5py.string_dtype()
        elif self.filter:
            self.chunk_rows = chunk_rows_for(field)
            options |= {"chunks": (self.chunk_rows, *field.row_shape), "compression": self.filter}
        else:
            # With its place fixed now, any thread can write the array without HDF5.
            options |= {"dcpl": h5p.create(h5p.DATASET_CREATE), "fill_time": "never"}
            options["dcpl"].set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self.dataset = writer.file.create_dataset(path, field.shape, **options)
        if "dcpl" in options:
            self.offset = self.dataset.id.get_offset()

    def prepare(self, start: int, stop: int) -> tuple[Array, list[Any]]:
        values = np.ascontiguousarray(self.field.read(start, stop))
        if (
            values.shape != (stop - start, *self.field.row_shape)
            or values.dtype != self.field.dtype
        ):
            raise AssertionError(f"{self.field} gave a block of {values.shape} {values.dtype}")
        if self.offset is not None:
            self.sink.write_at(raw_bytes(values), self.offset + start * self.field.row_bytes)
        if self.filter != "gzip":
            return values, []
        stored = _gzip_streams(self.field, start, stop) if self.field.kind == "image" else None
        rows = range(0, len(values), self.chunk_rows)
        return values, stored or [self._deflate(values[i : i + self.chunk_rows]) for i in rows]

    def written(self, start: int, stop: int) -> Array:
        """Read back rows of a contiguous array."""
        values = self.field.empty(stop - start)
        place = (self.offset or 0) + start * self.field.row_bytes
        os.preadv(self.sink.descriptor, [raw_bytes(values)], place)
        return values

    def _deflate(self, rows: Array) -> bytearray:
        if len(rows) < self.chunk_rows:
            padding = np.zeros((self.chunk_rows - len(rows), *rows.shape[1:]), rows.dtype)
            rows = np.concatenate([rows, padding])
        return deflated(rows)

    def finish(self, start: int, values: Array, streams: list[Any]) -> None:
        corner = (0,) * len(self.field.row_shape)
        for index, stream in enumerate(streams):
            self.dataset.id.write_direct_chunk((start + index * self.chunk_rows, *corner), stream)
        if not streams and self.offset is None and values.size:
            self.dataset[start : start + len(values)] = values


def _gzip_streams(field: Field, start: int, stop: int) -> list[bytes] | None:
    """Return each row as the zlib stream that it is stored as, if all of them are."""
    streams = [b""] * (stop - start)
    for places, origin, rows in origins(field, np.arange(start, stop)):
        if not isinstance(origin, GzipField):
            return None
        found: list[bytes] = []
        for span in Runs.of_rows(rows).spans(0, len(rows)):
            if (stored := origin.stored_frames(*span)) is None:
                return None
            found += stored
        for place, stream in zip(places.tolist(), found, strict=True):
            streams[place] = stream
    return streams


@contextmanager
def hdf5_output(path: Path, compression: str = "auto") -> Iterator[Hdf5Writer]:
    """Write a file that HDF5 1.10 can open. `path` is inside an atomic output, or is one."""
    require_choice("--compression", compression, COMPRESSIONS)
    # Not "w": ext4 writes a truncated file out to the disk as it is closed, which takes long.
    path.touch()
    with open(path, "r+b", buffering=0) as raw:
        sink = _Sink(raw.fileno())
        with h5py.File(sink, "w", libver=("earliest", "v110")) as file:
            limit_metadata_cache(file.id)
            yield Hdf5Writer(file, sink, compression)
        sink.check()
