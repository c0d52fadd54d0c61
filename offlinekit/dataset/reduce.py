"""One figure per episode, from a pass over a per-step field.

The self-loop that `absorb` adds is no real step, and counts in none of them.
"""

import numpy as np

from offlinekit.base.types import BoolArray, FloatArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import views
from offlinekit.fields.field import Field


def real_lengths(dataset: Dataset) -> IndexArray:
    """Return each episode's number of steps, not counting a self-loop."""
    return dataset.lengths - dataset.ends_in_loop


def real_rows(dataset: Dataset, field: Field) -> Field:
    """Return a field without the rows of self-loops."""
    return views.take(field, views.Runs(dataset.first_rows, real_lengths(dataset)))


def returns(dataset: Dataset) -> FloatArray:
    """Return the sum of each episode's rewards. A piece of an episode has its own."""
    return dataset.returns


def whole_returns(wholes: Wholes) -> FloatArray:
    """Return the sum of the rewards in all the pieces of each whole episode."""
    return wholes.totals(returns(wholes.dataset))


def terminated(dataset: Dataset) -> BoolArray:
    """Per episode: whether it ends in a terminal state."""
    ends: BoolArray = dataset["terminals"].take(dataset.last_rows) | dataset.ends_in_loop
    return ends


def steps(dataset: Dataset) -> Field:
    """Return each row's position in its episode."""
    return positions_in(dataset.offsets)


def source_steps(dataset: Dataset) -> Field:
    """Return each row's position in the episode that it came from, before any were cut away."""
    first_steps = views.per_step(dataset.columns["first_step"], dataset.offsets)
    return views.Mapped(np.add, first_steps, steps(dataset))


def positions_in(offsets: IndexArray) -> Field:
    """Return each row's position in the part that it lies in."""
    rows = views.RowNumbers(int(offsets[-1]))
    return views.Mapped(np.subtract, rows, views.per_step(offsets[:-1], offsets))
