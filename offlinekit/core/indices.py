"""Positions, as people choose them: `0:3,6,-1`, a slice, a list, or an array of booleans."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from offlinekit.core.errors import DataError, UsageError
from offlinekit.core.parameters import text_of
from offlinekit.core.types import Array, BoolArray, IndexArray

Indices: TypeAlias = str | int | slice | Sequence[int | slice] | Array

_BOUND = r"\s*(-?\d{1,18})?\s*"
_INDEX_OR_SLICE = re.compile(rf"{_BOUND}(:{_BOUND}(?::{_BOUND})?)?")


def parse_indices(chosen: Indices, option: str) -> list[slice | int] | BoolArray:
    """Return the indices and slices, which mean what they do in Python; or the booleans."""
    if not isinstance(chosen, str | int | slice):
        array = np.asarray(chosen)
        if array.dtype == bool and array.ndim == 1:
            return array
        chosen = array
    text = text_of(chosen.tolist() if isinstance(chosen, np.ndarray) else chosen, option)
    parts: list[slice | int] = []
    for part in text.split(","):
        match = _INDEX_OR_SLICE.fullmatch(part)
        if not match or not part.strip() or (match[4] and int(match[4]) < 1):
            raise UsageError(
                f"{option}: {text[:80]!r} is not a list of indices such as 0:3,6 or -1."
            )
        start, stop, step = (bound and int(bound) for bound in match.group(1, 3, 4))
        parts.append(slice(start, stop, step) if match[2] else int(match[1]))
    return parts


def indices(chosen: Indices, option: str, count: int, noun: str, where: str) -> IndexArray:
    """Return the chosen ones of `count` positions. Unlike Python's, no slice may pass the end."""
    parts = parse_indices(chosen, option)
    if isinstance(parts, np.ndarray):
        if len(parts) != count:
            raise DataError(
                f"{where}: {option} has {len(parts):,} booleans, but there are {count:,} {noun}. "
                "Give one for each."
            )
        return np.flatnonzero(parts)
    positions, found = np.arange(count), []
    for part in parts:
        bounds = (part.start, part.stop) if isinstance(part, slice) else (part, part + 1)
        if any(bound is not None and abs(bound) > count for bound in bounds):
            asked = text_of(part, option).removesuffix(":")
            raise DataError(
                f"{where}: {option} asks for {asked}, but there are {count:,} {noun}. "
                "Ask for fewer."
            )
        found.append(np.atleast_1d(positions[part]))
    return np.concatenate(found)
