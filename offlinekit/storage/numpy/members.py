"""A member of a zip archive, read at any offset in bounded memory."""

import os
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import deflate
import numpy as np

from offlinekit.core.errors import DataError
from offlinekit.storage import cache
from offlinekit.storage.files import InputFile, reading

_PIECE_BYTES = 256 << 10
# A compressed member is unpacked into memory up to this size, and into a temporary file above it.
_SMALL_BYTES = 32 << 20


class Member:
    """`zipfile` reads from start to end, and tests the checksum when it gets there.

    So the first read here passes over the whole member, and later ones go straight to their place.
    """

    def __init__(self, file: InputFile, entry: zipfile.ZipInfo, name: str) -> None:
        self.file, self.entry, self.name, self.size = file, entry, name, entry.file_size
        self._lock, self._key = cache.Lock(), object()
        self._offset_in_archive: int | None = None
        self._temporary: IO[bytes] | None = None

    def open(self) -> IO[bytes]:
        return self.file.handle(zipfile.ZipFile).open(self.entry)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            if self.entry.compress_type == zipfile.ZIP_STORED:
                self._offset_in_archive = self._offset_in_archive or self._test_and_locate()
            elif self.size <= _SMALL_BYTES:
                data = cache.recent.get(self._key, self._unpack, self.size)
                buffer[:] = data[offset : offset + len(buffer)]
                return
            else:
                self._temporary = self._temporary or self._unpack_to_disk()
        if self._offset_in_archive:
            self.file.read_into(buffer, self._offset_in_archive + offset)
        while self._temporary and len(buffer):
            count = os.preadv(self._temporary.fileno(), [buffer[: 1 << 30]], offset)
            buffer, offset = buffer[count:], offset + count

    def _pieces(self) -> Iterator[bytes]:
        with reading(self.name), self.open() as stream:
            while piece := stream.read(_PIECE_BYTES):
                yield piece
            if stream.tell() != self.size:
                raise ValueError("it is shorter than the archive says")

    def _test_and_locate(self) -> int:
        for _ in self._pieces():
            pass
        return self._locate()

    def _locate(self) -> int:
        # The data follows a header of 30 bytes, whose last two numbers are the sizes of the
        # member's name and of its extra fields, which come next.
        header = bytearray(30)
        self.file.read_into(memoryview(header), self.entry.header_offset)
        sizes: tuple[int, int] = struct.unpack("<HH", header[-4:])
        return self.entry.header_offset + len(header) + sum(sizes)

    def _unpack(self) -> memoryview:
        entry = self.entry
        if entry.compress_type == zipfile.ZIP_DEFLATED and entry.compress_size < self.file.size:
            # libdeflate is twice as fast as zlib. If it fails, `zipfile` says what is wrong.
            self.file.read_into(
                packed := np.empty(entry.compress_size, np.uint8).data, self._locate()
            )
            with suppress(deflate.DeflateError):
                whole = deflate.deflate_decompress(packed, self.size)
                if (len(whole), deflate.crc32(whole)) == (self.size, entry.CRC):
                    return memoryview(whole)
        data, filled = np.empty(self.size, np.uint8).data, 0
        for piece in self._pieces():
            data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return data

    def _unpack_to_disk(self) -> IO[bytes]:
        try:
            temporary = tempfile.TemporaryFile()  # noqa: SIM115 - It goes when the member does.
            weakref.finalize(self, temporary.close)
            temporary.writelines(self._pieces())
            temporary.flush()
        except OSError as error:
            raise DataError(
                f"{self.name}: cannot be unpacked into {tempfile.gettempdir()} ({error.strerror}). "
                f"Set TMPDIR to a folder with room for {self.size:,} bytes."
            ) from error
        return temporary

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self.file, self.entry, self.name)
