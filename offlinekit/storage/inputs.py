"""Input files, and what every reader does with them: text, JSON, digests and Arrow columns.

A file is opened on demand, with a bounded number open at a time, and is refused if it changes.
Digests are xxh3-128. Those of arrays are of their values, whatever the chunks, compression and
byte order.
"""

import codecs
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import xxhash

from offlinekit.base import limits
from offlinekit.base.messages import DataError, OfflinekitError
from offlinekit.base.types import TEXT, Array, PathLike, Shape
from offlinekit.fields.dtypes import as_byte_string, held
from offlinekit.fields.field import ArrayField, Field, dtype_name
from offlinekit.storage.cache import LruCache

Handle = TypeVar("Handle")

_MOST_OPEN_FILES = 16
# Per file, its handles by the function that opened them. Dropping them closes the file.
_open_files: LruCache[dict[Any, Any]] = LruCache(_MOST_OPEN_FILES)
# macOS refuses a single read or write of 2 GiB or more.
_MOST_BYTES_AT_ONCE = 1 << 30

# The stamps of the episodes that an earlier run read to the end without fault. Under `--resume`
# a scan need not decode their videos again.
sound_episodes: ContextVar[frozenset[int]] = ContextVar("sound_episodes", default=frozenset())
_noted_links: ContextVar[set[Path] | None] = ContextVar("noted_links", default=None)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> bool:
    """Fill `buffer` from `offset`, without the GIL. Returns False if the file ends first."""
    while len(buffer):
        count = os.preadv(descriptor, [buffer[:_MOST_BYTES_AT_ONCE]], offset)
        if count == 0:
            return False
        buffer, offset = buffer[count:], offset + count
    return True


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Write all of `data` at `offset`, without the GIL."""
    while len(data):
        count = os.pwrite(descriptor, data[:_MOST_BYTES_AT_ONCE], offset)
        data, offset = data[count:], offset + count


def raw_bytes(values: Array) -> memoryview:
    """Return the bytes of an array in C order. They are its own memory if it is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


class Content(Protocol):
    """Bytes that can be read at any offset: a file, a member of an archive, a scratch file."""

    def read_into(self, buffer: memoryview, offset: int) -> None: ...


