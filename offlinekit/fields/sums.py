"""Discounted sums to the end of each episode, as a lazy field."""

import numpy as np

from offlinekit.base import runner
from offlinekit.base.types import Array, FloatArray, IndexArray
from offlinekit.fields.field import Field
from offlinekit.fields.views import overlaps

# Values are always computed in these same blocks, so that how they are read never changes them.
_BLOCK_ROWS = 1 << 14


def _suffix_sums(rewards: Array, steps_left: IndexArray, discount: float) -> FloatArray:
    """Return G, where G[t] = rewards[t] + discount * G[t+1] while steps_left[t] > 0.

    Each pass doubles how far every sum reaches, so T steps take log2(T) passes.
    """
    sums, reach = rewards.astype(np.float64), 1
    while reach < len(sums) and reach <= steps_left.max():
        sums[:-reach] += np.where(steps_left[:-reach] >= reach, discount**reach * sums[reach:], 0.0)
        reach *= 2
    return sums


class ReturnsToGo(Field):
    """The sum of discount^k * rewards[t+k] from each step t to the end of its episode.

    A block's sums need only its own rewards and the sum at the first row of the next block. Those
    first sums are worked out at once, and the rest when they are read.
    """

    def __init__(self, rewards: Field, offsets: IndexArray, discount: float) -> None:
        self.below, self.offsets, self.discount = (rewards,), offsets, discount
        self.shape = rewards.shape
        self.dtype = np.dtype(np.float64 if rewards.dtype == np.float64 else np.float32)
        self.edges = np.append(np.arange(0, len(rewards), _BLOCK_ROWS), len(rewards))
        blocks = range(len(self.edges) - 1)
        self.first_sums = np.array([*runner.anywhere(self._first_sum_within, blocks), 0.0])
        outlasts_block = self._steps_left(self.edges[:-1]) >= np.diff(self.edges)
        for block in np.flatnonzero(outlasts_block)[::-1]:
            self.first_sums[block] += discount**_BLOCK_ROWS * self.first_sums[block + 1]

    def _steps_left(self, rows: IndexArray) -> IndexArray:
        return self.offsets[self.offsets.searchsorted(rows, "right")] - rows - 1

    def _first_sum_within(self, block: int) -> float:
        """Return the sum at a block's first row, of the rewards in that block alone."""
        start, stop = self.edges[block : block + 2].tolist()
        count = min(stop - start, int(self._steps_left(np.array([start]))[0]) + 1)
        rewards = self.below[0].read(start, start + count)
        steps = np.arange(count)
        discounts = np.power(self.discount, steps)
        return float((rewards * discounts).sum())

    def read(self, start: int, stop: int) -> Array:
        touched = overlaps(self.edges, start, stop)
        parts = [self._block(block)[low:high] for block, low, high in touched]
        return np.concatenate([self.empty(0), *parts], dtype=self.dtype)

    def _block(self, block: int) -> FloatArray:
        start, stop = self.edges[block : block + 2].tolist()
        # The next block's first sum serves as one more reward, which ends the sums.
        rewards = np.append(self.below[0].read(start, stop), self.first_sums[block + 1])
        steps_left = np.append(self._steps_left(np.arange(start, stop)), 0)
        with np.errstate(invalid="ignore"):
            return _suffix_sums(rewards, steps_left, self.discount)[:-1]
