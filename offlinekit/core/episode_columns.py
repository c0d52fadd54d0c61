"""Episode columns from values that only some episodes have."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offlinekit.core import paths
from offlinekit.core.dtypes import blank, common_dtype, promote
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.types import TEXT, Array, BoolArray

Columns = tuple[dict[str, Array], dict[str, BoolArray]]


def join_columns(
    parts: Sequence[Mapping[str, Array]],
    counts: Sequence[int],
    where: str,
    gaps: Sequence[Mapping[str, BoolArray]] = (),
) -> Columns:
    """Join the columns of groups of episodes: `counts[i]` in group i, which lacks `gaps[i]`.

    Returns the columns and, for those that some groups lack, which episodes lack them. A column
    whose values have no common shape or type becomes JSON text if it is under `attrs`.
    """
    columns, missing = {}, {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = _alike([part[name] for part in parts if name in part], name, where)
        if pieces is None:
            log.warning(f"{where}: left out the episode column {name}: its shape or type varies.")
            continue
        present = np.repeat([name in part for part in parts], counts)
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
    while (name := paths.clash(columns) or "") in columns:
        # One episode has a value where another has a group of them.
        columns[f"{name}/%"] = columns.pop(name)
        if name in missing:
            missing[f"{name}/%"] = missing.pop(name)
    return columns, missing


def _alike(pieces: list[Array], name: str, where: str) -> list[Array] | None:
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


def _common_dtype(pieces: list[Array]) -> np.dtype[Any] | None:
    dtypes = {piece.dtype for piece in pieces}
    # NumPy promotes a mix of signed and unsigned 64-bit integers, as seeds often are, to floats.
    integers = all(dtype.kind in "iu" for dtype in dtypes)
    if integers and np.dtype(np.uint64) in dtypes and all((piece >= 0).all() for piece in pieces):
        return np.dtype(np.uint64)
    return common_dtype(dtypes)
