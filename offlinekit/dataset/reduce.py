"""One figure per episode, from a pass over a per-step field.

The self-loop that `absorb` adds is no real step, and counts in none of them.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from offlinekit.base import runner
from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.dataset.absorbing import ends_in_loop
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.measure.operands import narrowed


def real_lengths(dataset: Dataset) -> IndexArray:
    """Return each episode's number of steps, not counting a self-loop."""
    return dataset.lengths - ends_in_loop(dataset)


def real_rows(dataset: Dataset, field: Field) -> Field:
    """Return a field without the rows of self-loops."""
    return views.take(field, views.Runs(dataset.first_rows, real_lengths(dataset)))


def rewards_of(dataset: Dataset) -> Field:
    if "rewards" not in dataset:
        raise DataError(
            f"{dataset.name}: there are no rewards, so episodes have no return. "
            "Use another column, or add rewards with `derive`."
        )
    return dataset["rewards"]


def returns(dataset: Dataset) -> FloatArray:
    """Return the sum of each episode's rewards. A piece of an episode has its own."""
    rewards = real_rows(dataset, rewards_of(dataset))
    return reduce_episodes(rewards, views.offsets_of(real_lengths(dataset)), np.add)


def whole_returns(wholes: Wholes) -> FloatArray:
    """Return the sum of the rewards in all the pieces of each whole episode."""
    return wholes.totals(returns(wholes.dataset))


def terminated(dataset: Dataset) -> BoolArray:
    """Per episode: whether it ends in a terminal state."""
    ends: BoolArray = dataset["terminals"].take(dataset.last_rows) | ends_in_loop(dataset)
    return ends


def steps(dataset: Dataset) -> Field:
    """Return each row's position in its episode."""
    return _positions(dataset.offsets)


def source_steps(dataset: Dataset) -> Field:
    """Return each row's position in the episode that it came from, before any were cut away."""
    first_steps = views.per_step(dataset.columns["first_step"], dataset.offsets)
    return views.Mapped(np.add, first_steps, steps(dataset))


def _positions(offsets: IndexArray) -> Field:
    rows = views.RowNumbers(int(offsets[-1]))
    return views.Mapped(np.subtract, rows, views.per_step(offsets[:-1], offsets))


def reduced(function: str, field: Field, offsets: IndexArray, discount: float) -> Array:
    """Apply one of the expressions' functions over an episode, such as `total` or `last`."""
    reduce = partial(reduce_episodes, field, offsets)
    lengths = np.diff(offsets)
    match function:
        case "first" | "last":
            rows = offsets[:-1] if function == "first" else offsets[1:] - 1
            values = np.zeros((len(rows), *field.row_shape), field.dtype)
            values[lengths > 0] = field.take(rows[lengths > 0])
            return values
        case "lowest" | "always":
            return reduce(np.minimum, field.dtype)
        case "highest" | "ever":
            return reduce(np.maximum, field.dtype)
        case "discounted":
            terms = views.Mapped(partial(_discounted, discount), field, _positions(offsets))
            return reduce_episodes(terms, offsets, np.add)
        case "average":
            return np.asarray((reduce(np.add).T / lengths.clip(min=1)).T)
    totals = reduce(np.add)
    if field.dtype.kind == "f":
        return totals
    # float64 holds whole numbers exactly only up to 2 ** 53.
    is_exact = np.abs(totals).max() < 2**53
    return totals.astype(np.int64) if is_exact else narrowed(reduce(np.add, object))


def _discounted(discount: float, values: Array, steps: IndexArray) -> Array:
    factors = np.power(discount, steps)
    with np.errstate(invalid="ignore"):
        return np.asarray(values * factors.reshape(-1, *(1,) * (values.ndim - 1)))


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
