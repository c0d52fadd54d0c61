"""Figures for each column of a field, in bounded memory; and the offset and scale made of them.

A field's blocks are dealt out to the workers in shares. Each share gives `Moments` and, if
quantiles are wanted, its tails: the lowest and highest 1% of each column. These are then merged,
which gives exact 1% and 99% quantiles in one pass. NaN, infinity and padding count in no figure.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import warn
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray, Json, Shape, strict_json
from offlinekit.dataset.change import real_values
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import known_returns, real_lengths, real_variables
from offlinekit.edits.columns import Relative
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import RECORDED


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
            return cls.of_some(columns, np.ones(columns.shape, bool))
        mean, squares = np.empty((2, len(columns)))
        step = max(1, _CACHE_VALUES // columns.shape[1])
        for first in range(0, len(columns), step):
            some = slice(first, first + step)
            values = columns[some].astype(np.float64)
            # Rounding can leave the mean of a constant column just beside it.
            mean[some] = values.mean(axis=1).clip(low[some], high[some])
            values -= mean[some, None]
            squares[some] = np.einsum("ij,ij->i", values, values)
        return cls(np.full_like(zeros, columns.shape[1]), mean, squares, low, high, zeros, zeros)

    @classmethod
    def of_some(cls, columns: Array, is_real: BoolArray) -> "Moments":
        """As `of`, where only the values that are marked as real count."""
        values, finite = columns.astype(np.float64), np.isfinite(columns) & is_real
        count, nans = finite.sum(axis=1), (np.isnan(columns) & is_real).sum(axis=1)
        mean = values.sum(axis=1, where=finite) / np.maximum(count, 1)
        low = values.min(axis=1, where=finite, initial=np.inf)
        high = values.max(axis=1, where=finite, initial=-np.inf)
        mean = np.where(low == high, low, mean)
        squares = np.square(values - mean[:, None]).sum(axis=1, where=finite)
        return cls(count, mean, squares, low, high, nans, is_real.sum(axis=1) - count - nans)

    @classmethod
    def of_histogram(cls, counts: IndexArray) -> "Moments":
        """`counts[c, v]` is how often column c holds the value v."""
        values = np.arange(counts.shape[1], dtype=np.float64)
        count = counts.sum(axis=1)
        mean = (counts * values).sum(axis=1) / np.maximum(count, 1)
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

    def pooled(self, columns: int) -> "Moments":
        """Merge entries that are parts of one column. Each column's parts follow each other."""
        parts = Moments(*(each.reshape(columns, -1) for each in vars(self).values()))
        count, low, high = parts.count.sum(axis=1), parts.low.min(axis=1), parts.high.max(axis=1)
        mean = (parts.mean * (parts.count / np.maximum(count, 1)[:, None])).sum(axis=1)
        mean = np.where(low == high, low, mean)
        squares = parts.squares + parts.count * np.square(parts.mean - mean[:, None])
        faults = parts.nans.sum(axis=1), parts.infinities.sum(axis=1)
        return Moments(count, mean, squares.sum(axis=1), low, high, *faults)

    def figures(self) -> dict[str, Array]:
        """Return count, mean, std (ddof 0), min and max; NaN where a column has no finite value."""
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        defined = {"mean": self.mean, "std": std, "min": self.low, "max": self.high}
        figures = {"count": self.count}
        for name, values in defined.items():
            figures[name] = np.where(self.count > 0, values, np.nan)
        return figures | {"nan": self.nans, "inf": self.infinities}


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
    return np.where(counts.any(axis=1), low + (high - low) * weight, np.nan)


FORMAT, FORMAT_VERSION = "offlinekit-stats", 1

# By name, such as "mean": a number for each column.
Figures = dict[str, Array]

# Values summed at a time: few enough that their float64 copy stays in the processor's cache, and
# enough that threads seldom trade the GIL.
_CACHE_VALUES = 1 << 18
# Exact quantiles hold 2% of a field, twice over. Past this much they come from a sample of rows.
_TAIL_BYTES = 64 << 20
# Each share of a field keeps tails of its own, so more shares would cost more memory.
_MOST_SHARES = 8


