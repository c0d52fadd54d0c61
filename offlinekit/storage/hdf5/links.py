"""Where links, external storage and virtual datasets in an HDF5 input may lead.

Each can name any file on the machine, whose bytes would then end up in the output.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5f

from offlinekit.core.errors import DataError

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

    Each must be allowed and whole: HDF5 gives zeros, and no error, for what it does not find.
    """
    files: set[Path] = set()
    # (file, name) of each source that has been checked. Many parts may share one.
    checked: set[tuple[Path, str]] = set()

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
            if (path, name) not in checked:
                with h5py.File(path, "r") as file:
                    check(_stored_array(file, name, where).id, level + 1)
                checked.add((path, name))
            if target != ".":
                files.add(path)

    check(dataset, 0)
    return files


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
