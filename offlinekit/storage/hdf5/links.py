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


def require_permitted(
    holder: Any, target: bytes | str, allowed: Sequence[Path], where: str
) -> Path:
    """Return the file that an object of `holder`'s file names, if it may be read."""
    own = Path(os.fsdecode(h5f.get_name(holder)))
    named = own.parent / os.fsdecode(target)
    if not named.exists():
        # An absolute path goes stale when its tree is moved, so look for its tails.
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


def require_sources_permitted(
    dataset: Any, plist: Any, allowed: Sequence[Path], where: str, level: int = 0
) -> None:
    """Check each file from which a dataset with external storage, or a virtual one, is read."""
    for index in range(plist.get_external_count()):
        target, offset, size = plist.get_external(index)
        # HDF5 takes a relative name from the working folder, and pads a short file with zeros.
        path = _permitted(Path(os.fsdecode(target)), target, allowed, where)
        if size != h5f.UNLIMITED and path.stat().st_size < offset + size:
            raise DataError(f"{where} is stored in {path.name}, which is cut short. Copy it again.")
    if plist.get_layout() != h5d.VIRTUAL:
        return
    if level == _MOST_VIRTUAL_LEVELS:
        raise DataError(f"{where} is a virtual dataset that leads in a circle. Make it again.")
    for index in range(plist.get_virtual_count()):
        target = plist.get_virtual_filename(index)
        own_file = Path(os.fsdecode(h5f.get_name(dataset)))
        # HDF5 finds these files itself, so one that has moved would read as zeros.
        named = own_file if target == "." else own_file.parent / target
        path = _permitted(named, target, allowed, where)
        _require_stored(path, plist.get_virtual_dsetname(index), allowed, where, level)


def _require_stored(path: Path, name: str, allowed: Sequence[Path], where: str, level: int) -> None:
    # A virtual dataset whose source cannot be found reads as zeros, with no error.
    with h5py.File(path, "r") as file:
        node = file
        for part in filter(None, name.split("/")):
            if not isinstance(node.get(part, getlink=True), h5py.HardLink):
                raise DataError(
                    f"{where} is a virtual dataset whose source, {name} in {path.name}, is missing "
                    "or is a link. Store the array in the file itself."
                )
            node = node[part]
        require_sources_permitted(node.id, node.id.get_create_plist(), allowed, where, level + 1)
