"""Tells a reset from an ordinary step, by how far the state moves."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.core.views import Mapped
from offlinekit.storage import runner

# A leap moves some column this many times as far as its usual step, and as the steps beside it.
_LEAP = 10.0
_SAMPLE_ROWS = 16_384


def state_of(observations: Iterable[Field]) -> Field | None:
    """Return the low-dimensional numeric observations as one vector, if there are any."""
    fields = [field for field in observations if field.kind in ("float", "integer")]
    return Mapped(_side_by_side, *fields) if fields else None


def _side_by_side(*blocks: Array) -> Array:
    columns = [block.reshape(len(block), int(np.prod(block.shape[1:]))) for block in blocks]
    return np.concatenate(columns, axis=1, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Motion:
    """How far each column of a state usually moves in one step, judged from the first rows."""

    state: Field
    # The 90th percentile of each column's steps. Columns that mostly stand still have infinity.
    usual: FloatArray
    # The median of `sizes` over ordinary steps.
    ordinary: float
    # Whether some column's steps are small beside its spread, so that a reset would show.
    is_smooth: bool

    @classmethod
    def of(cls, state: Field, ends: IndexArray) -> "Motion":
        """`ends` are rows after which a reset is expected; their steps are left out."""
        sample = state.read(0, min(len(state), _SAMPLE_ROWS, state.block_rows + 2))
        steps = np.delete(_moves(sample[:-1], sample[1:]), ends[ends < len(sample) - 1], axis=0)
        if len(steps) == 0:
            return cls(state, np.full(state.row_shape, np.inf), 0.0, False)
        usual = np.quantile(steps, 0.9, axis=0, method="lower")
        usual[usual == 0] = np.inf
        ordinary = float(np.median((steps / usual).max(axis=1, initial=0.0)))
        spread = np.nan_to_num(sample, posinf=0.0, neginf=0.0).std(axis=0)
        return cls(state, usual, ordinary, bool((usual < 0.25 * spread).any()))

    def sizes(self, rows: IndexArray) -> FloatArray:
        """Return the step after each row, in usual steps of the column that moves furthest."""
        pairs = self.state.take(np.stack([rows, rows + 1], axis=1).ravel())
        sizes: FloatArray = (_moves(pairs[::2], pairs[1::2]) / self.usual).max(axis=1, initial=0.0)
        return sizes

    def continues_after(self, rows: IndexArray) -> BoolArray:
        """Whether the state plainly goes on from each row to the next, with no reset."""
        return (self.sizes(rows) <= 2 * self.ordinary) & self.is_smooth

    def jumps(self) -> IndexArray:
        """Return the rows after which the state leaps."""
        found = runner.anywhere(self._jumps_in, self.state.spans(), "Looking for jumps")
        return np.concatenate(list(found))

    def _jumps_in(self, span: tuple[int, int]) -> IndexArray:
        start, stop = max(0, span[0] - 1), min(len(self.state), span[1] + 2)
        block = self.state.read(start, stop)
        steps = _moves(block[:-1], block[1:])
        padded = np.pad(steps, ((1, 1), (0, 0)))
        nearby = np.maximum(np.maximum(padded[:-2], padded[2:]), self.usual)
        rows = start + np.flatnonzero((steps > _LEAP * nearby).any(axis=1))
        return rows[(rows >= span[0]) & (rows < span[1])]


def _moves(before: Array, after: Array) -> FloatArray:
    with np.errstate(invalid="ignore", over="ignore"):
        moves: FloatArray = np.nan_to_num(np.abs(after - before), posinf=0.0)
    return moves


def jumps_over(state: Field, distance: float, columns: slice = slice(None)) -> IndexArray:
    """Return the rows after which the given columns of the state move by more than `distance`."""
    search = partial(_jumps_over, state, distance, columns)
    return np.concatenate(list(runner.anywhere(search, state.spans(), "Looking for jumps")))


def _jumps_over(state: Field, distance: float, columns: slice, span: tuple[int, int]) -> IndexArray:
    block = state.read(span[0], min(len(state), span[1] + 1))[:, columns]
    moved = np.linalg.norm(_moves(block[:-1], block[1:]), axis=1)
    return span[0] + np.flatnonzero(moved > distance)
