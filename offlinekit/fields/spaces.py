"""The space of each observation and action field, as strict JSON.

A space describes one field, so there is no Dict or Tuple: a group is a Dict, or a Tuple when its
members are `_index_0`, `_index_1` and so on. Shape and dtype are the field's own.

    {"type": "Box", "low": ..., "high": ...}       a number or nested lists; null is unbounded
    {"type": "Discrete", "n": 4, "start": 0}
    {"type": "MultiDiscrete", "nvec": [...], "start": [...]}
    {"type": "MultiBinary"}
    {"type": "Text", "min_length": 1, "max_length": 64, "charset": "..."}
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from offlinekit.base.types import Array, FloatArray, Json, Shape, strict_json


def box(low: Any, high: Any) -> Json:
    return {"type": "Box", "low": _compact(low), "high": _compact(high)}


def is_discrete(space: Json | None) -> bool:
    return space is not None and space["type"] in ("Discrete", "MultiDiscrete", "MultiBinary")


def like(sources: list[Json | None], low: FloatArray, high: FloatArray) -> Json:
    """Return the space, with these bounds, of columns that were taken from other spaces.

    If all of those were discrete it is too, and otherwise it is a Box.
    """
    if not all(map(is_discrete, sources)):
        return box(low, high)
    if all(space and space["type"] == "MultiBinary" for space in sources):
        return {"type": "MultiBinary"}
    return _discrete(low, high)


def of_choices(blocks: Iterable[Array]) -> Json:
    """Return the smallest discrete space that holds 0 and all these rows of integers."""
    ends = np.concatenate([(rows.min(axis=0), rows.max(axis=0)) for rows in blocks])
    return _discrete(ends.min(axis=0, initial=0), ends.max(axis=0, initial=0))


def _discrete(low: Array, high: Array) -> Json:
    start, counts = low.astype(np.int64), high.astype(np.int64) - low.astype(np.int64) + 1
    if low.ndim == 0:
        return {"type": "Discrete", "n": int(counts), "start": int(start)}
    return {"type": "MultiDiscrete", "nvec": counts.tolist(), "start": start.tolist()}


def _compact(bound: Any) -> Any:
    """Give one number for a bound that is the same everywhere, as an image's are."""
    values = np.asarray(bound)
    uniform = values.size and (values == values.flat[0]).all()
    return strict_json(values.flat[0] if uniform else values)


def bounds(space: Json | None, row_shape: Shape) -> tuple[FloatArray, FloatArray]:
    """Return the least and greatest value that a space allows in each column."""
    low: Any = None
    high: Any = None
    match space:
        case {"type": "Box", **rest}:
            low, high = rest["low"], rest["high"]
        case {"type": "Discrete" | "MultiDiscrete", **rest}:
            low = np.asarray(rest.get("start", 0))
            high = low + rest.get("n", rest.get("nvec")) - 1
        case {"type": "MultiBinary"}:
            low, high = 0, 1
    return _expanded(low, -np.inf, row_shape), _expanded(high, np.inf, row_shape)


def _expanded(bound: Any, unbounded: float, row_shape: Shape) -> FloatArray:
    """Give a bound for each value of a row. NumPy reads JSON's null as NaN."""
    values = np.array(bound, np.float64)
    return np.broadcast_to(np.where(np.isnan(values), unbounded, values), row_shape)


def union(spaces: list[Json | None], row_shape: Shape) -> Json | None:
    """Return a space that holds all of these, or None if none can be stated."""
    if all(space == spaces[0] for space in spaces):
        return spaces[0]
    types = {space and space["type"] for space in spaces}
    if types not in ({"Box"}, {"Discrete"}, {"MultiDiscrete"}):
        return None
    lows, highs = zip(*(bounds(space, row_shape) for space in spaces), strict=True)
    return like(spaces, np.min(lows, axis=0), np.max(highs, axis=0))


def side_by_side(parts: list[tuple[Json | None, Shape]]) -> Json | None:
    """Return the space of rows of these spaces and shapes, flattened and joined into one vector."""
    stated = [space for space, _ in parts]
    if not any(stated):
        return None
    lows, highs = zip(*(bounds(space, row_shape) for space, row_shape in parts), strict=True)
    return like(stated, np.concatenate(lows, axis=None), np.concatenate(highs, axis=None))
