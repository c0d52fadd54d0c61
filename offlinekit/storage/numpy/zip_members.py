"""Stretches of bytes, in a plain file or a zip archive, read at any offset in bounded memory."""

import struct
import threading
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import deflate
import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.storage.cache import Recent
from offlinekit.storage.files import InputFile, reading

_PIECE_BYTES = 1 << 20
_INPUT_BYTES = 32 << 10
# A compressed member up to this size is inflated whole, which libdeflate does much faster.
_SMALL_BYTES = 32 << 20
# Each holds the inflater's window of 32 KiB.
_MOST_MARKS = 256
_MOST_DEFLATION = 1032

_inflated: Recent[bytearray] = Recent(64 << 20)


class Stretch:
    """Bytes that lie in a file as they are."""

    def __init__(self, file: InputFile, offset: int, size: int) -> None:
        self.file, self.offset, self.size = file, offset, size

    def read_into(self, buffer: memoryview, start: int) -> None:
        self.file.read_into(buffer, self.offset + start)

    def read(self, start: int, count: int) -> memoryview:
        data = np.empty(min(count, self.size - start), np.uint8).data
        self.read_into(data, start)
        return data


def member_of(file: InputFile, entry: zipfile.ZipInfo, where: str) -> Stretch:
    """Return a member's content. Its checksum is tested before any of it is given out."""
    sizes = Stretch(file, entry.header_offset + 26, 4).read(0, 4)
    offset = entry.header_offset + 30 + sum(struct.unpack("<HH", sizes))
    stored = Stretch(file, offset, entry.compress_size)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(
            f"{where} is compressed by a method that NumPy does not use. "
            "Save it again with numpy.savez_compressed."
        )
    if offset + stored.size > file.size or entry.file_size > _MOST_DEFLATION * stored.size:
        raise _damaged(where)
    if entry.compress_type == zipfile.ZIP_STORED:
        return _Stored(stored, entry, where)
    return (_Small if entry.file_size <= _SMALL_BYTES else _Large)(stored, entry, where)


def _damaged(where: str) -> DataError:
    return DataError(f"{where} is damaged: its checksum fails. Copy or download the file again.")


class _Member(Stretch):
    def __init__(self, stored: Stretch, entry: zipfile.ZipInfo, where: str) -> None:
        super().__init__(stored.file, stored.offset, entry.file_size)
        self.stored, self.checksum, self.where = stored, entry.CRC, where
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock, self._key = threading.Lock(), object()

    def _require(self, size: int, checksum: int) -> None:
        if (size, checksum) != (self.size, self.checksum):
            raise _damaged(self.where)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()


class _Stored(_Member):
    is_tested = False

    def read_into(self, buffer: memoryview, start: int) -> None:
        with self._lock:
            if not self.is_tested:
                checksum = 0
                for at in range(0, self.stored.size, _PIECE_BYTES):
                    checksum = deflate.crc32(self.stored.read(at, _PIECE_BYTES), checksum)
                self._require(self.stored.size, checksum)
                self.is_tested = True
        self.stored.read_into(buffer, start)


class _Small(_Member):
    def read_into(self, buffer: memoryview, start: int) -> None:
        with self._lock:
            data = _inflated.get(self._key, self._inflate, self.size)
        buffer[:] = memoryview(data)[start : start + len(buffer)]

    def _inflate(self) -> bytearray:
        try:
            data = deflate.deflate_decompress(self.stored.read(0, self.stored.size), self.size)
        except deflate.DeflateError as error:
            raise _damaged(self.where) from error
        self._require(len(data), deflate.crc32(data))
        return data


class _Mark(NamedTuple):
    """A place from which inflating can go on."""

    given: int
    taken: int
    inflater: Any


class _Large(_Member):
    """A first pass tests the checksum and leaves marks. A read starts from the nearest one."""

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._marks: list[_Mark] = []

    def read_into(self, buffer: memoryview, start: int) -> None:
        with self._lock:
            if not self._marks:
                self._marks = self._first_pass()
                self._latest = self._marks[0]
        mark, latest = self._marks[bisect_right(self._marks, start, key=_given) - 1], self._latest
        if mark.given < latest.given <= start:
            mark = latest
        for data, after in self._pieces(mark, start + len(buffer)):
            if (count := min(len(data), after.given - start)) > 0:
                stop = after.given - start
                buffer[stop - count : stop] = memoryview(data)[-count:]
            mark = after
        self._latest = mark

    def _first_pass(self) -> list[_Mark]:
        marks = [_Mark(0, 0, zlib.decompressobj(-zlib.MAX_WBITS))]
        interval, size, checksum = max(_PIECE_BYTES, self.size // _MOST_MARKS), 0, 0
        for data, after in self._pieces(marks[0], self.size):
            size, checksum = after.given, deflate.crc32(data, checksum)
            if after.given - marks[-1].given >= interval:
                marks.append(after._replace(inflater=after.inflater.copy()))
        self._require(size, checksum)
        return marks

    def _pieces(self, mark: _Mark, stop: int) -> Iterator[tuple[bytes, _Mark]]:
        """Yield the bytes from `mark` to `stop`, each piece with the place after it."""
        given, taken, inflater = mark.given, mark.taken, mark.inflater.copy()
        while given < stop:
            compressed = self.stored.read(taken, _INPUT_BYTES)
            with reading(self.where):
                data = inflater.decompress(compressed, min(_PIECE_BYTES, stop - given))
            used = len(compressed) - len(inflater.unconsumed_tail)
            if not data and (inflater.eof or not used):
                raise _damaged(self.where)
            given, taken = given + len(data), taken + used
            yield data, _Mark(given, taken, inflater)


def _given(mark: _Mark) -> int:
    return mark.given
