"""Where an export keeps its record, and the digests that show whether it has changed since.

The record is JSON, and lies where the format's trainers do not look:

    a folder      the hidden file `.offlinekit.json`, which lists the size and digest of each file
    an HDF5 file  the root attribute `offlinekit`
    a zip file    a member that the archive does not list; the archive's comment gives its place

The record starts with the digest and size of the file that holds it. The digest is taken with zeros
in the place of those two. See `formats.record` for what else it says.
"""

import json
import mmap
import os
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import xxhash

from offlinekit.base import limits, runner
from offlinekit.base.messages import DataError
from offlinekit.base.types import Json, PathLike
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Hdf5File
from offlinekit.storage.inputs import digest_of_file, parse_json, read_text, reading

NAME = ".offlinekit.json"
ATTRIBUTE = "offlinekit"

_VERSION = 1
_OPENING = '{"offlinekit_digest": "'
_BLANK = "0" * 48
_DIGEST_LENGTH = 32
# A zip member's data follows a header of this size, and its name.
_ZIP_HEADER_BYTES = 30
_ZIP_COMMENT = re.compile(rb"offlinekit record: (\d{1,12}) bytes at (\d{1,18})\Z")
# What HDF5 may need beside the text, to store an attribute.
_HDF5_SPARE_BYTES = 64 << 10


def seal(path: Path, record: Json) -> None:
    """Add a record, and the digests, to a file or folder that was just written."""
    content = {"offlinekit_digest": _BLANK, "version": _VERSION, **record}
    if path.is_dir():
        names = _files_in(path)
        digests = runner.in_threads(digest_of_file, [path / name for name in names], "")
        content["files"] = {
            name: [(path / name).stat().st_size, digest]
            for name, digest in zip(names, digests, strict=True)
        }
    text = json.dumps(content, allow_nan=False)
    if len(text) > limits.MAX_LOADED_BYTES:
        raise DataError("The record of this export would pass 1 GiB. Export it in several parts.")

    holder = path / NAME if path.is_dir() else path
    if path.is_dir():
        holder.write_text(text)
    elif is_hdf5(path):
        _add_to_hdf5(path, text)
    else:
        _add_to_zip(path, text)
    place, digest = _own_digest(holder, _BLANK)
    with open(holder, "r+b") as file:
        file.seek(place)
        file.write(digest.encode())


def _add_to_hdf5(path: Path, text: str) -> None:
    # HDF5 may crash on a full disk, so the room is taken first. It gives back what it does not use.
    with open(path, "ab") as file:
        file.write(bytes(len(text) + _HDF5_SPARE_BYTES))
    # This run holds a lock on the file already.
    with h5py.File(path, "r+", locking=False, libver=("earliest", "v110")) as stored:
        stored.attrs[ATTRIBUTE] = text


def _add_to_zip(path: Path, text: str) -> None:
    """NumPy and Zarr would take a listed member for an array."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(NAME), text)
        entry = archive.filelist.pop()
        offset = entry.header_offset + _ZIP_HEADER_BYTES + len(NAME)
        archive.comment = f"offlinekit record: {entry.file_size} bytes at {offset}".encode()


def _own_digest(holder: Path, stated: str) -> tuple[int, str]:
    """Return where the digest `stated` lies in a file, and what should be there: see the top."""
    with open(holder, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        place = content.rfind((_OPENING + stated).encode()) + len(_OPENING)
        state = xxhash.xxh3_128()
        # Mapped pages would count as this process's memory, so the bytes are read in blocks.
        while file.tell() < place:
            state.update(file.read(min(1 << 20, place - file.tell())))
        state.update(_BLANK.encode())
        file.seek(place + len(_BLANK))
        for block in iter(lambda: file.read(1 << 20), b""):
            state.update(block)
        return place, f"{state.hexdigest()}{file.tell():016x}"


def _files_in(folder: Path) -> list[str]:
    """Return the files under a folder, but for what tools such as git and the Finder put there."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            # Zarr's own descriptions are hidden files.
            if not name.startswith(".") or name.startswith(".z"):
                names.append(Path(parent, name).relative_to(folder).as_posix())
    return sorted(names)


