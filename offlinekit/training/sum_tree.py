"""Weights that change, with draws and updates in O(log n), a whole batch at a time."""

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import OfflinekitError, UsageError
from offlinekit.base.types import FloatArray, IndexArray


def as_weights(
    values: ArrayLike, what: str, error: type[OfflinekitError] = UsageError
) -> FloatArray:
    """Return the values as float64, or raise `error` unless all are finite and at least 0."""
    try:
        weights = np.asarray(values, np.float64)
    except (TypeError, ValueError) as cause:
        raise error(f"{what} must be numbers ({cause}).") from cause
    is_sound = np.isfinite(weights) & (weights >= 0)
    if not is_sound.all():
        raise error(f"{what} holds {weights[~is_sound][0]}; each must be finite, and at least 0.")
    return weights


class SumTree:
    """A binary tree over weights, in which each node holds the sum of its two children.

    Args:
        weights: A weight for each index, finite and at least 0.
    """

    def __init__(self, weights: ArrayLike) -> None:
        leaves = as_weights(weights, "weights")
        if leaves.ndim != 1 or len(leaves) == 0:
            raise UsageError(
                f"weights must be a list of at least one, not of shape {leaves.shape}."
            )
        self._size, self._depth = len(leaves), (len(leaves) - 1).bit_length()
        # Node 1 is the root, and the children of node i are 2i and 2i + 1.
        self._first_leaf = 1 << self._depth
        self._sums = np.zeros(2 * self._first_leaf)
        self._minima = np.full(2 * self._first_leaf, np.inf)
        self._set_leaves(np.arange(self._size) + self._first_leaf, leaves)
        for level in reversed(range(self._depth)):
            self._refresh(np.arange(1 << level, 2 << level))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, indices: ArrayLike) -> FloatArray:
        return self._sums[self._leaves(indices)]

    @property
    def total(self) -> float:
        """The sum of the weights."""
        return float(self._sums[1])

    @property
    def smallest(self) -> float:
        """The least weight above 0; infinity if there is none."""
        return float(self._minima[1])

    def update(self, indices: ArrayLike, weights: ArrayLike) -> None:
        """Set some weights.

        Args:
            indices: Which ones. Where an index repeats, its last weight holds.
            weights: One for each index, or one for all.
        """
        nodes, values = self._leaves(indices).ravel(), as_weights(weights, "weights")
        if values.ndim and values.size != len(nodes):
            raise UsageError(f"There are {values.size} values for {len(nodes)} indices.")
        values = np.broadcast_to(values.ravel(), nodes.shape)
        nodes, last = np.unique(nodes[::-1], return_index=True)
        self._set_leaves(nodes, values[::-1][last])
        for _ in range(self._depth):
            nodes >>= 1
            self._refresh(nodes)

    def find(self, points: ArrayLike) -> IndexArray:
        """With the weights laid end to end from 0 to `total`, return the index under each point.

        That is never an index of weight 0, even for a point at or past either end.

        Args:
            points: Numbers from 0 to `total`.
        """
        if self.total == 0:
            raise UsageError("Every weight is 0, so nothing can be drawn.")
        rest = np.asarray(points, np.float64).clip(min=0.0)
        nodes = np.ones(rest.shape, np.int64)
        for _ in range(self._depth):
            left = self._sums[2 * nodes]
            # Rounding can carry a point past the last weight of a subtree, into an empty one.
            go_right = ~(rest < left) & (self._sums[2 * nodes + 1] > 0)
            rest = rest - left * go_right
            nodes = 2 * nodes + go_right
        return nodes - self._first_leaf

    def sample(self, count: int, rng: np.random.Generator) -> IndexArray:
        """Draw indices in proportion to their weights, with replacement.

        Args:
            count: How many to draw.
            rng: The source of the random numbers.
        """
        return self.find(rng.random(count) * self.total)

    def _leaves(self, indices: ArrayLike) -> IndexArray:
        index = np.asarray(indices)
        if index.size and (
            index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= len(self)
        ):
            raise IndexError(f"indices must be whole numbers from 0 to {len(self) - 1}")
        return index.astype(np.int64) + self._first_leaf

    def _set_leaves(self, nodes: IndexArray, weights: FloatArray) -> None:
        self._sums[nodes] = weights
        self._minima[nodes] = np.where(weights > 0, weights, np.inf)

    def _refresh(self, nodes: IndexArray) -> None:
        # Summing afresh, rather than adding differences, lets no rounding error build up.
        left, right = 2 * nodes, 2 * nodes + 1
        self._sums[nodes] = self._sums[left] + self._sums[right]
        left_least, right_least = self._minima[left], self._minima[right]
        self._minima[nodes] = np.minimum(left_least, right_least)
