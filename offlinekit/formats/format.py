"""What a format provides, and what it is given. Each format's package has a `FORMAT = Format(...)`.

A reader gets a `Probe`: the input, and the `ReadOptions`. A writer says what it `Holds`.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Protocol

from offlinekit.base.messages import DataError, Setting, UsageError
from offlinekit.base.options import Option
from offlinekit.base.types import IndexArray, Json, PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.hdf5.tree import Group, Hdf5File
from offlinekit.storage.inputs import reading


@dataclass(frozen=True)
class ReadOptions:
    """What to read of an input. A format with more options of its own subclasses this.

    Args:
        format: The input's format. Default: told from its content.
        keep: Read only these fields: names, groups or globs.
        drop: Do not read these fields.
        limit: Read at most this many episodes, the first.
        on_error: Stop at a bad episode, or leave it out and list it.
        allow_links: Follow HDF5 links into these folders too.
        fps: Record this rate, in steps per second, for a source that states none.
        accept_edits: Read a file of ours that was edited on purpose, and so fails its digests.
        qlearning_if_d4rl: Read D4RL's own datasets as `qlearning` does, and others as usual.
    """

    format: str | None = None
    keep: Annotated[Sequence[str], Option("GLOB")] = ()
    drop: Annotated[Sequence[str], Option("GLOB")] = ()
    limit: Annotated[int | None, Option("N", least=1)] = None
    on_error: Literal["stop", "skip"] = "stop"
    allow_links: Annotated[Sequence[PathLike], Option("FOLDER", recorded=False)] = ()
    fps: Annotated[float | None, Option("RATE", least=0.001, most=1e6)] = None
    accept_edits: bool = False
    qlearning_if_d4rl: bool = False

    def __post_init__(self) -> None:
        for pattern in self.drop:
            if pattern in paths.END_MARKS:
                raise UsageError(f"{pattern} cannot be dropped: it marks how episodes end.")

    def wants(self, path: str) -> bool:
        """Whether `--keep` and `--drop` let a field be read.

        Next observations are read with their observations, unless they are dropped by name.
        """
        if not (self.keep or self.drop):  # This is asked of every array of every episode.
            return True
        if paths.root_of(path) == "next_observations":
            return paths.is_kept(path, (), self.drop) and self.wants(path.removeprefix("next_"))
        return paths.is_kept(path, self.keep, self.drop)

    def choose(self, available: Iterable[str], where: str) -> list[str]:
        """Return the wanted fields, having checked that each pattern matches something."""
        known = list(available)
        paths.choose(known, self.keep, self.drop, where)
        return [path for path in known if self.wants(path)]


class InapplicableOptionError(DataError):
    """A reading option means nothing to this input, so it is refused rather than ignored."""

    def __init__(self, fact: str, option: str) -> None:
        super().__init__(fact + " Leave it out.")
        # A recipe words the fix in its own terms.
        self.fact, self.option = fact, option

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fact, self.option)


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Options = TypeVar("Options", bound=ReadOptions, default=ReadOptions, covariant=True)
else:  # A type variable has no default before Python 3.13.
    from typing import TypeVar

    Options = TypeVar("Options")


class Probe(Generic[Options]):
    """A file or folder that is about to be read.

    Args:
        path: Where it is.
        options: The reading options.
        name: How messages refer to it. Default: the path as it was given.
        base_name: The name that goes into the manifest. Default: the last part of the path.
    """

    def __init__(
        self,
        path: PathLike,
        options: Options,
        name: str | None = None,
        base_name: str | None = None,
    ) -> None:
        self.path, self.options = Path(path), options
        self.name = name or os.fspath(path)
        self.base_name = base_name or as_text(os.path.basename(os.path.abspath(path)))
        # The name of the format that is asked about it.
        self.format = ""
        # If this is an export of ours that is read with its record: see `formats.record`.
        self.record: Json | None = None

    @cached_property
    def head(self) -> bytes:
        """The first bytes of a file; none for a folder."""
        if not self.path.is_file():
            return b""
        with reading(self.name), open(self.path, "rb") as file:
            return file.read(64)

    @cached_property
    def hdf5(self) -> Group | None:
        """The root group, if this is an HDF5 file."""
        if not (self.head and is_hdf5(self.path)):
            return None
        return Hdf5File(self.path, self.options.allow_links, self.name).root

    def has(self, *names: str) -> bool:
        """Whether this is an HDF5 file with something at each of these paths."""
        return self.hdf5 is not None and all(_has_member(self.hdf5, name) for name in names)

    def require_hdf5(self) -> Group:
        if self.hdf5 is None:
            raise DataError(
                "{name}: this is not an HDF5 file. Check {format} and the path.",
                name=self.name,
                format=Setting("format"),
            )
        return self.hdf5


def _has_member(group: Group, path: str) -> bool:
    name, _, rest = path.partition("/")
    if name not in group:
        return False
    if not rest:
        return True
    member = group[name]
    return isinstance(member, Group) and _has_member(member, rest)


class RemoteFolder(Protocol):
    """A folder on a server, whose files are fetched only if they are needed."""

    @property
    def names(self) -> Sequence[str]:
        """All its files, sorted, by their paths from it, such as `meta/info.json`."""

    def fetch(self, names: Iterable[str]) -> Path:
        """Download these files, if it has them. Returns the local folder in which they now lie."""


@dataclass(frozen=True)
class Holds:
    """What a format has a place for, beside the rows of fields. An export names all that it loses.

    Args:
        final_observations: The observation after each episode's last step.
        final_infos: The same, of infos.
        columns: Episode columns.
        episode_masks: Masks of episodes.
        metadata: Arrays that are neither per step nor per episode.
        timeouts_at_terminals: A last step that is both a terminal and a timeout.
        splits: Whether its trainers honour splits, so that it gets every side and not just one.
            A function says so of each dataset.
        statistics: Whether it has statistics. `write` then gets a third argument, the training
            side, to take them from.
    """

    final_observations: bool = False
    final_infos: bool = False
    columns: bool = False
    episode_masks: bool = False
    metadata: bool = False
    timeouts_at_terminals: bool = False
    splits: bool | Callable[[Dataset], bool] = False
    statistics: bool = False


@dataclass(frozen=True)
class LeftOut:
    """What one export could not store, though its format holds others of the kind.

    A replay buffer holds episode columns, for example, but none of text.

    Args:
        fields: The paths of fields. What the user left out is not among them.
        finals: The paths of fields whose final values are lost.
        columns: The names of episode columns.
        episode_masks: The names of masks.
        metadata: The names of arrays of metadata.
    """

    fields: Collection[str] = ()
    finals: Collection[str] = ()
    columns: Collection[str] = ()
    episode_masks: Collection[str] = ()
    metadata: Collection[str] = ()


@dataclass(frozen=True)
class Written:
    """Where a writer put things, so that reading its export can give the dataset back.

    Args:
        paths: For each path that the format's reader gives, the field that has the same rows.
        derived: The reader's paths that only repeat other fields, and so are not read back.
        left_out: What could not be stored.
        order: The numbers of the episodes as the reader gives them, if that is another order.
        dataset: What was written, if the writer left steps out.
        notes: Anything that the format's own reader needs. It finds them in `probe.record`.
    """

    paths: Mapping[str, str]
    derived: Collection[str] = ()
    left_out: LeftOut = LeftOut()
    order: IndexArray | None = None
    dataset: Dataset | None = None
    notes: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    """A way in which datasets are stored: one that is read, written, or both.

    The keyword-only parameters of `read` and `open_id` become reading options, and those of `write`
    become options of `export`. Each needs a type, a default, and a line under `Args:`.

    Args:
        name: What `--from` and `--to` call it.
        detect: Gets a `Probe` of a file or folder, and says whether it is in this format.
        read: Gets the `Probe`, and returns the dataset.
        write: Gets a dataset and the output's path. It may return what it has `Written`, or
            only what it has `LeftOut`.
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
        holds: What `write` has a place for. Without it, an export has no record, and says
            nothing of what is lost.
    """

    name: str
    detect: Callable[[Probe[Any]], bool] | None = None
    read: Callable[..., Dataset] | None = None
    write: Callable[..., Written | LeftOut | None] | None = None
    options: type[ReadOptions] = ReadOptions
    open_id: Callable[..., Dataset | None] | None = None
    list_ids: Callable[[bool], Mapping[str, Path | None]] | None = None
    files_needed: Callable[[RemoteFolder, Any], Iterable[str] | None] | None = None
    writes_in_parts: bool = False
    arrays: Callable[..., Mapping[str, Any]] | None = None
    tried: int = 50
    holds: Holds | None = None
