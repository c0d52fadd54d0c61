"""Downloads that appear whole or not at all, and that go on after a dropped connection."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from offlinekit.base.messages import DataError, UsageError, log, progress
from offlinekit.base.version import __version__
from offlinekit.storage.outputs import atomic_file

# Seconds to wait before each new try. A server may ask for longer, up to `_LONGEST_PAUSE`.
PAUSES = (1.0, 2.0, 4.0, 8.0)
_LONGEST_PAUSE = 300.0
TIMEOUT_SECONDS = 30.0
_PIECE_BYTES = 256 << 10
_WORTH_ANOTHER_TRY = (408, 425, 429, 500, 502, 503, 504)

# Given a downloaded file and its address, says what is wrong with it; None if nothing is.
FaultFinder: TypeAlias = Callable[[Path, str], str | None]


class _Failure(Exception):
    """A fault of the network or the server, as against one of the disk."""

    def __init__(self, cause: str, *, is_temporary: bool = True, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.is_temporary, self.wait = is_temporary, wait


def download(urls: Sequence[str], target: Path, fault_of: FaultFinder, advice: str) -> None:
    """Save the first of `urls` that gives a sound file. Nothing else replaces `target`.

    If none does, the error gives each one's cause, and then `advice`.
    """
    for url in urls:
        if not re.match(r"https?://[^/\s@]+/", url, re.IGNORECASE):
            raise UsageError("A mirror is an http:// or https:// address, with no user name.")
    hosts, failures = [urlsplit(url).netloc for url in urls], []
    with atomic_file(target) as path:
        for url, host in zip(urls, hosts, strict=True):
            log.info(f"Downloading {target.name} from {host} to {target.parent}.")
            # A host that is down should not hold things up for long while another is waiting.
            pauses = PAUSES if host == hosts[-1] else PAUSES[:1]
            try:
                with open(path, "wb") as file:
                    return _Transfer(url, file, target.name, fault_of).run(pauses)
            except _Failure as failure:
                failures.append(f"{url}: cannot be downloaded: {failure}.")
                if url != urls[-1]:
                    log.info(failures[-1])
        raise DataError("\n".join(failures) + f" {advice}")


@dataclass
class _Transfer:
    url: str
    file: IO[bytes]
    label: str
    fault_of: FaultFinder
    # Names the version of the file being sent. Without one, a new try cannot go on from the last.
    version: str | None = None

    def run(self, pauses: Sequence[float]) -> None:
        """Try once more after each pause, and start counting afresh whenever a try gains ground."""
        remaining, furthest = list(pauses), 0
        while True:
            try:
                return self._try()
            except _Failure as failure:
                if self.version and self.file.tell() > furthest:
                    remaining, furthest = list(pauses), self.file.tell()
                if not (failure.is_temporary and remaining):
                    raise
                pause = max(remaining.pop(0), failure.wait)
                log.info(f"{self.label}: {failure}; trying again in {pause:.0f} s.")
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
        self.file.flush()
        if fault := self.fault_of(Path(self.file.name), self.url):
            # With no size announced, a dropped connection looks just like the end of the file.
            may_be_cut = size is None and reply.headers.get_content_type() != "text/html"
            raise _Failure(fault, is_temporary=may_be_cut)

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
    """Return the ETag, or else the date. A weak tag, "W/...", does not promise the same bytes."""
    tag: str | None = reply.headers.get("ETag")
    return tag if tag and not tag.startswith("W/") else reply.headers.get("Last-Modified")


def _remote(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except HTTPError as error:
        error.close()
        cause = f"the server answers {error.code} ({error.reason})"
        wait = _seconds_in(error.headers.get("Retry-After", ""))
        if wait > _LONGEST_PAUSE:
            cause += f", and asks to be left for {wait / 60:,.0f} minutes"
        is_temporary = error.code in _WORTH_ANOTHER_TRY and wait <= _LONGEST_PAUSE
        raise _Failure(cause, is_temporary=is_temporary, wait=wait) from error
    except (InvalidURL, ValueError) as error:
        raise _Failure(str(error), is_temporary=False) from error
    except (OSError, HTTPException) as error:
        raise _Failure(str(getattr(error, "reason", error)) or type(error).__name__) from error


def _seconds_in(retry_after: str) -> float:
    """The header holds a number of seconds, or the date at which to come back."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
