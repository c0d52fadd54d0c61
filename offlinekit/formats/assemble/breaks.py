"""Compares stored next observations with the rows that follow.

A break is a row whose next observation is not the observation of the row after it. It proves that
an episode ends there, with or without a flag.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import differing_rows
from offlinekit.fields.field import ArrayField, Field
from offlinekit.storage import cache
from offlinekit.storage.blocks import Span, pieces_of

NO_ROWS = np.empty(0, np.int64)


def among(rows: IndexArray, others: IndexArray) -> BoolArray:
    """`np.isin` for row numbers in increasing order, without its sorting."""
    if not (len(rows) and len(others)):
        return np.zeros(len(rows), bool)
    marks = np.zeros(max(rows[-1], others[-1]) + 1, bool)
    marks[others] = True
    return marks[rows]


def union(*rows: IndexArray) -> IndexArray:
    """Return all the distinct row numbers, in order. Each array is in order already."""
    filled = [each for each in rows if len(each)]
    if not filled:
        return NO_ROWS
    first = min(each[0] for each in filled)
    marks = np.zeros(max(each[-1] for each in filled) - first + 1, bool)
    for each in filled:
        marks[each - first] = True
    return np.flatnonzero(marks) + int(first)


def leads_to(fields: Mapping[str, Field], rows: IndexArray, others: IndexArray) -> BoolArray:
    """Whether the stored next observation at each of `rows` is the observation at `others`.

    It never is if `fields` has no next observations.
    """
    pairs = []
    for path in paths.under(fields, "next_observations"):
        stored, observed = fields[path], fields.get(path.removeprefix("next_"))
        if observed is not None and observed.row_shape == stored.row_shape:
            pairs.append((stored, observed))
    leads = np.full(len(rows), bool(pairs))
    for stored, observed in pairs:
        for start in range(0, len(rows), stored.block_rows):
            block = slice(start, start + stored.block_rows)
            unequal, _ = differing_rows(stored.take(rows[block]), observed.take(others[block]))
            leads[start + unequal] = False
    return leads


@dataclass(frozen=True, eq=False)
class Comparison:
    """What one pass over all the next observations found."""

    # The stored next observations, by the path of their observations.
    successors: Mapping[str, Field]
    breaks: IndexArray
    # The largest difference that was let pass.
    tolerated: float
    # By path: rows at which episodes may end, and the next observations there. Keeping them spares
    # a second pass for the final values.
    kept: Mapping[str, tuple[IndexArray, Array]]

    def at(self, path: str, rows: IndexArray) -> Field:
        """Return the stored next observations of one field at `rows`."""
        if path in self.kept:
            kept_rows, values = self.kept[path]
            places, found = views.positions(kept_rows, rows)
            if found.all():
                finals = ArrayField(values[places])
                if cache.reserve(finals, finals.values.nbytes):
                    return finals
        return views.take(self.successors[path], rows)


def compare(fields: Mapping[str, Field], likely_ends: IndexArray) -> Comparison:
    """Find every break in the next observations that `fields` has."""
    successors = {
        path.removeprefix("next_"): fields[path]
        for path in paths.under(fields, "next_observations")
    }
    observations = {path: fields[path] for path in successors}
    pieces = pieces_of(successors)
    spans = sum(len(piece) for piece in pieces)
    # The kept rows are copied twice on their way, so they get a part of the room.
    allowance = 0 if runner.current().cluster else cache.room() // 4 // max(1, spans)
    work = partial(_compare_spans, observations, successors, likely_ends, allowance)
    results = list(chain.from_iterable(runner.anywhere(work, pieces, "Comparing rows")))
    kept = {}
    for path in successors:
        parts = [result.kept for result in results if result.path == path and result.kept]
        if parts:
            rows, values = zip(*parts, strict=True)
            kept[path] = np.concatenate(rows), np.concatenate(values)
    breaks = union(*(result.breaks for result in results))
    tolerated = max((result.tolerated for result in results), default=0.0)
    return Comparison(successors, breaks, tolerated, kept)


class _SpanResult(NamedTuple):
    path: str
    breaks: IndexArray
    tolerated: float
    kept: tuple[IndexArray, Array] | None


def _compare_spans(
    observations: Mapping[str, Field],
    successors: Mapping[str, Field],
    likely_ends: IndexArray,
    allowance: int,
    spans: list[Span],
) -> list[_SpanResult]:
    results = []
    for path, start, stop in spans:
        stored, steps = successors[path].read(start, stop), len(successors[path])
        after = observations[path].read(start + 1, min(stop + 1, steps))
        rows, tolerated = differing_rows(stored[: len(after)], after)
        low, high = likely_ends.searchsorted([start, stop])
        ends = union(start + rows, likely_ends[low:high])
        fits = len(ends) * successors[path].row_bytes <= allowance
        kept = (ends, stored[ends - start]) if fits else None
        results.append(_SpanResult(path, start + rows, tolerated, kept))
    return results
