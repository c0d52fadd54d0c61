"""The lazy dataset: what every reader gives, every stage takes and every writer pulls from."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from offlinekit.base.messages import DataError, listing, suggestion
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.dataset.manifest import Manifest
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field


class End(IntEnum):
    """Why an episode ends: the values of the `end` column."""

    SOURCE = 0
    UNFLAGGED = 1
    JUMP = 2
    STEP_LIMIT = 3
    CUT = 4


@dataclass(frozen=True, eq=False)
class Final:
    """A field's value after each episode's last step. Where not `known`, it is a stand-in."""

    values: Field
    known: BoolArray


class Input(Protocol):
    """Something on disk that a dataset reads from."""

    @property
    def files(self) -> Iterable[Path]:
        """The files that are read. None of them may be named as an output."""

    @property
    def stamp(self) -> str:
        """Text that changes when the files do, unless the source has a stamp per episode."""

    def close(self) -> None:
        """Let go of open files. A later read opens them again."""


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Steps in episodes, laid end to end. Inside an episode, row i+1 follows row i.

    Nothing is read until it is asked for: `dataset["observations"][:100]` reads 100 rows of that
    field. `close()`, or a `with` block, lets go of the files. Only what is listed here is public.

    Attributes:
        steps: N, the number of steps.
        episodes: E, the number of episodes.
        lengths: (E,) The steps of each episode.
        returns: (E,) The sum of each episode's rewards, in float64.
        fields: The per-step arrays by path. Each has a `shape` and a `dtype`, and reads the rows
            that it is indexed with.
        columns: The (E, ...) episode columns by name, such as `success` and `attrs/lab`.
        missing: For a column that some episodes lack, (E,) booleans that say which.
        episode_masks: (E,) booleans by name.
        step_masks: Fields of (N,) booleans by name.
        metadata: Arrays that are neither per step nor per episode.
    """

    # How messages refer to this dataset: its path, as the user gave it.
    name: str
    fields: Mapping[str, Field]
    lengths: IndexArray
    columns: Mapping[str, Array]
    manifest: Manifest
    finals: Mapping[str, Final] = field(default_factory=dict)
    missing: Mapping[str, BoolArray] = field(default_factory=dict)
    episode_masks: Mapping[str, BoolArray] = field(default_factory=dict)
    step_masks: Mapping[str, Field] = field(default_factory=dict)
    metadata: Mapping[str, Array] = field(default_factory=dict)
    inputs: tuple[Input, ...] = ()

    def __post_init__(self) -> None:
        ordered = sorted(self.fields, key=lambda path: paths.ROOTS.index(paths.root_of(path)))
        finals = {path: self.finals[path] for path in ordered if path in self.finals}
        object.__setattr__(self, "fields", {path: self.fields[path] for path in ordered})
        object.__setattr__(self, "finals", finals)
        if not self.paths("observations"):
            raise DataError(
                f"{self.name}: no observations are left (the fields are {listing(self.fields)}). "
                "Keep at least one field under observations."
            )

    @property
    def steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def episodes(self) -> int:
        return len(self.lengths)

    @cached_property
    def returns(self) -> FloatArray:
        from offlinekit.dataset import reduce as per_episode

        returns = per_episode.returns(self)
        returns.flags.writeable = False
        return returns

    def episode(self, index: int) -> dict[str, Array]:
        """Read one episode, as a dict of arrays like the one that `offlinekit.load` gives.

        Args:
            index: Its position. A negative one counts from the end.
        """
        if not -self.episodes <= index < self.episodes:
            raise IndexError(f"{self.name} has {self.episodes:,} episodes, so none is {index}")
        return self._read_episode(self._all_transitions, index % self.episodes)

    def iter_episodes(self, fields: Iterable[str] | None = None) -> Iterator[dict[str, Array]]:
        """Read the episodes one at a time, as `episode` does.

        Args:
            fields: Names or globs of the fields to read. Default: all.
        """
        chosen = self.transitions(fields)
        return (self._read_episode(chosen, index) for index in range(self.episodes))

    def _read_episode(self, fields: Mapping[str, Field], index: int) -> dict[str, Array]:
        start, stop = self.offsets[index : index + 2].tolist()
        return {path: np.array(field.read(start, stop)) for path, field in fields.items()}

    @cached_property
    def _all_transitions(self) -> dict[str, Field]:
        return self.transitions()

    def transitions(self, fields: Iterable[str] | None = None) -> dict[str, Field]:
        """Return the fields that some patterns match, their next observations, and `has_next`."""
        patterns = ["*"] if fields is None else [fields] if isinstance(fields, str) else fields
        chosen = [
            path for each in patterns for path in paths.matching(self.fields, each, self.name)
        ]
        observations = paths.under(chosen, "observations")
        unknown = self.last_rows[~self.has_final(observations or None)]
        return {
            **{path: self[path] for path in chosen},
            **{f"next_{path}": self.successors(path) for path in observations},
            "has_next": views.filled(views.Constant((self.steps,), True, bool), unknown, False),
        }

    @cached_property
    def offsets(self) -> IndexArray:
        """The row at which each episode starts, and then the number of steps."""
        return views.offsets_of(self.lengths)

    @property
    def first_rows(self) -> IndexArray:
        return self.offsets[:-1]

    @property
    def last_rows(self) -> IndexArray:
        return self.offsets[1:] - 1

    def episode_of(self, rows: IndexArray) -> IndexArray:
        return self.offsets.searchsorted(rows, "right") - 1

    def paths(self, group: str) -> list[str]:
        """Return the fields at or under `group`."""
        return paths.under(self.fields, group)

    def __contains__(self, path: object) -> bool:
        return path in self.fields

    def __getitem__(self, path: str) -> Field:
        if path in self.fields:
            return self.fields[path]
        if members := self.paths(path):
            raise DataError(f"{self.name}: {path} is a group. Name one of {listing(members)}.")
        raise DataError(f"{self.name}: there is no field {path!r}. {suggestion(path, self.fields)}")

    def final(self, path: str) -> Final:
        """Return a field's final values; where it has none, its last rows stand in."""
        if path in self.finals:
            return self.finals[path]
        return Final(views.take(self[path], self.last_rows), np.zeros(self.episodes, bool))

    def has_final(self, fields: Iterable[str] | None = None) -> BoolArray:
        """Per episode: whether the successor of its last row is known, in every observation."""
        known = np.ones(self.episodes, bool)
        for path in self.paths("observations") if fields is None else fields:
            known &= self.finals[path].known if path in self.finals else False
        return known

    def successors(self, path: str, *, stand_ins: bool = False) -> Field:
        """Return the value of a field after each step.

        A row with no known successor is repeated, unless `stand_ins` asks for the final values as
        they are stored.
        """
        rows, final = self[path], self.final(path)
        after = final.values
        if not stand_ins and path in self.finals and not final.known.all():
            unknown = np.flatnonzero(~final.known)
            after = views.Patched(after, unknown, views.take(rows, self.last_rows[unknown]))
        shifted = views.Runs(np.array([1, self.steps - 1]), np.array([self.steps - 1, 1]))
        return views.Patched(views.take(rows, shifted), self.last_rows, after)

    def recording(self, stage: str, **options: Any) -> Self:
        """Return this dataset with one more stage in its history."""
        return replace(self, manifest=self.manifest.recording(stage, **options))

    def with_fields(self, kept: Iterable[str]) -> Self:
        """Return this dataset with only these fields, and what the manifest says of them."""
        fields = {path: self.fields[path] for path in kept}
        return replace(self, fields=fields, manifest=self.manifest.about(fields))

    def close(self) -> None:
        """Close the files behind this dataset. Reading from it opens them again."""
        for source in self.inputs:
            source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<Dataset {self.name}: {self.steps:,} steps in {self.episodes:,} episodes; "
            f"{listing(self.fields)}>"
        )


def origin_columns(end: Array, source_episode: Array | None = None) -> dict[str, Array]:
    """Return the columns that every dataset has, for whole episodes of a single source."""
    count = len(end)
    return {
        "initial": np.ones(count, bool),
        "end": end.astype(np.uint8),
        "source": np.zeros(count, np.int64),
        "source_episode": np.arange(count) if source_episode is None else source_episode,
        "first_step": np.zeros(count, np.int64),
    }
