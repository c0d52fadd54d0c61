"""Episodes that were recorded alike, so that each can be judged by what is usual among them.

No threshold is in the units of the data. What counts as frozen, a spike or short always comes from
the other episodes, and so a fault that most of them share is not found.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple, Self, TypeVar

import numpy as np

from offlinekit.core import pieces, subsets, views
from offlinekit.core.absorbing import real_fields
from offlinekit.core.dataset import Dataset
from offlinekit.core.fields import Field
from offlinekit.core.naming import Place, column_name, column_unit, episodes_text, noted
from offlinekit.core.transforms import affines
from offlinekit.core.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.findings.finding import Finding
from offlinekit.statistics.per_episode import real_lengths
from offlinekit.storage import runner
from offlinekit.storage.blocks import Span, pieces_of

Result = TypeVar("Result")

# A source with fewer episodes is judged together with the other such sources.
_LEAST_PEERS = 3
# What is usual is learnt from this many episodes, and of each this many rows.
_SAMPLED_EPISODES, SAMPLED_ROWS = 48, 1000


class Stretches(NamedTuple):
    """For each episode, the first row and the length of one run of its rows."""

    starts: IndexArray
    lengths: IndexArray


class Peers:
    """Some episodes of a dataset, end to end and without their self-loops."""

    def __init__(self, whole: Dataset, numbers: IndexArray) -> None:
        self._whole, self._numbers = whole, numbers
        is_all = len(numbers) == whole.episodes
        self.dataset = whole if is_all else subsets.take_episodes(whole, numbers)
        self.fields = real_fields(self.dataset)
        self.lengths = real_lengths(self.dataset)
        self.offsets = views.offsets_of(self.lengths)

    @classmethod
    def groups_of(cls, dataset: Dataset) -> list[Self]:
        sources = dataset.columns["source"]
        sources = np.where(np.bincount(sources)[sources] < _LEAST_PEERS, -1, sources)
        groups = (cls(dataset, episodes) for episodes in grouped(sources))
        return [peers for peers in groups if peers.offsets[-1]]

    def __len__(self) -> int:
        return len(self._numbers)

    def numbers(self, *roots: str) -> dict[str, Field]:
        """Return the fields of low-dimensional numbers under these roots, as they were recorded."""
        chosen = {
            path: self.fields[path]
            for root in roots
            for path in self.dataset.paths(root)
            if self.dataset[path].kind in ("float", "integer") and 0 not in self.fields[path].shape
        }
        return unnormalized(self.dataset, chosen)

    def spread_out(self, least_length: int) -> IndexArray:
        """Return some episodes of at least this length to learn from, evenly from first to last."""
        episodes = np.flatnonzero(self.lengths >= least_length)
        return episodes[:: len(episodes) // _SAMPLED_EPISODES + 1]

    @cached_property
    def sampled_runs(self) -> list[views.Runs]:
        """The first rows of some episodes to learn from. The pieces of one count together."""
        _, origins = np.unique(pieces.origins(self.dataset), return_inverse=True)
        usable = np.flatnonzero(np.bincount(origins, np.maximum(self.lengths - 1, 0)) >= 2)
        runs = []
        for origin in usable[:: len(usable) // _SAMPLED_EPISODES + 1]:
            moving = np.flatnonzero((origins == origin) & (self.lengths > 1))
            lengths = np.diff(np.minimum(views.offsets_of(self.lengths[moving]), SAMPLED_ROWS))
            runs.append(views.Runs(self.offsets[moving], lengths))
        return runs

    def samples(self, field: Field) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield those rows as `as_finite` gives them, with the moves from each to its next."""
        for runs in self.sampled_runs:
            rows = as_finite(views.take(field, runs)[:])
            is_inner = np.diff(self.episode_of(runs.between(0, len(runs)))) == 0
            yield rows, np.diff(rows, axis=0)[is_inner]

    def column_text(self, path: str, column: int, value: float | None = None) -> str:
        """Return `column 6 (gripper)` for a place in a flat row; and `is 0.3 m` for a value."""
        field = self.dataset[path]
        index = tuple(map(int, np.unravel_index(column, self.fields[path].row_shape or (1,))))
        text = noted(f"column {', '.join(map(str, index))}", column_name(field, index))
        return (
            text if value is None else f"{text} is {value:.4g} {column_unit(field, index)}".rstrip()
        )

    def episode_of(self, rows: IndexArray) -> IndexArray:
        return self.offsets.searchsorted(rows, "right") - 1

    def is_first_row(self) -> BoolArray:
        is_first = np.zeros(self.offsets[-1] + 1, bool)
        is_first[self.offsets] = True
        return is_first[:-1]

    def longest_stretches(self, flags: BoolArray) -> Stretches:
        """Return each episode's longest run of rows whose flag is set. It may have length 0."""
        goes_on = np.append(False, flags[1:] & flags[:-1]) & ~self.is_first_row()
        starts = np.flatnonzero(flags & ~goes_on)
        lengths = np.flatnonzero(flags & ~np.append(goes_on[1:], False)) + 1 - starts
        episodes = self.episode_of(starts)
        # By episode, longest first.
        order = np.lexsort((-lengths, episodes))
        longest = order[np.diff(episodes[order], prepend=-1) > 0]
        result = Stretches(self.offsets[:-1].copy(), np.zeros(len(self), np.int64))
        result.starts[episodes[longest]] = starts[longest]
        result.lengths[episodes[longest]] = lengths[longest]
        return result

    def finding(
        self, code: str, field: str | None, rows: IndexArray, fault: str, first: str
    ) -> Finding:
        """Return a finding of a fault that starts at each of these rows, which are in order.

        Args:
            fault: What is wrong, to be followed by "in episode 3".
            first: What to say of the first occurrence, to be followed by "at step 40".
        """
        own, firsts = np.unique(self.episode_of(rows), return_index=True)
        episodes, steps = self.in_whole(own), rows[firsts] - self.offsets[own]
        place = Place(int(episodes[0]), int(steps[0]))
        where = place.text(self._whole) if len(episodes) > 1 else place.step_text(self._whole)
        message = f"{fault} in {episodes_text(self._whole, episodes)}: {first} at {where}."
        return Finding(code, message, field, *place, len(rows), episodes, steps)

    def in_whole(self, episodes: IndexArray) -> IndexArray:
        """Return the numbers that these episodes have in the whole dataset."""
        return self._numbers[episodes]


