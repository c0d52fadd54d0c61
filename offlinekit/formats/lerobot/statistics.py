"""The statistics that LeRobot keeps: of each episode, and of the whole dataset.

LeRobot averages its episodes' quantiles, which gives no quantile of the dataset. Here they come
from the rows themselves.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from offlinekit.base.types import Array, IndexArray, Json, Shape
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import views
from offlinekit.fields.field import BLOCK_BYTES, Field
from offlinekit.formats.export import Part, write_parts
from offlinekit.formats.lerobot.features import Column, Features, features_of
from offlinekit.formats.lerobot.times import rate_of
from offlinekit.measure.columns import Moments

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# Quantiles are exact while all the tables fit in this. Beyond it they come from every nth row.
_SAMPLE_BYTES = 128 << 20
# A camera up to this size is measured whole. Of a larger one, as in LeRobot, only a sample is:
# every nth frame but at least so many of each episode, at about so many pixels a side.
_WHOLE_CAMERA_BYTES = 8 << 20
_FRAME_STRIDE, _LEAST_FRAMES, _SIDE = 32, 8, 48
_MOST_SAMPLED_PIXELS = 1 << 21
_SORTED_VALUES = 1 << 18
_TABLE_FILE_BYTES = 100 << 20
# LeRobot finds a frame by a float32 time, which is too coarse from 1,024 s into a video.
_VIDEO_SECONDS = 500

# By name, such as `mean`.
Figures = dict[str, Array]


@dataclass(eq=False)
class Summary:
    """Of some rows of one feature: their moments, and a sample of shape (columns, values)."""

    moments: Moments
    samples: list[Array] = field(default_factory=list)

    def add(self, other: "Summary") -> None:
        self.moments = self.moments.merge(other.moments)
        self.samples += other.samples


def part_steps(dataset: Dataset, features: Features) -> int:
    """Return how many steps go into one part: a table, and a video for each camera."""
    # A picture file takes about a quarter of its pixels' size.
    row_bytes = sum(each.values.row_bytes for each in features.plain.values())
    row_bytes += sum(each.values.row_bytes // 4 for each in features.pictures.values())
    steps = _TABLE_FILE_BYTES // row_bytes
    if features.pictures or features.videos:
        # Encoding is slow, so a small dataset too is shared among the cores.
        steps = min(steps, max(dataset.steps // 32, 1000), int(_VIDEO_SECONDS * features.fps))
    return max(1, steps)


class Measurer:
    """Measures episodes a few at a time, and keeps the summary of them all."""

    def __init__(self, features: Features) -> None:
        self._has_quantiles = features.is_v3
        self._columns = {k: c for k, c in features.columns.items() if c.values.is_numeric}
        tables = (each.values for each in self._columns.values() if not _is_camera(each))
        self._stride = math.ceil(sum(len(each) * each.row_bytes for each in tables) / _SAMPLE_BYTES)
        self.summaries: dict[str, Summary] = {}

    def measure(self, offsets: IndexArray, arrays: Mapping[str, Array]) -> dict[str, Figures]:
        """Return each feature's figures for some episodes, which have a row for each.

        Args:
            offsets: The row at which each starts, and then their end.
            arrays: Their rows of the tables' features.
        """
        result = {}
        for key, column in self._columns.items():
            if _is_camera(column):
                episodes = [self._camera(key, *rows) for rows in pairwise(offsets.tolist())]
                found = {name: np.array([each[name] for each in episodes]) for name in episodes[0]}
            else:
                found = self._table(key, arrays[key], offsets)
            result[key] = _shaped(found, column) | {"count": np.diff(offsets)[:, None]}
        return result

    def _table(self, key: str, rows: Array, offsets: IndexArray) -> Figures:
        """Return figures of the shape (episodes, columns). Episodes of one length go together."""
        columns = rows.reshape(len(rows), -1).T.copy()
        sample = np.ascontiguousarray(columns[:, -offsets[0] % self._stride :: self._stride])
        lengths, width = np.diff(offsets), len(columns)
        result: Figures = defaultdict(lambda: np.empty((len(lengths), width)))
        totals = []
        for length, episodes in views.grouped(lengths):
            alike = columns
            if len(episodes) < len(lengths):
                alike = columns.take(offsets[episodes, None] - offsets[0] + np.arange(length), 1)
            # There is now a row for each column in each episode.
            alike = alike.reshape(-1, length)
            moments = Moments.of(alike)
            totals.append(moments.pooled(width))
            for name, values in _figures(moments, [alike] if self._has_quantiles else []).items():
                result[name][episodes] = values.reshape(width, -1).T
        _add(self.summaries, key, Summary(reduce(Moments.merge, totals), [sample]))
        return result

    def _camera(self, key: str, start: int, stop: int) -> Figures:
        frames, weight = self._columns[key].values, stop - start
        values = _pixels(frames, start, stop)
        share = max(1, _MOST_SAMPLED_PIXELS * weight // len(frames))
        sample = values[:, :: math.ceil(values.shape[1] / share)].copy()
        # Each episode counts by its steps, however many of its pixels were looked at.
        moments = Moments.of(values)
        squares = moments.squares * weight / np.maximum(moments.count, 1)
        weighted = replace(moments, count=np.full(len(values), weight), squares=squares)
        _add(self.summaries, key, Summary(weighted, [sample]))
        return _figures(moments, [values] if self._has_quantiles else [])


def _figures(moments: Moments, samples: list[Array]) -> Figures:
    """Return a number per column for each figure. Quantiles are taken if there are `samples`."""
    found = moments.figures()
    result = {name: found[name] for name in ("min", "max", "mean", "std")}
    if not samples:
        return result
    # A few columns at a time stay in the processor's cache.
    step = max(1, _SORTED_VALUES // sum(sample.shape[1] for sample in samples))
    quantiles = [
        _quantiles(np.hstack([sample[first : first + step] for sample in samples]))
        for first in range(0, len(samples[0]), step)
    ]
    return result | dict(zip(QUANTILES, np.hstack(quantiles), strict=True))


def _shaped(found: Figures, column: Column) -> Figures:
    """Give the last axis of figures LeRobot's shape. Colours run from 0 to 1."""
    shape: Shape = (-1, 1, 1) if _is_camera(column) else column.values.row_shape or (1,)
    unit = 255 if _is_camera(column) and column.values.dtype == np.uint8 else 1
    return {
        name: (values / unit).reshape(*values.shape[:-1], *shape) for name, values in found.items()
    }


