"""The cache of what was downloaded from `s3://`, `gs://` and `https://`.

Each address has a folder there:

    NAME            the copy of the file or folder
    .listing.json   the server's files when it was last asked, for when it cannot be reached
    .copied/KEY     for each file of the copy, its name and the version that it is of
    .partial/KEY    a download that has not finished, which the next run goes on with
    .in-use         locked by each run that reads the copy. Its time is that of the last use

Before a download, the folders that were used longest ago go until it fits the cache's limit.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from offlinekit.base.messages import DataError, UsageError, log
from offlinekit.storage import temporary
from offlinekit.storage.inputs import digest_of_lines
from offlinekit.storage.outputs import working_file

_IN_USE = ".in-use"
_LIMIT_VARIABLE = "OFFLINEKIT_CACHE_GB"
_DEFAULT_LIMIT_GB = "50"

# The locks on the folders that this process has read from. A dataset opens its files again and
# again, and goes to other processes, so they are held until this one ends.
_held: dict[Path, int] = {}


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("OFFLINEKIT_CACHE") or Path(caches, "offlinekit")).expanduser()


def make_room(size: int) -> None:
    """Remove copies that no run is using, the stalest first, until `size` more bytes fit."""
    limit = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    if not re.fullmatch(r"\d*\.?\d+", limit):
        raise UsageError(f"{_LIMIT_VARIABLE} is a number of gigabytes, such as 200, not {limit!r}.")
    homes = [lock.parent for lock in cache_folder().absolute().glob("*/.lock")]
    sizes = {home: _bytes_under(home) for home in homes}
    excess = sum(sizes.values()) + size - float(limit) * 1e9
    for home in sorted(homes, key=_last_use):
        if excess <= 0:
            break
        if _remove_if_unused(home):
            excess -= sizes[home]
            log.info(f"Removed {home}, to keep the cache within {_LIMIT_VARIABLE}={limit}.")


def _bytes_under(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # Another run may be changing this copy.
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def _last_use(home: Path) -> float:
    with suppress(OSError):
        return (home / _IN_USE).stat().st_mtime
    return 0.0


def _remove_if_unused(home: Path) -> bool:
    if home in _held:
        return False
    with suppress(OSError):
        os.close(os.open(home / _IN_USE, os.O_CREAT, 0o666))  # Release 0.1 made none.
        descriptor = temporary.lock(home / _IN_USE, if_unsupported=False)
        if descriptor is not None:
            # Renamed first, so that no run ever finds half a copy.
            try:
                aside = home.rename(temporary.name_beside(home))
            finally:
                os.close(descriptor)
            shutil.rmtree(aside, ignore_errors=True)
            return True
    return False


def _mark_in_use(home: Path) -> None:
    while True:
        home.mkdir(parents=True, exist_ok=True)
        (home / _IN_USE).touch()
        # This fails only in the instant in which another run removes the folder.
        descriptor = temporary.lock(home / _IN_USE, shared=True)
        if descriptor is not None:
            break
    if home in _held:
        os.close(_held[home])
    _held[home] = descriptor


class Version(NamedTuple):
    """What a server says of a file. With no `tag`, a copy cannot be known to be up to date."""

    size: int | None
    tag: str | None


class Copy:
    """The folder of one address. It is changed only inside `locked`.

    Attributes:
        root: The copy of the file or folder itself.
    """

    def __init__(self, address: str, base_name: str, where: str) -> None:
        key = digest_of_lines([address.rstrip("/")])[:16]
        self._home = cache_folder().absolute() / f"{base_name}-{key}"
        self._listing = self._home / ".listing.json"
        self._where = where
        self.root = self._home / base_name

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Runs that want the same address take turns, so each file is downloaded once."""
        try:
            _mark_in_use(self._home)
            for folder in (".copied", ".partial"):
                (self._home / folder).mkdir(parents=True, exist_ok=True)
            with open(self._home / ".lock", "w") as lock:
                with suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise DataError(
                f"{self._where}: cannot be copied to {self._home}: {error.strerror or error}. "
                "Make room there, or name another folder in OFFLINEKIT_CACHE."
            ) from error

    def note_listing(self, names: Iterable[str]) -> None:
        with working_file(self._listing) as path:
            path.write_text(json.dumps(sorted(names)))

    def last_listing(self) -> list[str] | None:
        if not self._listing.exists():
            return None
        names: list[str] = json.loads(self._listing.read_bytes())
        return names

    def versions(self) -> dict[str, Version]:
        """Return the version of each file that was copied."""
        found = {}
        for note in self._home.glob(".copied/[!.]*"):
            name, size, tag = json.loads(note.read_bytes())
            found[name] = Version(size, tag)
        return found

    def is_whole(self, name: str, version: Version) -> bool:
        file = self.root / name
        return file.is_file() and version.size in (None, file.stat().st_size)

    def remove(self, name: str) -> None:
        file = self.root / name
        file.unlink(missing_ok=True)
        self._note_of(name).unlink()
        with suppress(OSError):  # This stops at the first folder that is not empty.
            os.removedirs(file.parent)

    def started(self, name: str, version: Version) -> Path:
        """Return the file that holds what has arrived of this version, if anything has."""
        key = digest_of_lines([name])
        part = self._home / ".partial" / f"{key}-{digest_of_lines(map(str, version))}"
        for other in list(part.parent.glob(f"{key}-*")):
            if other != part:
                other.unlink()  # The start of a version that has since been replaced.
        part.touch()
        return part

    def finish(self, name: str, version: Version, part: Path) -> None:
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        # The note comes first: a copy with no note would never be found to be out of date.
        with working_file(self._note_of(name)) as note:
            note.write_text(json.dumps([name, *version]))
        part.replace(file)

    def _note_of(self, name: str) -> Path:
        return self._home / ".copied" / digest_of_lines([name])
