"""`s3://`, `gs://` and `https://`, through fsspec. They are read from `copies`."""

import re
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from offlinekit.base import limits
from offlinekit.base.messages import Advance, DataError, counted, import_extra, log, progress, warn
from offlinekit.storage import download
from offlinekit.storage.download import Reply, ServerError, asking_server
from offlinekit.storage.remote.base import Remote, for_each, is_safe
from offlinekit.storage.remote.copies import Copy, Version

# An object store is asked for this much at a time. A web server sends a file in one stream.
_RANGE_BYTES = 16 << 20
# Where fsspec puts what tells one version of a file from another, the surest first.
_VERSION_KEYS = ("generation", "ETag", "Content-MD5", "Digest", "Last-Modified")


# The parameters that sign an address, and those that come with them, as S3, CloudFront, GCS and
# Azure name them. They say who may read a file and until when. Any other may say which file it is.
_SIGNATURE = re.compile(r"(x-amz-|x-goog-)?signature|sig", re.IGNORECASE)
_PART_OF_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eiprstv]|sip|spr|srt|sk[a-z]+",
    re.IGNORECASE,
)


class StoredFiles(Remote):
    """An address that fsspec reads."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.where = _without_secrets(address)
        last = self.where.rstrip("/").rpartition("/")[2]
        if _is_web(address):
            last = unquote(last)
        self.base_name = last.lstrip(".").replace("/", "-")[-100:] or "data"
        self._copy = Copy(_unsigned(address), self.base_name, self.where)

        # By name. That of a file on a web server is asked for only if the file is wanted.
        self._versions: dict[str, Version | None] = {}
        self._fetched: set[str] = set()
        self._is_online = True
        # Set on a failure or Ctrl-C, to end the downloads in other threads.
        self._stop = threading.Event()
        self._list_or_recall()
        self.names = sorted(self._versions)

    def _list_or_recall(self) -> None:
        earlier = self._copy.last_listing()
        try:
            self._versions = download.asked(self._list, self.where, has_copy=earlier is not None)
        except ServerError as error:
            if error.is_refusal or earlier is None:
                raise _cannot_download(self.where, error) from error
            message = f"{self.where}: reading the earlier copy, as the server fails: {error}."
            warn("earlier-copy", message)
            self._is_online = False
            self._versions = dict.fromkeys(earlier)
            return
        with self._copy.locked():
            self._copy.note_listing(self._versions)

    def _list(self) -> dict[str, Version | None]:
        self._system, details = _connect(self._address)
        found: dict[str, Version | None] = {}
        if _is_web(self._address) and details.get("mimetype") == "text/html":
            found = dict.fromkeys(self._linked_files("", 0))
            if not found:
                raise DataError(
                    f"{self.where}: this is a web page that lists no files. Give the address of "
                    "the file itself, or hf://datasets/OWNER/NAME for a dataset on the Hub."
                )
            return found
        if details["type"] == "file":
            return {"": _version_in(details)}
        prefix = self._address.partition("://")[2].rstrip("/") + "/"
        for path, details in self._system.find(self._address, detail=True).items():
            name = path.removeprefix(prefix)
            if is_safe(name):
                found[name] = _version_in(details)
        return found

    def _linked_files(self, folder: str, depth: int) -> Iterator[str]:
        """Follow a web server's index pages, downwards only."""
        if depth >= limits.MAX_NESTING:
            return
        page = self._url(folder).rstrip("/") + "/"
        for link in self._system.ls(page, detail=False):
            relative = link.removeprefix(page).removeprefix("./")
            name = f"{folder}/{unquote(relative)}".strip("/")
            if not re.fullmatch(r"[^/?#]+/?", relative) or not is_safe(name):
                continue
            if link.endswith("/"):
                yield from self._linked_files(name, depth + 1)
            else:
                yield name

    def _url(self, name: str) -> str:
        if not name:
            return self._address
        inner = quote(name) if _is_web(self._address) else name
        return f"{self._address.rstrip('/')}/{inner}"

    def _version(self, name: str) -> Version:
        version = self._versions[name]
        if version is None:
            place = self._place(name)
            try:
                version = download.asked(lambda: _version_now(self._system, self._url(name)), place)
            except ServerError as error:
                raise _cannot_download(place, error) from error
            self._versions[name] = version
        return version

    def fetch(self, names: Iterable[str]) -> Path:
        wanted = [name for name in self._among_ours(names) if name not in self._fetched]
        with self._copy.locked():
            copied = self._sound_copies()
            absent = [name for name in wanted if name not in copied]
            if absent and not self._is_online:
                raise DataError(
                    f"{self._place(absent[0])} is not in the earlier copy. Check the connection."
                )
            if absent:
                self._download_all(absent)
        self._fetched.update(wanted)
        return self._copy.root

    def _sound_copies(self) -> set[str]:
        """Return the files that are up to date, having removed any others, lest they be read."""
        copied = self._copy.versions()
        if self._is_online:
            for_each(self._version, [name for name in copied if name in self._versions])
        sound = set()
        for name, version in copied.items():
            if self._copy.is_whole(name, version) and self._is_current(name, version):
                sound.add(name)
            else:
                self._copy.remove(name)
        return sound

    def _is_current(self, name: str, copied: Version) -> bool:
        if name in self._fetched or not self._is_online:
            return True
        return copied.tag is not None and self._versions.get(name) == copied

    def _download_all(self, names: list[str]) -> None:
        size = sum(version.size or 0 for version in for_each(self._version, names))
        self._copy.make_room(size)
        files = counted(len(names), "file")
        log.info(f"{self.where}: downloading {files}, {size / 1e6:,.1f} MB, to {self._copy.root}.")
        try:
            with progress("Downloading", size or None, "B") as advance:
                for_each(partial(self._download, advance), names)
        except BaseException:
            self._stop.set()
            raise

    def _download(self, advance: Advance, name: str) -> None:
        version, place = self._version(name), self._place(name)
        part = self._copy.started(name, version)
        advance(part.stat().st_size)
        source = _StoredFile(self._system, self._url(name), version, place, advance, self._stop)
        try:
            download.transfer(source, part)
        except ServerError as error:
            raise _cannot_download(place, error) from error
        self._copy.finish(name, version, part)


