"""Whether row t of an info describes the state before step t, or what that step led to.

Gymnasium gives an info at the reset and one after each step. A source that stores all T+1 has the
reset's in row 0 and the last step's as the final value. One that stores T has left out the reset's.
"""

from collections.abc import Sequence

import numpy as np

from offlinekit.base.types import Array, BoolArray
from offlinekit.dataset.dataset import Dataset, variables_of
from offlinekit.fields import views
from offlinekit.fields.field import Field

_SUCCESS_FIELDS = ("infos/success", "infos/is_success")


def after_step(dataset: Dataset, path: str) -> Field:
    """Return an info such that row t is what step t led to, in episodes that have all T+1 rows."""
    field = dataset[path]
    if path not in dataset.finals:
        return field
    shifted, known = dataset.successors(path), dataset.finals[path].known
    if field.description.timing == "before" or known.all():
        return shifted
    flags = views.per_step(known, dataset.offsets)
    return views.Mapped(_choose_rows, flags, shifted, field, description=field.description)


def _choose_rows(flags: BoolArray, if_set: Array, otherwise: Array) -> Array:
    return np.where(flags, if_set.T, otherwise.T).T


def aligned(parts: Sequence[Dataset]) -> list[Dataset]:
    """Return datasets that are to be joined, with one timing for each info that can have one.

    Where some have T+1 rows and the others the T from after each step, all get the latter. Only
    the rows of the resets are lost.
    """
    mixed = {path for path in parts[0].paths("infos") if _is_stored_both_ways(parts, path)}
    result = []
    for part in parts:
        moved = {path: views.described(after_step(part, path), timing="after") for path in mixed}
        result.append(part.with_variables(variables_of(moved)) if moved else part)
    return result


def _is_stored_both_ways(parts: Sequence[Dataset], path: str) -> bool:
    if not all(path in part for part in parts):
        return False
    usual = "after" if path in _SUCCESS_FIELDS else None
    of_t_rows = [part[path] for part in parts if path not in part.finals]
    if len(of_t_rows) in (0, len(parts)):
        return False
    return all((field.description.timing or usual) == "after" for field in of_t_rows)


def success_path(dataset: Dataset) -> str | None:
    """Return the info that signals success, if there is one."""
    for path in _SUCCESS_FIELDS:
        if path in dataset and dataset[path].is_numeric and dataset[path].row_shape in ((), (1,)):
            return path
    return None


def success_after_step(dataset: Dataset) -> Field | None:
    """Return whether each step reached success, if the infos say."""
    path = success_path(dataset)
    if path is None:
        return None
    return views.cast(views.reshape_rows(after_step(dataset, path), ()), bool)
