"""Names for the types that appear everywhere."""

import os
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