class _StoredFile(download.Source):
    """One version of a file."""

    def __init__(
        self,
        system: Any,
        url: str,
        version: Version,
        label: str,
        advance: Advance,
        stop: threading.Event,
    ) -> None:
        self._system, self._url, self._version = system, url, version
        self.label, self._advance, self._stop = label, advance, stop

    def send(self, start: int) -> Reply:
        size, tag = self._version
        if not (tag and size):
            start = 0
        if not _is_web(self._url):
            return Reply(start, size, self._watched(self._ranges(start)))
        if start:
            ranges = self._ranges(start)
            # fsspec raises ValueError where a web server sends the whole file in place of a range.
            with asking_server(), suppress(ValueError):
                first = next(ranges, b"")
                return Reply(start, size, self._watched(chain([first], ranges)))
        return Reply(0, size, self._watched(self._stream()))

    def _ranges(self, start: int) -> Iterator[bytes]:
        with self._system.open(self._url, cache_type="none") as file:
            file.seek(start)
            yield from iter(lambda: file.read(min(_RANGE_BYTES, file.size - file.tell())), b"")

    def _stream(self) -> Iterator[bytes]:
        with self._system.open(self._url, block_size=0) as file:
            yield from iter(lambda: file.read(download.PIECE_BYTES), b"")

    def _watched(self, pieces: Iterator[bytes]) -> Generator[bytes, None, None]:
        with asking_server():
            for piece in pieces:
                if self._stop.is_set():
                    raise DataError("Another download failed.")
                yield piece
                self._advance(len(piece))

    def check(self, path: Path, reply: Reply) -> None:
        is_changed = reply.size is not None and path.stat().st_size > reply.size
        if reply.start > 0 and not is_changed:
            with asking_server():
                is_changed = _version_now(self._system, self._url) != self._version
        if is_changed:
            path.unlink()
            raise DataError(f"{self.label} changed while it was downloaded. Run this again.")


def _is_web(address: str) -> bool:
    return address.startswith("http")


def _without_secrets(address: str) -> str:
    """A web address may hold a password before its host, and a signature after its path."""
    if not _is_web(address):
        return address
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _unsigned(address: str) -> str:
    """Return what stays the same among the addresses of one file, however they are signed."""
    if not _is_web(address):
        return address
    parameters = parse_qsl(urlsplit(address).query, keep_blank_values=True)
    if not any(_SIGNATURE.fullmatch(name) for name, _ in parameters):
        return address
    others = [pair for pair in parameters if not _PART_OF_SIGNATURE.fullmatch(pair[0])]
    return f"{address.partition('?')[0]}?{urlencode(others)}".removesuffix("?")


def _version_in(details: Mapping[str, Any]) -> Version:
    for key in _VERSION_KEYS:
        if details.get(key):
            return Version(details.get("size"), str(details[key]))
    return Version(details.get("size"), None)


def _version_now(system: Any, url: str) -> Version:
    system.invalidate_cache(url)
    return _version_in(system.info(url))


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
            system = make(**options)
            return system, system.info(address)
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


def _cannot_download(where: str, error: ServerError) -> DataError:
    if error.is_refusal:
        return DataError(
            f"{where}: there is no such file or folder, or it is private. Check the address, and "
            "your credentials."
        )
    return DataError(
        f"{where}: cannot be downloaded: {error}. Check the connection and run this again: what "
        "has arrived is kept."
    )
