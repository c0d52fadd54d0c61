"""What the values show of where episodes start: resets, and episodes that are copies of others.

A "step" here is the change in one column of the state from one row to the next. A column's
roughness is how much a step usually differs from the one before, and its spread is its standard
deviation. A step is surprising by how far it lies outside the two steps beside it, in roughnesses.
A reset shows as a very surprising and long step in some column (a leap), while many other columns
are somewhat surprising too (upset). docs/checking.md says how well that works.

Copies are found by a hash of each episode's observations and actions, with no loop over episodes.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import xxhash

from offlinekit.base import runner
from offlinekit.base.types import TEXT, Array, BoolArray, FloatArray, IndexArray
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.take import part_of
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.fields.views import Mapped

# A column leaps when its step is this surprising, and crosses this much of its spread.
_LEAP, _LEAST_SPREAD = 10.0, 0.5
# A column is upset when its step is this surprising.
_UPSET = 4.0
# A collision or a glitch upsets a few columns. A reset upsets at least this share of them.
_QUORUM = 0.33
# A leap that upsets more than this share is a reset, however small it is beside the others.
_MAJORITY = 0.65
# Two columns whose leaps are this surprising need no quorum.
_TELEPORT = 100.0
# A reset leaves the state within this share of its distance from where episodes start.
_BACK_TO_START = 0.6
# How the state usually moves is judged from this many rows.
_SAMPLE_ROWS = 16_384
# To see what chance gives, this many ends are each paired with this many unrelated starts.
_MOST_SHUFFLED, _SHUFFLES = 512, 16


def state_of(observations: Iterable[Field]) -> Field | None:
    """Return the low-dimensional numeric observations as one vector, if there are any."""
    fields = [field for field in observations if field.kind in ("float", "integer")]
    return Mapped(_as_vectors, *fields) if fields else None


def _as_vectors(*blocks: Array) -> Array:
    return side_by_side(*blocks).astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False)
class Motion:
    """How each column of a state usually moves, judged from the first rows."""

    state: Field
    # The 90th percentile of each column's steps. Columns that mostly stand still have infinity.
    usual: FloatArray
    # Infinity too, for columns that mostly stand still.
    roughness: FloatArray
    spread: FloatArray
    # The median of `sizes` over ordinary steps.
    ordinary: float

    @classmethod
    def of(cls, state: Field, ends: IndexArray) -> "Motion":
        """`ends` are rows after which a reset is expected; their steps are left out."""
        sample = state.read(0, min(len(state), _SAMPLE_ROWS, state.block_rows + 2))
        steps = np.delete(_steps(sample[:-1], sample[1:]), ends[ends < len(sample) - 1], axis=0)
        if len(steps) == 0:
            still = np.full(state.row_shape, np.inf)
            return cls(state, still, still, np.zeros(state.row_shape), 0.0)
        usual = np.quantile(np.abs(steps), 0.9, axis=0, method="lower")
        usual[usual == 0] = np.inf
        changes = np.abs(np.diff(steps, axis=0, prepend=steps[:1]))
        roughness = np.quantile(changes, 0.8, axis=0, method="lower").clip(usual / 8, usual)
        ordinary = float(np.median((np.abs(steps) / usual).max(axis=1, initial=0.0)))
        with np.errstate(over="ignore"):
            spread = np.nan_to_num(sample, posinf=0.0, neginf=0.0).std(axis=0)
        return cls(state, usual, roughness, spread, ordinary)

    @property
    def smooth(self) -> BoolArray:
        """The columns that move evenly enough for a reset to show."""
        return _UPSET * self.roughness < self.spread

    def sizes(self, rows: IndexArray) -> FloatArray:
        """Return the step after each row, in usual steps of the column that moves furthest."""
        return self._distances(*self._pairs(rows))

    def _pairs(self, rows: IndexArray) -> tuple[Array, Array]:
        pairs = self.state.take(np.stack([rows, rows + 1], axis=1).ravel())
        return pairs[::2], pairs[1::2]

    def _distances(self, before: Array, after: Array) -> FloatArray:
        sizes: FloatArray = (np.abs(_steps(before, after)) / self.usual).max(axis=1, initial=0.0)
        return sizes

    def continues_after(self, rows: IndexArray) -> BoolArray:
        """Whether the state plainly goes on from each row to the next, with no reset.

        An episode can end near the next one's start by chance. So none counts unless that happens
        far more often here than when ends are paired with other episodes' starts.
        """
        moves_slowly = 4 * self.usual < self.spread
        if len(rows) == 0 or not moves_slowly.any():
            return np.zeros(len(rows), bool)
        reach = 2 * self.ordinary
        blocks = np.array_split(rows, math.ceil(len(rows) / self.state.block_rows))
        near = np.concatenate([self.sizes(block) for block in blocks]) <= reach
        by_chance = self._share_near_unrelated(rows[:_MOST_SHUFFLED], reach) * len(rows)
        # Well above chance; but where chance is high, halfway from it to all the rows will do.
        least = min(3 * by_chance + 10 * math.sqrt(by_chance), (len(rows) + by_chance) / 2)
        return near if near.sum() >= least else np.zeros(len(rows), bool)

    def _share_near_unrelated(self, rows: IndexArray, reach: float) -> float:
        """Return how often the state at one of the rows is near the state after another of them."""
        ends, starts = self._pairs(rows)
        # A shift of 1 would pair an end with its own start, which is near if it went nowhere.
        shifts = range(2, min(len(rows), _SHUFFLES + 2))
        near = [self._distances(ends, np.roll(starts, shift, 0)) <= reach for shift in shifts]
        return float(np.mean(near)) if near else 0.0

    def returns_to_start(self, rows: IndexArray, starts: IndexArray) -> BoolArray:
        """Whether the step after each row goes most of the way back to the state at the `starts`.

        A reset does. A gripper that snaps shut, or an object that is knocked over, does not.
        """
        if len(rows) == 0:
            return np.zeros(0, bool)
        smooth = self.smooth
        sampled = starts[starts < len(self.state)][:_MOST_SHUFFLED]
        start = np.median(np.nan_to_num(self.state.take(sampled)), axis=0)
        before, after = (
            (np.abs(_steps(start, side))[:, smooth] / self.spread[smooth]).mean(axis=1)
            for side in self._pairs(rows)
        )
        return np.asarray(after < _BACK_TO_START * before)

    def jumps(self) -> IndexArray:
        """Return the rows after which the state leaps."""
        if not self.smooth.any():
            return np.empty(0, np.int64)
        found = runner.anywhere(self._jumps_in, self.state.spans(), "Looking for jumps")
        rows, sizes, upset = (np.concatenate(parts) for parts in zip(*found, strict=True))
        if len(rows) == 0:
            return rows
        # Resets set the scale: a much smaller leap, in only some columns, is a collision.
        kept: IndexArray = rows[(upset > _MAJORITY) | (sizes >= np.median(sizes) / 2)]
        return kept

    def _jumps_in(self, span: tuple[int, int]) -> tuple[IndexArray, FloatArray, FloatArray]:
        """Return each leap's row, its mean size in spreads, and the share of columns it upsets."""
        start, stop = max(0, span[0] - 1), min(len(self.state), span[1] + 2)
        smooth = self.smooth
        block = self.state.read(start, stop)[:, smooth]
        roughness, spread = self.roughness[smooth], self.spread[smooth]
        far = np.maximum(_LEAP * roughness, _LEAST_SPREAD * spread)
        with np.errstate(invalid="ignore", over="ignore"):
            rows = np.flatnonzero((np.abs(np.diff(block, axis=0)) > far).any(axis=1))
        rows = rows[(start + rows >= span[0]) & (start + rows < span[1])]

        # At either end of the data, the step that is missing counts as no move.
        around = [block[(rows + shift).clip(0, len(block) - 1)] for shift in (-1, 0, 1, 2)]
        before, step, after = (_steps(*pair) for pair in pairwise(around))
        departure = np.abs(step - step.clip(np.minimum(before, after), np.maximum(before, after)))
        # Where the steps on either side differ much, the state is rougher than usual just here.
        surprise = departure / np.maximum(roughness, np.abs(after - before) / 3)
        nearby = np.maximum(np.abs(before), np.abs(after))
        surprise[wraps(around[1], around[2], 2 * np.maximum(nearby, self.usual[smooth]))] = 0

        leaps = (surprise > _LEAP) & (np.abs(step) > far)
        upset = (surprise > _UPSET).mean(axis=1)
        teleports = (leaps & (surprise > _TELEPORT)).sum(axis=1) >= 2
        found = leaps.any(axis=1) & ((upset >= _QUORUM) | teleports)
        return start + rows[found], (np.abs(step[found]) / spread).mean(axis=1), upset[found]