def _is_camera(column: Column) -> bool:
    return column.camera is not None


def _pixels(frames: Field, start: int, stop: int) -> Array:
    """Return the pixels that stand for an episode, in the shape (channels, pixels)."""
    rows, step = np.arange(start, stop), 1
    if len(frames) * frames.row_bytes > _WHOLE_CAMERA_BYTES:
        # In most videos every second frame is a key frame, which decodes on its own.
        stride = min(_FRAME_STRIDE, max(1, len(rows) // (2 * _LEAST_FRAMES) * 2))
        rows, step = rows[stride // 4 * 2 :: stride], max(1, max(frames.row_shape[:2]) // _SIDE)
    blocks = np.array_split(rows, math.ceil(len(rows) / frames.block_rows))
    pixels = np.concatenate([frames.take(block)[:, ::step, ::step] for block in blocks])
    return np.ascontiguousarray(pixels.reshape(-1, (*frames.row_shape, 1)[2]).T)


def _add(summaries: dict[str, Summary], key: str, summary: Summary) -> None:
    if key in summaries:
        summaries[key].add(summary)
    else:
        summaries[key] = summary


def merged(parts: Iterable[Mapping[str, Summary]]) -> dict[str, Summary]:
    summaries: dict[str, Summary] = {}
    for part in parts:
        for key, summary in part.items():
            _add(summaries, key, summary)
    return summaries


def figures(summaries: Mapping[str, Summary], features: Features) -> Json:
    """Return the statistics by feature, as stats.json has them."""
    result = {}
    for key, summary in summaries.items():
        column, moments = features.columns[key], summary.moments
        found = _shaped(_figures(moments, summary.samples), column)
        rows = moments.count
        if not _is_camera(column):
            rows = rows + moments.nans + moments.infinities
        result[key] = {name: values.tolist() for name, values in found.items()}
        result[key]["count"] = [int(rows[0])]
    return result


def _quantiles(columns: Array) -> Array:
    """Sort columns in place, and return NumPy's default quantiles of their finite values."""
    # For bytes, the stable sort is a radix sort, which is the quicker.
    columns.sort(axis=1, kind="stable" if columns.itemsize == 1 else None)
    last = np.full((len(columns), 1), columns.shape[1] - 1)
    if not np.isfinite(columns[:, [0, -1]]).all():
        is_finite = np.isfinite(columns)
        columns = np.sort(np.where(is_finite, columns, np.nan), axis=1)  # NaN comes last.
        last = np.maximum(is_finite.sum(axis=1, keepdims=True) - 1, 0)
    places = last * np.array([*QUANTILES.values()])
    below = places.astype(np.int64)
    low, high = (
        np.take_along_axis(columns, ranks, axis=1).astype(np.float64)
        for ranks in (below, np.minimum(below + 1, last))
    )
    return np.transpose(low + (high - low) * (places - below))


def stretches(part: Part, features: Features) -> Iterator[tuple[IndexArray, dict[str, Array]]]:
    """Yield a few whole episodes at a time: the rows that bound them, and their tables."""
    tables = {key: column.values for key, column in features.plain.items()}
    row_bytes = sum(each.values.row_bytes for each in (features.plain | features.pictures).values())
    for first, last in views.blocks_of_parts(part.dataset.offsets, BLOCK_BYTES // row_bytes):
        offsets = part.first_row + part.dataset.offsets[first : last + 1]
        start, stop = int(offsets[0]), int(offsets[-1])
        yield offsets, {key: values.read(start, stop) for key, values in tables.items()}


def statistics_of(dataset: Dataset) -> Json:
    """Return what an export of this dataset has in meta/stats.json."""
    fps = rate_of(dataset)
    features = features_of(dataset, fps or 1, is_v3=True, image_codec=None, carried={})
    if fps is None:
        del features.columns["timestamp"]
    return figures(summaries_of(dataset, features), features)


def summaries_of(dataset: Dataset, features: Features) -> dict[str, Summary]:
    steps = part_steps(dataset, features)
    return merged(write_parts(dataset, partial(_measure_part, features), steps))


def _measure_part(features: Features, part: Part) -> dict[str, Summary]:
    measurer = Measurer(features)
    for offsets, arrays in stretches(part, features):
        measurer.measure(offsets, arrays)
    return measurer.summaries
