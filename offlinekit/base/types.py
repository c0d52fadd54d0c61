"""Names for the types that appear everywhere, and the form in which JSON stores them."""

import math
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
BoolArray: TypeAlias = NDArray[np.bool_]
FloatArray: TypeAlias = NDArray[np.float64]
IndexArray: TypeAlias = NDArray[np.int64]
Shape: TypeAlias = tuple[int, ...]
Json: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]

# Text is held as arrays of `str` objects.
TEXT = np.dtype(object)


def strict_json(value: Any) -> Any:
    """Return `value` in plain lists, dicts and numbers, with None for NaN and infinity."""
    if hasattr(value, "to_json"):
        value = value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
