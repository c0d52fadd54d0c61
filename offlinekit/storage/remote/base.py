"""What all kinds of server have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_DOWNLOADS_AT_ONCE = 8


class Remote(ABC):
    """A file or folder on a server.

    Attributes:
        where: Its address for messages, with no password or signature.
        base_name: The last part of that.
        names: A folder's files, sorted, by their paths from it. A file has the one name "".
        commit: On the Hub, the commit that all of them come from.
    """

    where: str
    base_name: str
    names: Sequence[str]
    commit: str | None = None

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> Path:
        """Bring the copies of these files up to date, and return the copy of the whole."""

    def _among_ours(self, names: Iterable[str]) -> list[str]:
        return sorted(set(names).intersection(self.names))

    def _place(self, name: str) -> str:
        return f"{self.where.rstrip('/')}/{name}" if name else self.where


def is_safe(name: str) -> bool:
    """Whether a name from a server stays inside the folder that it is copied to."""
    if "\0" in name:
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def for_each(function: Callable[[str], Any], names: Sequence[str]) -> list[Any]:
    """Requests wait on the network, so there are more of them than cores."""
    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        return list(pool.map(function, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
