"""The one loop by which anything is asked of a server again, and a download goes on after a break.

`retried` repeats any request, and `transfer` brings a file from a `Source`. Dataset ids use
`download`, which needs only the standard library. Other addresses have theirs in `remote`.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import InvalidURL
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from offlinekit.base.messages import DataError, OfflinekitError, UsageError, log, progress
from offlinekit.base.version import __version__
from offlinekit.storage.outputs import atomic_file

Result = TypeVar("Result")

# Seconds to wait before each new try. A server may ask for longer, up to `_LONGEST_PAUSE`.
PAUSES: Sequence[float] = (1.0, 2.0, 4.0, 8.0)
_LONGEST_PAUSE = 300.0
TIMEOUT_SECONDS = 30.0
PIECE_BYTES = 256 << 10
_WORTH_ANOTHER_TRY = (408, 425, 429, 500, 502, 503, 504)
_REFUSALS = (400, 401, 403, 404, 410)


class ServerError(Exception):
    """A fault of the network or the server, as against one of the disk.

    Attributes:
        is_temporary: Whether another try may help.
        status: The server's answer, if it gave one.
        wait: The seconds for which the server asked to be left alone.
    """

    def __init__(
        self, cause: str, *, is_temporary: bool = True, status: int | None = None, wait: float = 0.0
    ) -> None:
        super().__init__(cause)
        self.is_temporary, self.status, self.wait = is_temporary, status, wait

    @property
    def is_refusal(self) -> bool:
        """Whether the server answered that the file is absent or private."""
        return self.status in _REFUSALS


@contextmanager
def asking_server() -> Iterator[None]:
    """Inside this block, turn whatever a client library raises into a `ServerError`."""
    try:
        yield
    except (ServerError, OfflinekitError):
        raise
    except Exception as error:
        raise _server_error(error) from error


def _server_error(error: Exception) -> ServerError:
    # Libraries wrap what happened: fsspec reports any failure of a web server as FileNotFoundError.
    cause = error.__cause__ or error
    answer = _answer_in(error, ("status", "status_code", "code"))
    # In a cause, a `code` need not be the server's: aiohttp gives 400 to a reply that breaks off.
    answer = answer or _answer_in(cause, ("status", "status_code"))
    if answer:
        return _error_of_answer(*answer)
    # s3fs gives botocore's error as the cause, and that holds the answer as a dict.
    is_answer = cause is error or hasattr(cause, "response")
    if is_answer and isinstance(error, FileNotFoundError | PermissionError):
        return ServerError("it is absent or private", is_temporary=False, status=404)
    reason = " ".join(str(getattr(cause, "reason", cause)).split())
    # An address in the text may hold a signature or a password.
    reason = re.sub(r"\?\S+|(?<=://)[^/\s]+@", "", reason)[:200].rstrip(".")
    is_bad_address = isinstance(error, InvalidURL | ValueError)
    return ServerError(reason or type(cause).__name__, is_temporary=not is_bad_address)


def _answer_in(error: BaseException, names: Sequence[str]) -> tuple[int, Mapping[str, str]] | None:
    """Return the HTTP status and headers that an error holds. Each client has its own names."""
    if isinstance(error, HTTPError):
        error.close()
    holder = getattr(error, "response", error)
    for name in names:
        status = getattr(holder, name, None)
        if isinstance(status, int):
            return status, getattr(holder, "headers", None) or {}
    return None


def _error_of_answer(status: int, headers: Mapping[str, str]) -> ServerError:
    cause = f"the server answers {status}"
    wait = _seconds_in(headers.get("Retry-After", ""))
    if wait > _LONGEST_PAUSE:
        cause += f", and asks to be left for {wait / 60:,.0f} minutes"
    is_temporary = status in _WORTH_ANOTHER_TRY and wait <= _LONGEST_PAUSE
    return ServerError(cause, is_temporary=is_temporary, status=status, wait=wait)


def _seconds_in(retry_after: str) -> float:
    """The header holds a number of seconds, or the date at which to come back."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def retried(
    attempt: Callable[[], Result],
    label: str,
    *,
    pauses: Sequence[float] | None = None,
    ground: Callable[[], int] = lambda: 0,
) -> Result:
    """Call `attempt` once more after each pause, for as long as it fails for a passing reason.

    Args:
        pauses: Default: `PAUSES`.
        ground: How much is done. Whenever a try gains ground, the pauses start afresh.
    """
    pauses = PAUSES if pauses is None else pauses
    remaining = list(pauses)
    furthest = ground()
    while True:
        try:
            return attempt()
        except ServerError as error:
            if ground() > furthest:
                remaining, furthest = list(pauses), ground()
            if not error.is_temporary or not remaining:
                raise
            pause = max(remaining.pop(0), error.wait)
            log.info(f"{label}: {error}; trying again in {pause:.0f} s.")
            time.sleep(pause)


