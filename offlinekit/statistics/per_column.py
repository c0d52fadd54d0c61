"""Per-column statistics of a dataset's fields, in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, pairwise

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.absorbing import real_fields
from offlinekit.core.dataset import Dataset
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field, channel_axis
from offlinekit.core.manifest import strict_json
from offlinekit.core.types import Array, FloatArray, IndexArray, Json
from offlinekit.statistics import per_episode
from offlinekit.statistics.moments import Moments
from offlinekit.statistics.quantiles import TAIL, Smallest, histogram_quantile, tail_size
from offlinekit.storage import runner

FORMAT, FORMAT_VERSION = "offlinekit-stats", 1

Figures = dict[str, Array]

# Values summed at a time: their float64 copy stays in the cache, and threads seldom trade the GIL.
_CACHE_VALUES = 1 << 18
# Exact quantiles hold 2% of a field, twice over. Past this much they come from a sample of rows.
_TAIL_BYTES = 64 << 20
# Each share of a field keeps tails of its own, so more shares would cost more memory.
_MOST_SHARES = 8


def statistics(dataset: Dataset, fields: Iterable[str] | None = None) -> Json:
    """Return the content of a statistics file: see docs/format.md.

    Text, flags, self-loops and the indicator column are left out.
    """
    real = real_fields(dataset)
    wanted = [path for path in (real if fields is None else fields) if path not in paths.END_MARKS]
    chosen = {path: real[path] for path in wanted if real[path].kind != "text"}
    numeric = {path: field for path, field in chosen.items() if 0 not in field.shape}
    described = dict(zip(numeric, _figures(list(numeric.values()), quantiles=True), strict=True))
    warn_of_bad_values(described, dataset.name)
    lengths = per_episode.real_lengths(dataset)
    result: Json = strict_json(
        {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "episodes": dataset.episodes,
            "steps": lengths.sum(),
            "fields": described,
            "returns": spread(per_episode.returns(dataset)) if "rewards" in dataset else None,
            "lengths": spread(lengths),
        }
    )
    return result


def spread(values: Array) -> Json:
    """Return the mean, std, min and max of a few numbers, leaving out NaN and infinity."""
    figures = Moments.of(values[None]).figures()
    result: Json = strict_json({name: figures[name][0] for name in ("mean", "std", "min", "max")})
    return result


def warn_of_bad_values(described: Mapping[str, Figures], name: str) -> None:
    for path, figures in described.items():
        if len(columns := np.flatnonzero(figures["nan"] + figures["inf"])):
            log.warning(
                f"{name}: {path} holds {figures['nan'].sum():,} NaN and {figures['inf'].sum():,} "
                f"infinite values, the first in column {columns[0]}. The figures leave them out."
            )


def figures_of(field: Field, *, quantiles: bool = True) -> Figures:
    """Return count, mean, std, min, max, nan, inf, and q01 and q99 if asked, for a numeric field.

    Each has the shape of a row, (1,) for a scalar, or one entry per channel for an image.
    """
    return next(_figures([field], quantiles=quantiles))


def _figures(fields: list[Field], *, quantiles: bool) -> Iterator[Figures]:
    summed = [field for field in fields if not _holds_pixels(field)]
    summaries = _summaries([(field, quantiles and _stride(field) == 1) for field in summed])
    for field in fields:
        if _holds_pixels(field):
            yield _pixel_figures(field)
            continue
        moments, low, high = next(summaries)
        figures, stride = moments.figures(), _stride(field) if quantiles else 1
        if stride > 1:
            sample = views.take(field, np.arange(0, len(field), stride))
            moments, low, high = next(_summaries([(sample, True)]))
        if quantiles:
            figures |= {"q01": low.quantile(moments.count), "q99": 0 - high.quantile(moments.count)}
        shape = (-1,) if field.kind == "image" else field.row_shape or (1,)
        figures = {name: values.reshape(shape) for name, values in figures.items()}
        yield figures | ({"quantile_stride": np.array(stride)} if stride > 1 else {})


def _holds_pixels(field: Field) -> bool:
    return field.kind == "image" and field.dtype == np.uint8


def _stride(field: Field) -> int:
    return max(1, math.ceil(2 * TAIL * len(field) * field.row_bytes / _TAIL_BYTES))


def _columns(block: Array) -> Array:
    """Return a block as (columns, values). An image's columns are its channels."""
    axis = channel_axis(block.shape[1:], block.dtype)
    if axis is None:
        return block.reshape(len(block), -1).T
    pixels = block if block.ndim == 4 else block[..., None]
    return np.moveaxis(pixels, axis + 1, 0).reshape(pixels.shape[axis + 1], -1)


