"""One figure for each run of a field's rows, from a pass over it on all cores."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from offlinekit.base import runner
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import Field


def reduce_episodes(
    field: Field, offsets: IndexArray, operation: np.ufunc, dtype: DTypeLike = np.float64
) -> Array:
    """Reduce each column of a field within each episode, in `dtype`. One of no rows gets 0."""
    filled = np.flatnonzero(np.diff(offsets))
    result = np.zeros((len(offsets) - 1, *field.row_shape), dtype)
    edges = np.append(offsets[filled], offsets[-1])
    done = 0
    for first, values in runner.anywhere(
        partial(_reduce_block, field, edges, operation, result.dtype), field.spans()
    ):
        episodes = filled[first : first + len(values)]
        if first < done:
            # This episode began in the block before.
            with np.errstate(invalid="ignore"):
                values[:1] = operation(result[episodes[:1]], values[:1])
        result[episodes] = values
        done = first + len(values)
    return result


def _reduce_block(
    field: Field, offsets: IndexArray, operation: np.ufunc, dtype: Any, span: tuple[int, int]
) -> tuple[int, Array]:
    """Return the first episode that a block touches, and the result for each that it does."""
    first, last = views.part_range(offsets, *span)
    starts = offsets[first:last].clip(min=span[0]) - span[0]
    with np.errstate(invalid="ignore"):
        return first, operation.reduceat(field.read(*span).astype(dtype), starts, dtype=dtype)