def grouped(keys: IndexArray) -> list[IndexArray]:
    """Return the places of each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def unnormalized(dataset: Dataset, fields: Mapping[str, Field]) -> dict[str, Field]:
    """Undo the recorded scaling of these fields, so that angles are angles and zero is zero."""
    result = dict(fields)
    for affine in reversed(affines(dataset.manifest)):
        if affine.field in result:
            result[affine.field] = views.Mapped(affine.invert, result[affine.field])
    return result


def as_finite(rows: Array) -> FloatArray:
    """Return rows flattened, with 0 for what is not finite."""
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    rows[~(np.abs(rows) < 1e150)] = 0
    return rows


def usual(values: Array, level: float = 0.75) -> Array:
    """Return a figure per episode that most episodes stay within, however far out a few are."""
    return np.asarray(np.quantile(values, level, axis=0, method="lower"))


def over_steps(
    fields: Mapping[str, Field], function: Callable[[str, Array, Array], Result]
) -> Iterator[tuple[str, int, Result]]:
    """Yield a field's path, a block's first row, and `function(path, rows before, rows)`.

    Rows are flattened. The row before the very first is that row itself.
    """
    work = partial(_over_piece, fields, function)
    for results in runner.anywhere(work, pieces_of(fields), "Checking episodes"):
        yield from results


def _over_piece(
    fields: Mapping[str, Field], function: Callable[[str, Array, Array], Result], piece: list[Span]
) -> list[tuple[str, int, Result]]:
    results = []
    for path, start, stop in piece:
        block = fields[path].read(max(0, start - 1), stop)
        block = (block if start else np.concatenate([block[:1], block])).reshape(
            stop - start + 1, -1
        )
        with np.errstate(invalid="ignore", over="ignore"):
            results.append((path, start, function(path, block[:-1], block[1:])))
    return results
