"""Count, mean, variance and range per column, merged block by block in float64.

Exact 1% and 99% quantiles in one pass, by keeping only the extreme 1% at each end.

Per-column statistics of a dataset's fields, in bounded memory.

A field's blocks are dealt out to the workers in shares. Each share gives moments and, if quantiles
are wanted, its tails: the lowest and highest 1% of each column. These are then merged.

The offset and scale of each normalization method.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import log
from offlinekit.base.types import Array, FloatArray, IndexArray, Json, Shape, strict_json
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.edit import Transform
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field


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

    Text, flags, self-loops and the indicator column are left out.
    """
    real = real_fields(dataset)
    wanted = [path for path in (real if fields is None else fields) if path not in paths.END_MARKS]
    numeric = {p: real[p] for p in wanted if real[p].is_numeric and 0 not in real[p].shape}
    figures = dict(zip(numeric, _figures(list(numeric.values()), quantiles=True), strict=True))
    for path, field in numeric.items():
        warn_of_bad_values(dataset.name, path, field, figures[path])
    lengths, steps = (
        per_episode.real_lengths(dataset),
        {path: dataset.manifest.transforms_of(path) for path in dataset.fields},
    )
    result: Json = strict_json(
        {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "episodes": dataset.episodes,
            "steps": lengths.sum(),
            "fields": figures,
            "returns": spread(per_episode.returns(dataset)) if "rewards" in dataset else None,
            "lengths": spread(lengths),
            "describes": {path: _described(real[path], steps[path]) for path in numeric},
        }
    )
    return result


def _described(field: Field, steps: list[Transform]) -> Json:
    """What had been done to a field, and what its columns are, for `normalize` to compare."""
    stated = {"names": field.description.names, "units": field.description.units}
    return {"transforms": steps} | {key: value for key, value in stated.items() if value}


def spread(values: Array) -> Json:
    """Return the mean, std, min and max of a few numbers, leaving out NaN and infinity."""
    figures = Moments.of(values[None]).figures()
    result: Json = strict_json({name: figures[name][0] for name in ("mean", "std", "min", "max")})
    return result


def warn_of_bad_values(name: str, path: str, field: Field, figures: Figures) -> None:
    if len(columns := np.flatnonzero(figures["nan"] + figures["inf"])):
        first = int(columns[0])
        log.warning(
            f"{name}: {path} holds {figures['nan'].sum():,} NaN and {figures['inf'].sum():,} "
            "infinite values, the first in column "
            f"{field.column_label(first) if len(field.row_shape) < 2 else first}. The figures "
            "leave them out."
        )


def figures_of(field: Field, *, quantiles: bool = True) -> Figures:
    """Return count, mean, std, min, max, nan, inf, and q01 and q99 if asked, for a numeric field.

    Each has the shape that `figure_shape` gives.
    """
    return next(_figures([field], quantiles=quantiles))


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
    field: Field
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

    def add_tails(self, columns: Array, *, all_finite: bool) -> None:
        values = columns.astype(np.result_type(columns.dtype, np.float32), copy=False)
        for tail, signed in ((self.lowest, values), (self.negated_highest, -values)):
            tail.add(signed if all_finite else np.where(np.isfinite(signed), signed, np.inf))

    def quantiles(self) -> Figures:
        counts = self.total().count
        # Unlike a minus sign, taking from 0 never gives -0.0.
        q99 = 0 - self.negated_highest.quantile(counts)
        return {"q01": self.lowest.quantile(counts), "q99": q99}


def _figures(fields: list[Field], *, quantiles: bool) -> Iterator[Figures]:
    summed = [field for field in fields if not _holds_pixels(field)]
    summaries = _summaries([_Job(field, quantiles and _stride(field) == 1) for field in summed])
    for field in fields:
        if _holds_pixels(field):
            yield _pixel_figures(field)
            continue
        summary, stride = next(summaries), _stride(field) if quantiles else 1
        figures = summary.total().figures()
        if stride > 1:
            sample = views.take(field, np.arange(0, len(field), stride))
            summary = next(_summaries([_Job(sample, keeps_tails=True)]))
        if quantiles:
            figures |= summary.quantiles()
        figures = {name: values.reshape(figure_shape(field)) for name, values in figures.items()}
        yield figures | ({"quantile_stride": np.array(stride)} if stride > 1 else {})


def _holds_pixels(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8


def _stride(field: Field) -> int:
    """Quantiles come from every row if this is 1, from every second row if it is 2, and so on."""
    return max(1, math.ceil(2 * TAIL * len(field) * field.row_bytes / _TAIL_BYTES))


def _read_columns(field: Field, span: tuple[int, int]) -> Array:
    """Return some rows as (columns, values). An image's columns are its channels."""
    block = field.read(*span)
    if field.channel_axis is None or block.ndim == 3:
        return block.reshape(-1, math.prod(figure_shape(field))).T
    return np.moveaxis(block, field.channel_axis + 1, 0).reshape(*figure_shape(field), -1)


def _shares(field: Field, most: int) -> list[list[tuple[int, int]]]:
    """Deal a field's blocks out into runs of about one length."""
    spans = field.spans()
    count = min(len(spans), most)
    return [spans[a:b] for a, b in pairwise(len(spans) * i // count for i in range(count + 1))]


def _summaries(jobs: list[_Job]) -> Iterator[_Summary]:
    """Summarize each job's field. Workers go on to the next field without waiting."""
    workers = runner.current().workers
    shares = [
        _shares(job.field, min(workers, _MOST_SHARES) if job.keeps_tails else 16 * workers)
        for job in jobs
    ]
    tasks = [(number, spans) for number, of_job in enumerate(shares) for spans in of_job]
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
    field, keeps_tails = jobs[number]
    width = math.prod(figure_shape(field))
    size = tail_size(math.prod(field.shape) // width)
    summary = _Summary([], Smallest(size), Smallest(size))
    step = max(_CACHE_VALUES // width, 256)
    for span in spans:
        block, parts = _read_columns(field, span), []
        for start in range(0, block.shape[1], step):
            columns = np.ascontiguousarray(block[:, start : start + step])
            with np.errstate(over="ignore", invalid="ignore"):
                parts.append(Moments.of(columns))
            if keeps_tails:
                all_finite = bool((parts[-1].count == columns.shape[1]).all())
                summary.add_tails(columns, all_finite=all_finite)
        summary.moments.append(reduce(Moments.merge, parts))
    if keeps_tails:
        # The summary may be sent to another machine, so what cannot matter is dropped first.
        summary.lowest.trim()
        summary.negated_highest.trim()
    return summary


def _pixel_figures(field: Field) -> Figures:
    """There are only 256 values, so all the figures follow from how often each occurs."""
    shares = _shares(field, 16 * runner.current().workers)
    counts = reduce(np.add, runner.anywhere(partial(_pixel_counts, field), shares, "Statistics"))
    q01, q99 = (histogram_quantile(counts, level) for level in (TAIL, 1 - TAIL))
    return Moments.of_histogram(counts).figures() | {"q01": q01, "q99": q99}


def _pixel_counts(field: Field, spans: list[tuple[int, int]]) -> IndexArray:
    blocks = (_read_columns(field, span) for span in spans)
    counts = (np.stack([np.bincount(channel, minlength=256) for channel in b]) for b in blocks)
    return reduce(np.add, counts)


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
