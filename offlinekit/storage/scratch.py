"""A temporary file for arrays that must be put in another order, or that arrive only once."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, Shape
from offlinekit.storage.digests import raw_bytes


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
