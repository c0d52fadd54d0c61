"""Episode columns: which values get a column of their own, and how columns are joined."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array, BoolArray
from offlinekit.fields import paths
from offlinekit.fields.dtypes import blank, common_dtype, promote

Columns = tuple[dict[str, Array], dict[str, BoolArray]]


def column_path(name: str, values: Array) -> tuple[str, Array]:
    """Return the path and contents of the column for a source's values, which have a row each.

    `success`, `seed`, `task` and `language` are columns of those names if their values suit:
    `seed` = 7 becomes the column `seed`, but `seed` = "none" becomes `attrs/seed`.
    """
    if values.ndim == 1:
        if name == "success" and values.dtype != TEXT and np.isin(values, (0, 1)).all():
            return name, values.astype(bool)
        if name == "seed" and values.dtype.kind in "iu" and (values >= 0).all():
            return name, values.astype(np.uint64)
        if name in ("task", "language") and values.dtype == TEXT:
            return name, values
    return f"attrs/{name.removeprefix('attrs/')}", values


def join_columns(
    parts: Sequence[Mapping[str, Array]],
    counts: Sequence[int],
    where: str,
    gaps: Sequence[Mapping[str, BoolArray]] = (),
) -> Columns:
    """Join the columns of several groups of episodes.

    Values with no common shape or type become JSON text in a column under `attrs`. In any other
    column, those that are unlike most of the rest count as missing.

    Args:
        parts: The columns of each group.
        counts: How many episodes each group has.
        where: How messages refer to the dataset.
        gaps: For each group, which of its episodes lack each column.

    Returns:
        The columns, and for each column that some episodes lack, which episodes those are.
    """
    columns, missing = {}, {}
    for name in dict.fromkeys(name for part in parts for name in part):
        own = {place: part[name] for place, part in enumerate(parts) if name in part}
        pieces = _alike(list(own.values()), name, where)
        if pieces is None:
            own = _usual(own)
            pieces = list(own.values())
        present = np.repeat([place in own for place in range(len(parts))], counts)
        values = np.concatenate(pieces)
        if not present.all():
            missing[name] = ~present
            column = np.full((len(present), *values.shape[1:]), blank(values.dtype), values.dtype)
            column[present] = values
            values = column
        if any(name in gap for gap in gaps):
            before = [g.get(name, np.zeros(n, bool)) for g, n in zip(gaps, counts, strict=True)]
            missing[name] = np.concatenate(before) | ~present
        columns[name] = values
    group = paths.clash(columns)
    while group is not None:
        # One episode has `attrs/goal` where another has `attrs/goal/x`. The former moves inside
        # the group, under the escaped empty name.
        columns[f"{group}/%"] = columns.pop(group)
        if group in missing:
            missing[f"{group}/%"] = missing.pop(group)
        group = paths.clash(columns)
    return columns, missing


def _alike(pieces: list[Array], name: str, where: str) -> list[Array] | None:
    """Return the pieces of a column in one shape and type, or None if that cannot be done."""
    dtype = _common_dtype(pieces)
    if dtype is not None and len({piece.shape[1:] for piece in pieces}) == 1:
        try:
            return [promote(piece, dtype, f"{where}: {name}") for piece in pieces]
        except DataError:
            pass
    if not paths.is_under(name, "attrs"):
        return None
    return [
        np.array([row if isinstance(row, str) else json.dumps(row) for row in piece.tolist()], TEXT)
        for piece in pieces
    ]


def _usual(pieces: dict[int, Array]) -> dict[int, Array]:
    """Return the pieces of the shape and type that most episodes have."""
    episodes: Counter[object] = Counter()
    for piece in pieces.values():
        episodes[piece.shape[1:], piece.dtype] += len(piece)
    usual, _ = episodes.most_common(1)[0]
    return {place: each for place, each in pieces.items() if (each.shape[1:], each.dtype) == usual}


def _common_dtype(pieces: list[Array]) -> np.dtype[Any] | None:
    dtypes = {piece.dtype for piece in pieces}
    # NumPy promotes a mix of signed and unsigned 64-bit integers, as seeds often are, to floats.
    integers = all(dtype.kind in "iu" for dtype in dtypes)
    if integers and np.dtype(np.uint64) in dtypes and all((piece >= 0).all() for piece in pieces):
        return np.dtype(np.uint64)
    return common_dtype(dtypes)
