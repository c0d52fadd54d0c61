"""Where links, external storage and virtual datasets in an HDF5 input may lead.

Each can name any file on the machine, whose bytes would then end up in the output.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5f, h5s

from offlinekit.core.errors import DataError
from offlinekit.core.types import Shape

_MOST_VIRTUAL_LEVELS = 8


def linked_file(holder: Any, target: bytes | str, allowed: Sequence[Path], where: str) -> Path:
    """Return the file that an external link in the group `holder` names, if it may be read."""
    own = Path(os.fsdecode(h5f.get_name(holder)))
    named = own.parent / os.fsdecode(target)
    if not named.exists():
        # An absolute path goes stale when its tree is moved, so for /a/b/c.h5 try b/c.h5, c.h5.
        tails = (Path(*named.parts[start:]) for start in range(1, len(named.parts)))
        moved = (folder / tail for tail in tails for folder in (own.parent, *allowed))
        named = next((path for path in moved if path.is_file() and not path.samefile(own)), named)
    return _permitted(named, target, allowed, where)


def _permitted(named: Path, target: bytes | str, allowed: Sequence[Path], where: str) -> Path:
    path = Path(os.path.realpath(named))
    if not path.exists():
        raise DataError(
            f"{where} leads to {os.fsdecode(target)}, which is missing. Put that file back."
        )
    if not path.is_file() or not any(path.is_relative_to(folder) for folder in allowed):
        raise DataError(
            f"{where} leads to {os.fsdecode(target)}, outside the input's own folder. "
            f"If you trust the file, allow that with --allow-links {path.parent}"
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
            path = _permitted(own if target == "." else own.parent / target, target, allowed, where)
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
    return len(last) == len(shape) and all(i < size for i, size in zip(last, shape, strict=True))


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