def wraps(before: Array, after: Array, slack: Array) -> BoolArray:
    """Where a move is an angle going round or past a pole, or a quaternion changing sign."""
    moved = np.abs(_steps(before, after))
    turned = np.minimum(np.abs(moved - np.pi), np.abs(moved - 2 * np.pi))
    is_wrap: BoolArray = np.minimum(turned, np.abs(_steps(-before, after))) <= slack
    return is_wrap


def _steps(before: Array, after: Array) -> FloatArray:
    """Return `after - before`, in which NaN and infinity count as no move."""
    with np.errstate(invalid="ignore", over="ignore"):
        steps: FloatArray = np.nan_to_num(after - before, copy=False, posinf=0.0, neginf=0.0)
    return steps


def jumps_over(state: Field, distance: float, columns: slice = slice(None)) -> IndexArray:
    """Return the rows after which the given columns of the state move by more than `distance`."""
    search = partial(_jumps_over, state, distance, columns)
    return np.concatenate(list(runner.anywhere(search, state.spans(), "Looking for jumps")))


def _jumps_over(state: Field, distance: float, columns: slice, span: tuple[int, int]) -> IndexArray:
    block = state.read(span[0], min(len(state), span[1] + 1))[:, columns]
    moved = np.linalg.norm(_steps(block[:-1], block[1:]), axis=1)
    return span[0] + np.flatnonzero(moved > distance)


