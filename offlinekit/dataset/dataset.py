"""The lazy dataset: what every reader gives, every stage takes and every writer pulls from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from offlinekit.base.messages import DataError, listing, suggestion
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray, Json, strict_json
from offlinekit.dataset import sides
from offlinekit.dataset.manifest import Manifest
from offlinekit.fields import paths, views
from offlinekit.fields.field import BLOCK_BYTES, Field
from offlinekit.fields.meaning import Meaning
from offlinekit.fields.paths import REAL
from offlinekit.fields.reduce import reduce_episodes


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


@dataclass(frozen=True, eq=False)
class Variable:
    """All that belongs to one field, so that it moves as one.

    Attributes:
        rows: A row for each step. It carries the meaning.
        final: The value after each episode's last step, where there is one.
        real: Where `mix --pad` filled some in: which rows, or which values, are no padding.
    """

    rows: Field
    final: Final | None = None
    real: Field | None = None

    @property
    def meaning(self) -> Meaning:
        return self.rows.description

    def described(self, **changes: Any) -> Self:
        """Return it with a part of its meaning changed. Raises ValueError if that cannot be."""
        return replace(self, rows=views.described(self.rows, **changes))

    def mapped(self, function: Callable[[Array], Array], meaning: Meaning) -> Self:
        """Return it with a function of each row in that row's place, final values included."""
        rows = views.Mapped(function, self.rows, description=meaning)
        if self.final is None:
            return replace(self, rows=rows)
        values = views.Mapped(function, self.final.values, description=meaning)
        return replace(self, rows=rows, final=Final(values, self.final.known))

    def is_masked_by(self, mask: Field) -> bool:
        """Whether a field can say which of this one's rows, or of its values, are real."""
        return mask.dtype == bool and mask.row_shape in ((), self.rows.row_shape)


