"""`s3://`, `gs://` and `https://`, through fsspec. Each address has a folder in the cache:

NAME            the copy of the file or folder
.listing.json   the server's files when it was last asked, for when it cannot be reached
.copied/KEY     for each file of the copy, its name and the version that it is of
.partial/KEY    a download that has not finished, which the next run goes on with
"""

import fcntl
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from offlinekit.base import limits
from offlinekit.base.messages import (
    Advance,
    DataError,
    OfflinekitError,
    counted,
    import_extra,
    log,
    progress,
)
from offlinekit.storage import download
from offlinekit.storage import outputs as atomic
from offlinekit.storage.inputs import digest_of_lines
from offlinekit.storage.remote.base import Remote, cause_of, for_each, is_safe

# An object store is asked for this much at a time. A web server sends a file in one stream.
_RANGE_BYTES, _STREAM_BYTES = 16 << 20, 256 << 10
# Where fsspec puts what tells one version of a file from another, the surest first.
_VERSION_KEYS = ("generation", "ETag", "Content-MD5", "Digest", "Last-Modified")


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("OFFLINEKIT_CACHE") or Path(caches, "offlinekit")).expanduser()


class _Version(NamedTuple):
    """What a server says of a file. With no `tag`, a copy cannot be known to be up to date."""

    size: int | None
    tag: str | None

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "_Version":
        tag = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
        return cls(details.get("size"), tag)