@dataclass(frozen=True)
class Seal:
    """An export as it is now, and its record.

    Attributes:
        path: The file or folder that was written.
    """

    path: Path
    record: Json

    @property
    def files(self) -> dict[str, tuple[int, str]]:
        """The size and digest that each file of a folder had."""
        return dict(self.record.get("files", {}))

    @property
    def size(self) -> int:
        """The bytes that were written."""
        if self.path.is_dir():
            return sum(size for size, _ in self.files.values())
        return self.path.stat().st_size

    def added(self) -> list[str]:
        """Return the files that were put into a folder since."""
        written = self.files
        return [name for name in _files_in(self.path) if name not in written]

    def resized(self) -> list[str]:
        """Return the files that are gone, or have another size. None is read."""
        if not self.path.is_dir():
            size = self.record["offlinekit_digest"][_DIGEST_LENGTH:]
            return [] if size == f"{self.path.stat().st_size:016x}" else [self.path.name]
        names = []
        for name, (size, _) in self.files.items():
            file = self.path / name
            if not file.is_file() or file.stat().st_size != size:
                names.append(name)
        return names

    def altered(self, most_bytes: float = float("inf")) -> list[str]:
        """Return the files that have other bytes, reading the smallest first, up to `most_bytes`.

        A folder's files must all be there: see `resized`.
        """
        holder = self.path / NAME if self.path.is_dir() else self.path
        stated = str(self.record["offlinekit_digest"])
        most_bytes -= holder.stat().st_size
        if most_bytes >= 0 and _own_digest(holder, stated)[1] != stated:
            return [holder.name]
        files, chosen = self.files, []
        for name in sorted(files, key=lambda name: files[name][0]):
            most_bytes -= files[name][0]
            if most_bytes >= 0:
                chosen.append(name)
        digests = runner.in_threads(digest_of_file, [self.path / name for name in chosen], "")
        return [name for name, now in zip(chosen, digests, strict=True) if now != files[name][1]]


def find(path: PathLike) -> Seal | None:
    """Return the seal of an export, or None if this is none.

    A part that is as good as the whole will do, such as the folder `1.0.0` of an RLDS export.
    """
    place = Path(os.path.abspath(path))
    if not place.exists():
        return None
    with reading(os.fspath(path)):
        own = _seal_at(place)
        if own is not None:
            return own
        for folder in place.parents[:2]:
            outer = _seal_at(folder) if os.path.isfile(folder / NAME) else None
            if outer is not None and _is_all_of(outer, place):
                return outer
    return None


def _is_all_of(outer: Seal, part: Path) -> bool:
    data = [outer.path / name for name in outer.files if not name.endswith(".json")]
    return all(file.is_relative_to(part) for file in data)


def _seal_at(path: Path) -> Seal | None:
    text = _stored_text(path)
    # Another tool may have packed a zip file again, and kept only its comment.
    if text is None or (path.is_file() and not text.startswith(_OPENING)):
        return None
    record: Json = parse_json(text, f"{path}: its record")
    if record["version"] > _VERSION:
        raise DataError(f"{path}: a newer offlinekit exported this. Upgrade offlinekit to read it.")
    for name in record.get("files", ()):
        if os.path.isabs(name) or ".." in name.split("/"):
            raise DataError(f"{path}: its record names a file outside it. Export it again.")
    return Seal(path, record)


def _stored_text(path: Path) -> str | None:
    if path.is_dir():
        return read_text(path / NAME) if (path / NAME).is_file() else None
    if not path.is_file():
        return None
    if is_hdf5(path):
        stored = Hdf5File(path).root.attrs(lambda name: name == ATTRIBUTE)
        return str(stored[ATTRIBUTE]) if stored else None
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - 80))
        place = _ZIP_COMMENT.search(file.read())
        if place is None:
            return None
        size, offset = map(int, place.groups())
        file.seek(offset)
        return file.read(min(size, limits.MAX_LOADED_BYTES)).decode(errors="replace")


def record_of(path: PathLike) -> Json | None:
    """Return an export's record, whose `dataset` is its manifest. No array is read."""
    found = find(path)
    return found.record if found else None


def faults(path: PathLike) -> list[str]:
    """Say which files of an export are no longer as they were written. All of them are read."""
    found = find(path)
    if found is None:
        return []
    changed = found.resized() or found.altered()
    return [f"{name} has changed since it was exported" for name in changed]


def is_unchanged(path: Path) -> bool:
    """Whether this is an export of ours, just as it was written. Only that may be replaced."""
    with suppress(DataError):
        found = find(path)
        if found is not None and found.path == Path(os.path.abspath(path)):
            return not (found.added() or found.resized() or found.altered())
    return False
