"""The space of each observation and action field, as strict JSON.

A space describes one field, so there is no Dict or Tuple: a group is a Dict, or a Tuple when its
members are `_index_0`, `_index_1` and so on. Shape and dtype are the field's own.

    {"type": "Box", "low": ..., "high": ...}       a number or nested lists; null is unbounded
    {"type": "Discrete", "n": 4, "start": 0}
    {"type": "MultiDiscrete", "nvec": [...], "start": [...]}
    {"type": "MultiBinary"}
    {"type": "Text", "min_length": 1, "max_length": 64, "charset": "..."}
"""

from typing import Any

import numpy as np

from offlinekit.core.manifest import strict_json
from offlinekit.core.types import FloatArray, Json, Shape


def box(low: Any, high: Any) -> Json:
    return {"type": "Box", "low": _compact(low), "high": _compact(high)}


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
    values = np.array(bound, np.float64)
    return np.broadcast_to(np.where(np.isnan(values), unbounded, values), row_shape)


def union(spaces: list[Json | None], row_shape: Shape) -> Json | None:
    """Return a space that holds all of these, or None if none can be stated."""
    if all(space == spaces[0] for space in spaces):
        return spaces[0]
    if any(space is None or space["type"] != "Box" for space in spaces):
        return None
    lows, highs = zip(*(bounds(space, row_shape) for space in spaces), strict=True)
    return box(np.min(lows, axis=0), np.max(highs, axis=0))
