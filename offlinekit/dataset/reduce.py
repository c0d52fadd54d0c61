"""Figures of a dataset's episodes, and the position of each step.

The self-loop that `absorb` adds is no real step, and counts in none of them.
"""

import numpy as np

from offlinekit.base.types import BoolArray, FloatArray, IndexArray
from offlinekit.dataset import splits
from offlinekit.dataset.absorbing import real_fields
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.fields.paths import REAL


def real_lengths(dataset: Dataset) -> IndexArray:
    """Return each episode's number of steps, not counting a self-loop."""
    return dataset.lengths - dataset.ends_in_loop


def real_rows(dataset: Dataset, field: Field) -> Field:
    """Return a field without the rows of self-loops."""
    return views.take(field, views.Runs(dataset.first_rows, real_lengths(dataset)))


def real_variables(dataset: Dataset) -> dict[str, Variable]:
    """Return each field and its mask of real values, without what `absorb` added."""
    fields = real_fields(dataset)
    variables = {}
    for path in dataset.variables:
        if path not in fields:
            continue
        rows, mask = fields[path], fields.get(REAL + path)
        if mask is not None and mask.row_shape not in ((), rows.row_shape):
            mask = views.Mapped(_without_indicator, mask)
        variables[path] = Variable(rows, real=mask)
    return variables


def _without_indicator(mask: BoolArray) -> BoolArray:
    return mask[:, :-1]


def whole_returns(wholes: Wholes) -> FloatArray:
    """Return the sum of the rewards in all the pieces of each whole episode."""
    return wholes.totals(wholes.dataset.returns)


def has_rewards(dataset: Dataset) -> BoolArray:
    """Per episode: whether its rewards are its own, and no padding of `mix --pad`."""
    mask = dataset.variable("rewards").real
    return np.ones(dataset.episodes, bool) if mask is None else mask.take(dataset.first_rows)


def known_returns(dataset: Dataset) -> FloatArray:
    """Return the returns that count in a figure: those of whole episodes that have rewards."""
    wholes = Wholes(dataset)
    return whole_returns(wholes)[has_rewards(dataset)[wholes.first_pieces]]


def counts_in_figures(dataset: Dataset) -> BoolArray:
    """Per episode: whether a figure that other episodes are judged by may come from it.

    Those are the training side, or all episodes where there is no one such side.
    """
    if splits.has_folds(dataset) or not splits.training_side(dataset).any():
        return np.ones(dataset.episodes, bool)
    return splits.training_side(dataset)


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
