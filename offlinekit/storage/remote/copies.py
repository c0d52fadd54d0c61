"""The cache of what was downloaded from `s3://`, `gs://` and `https://`.

Each address has a folder there:

    NAME            the copy of the file or folder
    .listing.json   the server's files when it was last asked, for when it cannot be reached
    .copied/KEY     for each file of the copy, its name and the version that it is of
    .partial/KEY    a download that has not finished, which the next run goes on with
    .in-use/RUN     for each run that has read the copy. The folder's time is that of the last

RUN is the name of a file in the cache's own folder, which is there for as long as the run lives.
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

# By cache: the file that stands for this run. A dataset opens its files again and again, and goes
# to other processes, so a copy counts as in use until this one ends.
_runs: dict[Path, Path] = {}
# The size of each address's folder. A list of many addresses must not measure all for each.
_sizes: dict[Path, int] = {}


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("OFFLINEKIT_CACHE") or Path(caches, "offlinekit")).expanduser()


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    with open(folder / ".lock", "w") as lock:
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _mark_in_use(home: Path) -> None:
    cache = home.parent
    cache.mkdir(parents=True, exist_ok=True)
    if cache not in _runs or not _runs[cache].exists():
        _runs[cache] = temporary.until_exit("run", cache)
    with _taking_turns(cache):
        (home / _IN_USE).mkdir(parents=True, exist_ok=True)
        for run in os.listdir(home / _IN_USE):
            if not (cache / run).exists():
                (home / _IN_USE / run).unlink()
        (home / _IN_USE / _runs[cache].name).touch()


def _make_room(cache: Path) -> None:
    """Remove copies that no run is using, the stalest first, until the cache fits its limit."""
    limit = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    if not re.fullmatch(r"\d*\.?\d+", limit):
        raise UsageError(f"{_LIMIT_VARIABLE} is a number of gigabytes, such as 200, not {limit!r}.")
    # The user may have named a folder that holds other things too.
    homes = [cache / name for name in os.listdir(cache) if re.fullmatch(r".+-[0-9a-f]{16}", name)]
    excess = sum(map(_size_of, homes)) - float(limit) * 1e9
    if excess <= 0:
        return
    temporary.sweep(cache)  # This takes the files of runs that were killed.
    for home in sorted(homes, key=_last_use):
        if excess > 0 and _remove_if_unused(home):
            excess -= _sizes.pop(home)
            log.info(f"Removed {home}, to keep the cache within {_LIMIT_VARIABLE}={limit}.")


def _size_of(home: Path) -> int:
    if home not in _sizes:
        _sizes[home] = 0
        for parent, _, names in os.walk(home):
            for name in names:
                with suppress(FileNotFoundError):  # Another run may be changing this copy.
                    _sizes[home] += os.lstat(os.path.join(parent, name)).st_size
    return _sizes[home]


def _last_use(home: Path) -> float:
    with suppress(OSError):
        return (home / _IN_USE).stat().st_mtime
    return 0.0


def _remove_if_unused(home: Path) -> bool:
    with _taking_turns(home.parent):
        if not (home / ".copied").is_dir():
            return False
        if any((home.parent / run.name).exists() for run in home.glob(f"{_IN_USE}/*")):
            return False
        # Renamed first, so that no run ever finds half a copy.
        aside = home.rename(temporary.name_beside(home))
    shutil.rmtree(aside, ignore_errors=True)
    return True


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
            with _taking_turns(self._home):
                yield
        except OSError as error:
            raise DataError(
                f"{self._where}: cannot be copied to {self._home}: {error.strerror or error}. "
                "Make room there, or name another folder in OFFLINEKIT_CACHE."
            ) from error

    def make_room(self, size: int) -> None:
        """Make room in the cache for `size` more bytes of this copy."""
        _sizes.pop(self._home, None)
        _sizes[self._home] = _size_of(self._home) + size
        _make_room(self._home.parent)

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
