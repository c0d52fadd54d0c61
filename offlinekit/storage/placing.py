"""The last steps of an output: onto the disk, and then under its name, with no moment in between.

The order is what makes a power cut safe. The new files and folders are synced, then renamed, then
the folder that holds the name is synced, and only then is the earlier output deleted.
"""

import errno
import fcntl
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from offlinekit.storage import temporary

# Each sync waits for the disk, which can serve several at once.
_SYNCS_AT_ONCE = 8
# What a file system answers if it cannot sync such a thing at all, as some cannot a folder.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP)
_SYNC_FILE_RANGE_WRITE = 2


@cache
def _c_library() -> Any:
    import ctypes

    library = ctypes.CDLL(None)
    if sys.platform == "linux":
        offset = ctypes.c_int64
        library.sync_file_range.argtypes = [ctypes.c_int, offset, offset, ctypes.c_uint]
        library.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, offset, offset]
    return library


def reserve_room(descriptor: int, offset: int, size: int) -> None:
    """Have a part of a file allotted at once, where the system can: it is then quicker to write.

    `os.posix_fallocate` would write to each of its blocks, on a file system that cannot.
    """
    if sys.platform == "linux":
        _c_library().fallocate(descriptor, 0, offset, size)


def start_write_back(descriptor: int) -> None:
    """Have the system start writing a file to the disk. It does not wait for that."""
    if sys.platform == "linux":
        _c_library().sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


def contents_of(output: Path) -> list[Path]:
    """Return a file; or a folder, with every file and folder in it."""
    found = [output]
    for path in output.rglob("*"):
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            found.append(path)
    return found


def start_writing_back(paths: Sequence[Path]) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            start_write_back(descriptor)


def sync(paths: Sequence[Path]) -> None:
    """Return once these files and folders are on the disk."""
    if len(paths) == 1:
        _sync(paths[0])
    else:
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(_sync, paths))
    if sys.platform == "darwin":
        # There `fsync` only hands data to the drive. This makes it store all that it was handed.
        with suppress(OSError), _opened(paths[0]) as descriptor:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync(path: Path) -> None:
    try:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
    except PermissionError:
        if not path.is_dir():  # One may be allowed to write into a folder, and not to open it.
            raise
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def swap(new: Path, place: Path) -> bool:
    """Put `new` at `place`. If something was there, it is now at `new`, and the result is true."""
    if not place.exists():
        try:
            new.rename(place)
            return False
        except OSError as error:
            # Another run may have just put its own folder there.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    if not _exchange(new, place):
        aside = place.rename(temporary.name_beside(place))
        try:
            new.rename(place)
        except OSError:
            aside.rename(place)
            raise
        with suppress(FileNotFoundError):  # Another run has swept it already.
            aside.rename(new)
    return True


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system can."""
    library = _c_library()
    one, other = os.fsencode(first), os.fsencode(second)
    exchange, here = 2, -100  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS; AT_FDCWD.
    if sys.platform == "darwin":
        return bool(library.renamex_np(one, other, exchange) == 0)
    return (
        hasattr(library, "renameat2") and library.renameat2(here, one, here, other, exchange) == 0
    )


@contextmanager
def signals_postponed() -> Iterator[None]:
    """Answer Ctrl-C or a kill only after this block."""
    caught: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                # None is a handler that was set outside Python, which could not be put back.
                if signal.getsignal(number) is not None:
                    handlers[number] = signal.signal(number, lambda got, _: caught.append(got))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for got in caught:
            signal.raise_signal(got)
