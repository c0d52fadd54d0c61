"""Discounted returns-to-go, as a lazy field."""

import numpy as np

from offlinekit.core.fields import Field
from offlinekit.core.types import Array, FloatArray, IndexArray
from offlinekit.core.views import overlaps
from offlinekit.storage import runner

# Values are always computed in these same blocks, so that how they are read never changes them.
_BLOCK_ROWS = 1 << 14


def discounted_suffix_sums(rewards: Array, steps_left: IndexArray, discount: float) -> FloatArray:
    """Return G, where G[t] = rewards[t] + discount * G[t+1] while steps_left[t] > 0.

    Each pass doubles how far every sum reaches, so T steps take log2(T) passes.
    """
    sums, reach = rewards.astype(np.float64), 1
    while reach < len(sums) and reach <= steps_left.max():
        sums[:-reach] += np.where(steps_left[:-reach] >= reach, discount**reach * sums[reach:], 0.0)
        reach *= 2
    return sums


class ReturnsToGo(Field):
    """The sum of discount^k * rewards[t+k] from each step t to the end of its episode."""

    def __init__(self, rewards: Field, offsets: IndexArray, discount: float) -> None:
        self.rewards, self.offsets, self.discount = rewards, offsets, discount
        self.shape = rewards.shape
        self.dtype = np.dtype(np.float64 if rewards.dtype == np.float64 else np.float32)
        self.edges = np.append(np.arange(0, len(rewards), _BLOCK_ROWS), len(rewards))
        # The value at the first row of each block, which the block before it needs.
        self.heads = np.array([*runner.anywhere(self._own_head, range(len(self.edges) - 1)), 0.0])
        runs_on = self._steps_left(self.edges[:-1]) >= np.diff(self.edges)
        for block in np.flatnonzero(runs_on)[::-1]:
            self.heads[block] += discount**_BLOCK_ROWS * self.heads[block + 1]

    def _steps_left(self, rows: IndexArray) -> IndexArray:
        return self.offsets[self.offsets.searchsorted(rows, "right")] - rows - 1

    def _own_head(self, block: int) -> float:
        start, stop = self.edges[block : block + 2].tolist()
        count = min(stop - start, int(self._steps_left(np.array([start]))[0]) + 1)
        rewards = self.rewards.read(start, start + count)
        return float((rewards * np.power(self.discount, np.arange(count))).sum())

    def read(self, start: int, stop: int) -> Array:
        parts = [
            self._block(block)[low:high] for block, low, high in overlaps(self.edges, start, stop)
        ]
        return np.concatenate([self.empty(0), *parts], dtype=self.dtype)

    def _block(self, block: int) -> FloatArray:
        start, stop = self.edges[block : block + 2].tolist()
        rewards = np.append(self.rewards.read(start, stop), self.heads[block + 1])
        steps_left = np.append(self._steps_left(np.arange(start, stop)), 0)
        with np.errstate(invalid="ignore"):
            return discounted_suffix_sums(rewards, steps_left, self.discount)[:-1]
