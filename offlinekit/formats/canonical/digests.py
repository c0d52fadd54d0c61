"""Checks rows against their digests as they are read, and makes those digests as they are written.

The manifest has one digest for each array. So that reading a little checks only a little, a larger
array also has a table with a short digest for each block of its rows. Gzip frames have one for
each stored chunk instead, so they can be checked and copied without being inflated.

A table is only a shortcut. Where it is absent, as in versions 1 and 2, or disagrees, as after
`h5repack`, the digest of the whole array decides.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import xxhash

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, log
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.fields.field import Field, Route
from offlinekit.fields.views import Runs
from offlinekit.formats.canonical import layout
from offlinekit.storage.blocks import Span
from offlinekit.storage.cache import Lock
from offlinekit.storage.hdf5.fields import GzipField
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import Digest, digest_of, digest_of_array, raw_bytes

_BLOCK_BYTES = 128 << 10
_BLOCK_TEXTS = 256
# Hashing an array this large as a whole takes long enough to be noticed.
_LARGE_BYTES = 256 << 20

_is_sampling: ContextVar[bool] = ContextVar("is_sampling", default=False)
# The large arrays that this process has hashed whole. A cluster's worker gets a fresh copy of a
# dataset for each job, and need not hash them again.
_found_sound: set[tuple[str, str]] = set()


class ChangedError(DataError):
    """Something in a canonical file is not what was written."""


def changed(where: str, part: str) -> ChangedError:
    return ChangedError(
        "{where}: {part} no longer matches its digest: it was damaged or edited after it was "
        "written. Copy the file again, or make it again from its source. If you edited it on "
        "purpose, {accept} makes a copy with new digests.",
        where=where,
        part=part,
        accept=Setting("accept_edits", True, stage="convert"),
    )


def require_digest(values: Array, digest: str | None, where: str, path: str) -> None:
    """Check an array that has been loaded whole. One that another program added has no digest."""
    if digest is not None and digest_of_array(values) != digest:
        raise changed(where, path)


@contextmanager
def sampling() -> Iterator[None]:
    """Inside this block, do not hash a large array whole for the sake of a few of its rows.

    Each worker of a data loader would do so in every epoch, for a file of version 1 or 2.
    """
    token = _is_sampling.set(True)
    try:
        yield
    finally:
        _is_sampling.reset(token)


def whole_digests(fields: Mapping[str, Field]) -> dict[str, str | DataError]:
    """Return the digest of each array, or why it could not be read."""

    def read(span: Span) -> Array | DataError:
        path, start, stop = span
        try:
            return fields[path].read(start, stop)
        except DataError as error:
            return error

    spans: list[Span] = []
    for path, field in fields.items():
        spans += [(path, start, stop) for start, stop in field.spans()]
    digests = {path: Digest(field) for path, field in fields.items()}
    faults: dict[str, DataError] = {}
    blocks = runner.in_threads(read, spans, "Checking digests")
    for (path, _, _), block in zip(spans, blocks, strict=True):
        if isinstance(block, DataError):
            faults.setdefault(path, block)
        else:
            digests[path].update(block)
    return {path: faults.get(path) or digests[path].hex() for path in fields}


def rows_per_block(field: Field) -> int:
    if field.dtype == TEXT:
        return _BLOCK_TEXTS
    return max(1, _BLOCK_BYTES // max(1, math.prod(field.row_shape) * field.dtype.itemsize))


def _short(digest: Digest) -> int:
    return int(digest.hex()[:16], 16)


def chunk_digests(chunks: Sequence[bytes | bytearray]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(chunk) for chunk in chunks]


def block_digests(field: Field, rows: Array) -> list[int]:
    """Return the entries of the table for some of a field's rows, from the start of a block on."""
    size, table = rows_per_block(field), []
    if field.dtype == TEXT:
        for start in range(0, len(rows), size):
            digest = Digest(field)
            digest.update(rows[start : start + size])
            table.append(_short(digest))
        return table
    # The seed stands for the dtype and the shape, which the bytes do not show.
    seed, data = _short(Digest(field)), raw_bytes(rows)
    step = size * field.row_bytes
    return [
        xxhash.xxh3_64_intdigest(data[at : at + step], seed) for at in range(0, len(data), step)
    ]


class BlockDigests:
    """Makes the table of an array from its rows, which come in order, in pieces of any size."""

    def __init__(self, field: Field) -> None:
        self._field, self._size = field, rows_per_block(field)
        self._table: list[int] = []
        # The rows of a block that is not yet full.
        self._waiting = field.empty(0)

    def update(self, rows: Array) -> None:
        if len(self._waiting):
            lacking = self._size - len(self._waiting)
            self._waiting, rows = np.concatenate([self._waiting, rows[:lacking]]), rows[lacking:]
            if len(self._waiting) < self._size:
                return
            self._table += block_digests(self._field, self._waiting)
        full = len(rows) - len(rows) % self._size
        self._table += block_digests(self._field, rows[:full])
        self._waiting = rows[full:].copy()

    def table(self) -> list[int]:
        return self._table + block_digests(self._field, self._waiting)


