"""Recognises and opens HDF5 inputs, and refuses those that the library would misread."""

import gc
import os
import re
import struct
from pathlib import Path
from typing import Any

from h5py import h5f, h5o, h5p
from h5py._objects import phil

from offlinekit.core.errors import DataError
from offlinekit.storage import cache
from offlinekit.storage.files import stamp_of

SIGNATURE = b"\x89HDF\r\n\x1a\n"

# Nothing lists a file's heaps, so they are searched for, where attributes lie: at its two ends.
_SEARCHED_BYTES = 4 << 20
_HEAP = re.compile(rb"GCOL\x01...(.{8})", re.S)
_HEAP_OBJECT = struct.Struct("<H6xQ")

# For each file that HDF5 has open, by its number there: the file's stamp when it was opened.
_stamps_at_opening: dict[object, str] = {}
# With more entries than this, those of files that have been closed are dropped.
_MOST_STAMPS = 1024


def open_root(path: Path) -> Any:
    """Return the root group of a file as it is now.

    HDF5 shares one opening among all the handles on a file. If the file was overwritten in place
    while one of them lived, a new handle would find the new bytes by the old layout.
    """
    if (root := _open_if_current(path)) is None:
        cache.clear_all()
        gc.collect()
        root = _open_if_current(path)
    if root is None:
        raise DataError(
            f"{path.name}: it was overwritten while this process still has the earlier file open. "
            "Close that one, or start Python again."
        )
    return root


def _open_if_current(path: Path) -> Any:
    if len(_stamps_at_opening) > _MOST_STAMPS:
        _forget_closed_files()
    stamp, root = stamp_of(path.stat()), _open(path)
    return root if _stamps_at_opening.setdefault(root.fileno, stamp) == stamp else None


def _forget_closed_files() -> None:
    known = set(_stamps_at_opening)
    # With h5py's lock, no other thread closes a handle between the listing and the question.
    with phil:
        handles = h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET)
        still_open = {handle.fileno for handle in handles}
    for number in known - still_open:
        _stamps_at_opening.pop(number, None)


def _open(path: Path) -> Any:
    try:
        return _open_with(path, locking=True)
    except OSError as error:
        # Some network and read-only file systems have no locks.
        if "lock" not in str(error):
            raise
        if isinstance(error, BlockingIOError):
            raise DataError(
                f"{path.name}: another program has it open for writing. Let that one finish first."
            ) from error
        return _open_with(path, locking=False)


def _open_with(path: Path, *, locking: bool) -> Any:
    access = h5p.create(h5p.FILE_ACCESS)
    if not locking:
        access.set_file_locking(False, True)
    limit_metadata_cache(access)
    return h5o.open(h5f.open(os.fsencode(path), h5f.ACC_RDONLY, access), b"/")


def limit_metadata_cache(holder: Any) -> None:
    """Fix the cache of a file or access list at a small size: growing costs time and memory."""
    cache = holder.get_mdc_config()
    cache.set_initial_size = True
    cache.initial_size = cache.min_size = cache.max_size = 256 << 10
    holder.set_mdc_config(cache)


def is_hdf5(path: Path) -> bool:
    """Whether a file has HDF5's signature, which may follow a user block."""
    with open(path, "rb") as file:
        for offset in (0, *(512 << shift for shift in range(12))):
            file.seek(offset)
            if file.read(len(SIGNATURE)) == SIGNATURE:
                return True
    return False


def require_sound_heaps(path: Path) -> bool:
    """Raise ValueError for the damage on which the HDF5 library would loop for ever.

    Text lies in "global heaps". The library walks a heap by its objects' sizes, and never gets past
    a size of zero. It holds the GIL meanwhile, so not even Ctrl-C would be answered. The result
    only marks the file as checked, for `InputFile.handle`.
    """
    with open(path, "rb") as file:
        size = file.seek(0, 2)
        for start in {0, max(0, size - _SEARCHED_BYTES)}:
            file.seek(start)
            data = file.read(_SEARCHED_BYTES)
            for heap in _HEAP.finditer(data):
                end = min(len(data), heap.start() + int.from_bytes(heap[1], "little"))
                if _stalls(data, heap.end(), end):
                    raise ValueError(f"its text at byte {start + heap.start():,} is damaged")
    return True


def _stalls(data: bytes, at: int, end: int) -> bool:
    while at + _HEAP_OBJECT.size <= end:
        number, size = _HEAP_OBJECT.unpack_from(data, at)
        # Object 0 is the free space, whose size counts its header. Sizes wrap at 64 bits.
        step = (_HEAP_OBJECT.size + -(-size // 8) * 8 if number else size) % (1 << 64)
        if step == 0:
            return True
        at += step
    return False
