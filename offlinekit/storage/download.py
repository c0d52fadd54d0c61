"""Downloads that appear whole or not at all, and that go on after a dropped connection."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.feedback import log, progress
from offlinekit.core.version import __version__
from offlinekit.storage.atomic import atomic_file

# Seconds to wait before each new try.
PAUSES = (1.0, 2.0, 4.0, 8.0)
TIMEOUT_SECONDS = 30.0
_PIECE_BYTES = 256 << 10
_WORTH_ANOTHER_TRY = (408, 425, 429, 500, 502, 503, 504)


class _Failure(Exception):
    """A fault of the network or the server, as against one of the disk."""

    def __init__(self, cause: str, *, may_pass: bool = True) -> None:
        super().__init__(cause)
        self.may_pass = may_pass


def download(
    urls: Sequence[str], target: Path, require_valid: Callable[[Path, str], None], advice: str
) -> None:
    """Save the first of `urls` that the server has. `target` is replaced only by a valid file.

    `require_valid(path, url)` raises DataError. `advice` ends the message of any failure.
    """
    for url in urls:
        if not re.match(r"https?://[^/\s@]+/", url, re.IGNORECASE):
            raise UsageError("A mirror is an http:// or https:// address, with no user name.")
    with atomic_file(target) as path:
        log.info(f"Downloading {target.name} from {urlsplit(urls[0]).netloc} to {target.parent}.")
        for url in urls:
            try:
                with open(path, "wb") as file:
                    _Transfer(url, file, target.name).run()
                break
            except _Failure as failure:
                if failure.may_pass or url == urls[-1]:
                    raise DataError(
                        f"{url}: cannot be downloaded: {failure}. {advice}"
                    ) from failure
        try:
            require_valid(path, url)
        except DataError as error:
            raise DataError(f"{error} {advice}") from error


@dataclass
class _Transfer:
    url: str
    file: IO[bytes]
    label: str
    # Names the version of the file being sent. Without one, a new try cannot go on from the last.
    version: str | None = None

    def run(self) -> None:
        pauses, furthest = iter(PAUSES), 0
        while True:
            try:
                return self._try()
            except _Failure as failure:
                if self.version and self.file.tell() > furthest:
                    pauses, furthest = iter(PAUSES), self.file.tell()
                pause = next(pauses, None) if failure.may_pass else None
                if pause is None:
                    raise
                log.info(f"{self.label}: {failure}; trying again in {pause:g} s.")
                time.sleep(pause)

    def _try(self) -> None:
        headers = {"User-Agent": f"offlinekit/{__version__}"}
        if self.version and self.file.tell():
            headers |= {"Range": f"bytes={self.file.tell()}-", "If-Range": self.version}
        with _remote(
            lambda: urlopen(Request(self.url, None, headers), None, TIMEOUT_SECONDS)
        ) as reply:
            size = self._start(reply)
            with progress(self.label, size, "B") as advance:
                advance(self.file.tell())
                while piece := _remote(lambda: reply.read1(_PIECE_BYTES)):
                    self.file.write(piece)
                    advance(len(piece))
        if size is not None and self.file.tell() != size:
            raise _Failure(f"the connection closed after {self.file.tell():,} of {size:,} bytes")

    def _start(self, reply: Any) -> int | None:
        """Make ready for a reply's bytes, and return the size of the whole file if it is told."""
        if reply.status == HTTPStatus.PARTIAL_CONTENT:
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
            if sent and int(sent[1]) == self.file.tell() and _version(reply) == self.version:
                return int(sent[2])
            self.version = None
            raise _Failure("the server sent another part of the file than was asked for")
        self.file.seek(0)
        self.file.truncate()
        self.version = _version(reply)
        size: int | None = reply.length
        return size


def _version(reply: Any) -> str | None:
    tag: str = reply.headers.get("ETag", "W/")
    return reply.headers.get("Last-Modified") if tag.startswith("W/") else tag


def _remote(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except HTTPError as error:
        error.close()
        cause = f"the server answers {error.code} ({error.reason})"
        raise _Failure(cause, may_pass=error.code in _WORTH_ANOTHER_TRY) from error
    except (InvalidURL, ValueError) as error:
        raise _Failure(str(error), may_pass=False) from error
    except (OSError, HTTPException) as error:
        raise _Failure(str(getattr(error, "reason", error)) or type(error).__name__) from error
