"""Recognises and opens HDF5 inputs."""

import gc
import os
from pathlib import Path
from typing import Any

from h5py import h5f, h5o, h5p

from offlinekit.core.errors import DataError
from offlinekit.storage import cache
from offlinekit.storage.files import stamp_of

SIGNATURE = b"\x89HDF\r\n\x1a\n"

# By device and inode: HDF5's number for the latest opening, and the file's stamp at its start.
_openings: dict[tuple[int, int], tuple[object, str]] = {}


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
    status, root = path.stat(), _open(path)
    inode, opening = (status.st_dev, status.st_ino), (root.fileno, stamp_of(status))
    number, stamp = _openings.get(inode, opening)
    if number == opening[0] and stamp != opening[1]:
        return None
    _openings[inode] = opening
    return root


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
