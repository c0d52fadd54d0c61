"""A temporary file for arrays that must be put in another order, or that arrive only once.

Collects rows that can be had only once, such as a function's results, in bounded memory.
"""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array, Shape
from offlinekit.fields import views
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import BLOCK_BYTES, ArrayField, Field
from offlinekit.storage import cache
from offlinekit.storage.inputs import raw_bytes


class ScratchFile:
    """A temporary file, which is deleted when this object is.

    A copy made by pickle, as for a worker process, reads the same file and does not delete it.
    """

    def __init__(self) -> None:
        self._descriptor, self.path = tempfile.mkstemp(prefix="offlinekit-")
        self.size = 0
        weakref.finalize(self, _remove, self._descriptor, self.path, os.getpid())

    def write(self, data: memoryview, offset: int | None = None) -> int:
        """Write at an offset, or else at the end. Return the offset."""
        start = position = self.size if offset is None else offset
        try:
            while len(data):
                count = os.pwrite(self._descriptor, data, position)
                data, position = data[count:], position + count
        except OSError as error:
            raise DataError(
                f"Cannot write the temporary file {self.path}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        self.size = max(self.size, position)
        return start

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            if not (count := os.preadv(self._descriptor, [buffer], offset)):
                raise DataError(f"The temporary file {self.path} was cut short. Run this again.")
            buffer, offset = buffer[count:], offset + count

    def __getstate__(self) -> str:
        return self.path

    def __setstate__(self, path: str) -> None:
        try:
            self._descriptor, self.path = os.open(path, os.O_RDONLY), path
        except OSError as error:
            raise DataError(
                f"The dataset's temporary file, {path}, is gone or is on another machine. "
                "Save the dataset, and use the saved file."
            ) from error
        weakref.finalize(self, os.close, self._descriptor)


def _remove(descriptor: int, path: str, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:  # A forked child must leave the file to its parent.
        with suppress(OSError):
            os.remove(path)


class ScratchField(Field):
    """An array of numbers whose bytes lie in a scratch file, from `offset` on."""

    def __init__(
        self, scratch: ScratchFile, offset: int, shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self.scratch, self.offset, self.shape, self.dtype = scratch, offset, shape, dtype

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        self.scratch.read_into(raw_bytes(values), self.offset + start * self.row_bytes)
        return values


class Spool:
    """The rows of one field, as they come. What the memory budget cannot hold goes to disk.

    The rows must agree in shape, and be all text or all numbers.
    """

    def __init__(self, where: str) -> None:
        self.where = where
        self._blocks: list[Field] = []
        self._waiting: list[Array] = []
        self._waiting_bytes = 0
        self._file: ScratchFile | None = None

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
        if not self._waiting:
            return
        rows = np.concatenate(self._waiting)
        self._waiting, self._waiting_bytes = [], 0
        in_memory = ArrayField(rows)
        fits = rows.dtype == TEXT or rows.nbytes == 0 or cache.reserve(in_memory, rows.nbytes)
        self._blocks.append(in_memory if fits else self._written(rows))

    def _written(self, rows: Array) -> Field:
        self._file = self._file or ScratchFile()
        return _OnDisk(self._file, self._file.write(raw_bytes(rows)), rows.shape, rows.dtype)


class _OnDisk(ScratchField):
    def __reduce__(self) -> tuple[Any, ...]:
        """A worker on another machine cannot open the file, so it is sent the rows."""
        return ArrayField, (self.read(0, len(self)),)
