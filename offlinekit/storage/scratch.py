"""Room on disk for what must be put in another order, is costly to make again, or comes only once.

A `ScratchFile` has no name, so the system frees it however the process ends. A `Shelf`, a `Spool`
and a `ByteSpool` collect arrays, rows and encoded frames in one.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array, IndexArray, Shape
from offlinekit.fields import views
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import BLOCK_BYTES, ArrayField, Field
from offlinekit.storage import cache, temporary
from offlinekit.storage.inputs import StoredRows, raw_bytes, read_at, write_at

# Shelves share a file until it has this size.
_SHELF_FILE_BYTES = 256 << 20
# A fork sends a smaller array back as it is, and a larger one through that file.
_LEAST_HANDED_IN_BYTES = 512 << 10


class ScratchFile:
    """Bytes on disk, for as long as this object lives. A forked process shares them.

    A copy made by pickle, as for a spawned worker, can read them while the original lives.

    Args:
        output_folder: Keep them there, and not under `TMPDIR`, as they are part of an output. A
            full disk is then an `OSError`, as it is for the output itself.
    """

    def __init__(self, output_folder: Path | None = None) -> None:
        self.size = 0
        self._output_folder = output_folder
        self._path: Path | None = None
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)
        with self._disk_errors():
            file = self._cleanup.enter_context(tempfile.TemporaryFile(dir=output_folder))  # noqa: SIM115
        self._descriptor = file.fileno()

    def write(self, data: memoryview, offset: int | None = None) -> int:
        """Write at an offset, or else at the end. Return the offset."""
        start = self.size if offset is None else offset
        with self._disk_errors():
            write_at(self._descriptor, data, start)
        self.size = max(self.size, start + len(data))
        return start

    def append(self, data: memoryview) -> int:
        """Add bytes, safely beside other threads and forks that append. Return their offset."""
        # They share the descriptor's position, and the system moves that for one at a time.
        end = os.lseek(self._descriptor, len(data), os.SEEK_CUR)
        return self.write(data, end - len(data))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not read_at(self._descriptor, buffer, offset):
            raise DataError("A temporary file was cut short. Run this again.")

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._output_folder:
                raise
            raise DataError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is None:
            with self._disk_errors():
                self._path = self._move_to_named_file()
        return _opened_copy, (self._path, self.size)

    def _move_to_named_file(self) -> Path:
        """Another process can open only a file that has a name."""
        path = self._cleanup.enter_context(temporary.private("scratch"))
        with open(path, "r+b") as file:
            for block in StoredRows(self, 0, (self.size,), np.dtype(np.uint8)).blocks():
                file.write(block.data)
            file.flush()
            os.dup2(file.fileno(), self._descriptor, inheritable=False)
        return path


def _opened_copy(path: Path, size: int) -> ScratchFile:
    copy = ScratchFile.__new__(ScratchFile)
    copy.size, copy._path, copy._output_folder = size, path, None
    try:
        copy._descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise DataError(
            f"The dataset's temporary file, {path}, is gone or is on another machine. "
            "Save the dataset, and use the saved file."
        ) from error
    weakref.finalize(copy, os.close, copy._descriptor)
    return copy


class ByteSpool(Field):
    """An array of bytes that grows: encoded frames, on their way to an output in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._file = ScratchFile(folder)
        self.shape, self.dtype = (0,), np.dtype(np.uint8)

    def append(self, files: Sequence[bytes]) -> IndexArray:
        """Add files. Return where each one starts, and then where the last one ends."""
        start = self._file.write(memoryview(b"".join(files)))
        self.shape = (self._file.size,)
        return start + views.offsets_of([len(file) for file in files])

    def read(self, start: int, stop: int) -> Array:
        data = self.empty(stop - start)
        self._file.read_into(data.data, start)
        return data


class Ticket(NamedTuple):
    """Where an array lies on a `Shelf`."""

    offset: int
    shape: Shape
    dtype: np.dtype[Any]


class Shelf:
    """Keeps arrays for later. Numbers that the memory budget cannot hold go to disk.

    Shelves share a file until it is large, since a process may hold thousands of them.
    """

    _latest: ClassVar[weakref.WeakValueDictionary[None, ScratchFile]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._file: ScratchFile | None = None

    def open(self) -> ScratchFile:
        """Make the file now. Forks that start afterwards can `hand_in` arrays."""
        if self._file is None:
            latest = self._latest.get(None)
            has_room = latest is not None and latest.size < _SHELF_FILE_BYTES
            self._file = self._latest[None] = latest if latest and has_room else ScratchFile()
        return self._file

    def hand_in(self, rows: Array) -> Array | Ticket:
        """Return what a fork is to send back for `put`. The file is quicker than its pipe."""
        if self._file is None or rows.dtype == TEXT or rows.nbytes < _LEAST_HANDED_IN_BYTES:
            return rows
        return self._written(rows)

    def put(self, rows: Array | Ticket) -> Field:
        """Keep an array, or what `hand_in` gave, and return a field that reads it."""
        if isinstance(rows, np.ndarray):
            in_memory = ArrayField(rows)
            if rows.dtype == TEXT or rows.nbytes == 0 or cache.reserve(in_memory, rows.nbytes):
                return in_memory
            rows = self._written(rows)
        file = self.open()
        stored = _ShelvedRows(file, *rows)
        file.size = max(file.size, rows.offset + len(stored) * stored.row_bytes)
        return stored

    def _written(self, rows: Array) -> Ticket:
        return Ticket(self.open().append(raw_bytes(rows)), rows.shape, rows.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()


class _ShelvedRows(StoredRows):
    def __reduce__(self) -> tuple[Any, ...]:
        """A worker on another machine cannot open the file, so it is sent the rows."""
        return ArrayField, (self.read(0, len(self)),)


class Spool:
    """The rows of one field, as they come, in blocks on a `Shelf`.

    The rows must agree in shape, and be all text or all numbers.
    """

    def __init__(self, where: str) -> None:
        self.where = where
        self._blocks: list[Field] = []
        self._waiting: list[Array] = []
        self._waiting_bytes = 0
        self._shelf = Shelf()

    def append(self, rows: Array) -> None:
        if self._waiting and self._waiting[0].dtype != rows.dtype:
            self._end_block()
        self._waiting.append(rows.copy())  # The caller may use its array again.
        self._waiting_bytes += rows.nbytes
        if self._waiting_bytes >= BLOCK_BYTES:
            self._end_block()

    def field(self) -> Field:
        """Return all the rows, in a type that holds each one's values."""
        self._end_block()
        dtype = np.result_type(*{block.dtype for block in self._blocks})
        return views.concatenate([promoted(block, dtype, self.where) for block in self._blocks])

    def _end_block(self) -> None:
        if self._waiting:
            self._blocks.append(self._shelf.put(np.concatenate(self._waiting)))
            self._waiting, self._waiting_bytes = [], 0
