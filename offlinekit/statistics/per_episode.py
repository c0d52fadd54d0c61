"""One figure per episode, from a pass over a per-step field."""

from functools import partial

import numpy as np

from offlinekit.core import views
from offlinekit.core.absorbing import ends_in_loop
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.storage import runner


def reduce_episodes(
    field: Field, offsets: IndexArray, operation: np.ufunc, start: float
) -> FloatArray:
    """Reduce a field of single numbers within each episode, in float64. Empty ones get `start`."""
    filled = np.flatnonzero(np.diff(offsets))
    result = np.full(len(offsets) - 1, start)
    reduce = partial(_reduce_block, field, np.append(offsets[filled], offsets[-1]), operation)
    with np.errstate(invalid="ignore"):
        for first, values in runner.anywhere(reduce, field.spans()):
            episodes = filled[first : first + len(values)]
            result[episodes] = operation(result[episodes], values)
    return result


def _reduce_block(
    field: Field, offsets: IndexArray, operation: np.ufunc, span: tuple[int, int]
) -> tuple[int, FloatArray]:
    first, last = views.part_range(offsets, *span)
    starts = offsets[first:last].clip(min=span[0]) - span[0]
    with np.errstate(invalid="ignore"):
        return first, operation.reduceat(field.read(*span).astype(np.float64), starts)


def real_lengths(dataset: Dataset) -> IndexArray:
    """Return each episode's number of steps, not counting a self-loop."""
    return dataset.lengths - ends_in_loop(dataset)


def real_rewards(dataset: Dataset) -> tuple[Field, IndexArray]:
    """Return the rewards without those of self-loops, and where each episode starts in them."""
    if "rewards" not in dataset:
        raise DataError(
            f"{dataset.name}: there are no rewards, so episodes have no return. "
            "Use another column, or add rewards with `derive`."
        )
    lengths = real_lengths(dataset)
    rewards = views.take(dataset["rewards"], views.Runs(dataset.first_rows, lengths))
    return rewards, views.offsets_of(lengths)


def returns(dataset: Dataset) -> FloatArray:
    return reduce_episodes(*real_rewards(dataset), np.add, 0.0)


def discounted_returns(dataset: Dataset, discount: float) -> FloatArray:
    """Return the sum of discount^t * reward[t] over each episode."""
    rewards, offsets = real_rewards(dataset)
    terms = views.Mapped(partial(_discounted, discount), rewards, _steps(offsets))
    return reduce_episodes(terms, offsets, np.add, 0.0)


def _discounted(discount: float, rewards: Array, steps: IndexArray) -> Array:
    return rewards * np.power(discount, steps)


def steps(dataset: Dataset) -> Field:
    """Return each row's position in its episode."""
    return _steps(dataset.offsets)


def _steps(offsets: IndexArray) -> Field:
    rows = views.RowNumbers(int(offsets[-1]))
    return views.Mapped(np.subtract, rows, views.per_step(offsets[:-1], offsets))


def any_step(flags: Field, dataset: Dataset) -> BoolArray:
    return reduce_episodes(flags, dataset.offsets, np.maximum, 0.0) > 0


def terminated(dataset: Dataset) -> BoolArray:
    """Per episode: whether it ends in a terminal state."""
    ends: BoolArray = dataset["terminals"].take(dataset.last_rows) | ends_in_loop(dataset)
    return ends
