"""Exact 1% and 99% quantiles in one pass, by keeping only the extreme 1% at each end."""

import numpy as np

from offlinekit.core.types import Array, FloatArray, IndexArray

TAIL = 0.01


def tail_size(values: int) -> int:
    """How many values at one end are enough to interpolate the quantile there."""
    return int(values * TAIL) + 2


class Smallest:
    """The `size` smallest values of each column, among all that are added."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._parts: list[Array] = []
        self._held = 0
        # No value at or above this can matter any more.
        self._bound: Array | None = None

    def add(self, columns: Array) -> None:
        """`columns` is a float array of shape (columns, values). Infinity stands for no value."""
        if self._bound is not None:
            columns = _packed(columns, columns < self._bound)
        self._parts.append(columns)
        self._held += columns.shape[1]
        if self._held >= 2 * self.size:
            self._bound = self.values().max(axis=1, keepdims=True)

    def trim(self) -> None:
        """Let go of all but the smallest values."""
        kept = np.concatenate(self._parts, axis=1)
        if kept.shape[1] > self.size:
            kept.partition(self.size - 1, axis=1)
            kept = kept[:, : self.size].copy()
        self._parts, self._held = [kept], kept.shape[1]

    def values(self) -> Array:
        """Return the smallest values of each column, in no order."""
        self.trim()
        return self._parts[0]

    def quantile(self, counts: IndexArray) -> FloatArray:
        """Return the 1% quantile, as `np.quantile` does, of columns that had `counts` values."""
        ordered = np.sort(self.values(), axis=1)
        below, above, weight = _neighbours(counts, TAIL)
        low, high = (ordered[np.arange(len(ordered)), i].astype(np.float64) for i in (below, above))
        with np.errstate(invalid="ignore"):
            return np.where(counts > 0, low + (high - low) * weight, np.nan)


def _packed(columns: Array, chosen: Array) -> Array:
    """Move each column's chosen values to its front, and pad the shorter ones with infinity."""
    places = np.flatnonzero(chosen)
    # Few are chosen, so counting among their places is faster than `chosen.sum(axis=1)`.
    counts = np.diff(places.searchsorted(np.arange(len(columns) + 1) * columns.shape[1]))
    packed = np.full((len(columns), counts.max()), np.inf, columns.dtype)
    packed[np.arange(packed.shape[1]) < counts[:, None]] = columns.take(places)
    return packed


def _neighbours(counts: IndexArray, level: float) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the ranks of the two values around a quantile, and how far it lies to the second.

    Of 151 values, the 1% quantile is at rank 1.5: between ranks 1 and 2, and 0.5 of the way.
    """
    last = np.maximum(counts - 1, 0)
    position = level * last
    below = position.astype(np.int64)
    return below, np.minimum(below + 1, last), position - below


def histogram_quantile(counts: IndexArray, level: float) -> FloatArray:
    """Return a quantile per column, where `counts[c, v]` is how often column c holds v."""
    below, above, weight = _neighbours(counts.sum(axis=1), level)
    low, high = ((counts.cumsum(axis=1) <= rank[:, None]).sum(axis=1) for rank in (below, above))
    result: FloatArray = low + (high - low) * weight
    return result