def variables_of(
    fields: Mapping[str, Field], finals: Mapping[str, Final] | None = None
) -> dict[str, Variable]:
    """Return the variables of arrays that a reader has found apart, as files store them."""
    return {path: Variable(rows, (finals or {}).get(path)) for path, rows in fields.items()}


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
    variables: Mapping[str, Variable]
    lengths: IndexArray
    columns: Mapping[str, Array]
    manifest: Manifest
    missing: Mapping[str, BoolArray] = field(default_factory=dict)
    episode_masks: Mapping[str, BoolArray] = field(default_factory=dict)
    step_masks: Mapping[str, Field] = field(default_factory=dict)
    metadata: Mapping[str, Array] = field(default_factory=dict)
    inputs: tuple[Input, ...] = ()

    def __post_init__(self) -> None:
        ordered = sorted(self.variables, key=lambda path: paths.ROOTS.index(paths.root_of(path)))
        variables = {path: self.variables[path] for path in ordered}
        # Files and users know a field's mask of real values as a field of its own.
        for path in [path for path in ordered if path.startswith(REAL)]:
            owner, mask = path.removeprefix(REAL), variables[path].rows
            if owner not in variables:
                continue
            if variables[owner].is_masked_by(mask):
                variables[owner] = replace(variables[owner], real=mask)
                del variables[path]
            else:
                variables[owner] = replace(variables[owner], real=None)
        object.__setattr__(self, "variables", variables)
        if not any(paths.is_under(path, "observations") for path in ordered[:1]):
            raise DataError(
                f"{self.name}: no observations are left (the fields are {listing(self.fields)}). "
                "Keep at least one field under observations."
            )

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        fields = {path: variable.rows for path, variable in self.variables.items()}
        for path, variable in self.variables.items():
            if variable.real is not None:
                fields[REAL + path] = variable.real
        return fields

    @cached_property
    def finals(self) -> Mapping[str, Final]:
        """The final values of the fields that have any."""
        return {path: each.final for path, each in self.variables.items() if each.final}

    @cached_property
    def spaces(self) -> Mapping[str, Json]:
        """The spaces of the fields that have one."""
        meanings = {path: variable.meaning for path, variable in self.variables.items()}
        return {path: meaning.space for path, meaning in meanings.items() if meaning.space}

    def variable(self, path: str) -> Variable:
        """Return the variable of any of the `fields`."""
        return self.variables.get(path) or Variable(self[path])

    @property
    def steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def episodes(self) -> int:
        return len(self.lengths)

    @cached_property
    def ends_in_loop(self) -> BoolArray:
        """Per episode: whether its last row is a self-loop. See `dataset.absorbing`."""
        if "absorbing" not in self:
            return np.zeros(self.episodes, bool)
        return self["absorbing"].take(self.last_rows)

    @property
    def rewards(self) -> Field:
        """The rewards, for what cannot do without them."""
        if "rewards" not in self:
            raise DataError(
                f"{self.name}: there are no rewards, so episodes have no return. "
                "Use another column, or add rewards with `derive`."
            )
        return self["rewards"]

    @cached_property
    def returns(self) -> FloatArray:
        self.require_episodes("A return")
        real_lengths = self.lengths - self.ends_in_loop
        rewards = views.take(self.rewards, views.Runs(self.first_rows, real_lengths))
        returns = reduce_episodes(rewards, views.offsets_of(real_lengths), np.add)
        returns.flags.writeable = False
        return returns

    def episode(self, index: int) -> dict[str, Array]:
        """Read one episode, as a dict of arrays like the one that `offlinekit.load` gives.

        Args:
            index: Its position. A negative one counts from the end.
        """
        if not -self.episodes <= index < self.episodes:
            raise IndexError(f"{self.name} has {self.episodes:,} episodes, so none is {index}")
        index %= self.episodes
        return next(_episodes_in(self._all_transitions, self.offsets[index : index + 2]))

    def iter_episodes(self, fields: Iterable[str] | None = None) -> Iterator[dict[str, Array]]:
        """Read the episodes one at a time, as `episode` does.

        Args:
            fields: Names or globs of the fields to read. Default: all.
        """
        chosen = self.transitions(fields)
        rows = BLOCK_BYTES // sum(field.row_bytes for field in chosen.values())
        return chain.from_iterable(
            _episodes_in(chosen, self.offsets[first : last + 1])
            for first, last in views.blocks_of_parts(self.offsets, rows)
        )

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
        members = self.paths(path)
        if members:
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

    def with_fields(self, kept: Iterable[str]) -> Self:
        """Return this dataset with only these fields. Each keeps its mask of real values."""
        variables = {path: self.variable(path) for path in kept}
        return replace(self, variables=variables, manifest=self.manifest.about(variables))

    def choosing(self, keep: Sequence[str], drop: Sequence[str]) -> Self:
        """Return this dataset with what a user's `keep` and `drop` patterns leave.

        Masks stay, unless a pattern under `masks` drops them. So does a field's mask of real
        values, unless one under `infos/real` does.
        """
        of_masks = [pattern for pattern in drop if paths.root_of(pattern) == "masks"]
        of_fields = [pattern for pattern in drop if pattern not in of_masks]
        result = self.with_fields(paths.choose(self.fields, keep, of_fields, self.name))
        of_real = [pattern for pattern in drop if f"{pattern}/".startswith(REAL)]
        variables = dict(result.variables)
        for path, variable in result.variables.items():
            if not paths.is_kept(REAL + path, (), of_real):
                variables[path] = replace(variable, real=None)
        kept = paths.choose(self.mask_paths, (), of_masks, self.name)
        return replace(
            result,
            variables=variables,
            episode_masks={n: m for n, m in self.episode_masks.items() if f"masks/{n}" in kept},
            step_masks={n: m for n, m in self.step_masks.items() if f"masks/{n}" in kept},
        )

    @property
    def mask_paths(self) -> list[str]:
        """The masks, as `drop` names them: `masks/train`."""
        return [f"masks/{name}" for name in (*self.episode_masks, *self.step_masks)]

    @cached_property
    def counted(self) -> BoolArray:
        """Per episode: whether it counts in figures that are relative to the dataset, as shares.

        Those of the training side do. All do where there is no such side, or several, and no way
        for the user to name one.
        """
        masks = self.episode_masks
        counted = np.ones(self.episodes, bool)
        if sides.TRAIN in masks:
            counted = masks[sides.TRAIN]
        elif not sides.are_folds(masks):
            for name in filter(sides.is_held_out, masks):
                counted &= ~masks[name]
        return counted if counted.any() else np.ones(self.episodes, bool)

    @cached_property
    def is_independent(self) -> bool:
        """Whether any of its rows are independent transitions, each in an episode of its own."""
        sources = self.manifest.sources
        if not any(source.independent for source in sources):
            return False
        return any(sources[number].independent for number in np.unique(self.columns["source"]))

    def require_episodes(self, purpose: str) -> None:
        """Refuse independent transitions for what needs episodes, such as "A return"."""
        if self.is_independent:
            raise DataError(
                f"{self.name} holds independent transitions, which do not follow each other. "
                + purpose
                + " needs episodes. Use the data that they were drawn from, in its order."
            )

    def with_variables(self, variables: Mapping[str, Variable]) -> Self:
        """Return this dataset with these variables added or replaced, and nothing else changed.

        This is for readers and writers. A stage uses `apply` or `assign`, which record the change
        and derive again what depends on it.
        """
        return replace(self, variables={**self.variables, **variables})

    def with_rows(self, fields: Mapping[str, Field]) -> Self:
        """As `with_variables`, where only the rows are new."""
        variables = {}
        for path, rows in fields.items():
            variables[path] = replace(self.variables.get(path) or Variable(rows), rows=rows)
        return self.with_variables(variables)

    def to_json(self) -> Json:
        """Return the manifest as it is stored, with each field's meaning, but with no digests."""
        fields = [
            field.description.to_json() | {"path": path, "kind": field.kind}
            for path, field in self.fields.items()
        ]
        return self.manifest.to_json() | {"fields": strict_json(fields), "spaces": {**self.spaces}}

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


def _episodes_in(fields: Mapping[str, Field], offsets: IndexArray) -> Iterator[dict[str, Array]]:
    """Read consecutive episodes at once, and yield a copy of each."""
    block = {path: field.read(int(offsets[0]), int(offsets[-1])) for path, field in fields.items()}
    for start, stop in pairwise((offsets - offsets[0]).tolist()):
        yield {path: rows[start:stop].copy() for path, rows in block.items()}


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
