"""What a format provides. Each module or package of one has a `FORMAT = Format(...)`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from offlinekit.core.dataset import Dataset
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.probe import Probe


class RemoteFolder(Protocol):
    """A folder on a server, whose files are fetched only if they are needed."""

    @property
    def names(self) -> Sequence[str]:
        """All its files, sorted, by their paths from it, such as `meta/info.json`."""

    def fetch(self, names: Iterable[str]) -> Path:
        """Download these files, if it has them. Returns the local folder in which they now lie."""


@dataclass(frozen=True)
class Format:
    """A way in which datasets are stored: one that is read, written, or both.

    The keyword-only parameters of `read` and `open_id` become reading options, and those of `write`
    become options of `export`. Each needs a type, a default, and a line under `Args:`.

    Args:
        name: What `--from` and `--to` call it.
        detect: Gets a `Probe` of a file or folder, and says whether it is in this format.
        read: Gets the `Probe`, and returns the dataset.
        write: Gets a dataset and the output's path.
        options: A dataclass with more reading options, which `probe.options` then is.
        open_id: Gets text that names no file, and the options. Returns the dataset of that id, or
            None if it is no id of this format.
        list_ids: Gets whether to ask a server too. Returns the ids, each with its local path if
            it has one.
        files_needed: Gets a folder on a server, and the options. Returns the files that reading it
            takes, or None if it is not in this format. By default all of them are fetched.
        writes_in_parts: Whether `write` shares its work out itself, through `write_parts`. On a
            cluster, any other export is written by one worker.
        arrays: Gets a dataset, and returns the arrays that `write` would store, for an export
            with no file.
        tried: When `detect` is asked: formats with a smaller number come first.
    """

    name: str
    detect: Callable[[Probe[Any]], bool] | None = None
    read: Callable[..., Dataset] | None = None
    write: Callable[..., None] | None = None
    options: type[ReadOptions] = ReadOptions
    open_id: Callable[..., Dataset | None] | None = None
    list_ids: Callable[[bool], Mapping[str, Path | None]] | None = None
    files_needed: Callable[[RemoteFolder, Any], Iterable[str] | None] | None = None
    writes_in_parts: bool = False
    arrays: Callable[..., Mapping[str, Any]] | None = None
    tried: int = 50