def statistics(dataset: Dataset, fields: Iterable[str] | None = None) -> Json:
    """Return the content of a statistics file: see docs/fields.md.

    Text, flags, padding, self-loops and the indicator column are left out. Returns and lengths are
    those of whole episodes.
    """
    real = real_variables(dataset)
    numeric = {}
    for path in real if fields is None else fields:
        if path not in real or path in paths.END_MARKS:
            continue
        if real[path].rows.is_numeric and 0 not in real[path].rows.shape:
            numeric[path] = real[path]
    figures = dict(zip(numeric, _figures(list(numeric.values()), quantiles=True), strict=True))
    for path, variable in numeric.items():
        warn_of_bad_values(dataset.name, path, variable.rows, figures[path])
    has_returns = "rewards" in dataset and not dataset.is_independent
    lengths = Wholes(dataset).totals(real_lengths(dataset))
    result: Json = strict_json(
        {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "episodes": len(lengths),
            "steps": lengths.sum(),
            "fields": figures,
            "returns": spread(known_returns(dataset)) if has_returns else None,
            "lengths": spread(lengths),
            "describes": {path: _described(dataset, path, real[path]) for path in numeric},
        }
    )
    return result


def _described(dataset: Dataset, path: str, variable: Variable) -> Json:
    """What had been done to a field, and what its columns are, for `normalize` to compare."""
    stated = variable.meaning.to_json()
    return {
        "transforms": dataset.manifest.transforms_of(path),
        "differences": edited_differences(dataset, path),
        **{key: stated[key] for key in ("names", "units", "forms") if key in stated},
    }


def edited_differences(dataset: Dataset, path: str) -> list[int]:
    """Return the columns that are changes because an edit subtracted something from them."""
    meaning = dataset[path].description
    if meaning.origin == RECORDED or meaning.forms is None:
        return []
    for edits in dataset.manifest.logs:
        if any(isinstance(edit, Relative) for edit in edits):
            return [column for column, form in enumerate(meaning.forms) if form.is_change]
    return []


def spread(values: Array) -> Json:
    """Return the mean, std, min and max of a few numbers, leaving out NaN and infinity."""
    figures = Moments.of(values[None] if len(values) else np.full((1, 1), np.nan)).figures()
    result: Json = strict_json({name: figures[name][0] for name in ("mean", "std", "min", "max")})
    return result


def warn_of_bad_values(name: str, path: str, field: Field, figures: Figures) -> None:
    columns = np.flatnonzero(figures["nan"] + figures["inf"])
    if len(columns) == 0:
        return
    first = int(columns[0])
    label = field.column_label(first) if len(field.row_shape) < 2 else first
    warn(
        "not-finite-values",
        f"{name}: {path} holds {figures['nan'].sum():,} NaN and {figures['inf'].sum():,} "
        f"infinite values, the first in column {label}. The figures leave them out.",
    )


def figures_of(field: Field, *, quantiles: bool = True, real: Field | None = None) -> Figures:
    """Return count, mean, std, min, max, nan, inf, and q01 and q99 if asked, for a numeric field.

    Each has the shape that `figure_shape` gives. A column with no value that counts has NaN.

    Args:
        real: Which of its rows, or of its values, are no padding: see `Variable.real`.
    """
    return next(_figures([Variable(field, real=real)], quantiles=quantiles))


def repeated_figures(values: Array, repeats: IndexArray) -> Figures:
    """As `figures_of` would give for a column in which `values[i]` stands `repeats[i]` times."""
    is_finite = np.isfinite(values)
    nans = repeats[np.isnan(values)].sum()
    faults = {"nan": nans, "inf": repeats[~is_finite].sum() - nans}
    counts = is_finite & (repeats > 0)
    values, repeats = values[counts].astype(np.float64), repeats[counts]
    count = repeats.sum()
    if count == 0:
        undefined = dict.fromkeys(("mean", "std", "min", "max", "q01", "q99"), np.array(np.nan))
        return {"count": count, **undefined, **faults}
    low, high = values.min(), values.max()
    mean = ((values * repeats).sum() / count).clip(low, high)
    std = np.sqrt((np.square(values - mean) * repeats).sum() / count)
    figures = {"count": count, "mean": mean, "std": std, "min": low, "max": high, **faults}
    return figures | {"q01": _low_tail(values, repeats), "q99": 0 - _low_tail(-values, repeats)}


def _low_tail(values: FloatArray, repeats: IndexArray) -> FloatArray:
    """Return the 1% quantile of repeated values. Only as many are sorted as it takes."""
    below, above, weight = _neighbours(repeats.sum(), TAIL)
    size = tail_size(len(values))
    while True:
        size = min(2 * size, len(values))
        smallest = np.argpartition(values, size - 1)[:size]
        if repeats[smallest].sum() > above:
            break
    order = smallest[np.argsort(values[smallest])]
    low, high = values[order[repeats[order].cumsum().searchsorted([below, above], "right")]]
    return np.asarray(low + (high - low) * weight)


