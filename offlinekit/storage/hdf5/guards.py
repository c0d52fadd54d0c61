"""Opens HDF5 inputs, and refuses those that the library would misread or hang on.

It also says where links, external storage and virtual datasets may lead. Each can name any file on
the machine, whose bytes would then end up in the output.
"""

import gc
import math
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5f, h5o, h5p, h5s
from h5py._objects import phil

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Shape
from offlinekit.storage import cache
from offlinekit.storage.inputs import stamp_of

# Other files that an input leads to

_MOST_VIRTUAL_LEVELS = 8


def linked_file(holder: Any, target: bytes | str, allowed: Sequence[Path], where: str) -> Path:
    """Return the file that an external link in the group `holder` names, if it may be read."""
    own = Path(os.fsdecode(h5f.get_name(holder)))
    named = own.parent / os.fsdecode(target)
    if not named.exists():
        named = _moved_file(named, own, allowed) or named
    return _permitted(named, target, allowed, where)


def _moved_file(named: Path, own: Path, allowed: Sequence[Path]) -> Path | None:
    """An absolute path goes stale when its tree is moved, so for /a/b/c.h5 try b/c.h5, c.h5."""
    for start in range(1, len(named.parts)):
        for folder in (own.parent, *allowed):
            path = folder.joinpath(*named.parts[start:])
            if path.is_file() and not path.samefile(own):
                return path
    return None


def _permitted(named: Path, target: bytes | str, allowed: Sequence[Path], where: str) -> Path:
    path = Path(os.path.realpath(named))
    if not path.exists():
        raise DataError(
            f"{where} leads to {os.fsdecode(target)}, which is missing. Put that file back."
        )
    if not path.is_file() or not any(path.is_relative_to(folder) for folder in allowed):
        raise DataError(
            f"{where} leads to {os.fsdecode(target)}, outside the input's own folder. "
            "If you trust the file, allow that with " + Setting("allow_links", [str(path.parent)])
        )
    return path


def source_files(dataset: Any, allowed: Sequence[Path], where: str) -> set[Path]:
    """Return the other files from which a virtual dataset, or one with external storage, is read.

    Each must be allowed and whole: for what it lacks HDF5 gives zeros or stray bytes, not errors.
    """
    files: set[Path] = set()
    # By file and name, for each source that has been checked. Many parts may share one.
    shapes: dict[tuple[Path, str], Shape] = {}

    def check(dataset: Any, level: int) -> None:
        plist = dataset.get_create_plist()
        for index in range(plist.get_external_count()):
            files.add(_external_file(plist.get_external(index), allowed, where))
        if plist.get_layout() != h5d.VIRTUAL:
            return
        if level == _MOST_VIRTUAL_LEVELS:
            raise DataError(f"{where} is a virtual dataset that leads in a circle. Make it again.")
        own = Path(os.fsdecode(h5f.get_name(dataset)))
        for index in range(plist.get_virtual_count()):
            target, name = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
            # HDF5 finds these files itself, so one that has moved cannot be looked for.
            named = own if target == "." else own.parent / target
            path = _permitted(named, target, allowed, where)
            if (path, name) not in shapes:
                with h5py.File(path, "r") as file:
                    source = _stored_array(file, name, where)
                    check(source.id, level + 1)
                    shapes[path, name] = source.shape
            if not _covers(shapes[path, name], plist, index):
                raise DataError(
                    f"{where} is a virtual dataset whose source, {name} in {path.name}, is smaller "
                    "than it was. Put that file back, or make this one again."
                )
            if target != ".":
                files.add(path)

    check(dataset, 0)
    return files


def _covers(shape: Shape, plist: Any, index: int) -> bool:
    """Whether a source of this shape has all that one part of a virtual dataset takes from it."""
    taken, filled = plist.get_virtual_srcspace(index), plist.get_virtual_vspace(index)
    if taken.get_select_type() == h5s.SEL_ALL:
        return bool(filled.get_select_npoints() <= math.prod(shape))
    if taken.get_select_type() == h5s.SEL_NONE or _is_unlimited(taken):
        return True
    _, last = taken.get_select_bounds()
    if len(last) != len(shape):
        return False
    return all(place < size for place, size in zip(last, shape, strict=True))


def _is_unlimited(selection: Any) -> bool:
    """Whether a selection takes as many rows as its source has, however it grows."""
    if not selection.is_regular_hyperslab():
        return False
    _, _, count, block = selection.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)


def _external_file(entry: tuple[bytes, int, int], allowed: Sequence[Path], where: str) -> Path:
    target, offset, size = entry
    # HDF5 takes a relative name from the working folder.
    path = _permitted(Path(os.fsdecode(target)), target, allowed, where)
    if size != h5f.UNLIMITED and path.stat().st_size < offset + size:
        raise DataError(f"{where} is stored in {path.name}, which is cut short. Copy it again.")
    return path


def _stored_array(file: Any, name: str, where: str) -> Any:
    node = file
    for part in filter(None, name.split("/")):
        if not isinstance(node.get(part, getlink=True), h5py.HardLink):
            raise DataError(
                f"{where} is a virtual dataset whose source, {name} in {Path(file.filename).name}, "
                "is missing or is a link. Store the array in the file itself."
            )
        node = node[part]
    return node


# Opening

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# It stands at the start, or after a user block, whose size is a power of two.
_SIGNATURE_OFFSETS = [0] + [512 << doublings for doublings in range(12)]
_TAR_MARK = slice(257, 262)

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
    root = _open_if_current(path)
    if root is None:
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
    stamp = stamp_of(path.stat())
    root = _open(path)
    stamp_at_opening = _stamps_at_opening.setdefault(root.fileno, stamp)
    return root if stamp_at_opening == stamp else None


def _forget_closed_files() -> None:
    known = set(_stamps_at_opening)
    # With h5py's lock, no other thread closes a handle between the listing and the question.
    with phil:
        handles = h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET)
        still_open = {handle.fileno for handle in handles}
    for number in known - still_open:
        _stamps_at_opening.pop(number, None)


def _require_no_archive(path: Path) -> None:
    """The library takes a tar's header for a user block, and would read the first file alone."""
    with open(path, "rb", buffering=0) as file:
        head = file.read(_TAR_MARK.stop)
    if head.startswith(SIGNATURE) or head[_TAR_MARK] != b"ustar":
        return
    import tarfile

    with tarfile.open(path) as archive:
        count = sum(not member.isdir() for member in archive)
    if count > 1:
        raise DataError(f"{path.name}: this is a tar archive of {count:,} files. Unpack it first.")


def _open(path: Path) -> Any:
    _require_no_archive(path)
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
    config = holder.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = 256 << 10
    holder.set_mdc_config(config)


def is_hdf5(path: Path) -> bool:
    """Whether a file has HDF5's signature, which may follow a user block."""
    with open(path, "rb") as file:
        for offset in _SIGNATURE_OFFSETS:
            file.seek(offset)
            found = file.read(len(SIGNATURE))
            if found in (SIGNATURE, b""):
                return bool(found)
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


def padded(size: int) -> int:
    """Return the room that HDF5 gives to `size` bytes: the next multiple of 8."""
    return (size + 7) // 8 * 8


def _stalls(data: bytes, at: int, end: int) -> bool:
    while at + _HEAP_OBJECT.size <= end:
        number, size = _HEAP_OBJECT.unpack_from(data, at)
        # Object 0 is the free space, whose size counts its header.
        step = size if number == 0 else _HEAP_OBJECT.size + padded(size)
        step %= 1 << 64  # The library's sizes wrap around.
        if step == 0:
            return True
        at += step
    return False