class StoredFiles(Remote):
    """An address that fsspec reads."""

    def __init__(self, address: str) -> None:
        self._address, self._is_web = address, address.startswith("http")
        parts = urlsplit(address)
        public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.where = public if self._is_web else address
        last = self.where.rstrip("/").rpartition("/")[2]
        last = unquote(last) if self._is_web else last
        self.base_name = last.lstrip(".").replace("/", "-")[-100:] or "data"
        key = digest_of_lines([address.rstrip("/")])[:16]
        self._home = cache_folder().absolute() / f"{self.base_name}-{key}"
        self._root = self._home / self.base_name

        # By name. That of a file on a web server is asked for only if the file is wanted.
        self._versions: dict[str, _Version | None] = {}
        self._fetched: set[str] = set()
        self._is_online = True
        # Set on a failure or Ctrl-C, to end the downloads in other threads.
        self._stop = threading.Event()
        self._list_or_recall()
        self.names = sorted(self._versions)

    def _list_or_recall(self) -> None:
        listing = self._home / ".listing.json"
        try:
            self._versions = self._list()
        except OfflinekitError:
            raise
        except Exception as error:
            if _is_refusal(error) or not listing.exists():
                raise _failure(self.where, error) from error
            cause = cause_of(error.__cause__ or error)
            log.warning(f"{self.where}: reading the earlier copy, as the server fails: {cause}.")
            self._is_online = False
            self._versions = dict.fromkeys(json.loads(listing.read_bytes()))
            return
        with self._locked(), atomic.working_file(listing) as path:
            path.write_text(json.dumps(sorted(self._versions)))

    def _list(self) -> dict[str, _Version | None]:
        self._system, details = _connect(self._address)
        if self._is_web and details.get("mimetype") == "text/html":
            found: dict[str, _Version | None] = dict.fromkeys(self._linked_files("", 0))
            if not found:
                raise DataError(
                    f"{self.where}: this is a web page that lists no files. Give the address of "
                    "the file itself, or hf://datasets/OWNER/NAME for a dataset on the Hub."
                )
            return found
        if details["type"] == "file":
            return {"": _Version.of(details)}
        prefix = self._address.partition("://")[2].rstrip("/") + "/"
        files = self._system.find(self._address, detail=True)
        found = {path.removeprefix(prefix): _Version.of(each) for path, each in files.items()}
        return {name: version for name, version in found.items() if is_safe(name)}

    def _linked_files(self, folder: str, depth: int) -> Iterator[str]:
        """Follow a web server's index pages, downwards only."""
        page = self._url(folder).rstrip("/") + "/"
        for link in self._system.ls(page, detail=False) if depth < limits.MAX_NESTING else ():
            relative = link.removeprefix(page).removeprefix("./")
            name = f"{folder}/{unquote(relative)}".strip("/")
            if not re.fullmatch(r"[^/?#]+/?", relative) or not is_safe(name):
                continue
            yield from self._linked_files(name, depth + 1) if link.endswith("/") else [name]

    def _url(self, name: str) -> str:
        inner = quote(name) if self._is_web else name
        return f"{self._address.rstrip('/')}/{inner}" if name else self._address

    def _version(self, name: str) -> _Version:
        version = self._versions[name] or self._current_version(name)
        self._versions[name] = version
        return version

    def _current_version(self, name: str) -> _Version:
        self._system.invalidate_cache(self._url(name))
        return _Version.of(self._system.info(self._url(name)))

    def fetch(self, names: Iterable[str]) -> Path:
        wanted = [name for name in self._among_ours(names) if name not in self._fetched]
        with self._locked():
            copied = self._sound_copies()
            absent = [name for name in wanted if name not in copied]
            if absent and not self._is_online:
                raise DataError(
                    f"{self._place(absent[0])} is not in the earlier copy. Check the connection."
                )
            if absent:
                self._download_all(absent)
        self._fetched.update(wanted)
        return self._root

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Runs that want the same address take turns, so each file is downloaded once."""
        try:
            for folder in (".copied", ".partial"):
                (self._home / folder).mkdir(parents=True, exist_ok=True)
            with open(self._home / ".lock", "w") as lock:
                with suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise DataError(
                f"{self.where}: cannot be copied to {self._home}: {error.strerror or error}. "
                "Make room there, or name another folder in OFFLINEKIT_CACHE."
            ) from error

    def _sound_copies(self) -> set[str]:
        """Return the files that are up to date, having removed any others, lest they be read."""
        notes = {path: json.loads(path.read_bytes()) for path in self._home.glob(".copied/[!.]*")}
        if self._is_online:
            listed = [name for name, *_ in notes.values() if name in self._versions]
            for_each(partial(self._with_retries, self._version), listed)
        sound = set()
        for note, (name, size, tag) in notes.items():
            copy = self._root / name
            is_current = tag is not None and self._versions.get(name) == (size, tag)
            is_whole = copy.is_file() and size in (None, copy.stat().st_size)
            if is_whole and (is_current or name in self._fetched or not self._is_online):
                sound.add(name)
                continue
            copy.unlink(missing_ok=True)
            note.unlink()
            with suppress(OSError):  # This stops at the first folder that is not empty.
                os.removedirs(copy.parent)
        return sound

    def _download_all(self, names: list[str]) -> None:
        versions = for_each(partial(self._with_retries, self._version), names)
        size = sum(version.size or 0 for version in versions)
        files = counted(len(names), "file")
        log.info(f"{self.where}: downloading {files}, {size / 1e6:,.1f} MB, to {self._root}.")
        try:
            with progress("Downloading", size or None, "B") as advance:
                for_each(partial(self._download, advance), names)
        except BaseException:
            self._stop.set()
            raise

    def _download(self, advance: Advance, name: str) -> None:
        version, key = self._version(name), digest_of_lines([name])
        part = self._home / ".partial" / f"{key}-{digest_of_lines(map(str, version))}"
        for other in set(part.parent.glob(f"{key}-*")) - {part}:
            other.unlink()  # The start of a version that has since been replaced.
        part.touch()
        advance(part.stat().st_size)
        self._with_retries(partial(self._go_on, part, advance), name, part)
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        # The note comes first: a copy with no note would never be found to be out of date.
        with atomic.working_file(self._home / ".copied" / key) as note:
            note.write_text(json.dumps([name, *version]))
        part.replace(self._root / name)

    def _go_on(self, part: Path, advance: Advance, name: str) -> None:
        """Download what `part` still lacks."""
        version = self._version(name)
        start = part.stat().st_size if version.tag and version.size else 0
        with open(part, "r+b") as file:
            for piece in self._pieces(name, start, file):
                try:
                    file.write(piece)
                    file.flush()
                except OSError as error:
                    raise _DiskError from error
                advance(len(piece))
                if self._stop.is_set():
                    raise DataError("Another download failed.")
            size = file.tell()
        is_changed = start > 0 and self._current_version(name) != version
        if is_changed or size > (version.size or size):
            part.unlink()
            raise DataError(f"{self._place(name)} changed while it was downloaded. Run this again.")
        if size < (version.size or 0):
            raise ConnectionError(f"the connection closed after {size:,} bytes")

    def _pieces(self, name: str, start: int, file: Any) -> Iterator[bytes]:
        """Yield a file's bytes from `start` if the server can, having cut `file` to match."""
        url = self._url(name)
        if start or not self._is_web:
            # fsspec raises ValueError where a web server sends the whole file in place of a range.
            no_ranges = (ValueError,) if self._is_web else ()
            with suppress(*no_ranges):
                file.truncate(file.seek(start))
                with self._system.open(url, cache_type="none") as source:
                    source.seek(start)
                    while piece := source.read(min(_RANGE_BYTES, source.size - source.tell())):
                        yield piece
                return
        file.truncate(file.seek(0))
        with self._system.open(url, block_size=0) as source:
            yield from iter(partial(source.read, _STREAM_BYTES), b"")

    def _with_retries(
        self, attempt: Callable[[str], Any], name: str, part: Path | None = None
    ) -> Any:
        """Try again after each pause, and start counting afresh whenever `part` has grown."""
        pauses, furthest = list(download.PAUSES), 0
        while True:
            try:
                return attempt(name)
            except OfflinekitError:
                raise
            except _DiskError as error:
                raise error.__cause__ or error from None
            except Exception as error:
                if part and part.stat().st_size > furthest:
                    pauses, furthest = list(download.PAUSES), part.stat().st_size
                if _is_refusal(error) or not pauses or self._stop.is_set():
                    raise _failure(self._place(name), error) from error
                time.sleep(pauses.pop(0))