def first_copies(dataset: Dataset) -> IndexArray:
    """Return, for each episode, the first one that equals it: itself, unless it is a duplicate."""
    # Observations are read only for the episodes that their lengths and actions do not tell apart.
    firsts = _firsts(_hashes(dataset, [dataset[path] for path in dataset.paths("actions")]))
    alike = np.flatnonzero(np.bincount(firsts)[firsts] > 1)
    if len(alike):
        firsts[alike] = alike[_firsts(episode_hashes(part_of(dataset, alike)))]
    return firsts


def _firsts(hashes: Array) -> IndexArray:
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[groups]


def episode_hashes(dataset: Dataset, *, as_float32: bool = False) -> Array:
    """Return a 64-bit hash of each episode's observations and actions.

    Images count only where nothing else is observed, which spares decoding them. With `as_float32`
    an episode keeps its hash when a mixture promotes its numbers to a wider type. Stable splits
    rest on those hashes, so they must never change.
    """
    observed = [dataset[path] for path in dataset.paths("observations")]
    fields = [field for field in observed if field.kind != "image"] or observed
    fields += [dataset[path] for path in dataset.paths("actions")]
    for place, field in enumerate(fields):
        if as_float32 and field.is_numeric and field.kind != "image":
            fields[place] = views.cast(field, np.float32)
    return _hashes(dataset, fields)


def _hashes(dataset: Dataset, fields: list[Field]) -> Array:
    hashes, steps = dataset.lengths.astype(np.uint64), per_episode.steps(dataset)
    for field in fields:
        hashes = scrambled(hashes)
        work = partial(_sums_in_block, field, steps, dataset.offsets)
        for first, sums in runner.anywhere(work, field.spans(), "Comparing episodes"):
            hashes[first : first + len(sums)] += sums
    return hashes


def _sums_in_block(
    field: Field, steps: Field, offsets: IndexArray, span: tuple[int, int]
) -> tuple[int, Array]:
    """Sum a hash of each row and its step, so that blocks may split an episode anywhere."""
    positions = scrambled(steps.read(*span).view(np.uint64))
    rows = scrambled(row_hashes(field.read(*span)) + positions)
    first, last = views.part_range(offsets, *span)
    return first, np.add.reduceat(rows, offsets[first:last].clip(min=span[0]) - span[0])


def row_hashes(block: Array) -> Array:
    """Return a sum of each row's words, each times an odd number of its own."""
    if block.dtype == TEXT:
        block = np.vectorize(_text_hash, [np.uint64])(block)
    words = np.ascontiguousarray(block).reshape(len(block), -1)
    words = words.view(f"u{min(4, words.itemsize)}")
    factors = scrambled(np.arange(words.shape[1], dtype=np.uint64)) | np.uint64(1)
    hashes: Array = np.einsum("ij,j->i", words, factors, dtype=np.uint64)
    return hashes


def _text_hash(text: str | bytes) -> int:
    return xxhash.xxh3_64_intdigest(text.encode() if isinstance(text, str) else text)


def scrambled(values: Array) -> Array:
    """Make each bit of a uint64 depend on all the others, as the generator SplitMix64 does."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    result: Array = values ^ (values >> np.uint64(31))
    return result