def _shares(field: Field, most: int) -> list[list[tuple[int, int]]]:
    spans = field.spans()
    count = min(len(spans), most)
    return [spans[a:b] for a, b in pairwise(len(spans) * i // count for i in range(count + 1))]


@dataclass
class _Share:
    low: Smallest
    # Holds the negated values.
    high: Smallest
    # One per block, so that the order of merging does not depend on the number of shares.
    moments: list[Moments]


def _summaries(jobs: list[tuple[Field, bool]]) -> Iterator[tuple[Moments, Smallest, Smallest]]:
    """Summarize each field, with its tails if asked. Workers go on to the next without waiting."""
    workers = runner.current().workers
    shares = [
        _shares(f, min(workers, _MOST_SHARES) if tails else 16 * workers) for f, tails in jobs
    ]
    tasks = [(number, spans) for number, each in enumerate(shares) for spans in each]
    results = runner.anywhere(partial(_summarize_share, jobs), tasks, "Statistics")
    for (_, tails), each in zip(jobs, shares, strict=True):
        total = next(results)
        for share in islice(results, len(each) - 1):
            total.moments = [reduce(Moments.merge, total.moments + share.moments)]
            if tails:
                total.low.add(share.low.values())
                total.high.add(share.high.values())
        yield reduce(Moments.merge, total.moments), total.low, total.high


def _summarize_share(
    jobs: list[tuple[Field, bool]], task: tuple[int, list[tuple[int, int]]]
) -> _Share:
    (field, tail), spans = jobs[task[0]], task[1]
    width, per_row = _columns(np.zeros((1, *field.row_shape), field.dtype)).shape
    size = tail_size(len(field) * per_row)
    share = _Share(Smallest(size), Smallest(size), [])
    step = max(_CACHE_VALUES // width, 256)
    for span in spans:
        block, parts = _columns(field.read(*span)), []
        for start in range(0, block.shape[1], step):
            columns = np.ascontiguousarray(block[:, start : start + step])
            with np.errstate(over="ignore", invalid="ignore"):
                parts.append(Moments.of(columns))
            if tail:
                _add_tails(share, columns, all_finite=(parts[-1].count == columns.shape[1]).all())
        share.moments.append(reduce(Moments.merge, parts))
    if tail:
        share.low.values(), share.high.values()  # Drops the spare values before they travel.
    return share


def _add_tails(share: _Share, columns: Array, *, all_finite: bool | np.bool_) -> None:
    values = columns.astype(np.result_type(columns.dtype, np.float32), copy=False)
    for tail, signed in ((share.low, values), (share.high, -values)):
        tail.add(signed if all_finite else np.where(np.isfinite(signed), signed, np.inf))


def _pixel_figures(field: Field) -> Figures:
    shares = _shares(field, 16 * runner.current().workers)
    counts = reduce(np.add, runner.anywhere(partial(_pixel_counts, field), shares, "Statistics"))
    q01, q99 = (histogram_quantile(counts, level) for level in (TAIL, 1 - TAIL))
    return Moments.of_histogram(counts).figures() | {"q01": q01, "q99": q99}


def _pixel_counts(field: Field, spans: list[tuple[int, int]]) -> IndexArray:
    blocks = (_columns(field.read(*span)) for span in spans)
    counts = (np.stack([np.bincount(channel, minlength=256) for channel in b]) for b in blocks)
    return reduce(np.add, counts)


def broadcastable(figure: Array, field: Field) -> FloatArray:
    """Shape one figure of `field` so that it broadcasts against a row of it."""
    values = np.asarray(figure, np.float64)
    axis = channel_axis(field.row_shape, field.dtype)
    if axis is None:
        return values.reshape(field.row_shape)
    return values.reshape(-1, 1, 1) if axis == 0 else values
