"""Knows an output again without reading it, as long as it lies untouched where it was written.

A *mark* is an extended attribute of the file or folder. It says what kind of output that is, and
sums up its files. It is no part of the content, so the same arrays still give the same bytes. A
copy has none, and nor has anything on a disk without such attributes: there the content must tell.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from offlinekit.storage.inputs import digest_of_file, digest_of_lines, stamp_of

_ATTRIBUTE = "user.offlinekit"
# A small output can be changed within one tick of the disk's clock, so its bytes are hashed.
_MOST_HASHED_BYTES = 1 << 20
RESUME_NOTES = ".resume.json"
# Hidden files that are part of an output. Any other, such as `.git`, is the user's.
_OWN_HIDDEN_NAMES = (".offlinekit", RESUME_NOTES, ".zarray", ".zattrs", ".zgroup", ".zmetadata")


def is_users(name: str) -> bool:
    """Whether a file or folder of this name, inside an output, is kept when that is replaced."""
    return name.startswith(".") and not name.startswith(_OWN_HIDDEN_NAMES)


def files_of(output: Path) -> dict[str, Path]:
    """Return an output's files by their paths from it, in order. A file has the one path ""."""
    if not output.is_dir():
        return {"": output}
    return dict(sorted(_files_under(output, "")))


def _files_under(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_users(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _files_under(Path(entry), f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, Path(entry)


def state_of(output: Path) -> str:
    """Return text that changes when any file of an output does, or one is added or removed."""
    files = files_of(output)
    statuses = {name: path.lstat() for name, path in files.items()}
    is_small = sum(status.st_size for status in statuses.values()) <= _MOST_HASHED_BYTES
    lines = []
    for name, path in files.items():
        if is_small and path.is_file():
            lines.append(f"{name} {digest_of_file(path)}")
        else:
            lines.append(f"{name} {stamp_of(statuses[name])}")
    return digest_of_lines(lines)


def mark(output: Path, kind: str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(output, _ATTRIBUTE, f"{state_of(output)} {kind}".encode())


def is_marked(output: Path, kind: str | None) -> bool:
    """Whether we wrote this, as `kind` if one is given, and it is still as it was."""
    if sys.platform == "linux":
        with suppress(OSError):
            mark = os.getxattr(output, _ATTRIBUTE).decode(errors="replace")
            state, _, marked_kind = mark.partition(" ")
            return kind in (None, marked_kind) and state == state_of(output)
    return False
