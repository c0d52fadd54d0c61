"""Opens `.npy`, `.npz`, pickle and torch files, and writes `.npz`.

Plain arrays stay on disk until their rows are wanted. The same arrays are always written as the
same bytes.
"""

import bz2
import gzip
import io
import lzma
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import IO, Any, Literal, cast

import deflate
import numpy as np

from offlinekit.base import limits, runner
from offlinekit.base.messages import DataError, warn
from offlinekit.base.types import TEXT, Array, PathLike, Shape
from offlinekit.fields import views
from offlinekit.fields.dtypes import held, held_dtype
from offlinekit.fields.field import Field
from offlinekit.storage import cache
from offlinekit.storage.inputs import InputFile, StoredRows, raw_bytes, reading
from offlinekit.storage.media.pictures import recognised
from offlinekit.storage.numpy.pickles import Opaque, is_pickle, is_torch, load_pickle, load_torch
from offlinekit.storage.numpy.trees import Arrays, expanded_bytes, flatten, unwrapped
from offlinekit.storage.scratch import ScratchFile

_NPY = b"\x93NUMPY"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
# What unpacks a pickle, by the first bytes of the file.
_PACKINGS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_HEAD_BYTES = 1024
# More than NumPy accepts, so that a longer header is refused without being read.
_MOST_HEADER_BYTES = 64 << 10

_PIECE_BYTES = 256 << 10
# A compressed member is unpacked into memory up to this size, and into a scratch file above it.
_SMALL_BYTES = 32 << 20
# An archive up to this size is unpacked at once: going back for each member would cost more.
_TINY_BYTES = 256 << 10


class Member:
    """A member of a zip archive, read at any offset in bounded memory.

    `zipfile` reads from start to end, and tests the checksum when it gets there. So the first read
    here passes over the whole member, and later ones go straight to their place.
    """

    def __init__(self, file: InputFile, entry: zipfile.ZipInfo, name: str) -> None:
        self.file, self.entry, self.name, self.size = file, entry, name, entry.file_size
        self._lock, self._key = cache.Lock(), object()
        # Once they have been tested: where its bytes lie, and from which offset.
        self._place: tuple[InputFile | ScratchFile, int] | None = None
        self._loaded: memoryview | None = None

    def load(self) -> None:
        """Unpack it into memory now. A damaged one is left, to be reported if it is read."""
        with suppress(DataError), reading(self.name), self.open() as stream:
            # Asking for one more byte brings it to the end, where the checksum is tested.
            data = stream.read(self.size + 1)
            self._loaded = memoryview(data) if len(data) == self.size else None

    def open(self) -> IO[bytes]:
        if self._loaded is not None:
            return io.BytesIO(self._loaded)
        return self.file.handle(zipfile.ZipFile).open(self.entry)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._loaded is not None:
            buffer[:] = self._loaded[offset : offset + len(buffer)]
            return
        is_stored = self.entry.compress_type == zipfile.ZIP_STORED
        with self._lock:
            if not is_stored and self.size <= _SMALL_BYTES:
                data = cache.recent.get(self._key, self._unpack, self.size)
                buffer[:] = data[offset : offset + len(buffer)]
                return
            if self._place is None and is_stored:
                self._place = self.file, self._test_and_locate()
            elif self._place is None:
                self._place = self._unpack_to_disk(), 0
        content, start = self._place
        content.read_into(buffer, start + offset)

    def _pieces(self) -> Iterator[bytes]:
        with reading(self.name), self.open() as stream:
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")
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
            packed = np.empty(entry.compress_size, np.uint8).data
            self.file.read_into(packed, self._locate())
            with suppress(deflate.DeflateError):
                whole = deflate.deflate_decompress(packed, self.size)
                if (len(whole), deflate.crc32(whole)) == (self.size, entry.CRC):
                    return memoryview(whole)
        data, filled = np.empty(self.size, np.uint8).data, 0
        for piece in self._pieces():
            data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return data

    def _unpack_to_disk(self) -> ScratchFile:
        scratch = ScratchFile()
        for piece in self._pieces():
            scratch.write(memoryview(piece))
        return scratch

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self.file, self.entry, self.name)