def is_all_padding(figures: Figures) -> BoolArray:
    """Per column: whether it has no real value at all, not even NaN."""
    return np.asarray(figures["count"] + figures["nan"] + figures["inf"] == 0)


def figure_shape(field: Field) -> Shape:
    """That of a row; (1,) for a scalar; and one entry per channel for an image."""
    if field.channel_axis is None:
        return field.row_shape or (1,)
    return ((*field.row_shape, 1)[field.channel_axis],)


def broadcastable(figure: Array, field: Field) -> FloatArray:
    """Shape one figure of `field` so that it broadcasts against a row of it."""
    values = np.asarray(figure, np.float64)
    if field.channel_axis is None:
        return values.reshape(field.row_shape)
    return values.reshape(-1, 1, 1) if field.channel_axis == 0 else values


class _Job(NamedTuple):
    variable: Variable
    keeps_tails: bool


@dataclass
class _Summary:
    """Of some blocks of a field."""

    # One per block, so that the order of merging does not depend on the number of shares.
    moments: list[Moments]
    lowest: Smallest
    # The highest values are kept as the smallest of their negatives.
    negated_highest: Smallest

    def total(self) -> Moments:
        return reduce(Moments.merge, self.moments)

    def add(self, columns: Array, is_real: BoolArray | None, keeps_tails: bool) -> Moments:
        """Take in the tails of some (columns, values), and return their moments."""
        with np.errstate(over="ignore", invalid="ignore"):
            moments = Moments.of(columns) if is_real is None else Moments.of_some(columns, is_real)
        if not keeps_tails:
            return moments
        values = columns.astype(np.result_type(columns.dtype, np.float32), copy=False)
        if (moments.count == columns.shape[1]).all():
            self.lowest.add(values)
            self.negated_highest.add(-values)
        else:
            counts = np.isfinite(values) if is_real is None else np.isfinite(values) & is_real
            self.lowest.add(np.where(counts, values, np.inf))
            self.negated_highest.add(np.where(counts, -values, np.inf))
        return moments

    def quantiles(self) -> Figures:
        counts = self.total().count
        # Unlike a minus sign, taking from 0 never gives -0.0.
        q99 = 0 - self.negated_highest.quantile(counts)
        return {"q01": self.lowest.quantile(counts), "q99": q99}


def _figures(variables: list[Variable], *, quantiles: bool) -> Iterator[Figures]:
    summed = [each for each in variables if not _holds_pixels(each.rows)]
    summaries = _summaries([_Job(each, quantiles and _stride(each.rows) == 1) for each in summed])
    for variable in variables:
        if _holds_pixels(variable.rows):
            yield _pixel_figures(variable)
            continue
        summary = next(summaries)
        figures = summary.total().figures()
        stride = _stride(variable.rows) if quantiles else 1
        if stride > 1:
            summary = next(_summaries([_Job(_every(stride, variable), keeps_tails=True)]))
        if quantiles:
            figures |= summary.quantiles()
        shape = figure_shape(variable.rows)
        figures = {name: values.reshape(shape) for name, values in figures.items()}
        if stride > 1:
            figures["quantile_stride"] = np.array(stride)
        yield figures


def _every(stride: int, variable: Variable) -> Variable:
    rows = np.arange(0, len(variable.rows), stride)
    real = None if variable.real is None else views.take(variable.real, rows)
    return Variable(views.take(variable.rows, rows), real=real)


