"""Reads `.npy`, `.npz` and pickle files. Plain arrays stay on disk until their rows are wanted."""

import gzip
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from operator import itemgetter
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from offlinekit.core import limits, views
from offlinekit.core.dtypes import held, held_dtype
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array, PathLike, Shape
from offlinekit.storage.digests import raw_bytes
from offlinekit.storage.files import InputFile, reading
from offlinekit.storage.numpy.pickles import is_pickle, load_pickle
from offlinekit.storage.numpy.trees import Arrays, flatten, unwrapped
from offlinekit.storage.numpy.zip_members import Stretch, member_of

_NPY, _ZIP, _GZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06"), b"\x1f\x8b"
_HEAD_BYTES = 1024


def container_of(path: PathLike) -> str | None:
    """Return "npy", "npz", "pickle" or "gzip" (of a pickle), by a file's content; else None."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(_GZIP):
        try:
            return "gzip" if is_pickle(zlib.decompressobj(31).decompress(head, 8)) else None
        except zlib.error:
            return None
    if head.startswith(_ZIP):
        return "npz"
    return "npy" if head.startswith(_NPY) else "pickle" if is_pickle(head) else None


def open_arrays(source: PathLike | InputFile) -> Arrays:
    """Return the arrays in a file, by path. One that has no name takes the file's stem.

    Whatever makes no array of numbers or text is left out with a warning.
    """
    file = source if isinstance(source, InputFile) else InputFile(source)
    tree = open_tree(file)
    arrays, faults = flatten(
        tree if isinstance(tree, Mapping) else {file.path.stem: tree}, file.name
    )
    for path, fault in faults.items():
        log.warning(f"{file.name}: left out {path}: {fault}.")
    return arrays


def open_tree(file: InputFile, is_dropped: Callable[[str], bool] = lambda name: False) -> Any:
    """Return what was saved in a file, with a `Field` for each plain array that has rows.

    A member of an `.npz` that cannot be loaded is an error, unless it `is_dropped`: then it comes
    as `...`.
    """
    with reading(file.name), open(file.path, "rb") as stream:
        match container_of(file.path):
            case "npy":
                return _member(stream, Stretch(file, 0, file.size), file.name)
            case "npz":
                return _members(stream, file, is_dropped)
            case "pickle":
                return unwrapped(_only_pickle(stream, file.name))
            case "gzip":
                return unwrapped(_only_pickle(cast(IO[bytes], gzip.open(stream)), file.name))
    raise DataError(f"{file.name}: this is not an .npy, .npz or pickle file. Check the path.")


def _only_pickle(stream: IO[bytes], where: str) -> Any:
    value = load_pickle(stream, where)
    _require_end(bool(stream.read(1)), where)
    return value


def _require_end(has_more: bool, where: str) -> None:
    if has_more:
        raise DataError(
            f"{where}: more follows the first thing saved in it, and would be lost. "
            "Save everything in one call, or each episode in a file of its own."
        )


def _members(
    stream: IO[bytes], file: InputFile, is_dropped: Callable[[str], bool]
) -> dict[str, Any]:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise DataError(
            f"{file.name}: the archive is cut short or damaged. Copy or download it again."
        ) from error
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if any(Path(entry.filename).name == "data.pkl" for entry in entries):
        raise DataError(
            f"{file.name}: this was saved by torch, which offlinekit does not load. "
            "Turn the tensors into NumPy arrays, and save them with numpy.savez."
        )
    members = {}
    for entry in entries:
        name = entry.filename.removesuffix(".npy")
        where = f"{file.name}: {name}"
        if name == entry.filename:
            raise DataError(f"{where} is not an array, so this is no .npz. Unpack it first.")
        try:
            with reading(where), archive.open(entry) as member:
                members[name] = _member(member, member_of(file, entry, where), where)
        except DataError:
            if not is_dropped(name):
                raise
            members[name] = ...
    return members


def _member(stream: IO[bytes], content: Stretch, where: str) -> Any:
    npy = np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        # The buffer spares a zip member a call for each opcode.
        buffered = io.BufferedReader(cast(io.RawIOBase, stream))
        return unwrapped(_only_pickle(buffered, where))

    offset, size = stream.tell(), math.prod(shape) * dtype.itemsize
    if offset + size > content.size or min(shape, default=0) < 0:
        raise DataError(f"{where}: the file is cut short. Copy or download it again.")
    _require_end(offset + size < content.size, where)
    if not shape or not size:
        return np.ndarray(shape, dtype, content.read(offset, size))
    if shape[0] > limits.MAX_STEPS or size // shape[0] > limits.MAX_ROW_BYTES:
        raise DataError(
            f"{where} has shape {shape}; the limits are {limits.MAX_STEPS:,} rows and "
            "256 MiB a row. Split the file."
        )
    kind = _ColumnsField if is_fortran and len(shape) > 1 else _RowsField
    return _held(kind(content, offset, shape, dtype))


def _held(stored: Field) -> Any:
    """Return a field in its held dtype; one of records as a dict of fields."""
    if stored.dtype.names:
        return {name: _held(views.Mapped(itemgetter(name), stored)) for name in stored.dtype.names}
    dtype = held_dtype(stored.dtype)
    if dtype is None:
        return stored.empty(0)  # Enough for `flatten` to say what is wrong with it.
    if dtype == TEXT:
        return views.Mapped(held, stored)
    return views.cast(stored, dtype)


class _RowsField(Field):
    """An array in C order, in the file's own dtype."""

    def __init__(self, content: Stretch, offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.content, self.offset, self.shape, self.dtype = content, offset, shape, dtype

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        self.content.read_into(raw_bytes(values), self.offset + start * self.row_bytes)
        return values


class _ColumnsField(_RowsField):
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
