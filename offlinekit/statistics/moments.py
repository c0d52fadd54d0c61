"""Count, mean, variance and range per column, merged block by block in float64."""

from dataclasses import dataclass

import numpy as np

from offlinekit.core.types import Array, FloatArray, IndexArray


@dataclass(frozen=True, eq=False)
class Moments:
    """A summary of each column's finite values. Every member has one entry per column.

    `squares` is the sum of their squared distances from `mean`.
    """

    count: IndexArray
    mean: FloatArray
    squares: FloatArray
    low: FloatArray
    high: FloatArray
    nans: IndexArray
    infinities: IndexArray

    @classmethod
    def of(cls, columns: Array) -> "Moments":
        """`columns` has shape (columns, values), with at least one value."""
        zeros = np.zeros(len(columns), np.int64)
        low, high = (bound.astype(np.float64) for bound in (columns.min(1), columns.max(1)))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            return cls._of_finite(columns)
        values = columns.astype(np.float64)
        # Rounding can leave the mean of a constant column just beside it.
        mean = values.mean(axis=1).clip(low, high)
        values -= mean[:, None]
        squares = np.einsum("ij,ij->i", values, values)
        return cls(np.full_like(zeros, columns.shape[1]), mean, squares, low, high, zeros, zeros)

    @classmethod
    def _of_finite(cls, columns: Array) -> "Moments":
        values, finite = columns.astype(np.float64), np.isfinite(columns)
        count, nans = finite.sum(axis=1), np.isnan(columns).sum(axis=1)
        mean = values.sum(axis=1, where=finite) / np.maximum(count, 1)
        deviations = values - mean[:, None]
        squares = np.square(deviations).sum(axis=1, where=finite)
        low = values.min(axis=1, where=finite, initial=np.inf)
        high = values.max(axis=1, where=finite, initial=-np.inf)
        return cls(count, mean, squares, low, high, nans, columns.shape[1] - count - nans)

    @classmethod
    def of_histogram(cls, counts: IndexArray) -> "Moments":
        """`counts[c, v]` is how often column c holds the value v."""
        values = np.arange(counts.shape[1], dtype=np.float64)
        count = counts.sum(axis=1)
        mean = (counts * values).sum(axis=1) / count
        deviations = values - mean[:, None]
        squares = (counts * np.square(deviations)).sum(axis=1)
        low = np.where(counts > 0, values, np.inf).min(axis=1)
        high = np.where(counts > 0, values, -np.inf).max(axis=1)
        return cls(count, mean, squares, low, high, np.zeros_like(count), np.zeros_like(count))

    def merge(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of values, by the formula of Chan, Golub and LeVeque.

        Unlike a plain sum of squares, it stays accurate when the mean is large.
        """
        count = self.count + other.count
        share = other.count / np.maximum(count, 1)
        gap = other.mean - self.mean
        return Moments(
            count,
            self.mean + gap * share,
            self.squares + other.squares + gap * share * gap * self.count,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.nans + other.nans,
            self.infinities + other.infinities,
        )

    def figures(self) -> dict[str, Array]:
        """Return count, mean, std (ddof 0), min and max; NaN where a column has no finite value."""
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        defined = {"mean": self.mean, "std": std, "min": self.low, "max": self.high}
        return {
            "count": self.count,
            **{name: np.where(self.count > 0, value, np.nan) for name, value in defined.items()},
            "nan": self.nans,
            "inf": self.infinities,
        }