def _holds_pixels(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8


def _stride(field: Field) -> int:
    """Quantiles come from every row if this is 1, from every second row if it is 2, and so on."""
    return max(1, math.ceil(2 * TAIL * len(field) * field.row_bytes / _TAIL_BYTES))


def _as_columns(field: Field, block: Array) -> Array:
    """Return rows like a field's as (columns, values). An image's columns are its channels."""
    if field.channel_axis is None or block.ndim == 3:
        return block.reshape(-1, math.prod(figure_shape(field))).T
    return np.moveaxis(block, field.channel_axis + 1, 0).reshape(*figure_shape(field), -1)


def _shares(field: Field, most: int) -> list[list[tuple[int, int]]]:
    """Deal a field's blocks out into runs of about one length."""
    spans = field.spans()
    count = min(len(spans), most)
    edges = [len(spans) * share // count for share in range(count + 1)]
    return [spans[start:stop] for start, stop in pairwise(edges)]


def _summaries(jobs: list[_Job]) -> Iterator[_Summary]:
    """Summarize each job's field. Workers go on to the next field without waiting."""
    workers = runner.current().workers
    shares = []
    tasks: list[tuple[int, list[tuple[int, int]]]] = []
    for number, job in enumerate(jobs):
        most = min(workers, _MOST_SHARES) if job.keeps_tails else 16 * workers
        shares.append(_shares(job.variable.rows, most))
        tasks += [(number, spans) for spans in shares[-1]]
    results = runner.anywhere(partial(_summarize_share, jobs), tasks, "Statistics")
    for job, of_job in zip(jobs, shares, strict=True):
        summary = next(results)
        for share in islice(results, len(of_job) - 1):
            summary.moments = [reduce(Moments.merge, summary.moments + share.moments)]
            if job.keeps_tails:
                summary.lowest.add(share.lowest.values())
                summary.negated_highest.add(share.negated_highest.values())
        yield summary


def _summarize_share(jobs: list[_Job], task: tuple[int, list[tuple[int, int]]]) -> _Summary:
    number, spans = task
    variable, keeps_tails = jobs[number]
    field = variable.rows
    mask = None if variable.real is None else real_values(variable)
    width = math.prod(figure_shape(field))
    size = tail_size(math.prod(field.shape) // width)
    summary = _Summary([], Smallest(size), Smallest(size))
    step = max(_CACHE_VALUES // width, 256)
    for span in spans:
        block = _as_columns(field, field.read(*span))
        is_real = None if mask is None else _as_columns(field, mask.read(*span))
        parts = []
        for start in range(0, block.shape[1], step):
            columns = np.ascontiguousarray(block[:, start : start + step])
            flags = None if is_real is None else is_real[:, start : start + step]
            parts.append(summary.add(columns, flags, keeps_tails))
        summary.moments.append(reduce(Moments.merge, parts))
    if keeps_tails:
        # The summary may be sent to another machine, so what cannot matter is dropped first.
        summary.lowest.trim()
        summary.negated_highest.trim()
    return summary


def _pixel_figures(variable: Variable) -> Figures:
    """There are only 256 values, so all the figures follow from how often each occurs."""
    field = variable.rows
    if variable.real is not None:
        # A camera is padded with whole frames.
        field = views.take(field, views.true_rows(variable.real))
    counts = np.zeros((*figure_shape(field), 256), np.int64)
    shares = _shares(field, 16 * runner.current().workers) if len(field) else []
    for of_share in runner.anywhere(partial(_pixel_counts, field), shares, "Statistics"):
        counts += of_share
    q01, q99 = (histogram_quantile(counts, level) for level in (TAIL, 1 - TAIL))
    return Moments.of_histogram(counts).figures() | {"q01": q01, "q99": q99}


def _pixel_counts(field: Field, spans: list[tuple[int, int]]) -> IndexArray:
    counts = np.zeros((*figure_shape(field), 256), np.int64)
    for span in spans:
        for channel, pixels in enumerate(_as_columns(field, field.read(*span))):
            counts[channel] += np.bincount(pixels, minlength=256)
    return counts


METHODS = ("standard", "min-max", "quantile", "return-range")
# A column whose std, or range, is under this is constant, and gets scale 1.
CONSTANT_STD, CONSTANT_RANGE = 1e-6, 1e-4


def offset_and_scale(
    method: str, figure: Callable[[str], FloatArray], eps: float = 0.0
) -> tuple[FloatArray, FloatArray]:
    """`figure` gives a statistic by name: of the field, or of the returns for `return-range`.

    standard:      mean, std + eps
    min-max:       min and max go to -0.999999 and 0.999999
    quantile:      q01 and q99 go to -1 and 1
    return-range:  0, (max - min) / 1000
    """
    if method == "standard":
        std = figure("std")
        return figure("mean"), np.where(std < CONSTANT_STD, 1.0, std + eps)
    low, high = map(figure, ("q01", "q99") if method == "quantile" else ("min", "max"))
    constant = high - low < CONSTANT_RANGE
    if method == "return-range":
        return np.zeros(()), np.where(constant, 1.0, (high - low) / 1000)
    width = 2.0 if method == "quantile" else 2 * 0.999999
    return np.where(constant, low, (low + high) / 2), np.where(constant, 1.0, (high - low) / width)
