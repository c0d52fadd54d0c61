"""What a window holds where its episode has no step."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from offlinekit.base.messages import DataError, UsageError
from offlinekit.base.types import Array, BoolArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.affine import PerSource
from offlinekit.fields import paths

PadValue: TypeAlias = float | Literal["repeat", "raw-zero"]


def fills_of(
    dataset: Dataset, fields: list[str], given: PadValue | Mapping[str, PadValue]
) -> dict[str, Array]:
    """Return what padding holds, for each array of a window that does not repeat a step."""
    chosen: dict[str, PadValue] = {}
    for pattern, value in (given if isinstance(given, Mapping) else {"*": given}).items():
        if not isinstance(value, int | float | np.number) and value not in ("repeat", "raw-zero"):
            raise UsageError(f'pad_values takes a number, "repeat" or "raw-zero", not {value!r}.')
        chosen |= dict.fromkeys(
            paths.matching(fields, pattern, f"{dataset.name}: pad_values"), value
        )
    fills = {
        path: _raw_zero(dataset, path) if value == "raw-zero" else np.array(value)
        for path, value in chosen.items()
        if value != "repeat" and dataset[path].is_numeric
    }
    for path in paths.under(fills, "observations"):
        fills |= {f"next_{path}": fills[path], "has_next": np.array(False)}
    return fills


def _raw_zero(dataset: Dataset, path: str) -> Array:
    """Return what a row of zeros would have become, had it been in the source."""
    if any(isinstance(step, PerSource) for step in dataset.manifest.transforms_of(path)):
        raise DataError(
            f"{dataset.name}: each source has its own normalization of {path}, so a raw zero has "
            'no one value. Pad it with a number, or with "repeat".'
        )
    if not (steps := dataset.manifest.affines(path)):
        return np.array(0)
    row = np.zeros(dataset[path].row_shape)
    has_indicator = path == "observations" and dataset.manifest.absorbing_style
    scaled = row[:-1] if has_indicator else row
    for step in steps:
        scaled[...] = step.apply(scaled)
    return row


def padded(values: Array, is_real: BoolArray, fill: Array) -> Array:
    """Put `fill` at the other steps. Flags and integers widen to hold it: False and True, and 2."""
    if np.ndim(is_real) == 0:
        return values
    if values.dtype.kind != "f":
        is_whole = bool(np.all(np.isfinite(fill)) and np.all(fill == np.round(fill)))
        if not is_whole:
            values = values.astype(np.result_type(values.dtype, np.float32))
        elif not np.array_equal(fill.astype(np.int64).astype(values.dtype), fill):
            values = values.astype(np.int64)
    values[~is_real] = fill
    return values
