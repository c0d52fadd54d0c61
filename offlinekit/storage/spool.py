"""Collects rows that can be had only once, such as a function's results, in bounded memory."""

from typing import Any

import numpy as np

from offlinekit.core import views
from offlinekit.core.dtypes import promoted
from offlinekit.core.fields import BLOCK_BYTES, ArrayField, Field
from offlinekit.core.types import TEXT, Array
from offlinekit.storage import cache
from offlinekit.storage.digests import raw_bytes
from offlinekit.storage.scratch import ScratchField, ScratchFile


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
