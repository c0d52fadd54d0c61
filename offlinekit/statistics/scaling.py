"""The offset and scale of each normalization method."""

from collections.abc import Callable

import numpy as np

from offlinekit.core.types import FloatArray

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