class _DiskError(Exception):
    """Carries a failure to write past the handling of the network's, which are OSErrors too."""


def _connect(address: str) -> tuple[Any, Mapping[str, Any]]:
    """Return an fsspec file system for an address, and what it says is there."""
    scheme = address.partition("://")[0]
    purpose = f"Reading from {scheme}://"
    # A file system that fsspec has kept would also have kept its listings.
    options: dict[str, Any] = {"skip_instance_cache": True}
    if scheme == "s3":
        make = import_extra("s3fs", "s3", purpose).S3FileSystem
        from botocore.exceptions import NoCredentialsError

        with suppress(NoCredentialsError):
            return (system := make(**options)), system.info(address)
        system = make(anon=True, **options)  # Public buckets need none.
    elif scheme == "gs":
        system = import_extra("gcsfs.core", "gcs", purpose).GCSFileSystem(**options)
    else:
        seconds = download.TIMEOUT_SECONDS
        aiohttp = import_extra("aiohttp", "http", purpose)
        timeout = aiohttp.ClientTimeout(total=None, sock_read=seconds, sock_connect=seconds)
        system = import_extra("fsspec.implementations.http", "http", purpose).HTTPFileSystem(
            client_kwargs={"timeout": timeout, "trust_env": True},
            # An address that is already quoted must not be quoted anew: that spoils a signature.
            encoded=address.isascii() and " " not in address,
            headers={"Accept-Encoding": "identity"},
            simple_links=False,
            **options,
        )
    return system, system.info(address)


def _is_refusal(error: Exception) -> bool:
    """Whether the server answered that a file is absent or private, so that no retry can help."""
    # fsspec reports any failure of a web server as FileNotFoundError, with the real one as cause.
    cause = error.__cause__
    if status := getattr(cause, "status", getattr(error, "status", getattr(error, "code", None))):
        return status in (400, 401, 403, 404, 410)
    return isinstance(error, FileNotFoundError | PermissionError) and not isinstance(cause, OSError)


def _failure(where: str, error: Exception) -> DataError:
    if _is_refusal(error):
        return DataError(
            f"{where}: there is no such file or folder, or it is private. Check the address, and "
            "your credentials."
        )
    return DataError(
        f"{where}: cannot be downloaded: {cause_of(error.__cause__ or error)}. Check the "
        "connection and run this again: what has arrived is kept."
    )
