"""Whether row t of an info describes the state before step t, or what that step led to.

Gymnasium gives an info at the reset and one after each step. A source that stores all T+1 has the
reset's in row 0 and the last step's as the final value. One that stores T has left out the reset's.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray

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


def aligned(parts: Sequence[Dataset], path: str) -> list[Dataset]:
    """Return datasets that are to be joined, with one timing for the info `path` if they can have.

    Where some have T+1 rows and the others the T from after each step, all get the latter. Only
    the rows of the resets are lost.
    """
    usual = "after" if path in _SUCCESS_FIELDS else None
    short = [part[path].description.timing or usual for part in parts if path not in part.finals]
    if len(short) == len(parts) or set(short) != {"after"}:
        return list(parts)
    return [
        replace(
            part,
            fields={**part.fields, path: views.described(after_step(part, path), timing="after")},
            finals={other: final for other, final in part.finals.items() if other != path},
        )
        for part in parts
    ]


def success_path(dataset: Dataset) -> str | None:
    """Return the info that signals success, if there is one."""
    present = (path for path in _SUCCESS_FIELDS if path in dataset)
    flags = (p for p in present if dataset[p].is_numeric and dataset[p].row_shape in ((), (1,)))
    return next(flags, None)


def success_after_step(dataset: Dataset) -> Field | None:
    """Return whether each step reached success, if the infos say."""
    if (path := success_path(dataset)) is None:
        return None
    return views.cast(views.reshape_rows(after_step(dataset, path), ()), bool)