def container_of(path: PathLike) -> Literal["npy", "npz", "pickle", "torch"] | None:
    """Return what kind of file this is, by its content. A pickle may be compressed."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(_NPY):
            return "npy"
        if is_torch(head):
            return "torch"
        if head.startswith(_ZIP):
            return "npz"
        try:
            return "pickle" if is_pickle(_unpacked(file).read1(16)) else None
        except (OSError, EOFError, zlib.error, lzma.LZMAError):
            return None


def _unpacked(file: IO[bytes]) -> io.BufferedReader:
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    for mark, unpack in _PACKINGS.items():
        if head.startswith(mark):
            return cast(io.BufferedReader, unpack(file))
    return cast(io.BufferedReader, file)


def open_arrays(source: PathLike | InputFile) -> Arrays:
    """Return the arrays in a file, by path. One that has no name takes the file's stem.

    Whatever makes no array of numbers or text is left out with a warning.
    """
    file = source if isinstance(source, InputFile) else InputFile(source)
    tree = open_tree(file)
    if not isinstance(tree, Mapping):
        tree = {file.path.stem: tree}
    arrays, faults = flatten(tree, file.name)
    for path, fault in faults.items():
        warn("array-left-out", f"{file.name}: left out {path}: {fault}.")
    return arrays


def open_tree(file: InputFile, is_dropped: Callable[[str], bool] = lambda name: False) -> Any:
    """Return what was saved in a file, with a `Field` for each plain array that has rows.

    A member of an `.npz` that cannot be loaded is an error, unless it `is_dropped`: then it comes
    as `...`.
    """
    with reading(file.name), open(file.path, "rb") as stream:
        match container_of(file.path):
            case "npy":
                tree = _read_npy(stream, file)
            case "npz":
                tree = _read_npz(file, is_dropped)
            case "pickle":
                tree = _pickles(_unpacked(stream), file.name)
            case "torch":
                tree = unwrapped(load_torch(file))
            case None:
                raise DataError(
                    f"{file.name}: this is not an .npy, .npz, pickle or torch file. Check the path."
                )
    if isinstance(tree, Opaque):
        raise DataError(f"{file.name} cannot be read: {tree.fault}.")
    most = max(limits.UNQUESTIONED_BYTES, limits.MAX_INFLATION * file.size)
    with reading(file.name):
        size = expanded_bytes(tree)
    if size > most:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, but repeats its lists so often that they would "
            f"take {size:,} as arrays; the limit is {most:,}. Check that it holds a dataset."
        )
    return tree


def _pickles(stream: io.BufferedReader, where: str) -> Any:
    """Return what was pickled. Steps or episodes that were appended one by one come as a list."""
    values = [load_pickle(stream, where)]
    while stream.peek(1):
        starts_a_pickle = stream.peek(1)[:1] in b"\x80(}]c"
        if not starts_a_pickle or isinstance(values[0], np.ndarray):
            raise _more_follows(where)
        values.append(load_pickle(stream, where))
    return values if len(values) > 1 else unwrapped(values[0])


def _only_pickle(stream: IO[bytes], where: str) -> Any:
    value = load_pickle(stream, where)
    if stream.read(1):
        raise _more_follows(where)
    return unwrapped(value)


def _more_follows(where: str) -> DataError:
    return DataError(
        f"{where}: more follows the first thing saved in it, and would be lost. "
        "Save everything in one call, or each episode in a file of its own."
    )


def _read_npz(file: InputFile, is_dropped: Callable[[str], bool]) -> dict[str, Any]:
    if not zipfile.is_zipfile(file.path):
        raise DataError(
            f"{file.name}: the archive is cut short or damaged. Copy or download it again."
        )
    tree, entries = {}, file.handle(zipfile.ZipFile).infolist()
    is_tiny = sum(entry.file_size for entry in entries) <= _TINY_BYTES
    for entry in entries:
        if entry.is_dir():
            continue
        name = entry.filename.removesuffix(".npy")
        member = Member(file, entry, f"{file.name}: {name}")
        if name == "[Content_Types].xml" or name.startswith("xl/"):
            raise DataError(f"{file.name}: Excel workbooks are not read. Save the sheet as CSV.")
        if name == entry.filename:
            raise DataError(f"{member.name} is not an array, so this is no .npz. Unpack it first.")
        if is_tiny:
            member.load()
        try:
            with reading(member.name), member.open() as stream:
                tree[name] = _read_npy(stream, member)
        except DataError:
            if not is_dropped(name):
                raise
            tree[name] = ...
    return tree


def _read_npy(stream: IO[bytes], content: InputFile | Member) -> Any:
    """Read the header from `stream`, and return a field that reads its rows from `content`."""
    where = content.name
    shape, is_fortran, dtype = _read_header(stream)
    if dtype.hasobject:
        # The buffer spares a zip member a call for each opcode.
        return _only_pickle(io.BufferedReader(cast(io.RawIOBase, stream)), where)

    offset, size = stream.tell(), math.prod(shape) * dtype.itemsize
    if offset + size > content.size or min(shape, default=0) < 0:
        raise DataError(f"{where}: the file is cut short. Copy or download it again.")
    if offset + size < content.size:
        raise _more_follows(where)
    if not shape or not size:
        return unwrapped(np.ndarray(shape, dtype, stream.read()))
    if shape[0] > limits.MAX_STEPS or size // shape[0] > limits.MAX_ROW_BYTES:
        raise DataError(
            f"{where} has shape {shape}; the limits are {limits.MAX_STEPS:,} rows and "
            "256 MiB a row. Split the file."
        )
    kind = _StoredColumns if is_fortran and len(shape) > 1 else StoredRows
    return _in_held_dtype(kind(content, offset, shape, dtype), where)


def _read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    version = np.lib.format.read_magic(stream)
    size = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    text = stream.read(min(size, _MOST_HEADER_BYTES))
    if version == (3, 0):
        # Version 3 is version 2 in UTF-8, and NumPy has no public reader for it. The header is a
        # Python literal, so escapes spell the same names.
        text = text.decode().encode("ascii", "backslashreplace")
        size = len(text)
    return _parsed_header(size.to_bytes(4, "little") + text)


@lru_cache(4096)
def _parsed_header(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    """Parsing one costs more than reading a short array, and the files of episodes repeat them."""
    return np.lib.format.read_array_header_2_0(io.BytesIO(header))


def _in_held_dtype(stored: Field, where: str) -> Any:
    """Return a field as native numbers or text. Records give a dict, with a field per column."""
    if stored.dtype.names:
        return {
            name: _in_held_dtype(views.Mapped(itemgetter(name), stored), where)
            for name in stored.dtype.names
        }
    if stored.dtype.kind == "S":
        frames = recognised(stored, where)
        if frames is not None:
            return frames
    dtype = held_dtype(stored.dtype)
    if dtype is None:
        return stored.empty(0)  # Enough for `flatten` to say what is wrong with it.
    if dtype == TEXT:
        return views.Mapped(held, stored)
    return views.cast(stored, dtype)


class _StoredColumns(StoredRows):
    """An array in Fortran order, as a transposed one is saved: each column lies together."""

    def read(self, start: int, stop: int) -> Array:
        columns = np.empty((math.prod(self.row_shape), stop - start), self.dtype)
        if stop - start == len(self):
            self.content.read_into(raw_bytes(columns), self.offset)
        else:
            for index, column in enumerate(columns):
                at = self.offset + (index * len(self) + start) * self.dtype.itemsize
                self.content.read_into(raw_bytes(column), at)
        return np.ascontiguousarray(columns.reshape(*self.row_shape[::-1], stop - start).T)


def write_npz(path: Path, arrays: Mapping[str, Field | Array], *, compress: bool = False) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # Dated 1980, not now.
            entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in _blocks(array, name):
                    member.write(raw_bytes(block))


def _blocks(array: Field | Array, name: str) -> Iterable[Array]:
    if isinstance(array, Field):
        return runner.in_threads(lambda span: array.read(*span), array.spans(), f"Writing {name}")
    return [array]