class Checked(Field):
    """An array of a canonical file, of which no row is given out before it has been checked.

    Args:
        stored: The array as it lies in the file. A sampler may put a memory map in its place.
        digest: What the manifest records for it.
    """

    def __init__(self, stored: Field, digest: str, file: Hdf5File, path: str) -> None:
        self.below, self.shape, self.dtype = (stored,), stored.shape, stored.dtype
        self.description, self.recorded_digest = stored.description, digest
        self._checker = _Checker(stored, digest, file, path)

    @property
    def row_bytes(self) -> int:
        return self.below[0].row_bytes

    def read(self, start: int, stop: int) -> Array:
        values = None if self._checker.is_done else self._checker.check_span(start, stop)
        return self.below[0].read(start, stop) if values is None else values

    def take(self, rows: IndexArray) -> Array:
        if not self._checker.is_done:
            self._checker.check_rows(rows)
        return self.below[0].take(rows)

    def route(self, rows: IndexArray) -> list[Route] | None:
        """Gzip frames may be copied as they are stored, so they are checked before they pass."""
        if self.kind != "image" or not isinstance(self.below[0], GzipField):
            return None
        self._checker.check_rows(rows)
        return [Route(np.arange(len(rows)), self.below[0], rows)]

    def stamp(self, start: int, stop: int) -> str | None:
        return self.below[0].stamp(start, stop)


class _Checker:
    """Knows which blocks of one array have been found sound, so that none is hashed twice."""

    def __init__(self, stored: Field, digest: str, file: Hdf5File, path: str) -> None:
        self.stored, self.digest, self.file, self.path = stored, digest, file, path
        self.is_done = len(stored) == 0
        self._lock = Lock()

    @cached_property
    def _chunk_table(self) -> list[int] | None:
        if not isinstance(self.stored, GzipField):
            return None
        return self._stored_table(layout.CHUNK_DIGESTS, len(self.stored))

    @cached_property
    def _size(self) -> int:
        """The rows in a block."""
        return 1 if self._chunk_table else rows_per_block(self.stored)

    @cached_property
    def _table(self) -> list[int] | None:
        blocks = math.ceil(len(self.stored) / self._size)
        if self._chunk_table or blocks == 1:
            return self._chunk_table
        return self._stored_table(layout.BLOCK_DIGESTS, blocks)

    @cached_property
    def _is_sound(self) -> Array:
        return np.zeros(math.ceil(len(self.stored) / self._size), bool)

    def _stored_table(self, group: str, length: int) -> list[int] | None:
        with suppress(DataError):
            leaf = self.file.unchecked_root.leaf(group + self.path)
            if leaf.shape == (length,) and leaf.dtype == np.uint64:
                return list(leaf[:].tolist())
        return None

    def check_rows(self, rows: IndexArray) -> None:
        if self.is_done or len(rows) == 0:
            return
        blocks = rows // self._size
        unchecked = blocks[~self._is_sound[blocks]]
        if len(unchecked) == 0:
            return
        runs = Runs.of_rows(np.unique(unchecked))
        step = max(1, self.stored.block_rows // self._size)
        for first, last in runs.spans(0, len(runs)):
            for block in range(first, last, step):
                stop = min(last, block + step) * self._size
                self.check_span(block * self._size, min(stop, len(self.stored)))

    def check_span(self, start: int, stop: int) -> Array | None:
        """Check the rows `start:stop`. Returns them, if they had to be read for that."""
        if self.is_done or start == stop:
            return None
        first, last = start // self._size, (stop - 1) // self._size + 1
        if self._is_sound[first:last].all():
            return None
        if self._table is None:
            self._check_whole()
            return None

        low, high = first * self._size, min(last * self._size, len(self.stored))
        values = None
        if isinstance(self.stored, GzipField) and self._chunk_table:
            chunks = self.stored.stored_frames(low, high)
            if chunks is None:
                self._check_whole()
                return None
            found = chunk_digests(chunks)
        else:
            values = self.stored.read(low, high)
            found = block_digests(self.stored, values)
        if found != self._table[first:last]:
            self._require_whole()
            return None
        self._is_sound[first:last] = True
        if self._is_sound[-1] and self._is_sound.all():
            self.is_done = True
        return None if values is None else values[start - low : stop - low]

    @property
    def _is_large(self) -> bool:
        return len(self.stored) * self.stored.row_bytes > _LARGE_BYTES

    def _check_whole(self) -> None:
        if not (_is_sampling.get() and self._is_large):
            self._require_whole()

    def _require_whole(self) -> None:
        key = self.file.stamp, self.path
        with self._lock:
            if not self.is_done and key not in _found_sound:
                if self._is_large:
                    log.info(f"{self.file.name}: checking all of {self.path} against its digest.")
                if digest_of(self.stored) != self.digest:
                    raise changed(self.file.name, self.path)
                if self._is_large:
                    _found_sound.add(key)
            self.is_done = True