def asked(request: Callable[[], Result], label: str, *, has_copy: bool = False) -> Result:
    """Return what a client library gets for a request, with as many tries as a download has.

    Args:
        has_copy: Whether an earlier copy can serve. Someone with no network is then not kept
            waiting: only a server that answers is asked again.
    """

    def attempt() -> Result:
        try:
            with asking_server():
                return request()
        except ServerError as error:
            if has_copy and error.status is None:
                error.is_temporary = False
            raise

    return retried(attempt, label)


class Reply(NamedTuple):
    """A server's bytes, from `start` to the end of a file, whose `size` it may not tell."""

    start: int
    size: int | None
    pieces: Generator[bytes, None, None]


class Source(ABC):
    """A file on a server. Its methods raise `ServerError`."""

    # How messages refer to it.
    label: str

    @abstractmethod
    def send(self, start: int) -> Reply:
        """Ask for the bytes from `start` on. If they may be of another version, send all."""

    @abstractmethod
    def check(self, path: Path, reply: Reply) -> None:
        """Look at the whole file, once its last reply has ended."""


def transfer(source: Source, path: Path, pauses: Sequence[float] | None = None) -> None:
    """Download what the file at `path` still lacks. What has arrived stays there on a failure."""

    def size_so_far() -> int:
        return path.stat().st_size

    def attempt() -> None:
        reply = source.send(size_so_far())
        with open(path, "r+b") as file, closing(reply.pieces) as pieces:
            file.truncate(file.seek(reply.start))
            for piece in pieces:
                file.write(piece)
                file.flush()
        if reply.size is not None and size_so_far() < reply.size:
            raise ServerError(
                f"the connection closed after {size_so_far():,} of {reply.size:,} bytes"
            )
        source.check(path, reply)

    retried(attempt, source.label, pauses=pauses, ground=size_so_far)


# Files of dataset ids

# Given a downloaded file and its address, says what is wrong with it; None if nothing is.
FaultFinder: TypeAlias = Callable[[Path, str], str | None]


def download(urls: Sequence[str], target: Path, fault_of: FaultFinder, advice: str) -> None:
    """Save the first of `urls` that gives a sound file. Nothing else replaces `target`.

    If none does, the error gives each one's cause, and then `advice`.
    """
    for url in urls:
        if not re.match(r"https?://[^/\s@]+/", url, re.IGNORECASE):
            raise UsageError("A mirror is an http:// or https:// address, with no user name.")
    last_host = urlsplit(urls[-1]).netloc
    failures = []
    # Whatever is there is an earlier download, and the user has asked for a new one.
    with atomic_file(target, is_ours=Path.is_file) as path:
        for url in urls:
            host = urlsplit(url).netloc
            log.info(f"Downloading {target.name} from {host} to {target.parent}.")
            # A host that is down should not hold things up for long while another is waiting.
            pauses = PAUSES if host == last_host else PAUSES[:1]
            path.write_bytes(b"")
            try:
                return transfer(_WebFile(url, target.name, fault_of), path, pauses)
            except ServerError as error:
                failures.append(f"{url}: cannot be downloaded: {error}.")
                if url != urls[-1]:
                    log.info(failures[-1])
        raise DataError("\n".join(failures) + " " + advice)


class _WebFile(Source):
    def __init__(self, url: str, label: str, fault_of: FaultFinder) -> None:
        self.label, self._url, self._fault_of = label, url, fault_of
        # Names the version being sent. Without one, a new try cannot go on from the last.
        self._version: str | None = None
        self._is_web_page = False

    def send(self, start: int) -> Reply:
        headers = {"User-Agent": f"offlinekit/{__version__}"}
        if self._version and start:
            headers |= {"Range": f"bytes={start}-", "If-Range": self._version}
        with asking_server():
            response = urlopen(Request(self._url, None, headers), None, TIMEOUT_SECONDS)
        self._is_web_page = response.headers.get_content_type() == "text/html"
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            size = self._size_in_part(response, start)
        else:
            start, size = 0, response.length
            self._version = _version_in(response.headers)
        return Reply(start, size, self._pieces(response, start, size))

    def _size_in_part(self, response: Any, start: int) -> int:
        """Return the whole file's size, having made sure that this is the part that we lack."""
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if sent and int(sent[1]) == start and _version_in(response.headers) == self._version:
            return int(sent[2])
        response.close()
        self._version = None
        raise ServerError("the server sent another part of the file than was asked for")

    def _pieces(self, response: Any, start: int, size: int | None) -> Generator[bytes, None, None]:
        with response, progress(self.label, size, "B") as advance, asking_server():
            advance(start)
            for piece in iter(lambda: response.read1(PIECE_BYTES), b""):
                yield piece
                advance(len(piece))

    def check(self, path: Path, reply: Reply) -> None:
        fault = self._fault_of(path, self._url)
        if fault:
            # With no size announced, a dropped connection looks just like the end of the file.
            may_be_cut = reply.size is None and not self._is_web_page
            raise ServerError(fault, is_temporary=may_be_cut)


def _version_in(headers: Mapping[str, str]) -> str | None:
    """Return the ETag, or else the date. A weak tag, "W/...", does not promise the same bytes."""
    tag = headers.get("ETag")
    if tag and not tag.startswith("W/"):
        return tag
    return headers.get("Last-Modified")