class StoredRows(Field):
    """An array whose bytes lie in one piece and in C order, from `offset` of `content` on."""

    def __init__(self, content: Content, offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.content, self.offset, self.shape, self.dtype = content, offset, shape, dtype

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        self.content.read_into(raw_bytes(values), self.offset + start * self.row_bytes)
        return values


class Descriptor:
    """A file that is open for reading until this object is dropped."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class InputFile:
    """A file to read. It can be pickled, and reopens itself in a new process."""

    descriptor_type: type[Descriptor] = Descriptor

    def __init__(self, path: PathLike, name: str | None = None) -> None:
        self.path = Path(path).absolute()
        # How messages refer to it.
        self.name = name or os.fspath(path)
        with reading(self.name):
            status = self.path.stat()
        # `total_size` also counts the files that it links to.
        self.size = self.total_size = status.st_size
        self.changed_ns = status.st_mtime_ns
        self._stamp_at_opening, self._inode = stamp_of(status), status.st_ino
        # This file, and each that a link in it has led to so far.
        self._identities = {self.path: identity_of(status)}
        self._register()

    def _register(self) -> None:
        """Give it a place among the open files, until it is dropped."""
        self._key = object()
        weakref.finalize(self, _open_files.pop, self._key)

    @property
    def files(self) -> list[Path]:
        return list(self._identities)

    @property
    def stamp(self) -> str:
        """Text that changes when this file does, or one that it links to."""
        return " ".join(self._identities.values())

    def identify_by(self, digest: str) -> None:
        """Make a known digest of the file's bytes its `stamp`, which then survives a copy."""
        self._identities[self.path] = digest

    def note_link(self, target: Path) -> None:
        """Count another file as part of this input."""
        if target not in self._identities:
            status = target.stat()
            self._identities[target] = identity_of(status)
            self.total_size += status.st_size
        noted = _noted_links.get()
        if noted is not None:
            noted.add(target)

    def handle(self, opener: Callable[[Path], Handle]) -> Handle:
        """Return `opener(path)`, which is called only once while the file stays open."""
        handles = _open_files.get(self._key, dict)
        if opener not in handles:
            with reading(self.name):
                opened = opener(self.path)
                if stamp_of(self.path.stat()) != self._stamp_at_opening:
                    raise self._changed()
            handles.setdefault(opener, opened)
        elif self._is_overwritten():
            raise self._changed()
        return cast(Handle, handles[opener])

    def _is_overwritten(self) -> bool:
        """Whether the open file was written to. If it was replaced or removed, it still reads."""
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        return status.st_ino == self._inode and stamp_of(status) != self._stamp_at_opening

    def _changed(self) -> DataError:
        return DataError(f"{self.name}: the file changed while it was being read. Run this again.")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer` from `offset`, without the GIL."""
        descriptor = self.handle(self.descriptor_type)
        # A damaged header can give an offset that is too large for the system to take.
        is_inside = offset < self.size or len(buffer) == 0
        with reading(self.name):
            if not (is_inside and read_at(descriptor.number, buffer, offset)):
                raise DataError(
                    f"{self.name}: the file ends before its data does. Copy or download it again."
                )

    def close(self) -> None:
        _open_files.pop(self._key)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_key"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()


class Untouchable:
    """Folders of recordings that may go unread, as under `--limit`. No output may replace one."""

    stamp = ""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = [str(folder.absolute()) for folder in folders]

    @property
    def files(self) -> Iterator[Path]:
        for folder in self._folders:
            yield from Path(folder).rglob("*")

    def close(self) -> None:
        """Nothing is opened."""


class NamedInput:
    """A file or folder that was given as an input, whether or not any of it is used.

    No output may replace it, and no dataset may be written inside it.
    """

    stamp = ""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path)
        self.path = Path(path).absolute()

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def close(self) -> None:
        """Nothing is opened."""


def stamp_of(status: os.stat_result) -> str:
    """Return text that changes when a file is written to: its size and time, as make sees it."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def identity_of(status: os.stat_result) -> str:
    """As `stamp_of`, but it also tells apart two files that were unpacked with the same time.

    The device is left out, since a shared disk has another number on each machine.
    """
    return f"{stamp_of(status)}-{status.st_ino}-{status.st_ctime_ns}"


@contextmanager
def noting_links() -> Iterator[set[Path]]:
    """Collect the files to which links lead inside this block.

    An `InputFile` knows its own, but not those that a copy of it in another process followed.
    """
    noted: set[Path] = set()
    token = _noted_links.set(noted)
    try:
        yield noted
    finally:
        _noted_links.reset(token)


class reading:
    """Inside this block, turn whatever a library raises into one message about the input `where`.

    It is a class because, from Python 3.12, `contextmanager` ties the error into a reference cycle,
    which keeps the file open.
    """

    def __init__(self, where: str) -> None:
        self.where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, OfflinekitError):
            raise unreadable(self.where, error) from error


def unreadable(where: str, error: Exception) -> DataError:
    """Return the error that a user sees for a failure to read `where`."""
    if isinstance(error, FileNotFoundError):
        return DataError(f"{where}: there is no such file or folder. Check the path.")
    if isinstance(error, PermissionError):
        return DataError(f"{where}: permission to read it is denied. Check who owns it.")
    if isinstance(error, MemoryError):
        return DataError(
            f"{where}: there is not enough memory to read it. Allow more, or if the file is "
            "small, copy or download it again: it is damaged."
        )
    if "truncated file" in str(error):
        return DataError(f"{where}: the file is cut short. Copy or download it again.")
    detail = " ".join(str(error).split())[:200] or type(error).__name__
    return DataError(
        f"{where}: cannot be read ({detail}). It seems damaged: copy or download it again."
    )


# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def decode_text(
    data: bytes,
    where: str = "standard input",
    encoding: str | None = None,
    advice: str = "Save it as UTF-8.",
) -> str:
    """Decode text by its byte-order mark, or else as `encoding` or UTF-8. Lines end in `\\n`."""
    marked = [name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks)]
    name = marked[0] if marked else encoding or "utf-8"
    try:
        text = data.decode(name)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{where}: line {line:,} is not in the encoding {name}. " + advice
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike) -> str:
    with reading(os.fspath(path)), open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limits.MAX_LOADED_BYTES:
            raise DataError(
                f"{path}: at over 1 GiB this is too large for a text file. Check the path."
            )
        return decode_text(file.read(), os.fspath(path))


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{where}: line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). "
            "Correct it, or make the file again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise unreadable(where, error) from error


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), os.fspath(path))


class Digest:
    """Hashes a line such as `float32 17`, the dtype and the row shape, then the rows in order.

    Numbers go in as little-endian bytes in C order. Each text goes in as its UTF-8 and a zero
    byte, and each value of the kind `bytes` after its length, as a little-endian uint64.
    """

    def __init__(self, field: Field) -> None:
        self._is_bytes = field.kind == "bytes"
        dtype = "bytes" if self._is_bytes else dtype_name(field.dtype)
        header = " ".join([dtype, *map(str, field.row_shape)])
        self._hash = xxhash.xxh3_128(f"{header}\n".encode())

    def update(self, rows: Array) -> None:
        if self._is_bytes:
            for item in map(as_byte_string, rows.flat):
                self._hash.update(len(item).to_bytes(8, "little") + item)
        elif rows.dtype == TEXT:
            self._hash.update("".join(f"{text}\0" for text in rows.flat).encode())
        else:
            self._hash.update(raw_bytes(rows.astype(rows.dtype.newbyteorder("<"), copy=False)))

    def hex(self) -> str:
        return self._hash.hexdigest()


def digest_of(field: Field) -> str:
    digest = Digest(field)
    for block in field.blocks():
        digest.update(block)
    return digest.hex()


def digest_of_array(values: Array) -> str:
    """Hash metadata. A single value counts as one row, and fixed-length bytes as text."""
    return digest_of(ArrayField(np.atleast_1d(held(values))))


def digest_of_file(path: Path) -> str:
    """Hash a file's bytes, as `xxhsum -H2` does."""
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            state.update(block)
    return state.hexdigest()


def digest_of_lines(lines: Iterable[str]) -> str:
    text = "".join(f"{line}\n" for line in lines)
    return xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))


def regular_numbers(column: Any) -> Array | None:
    """Return an Arrow column of numbers, or of nested lists of them, as one array.

    None if it holds anything else, if a value is missing, or if its lists differ in length.
    """
    import pyarrow as pa

    shape = [len(column)]
    while isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if column.null_count:
            return None
        if isinstance(column, pa.FixedSizeListArray):
            edges = (column.offset + np.arange(len(column) + 1)) * column.type.list_size
        else:
            edges = column.offsets.to_numpy()
        sizes = np.diff(edges)
        if len(sizes) == 0 or sizes.min() != sizes.max():
            return None
        shape.append(int(sizes[0]))
        column = column.values[edges[0] : edges[-1]]  # `flatten` is slow to import.
    kind = column.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if column.null_count or not is_number:
        return None
    values: Array = column.to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(shape)
