"""Compares a flat file's stored next observations with the rows that follow."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from offlinekit.core import views
from offlinekit.core.dtypes import differing_rows
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.types import Array, IndexArray
from offlinekit.formats.flat.boundaries import NO_ROWS, union
from offlinekit.storage import runner
from offlinekit.storage.blocks import Span, pieces_of

# The rows at which episodes may end are kept from the comparison, to spare a pass, up to this much.
_KEPT_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Comparison:
    following: Mapping[str, Field]
    # The rows whose stored next observation differs from the row after them.
    breaks: IndexArray
    # The largest difference that was let pass.
    tolerated: float
    # By field: some row numbers, and the stored next observations there.
    kept: Mapping[str, tuple[IndexArray, Array]]

    def at(self, path: str, rows: IndexArray) -> Field:
        """Return the stored next observations of one field at `rows`."""
        if path in self.kept:
            have, values = self.kept[path]
            places, found = views.positions(have, rows)
            if found.all():
                return ArrayField(values[places])
        return views.take(self.following[path], rows)


def compare(
    observations: Mapping[str, Field], following: Mapping[str, Field], flagged: IndexArray
) -> Comparison:
    """`following` holds the stored next values, by observation path; `flagged` are likely ends."""
    pieces = pieces_of(following)
    spans = sum(len(piece) for piece in pieces)
    allowance = 0 if runner.current().cluster else _KEPT_BYTES // max(1, spans)
    work = partial(_compare_piece, observations, following, flagged, allowance)
    results = [r for piece in runner.anywhere(work, pieces, "Comparing rows") for r in piece]
    kept = {}
    for path in following:
        parts = [result.kept for result in results if result.path == path]
        if present := [part for part in parts if part is not None]:
            rows, values = zip(*present, strict=True)
            kept[path] = np.concatenate(rows), np.concatenate(values)
    breaks = union(NO_ROWS, *(result.breaks for result in results))
    return Comparison(following, breaks, max((r.tolerated for r in results), default=0.0), kept)


@dataclass(frozen=True, eq=False)
class _Result:
    path: str
    breaks: IndexArray
    tolerated: float
    kept: tuple[IndexArray, Array] | None


def _compare_piece(
    observations: Mapping[str, Field],
    following: Mapping[str, Field],
    flagged: IndexArray,
    allowance: int,
    piece: list[Span],
) -> list[_Result]:
    results = []
    for path, start, stop in piece:
        stored, steps = following[path].read(start, stop), len(following[path])
        after = observations[path].read(start + 1, min(stop + 1, steps))
        rows, tolerated = differing_rows(stored[: len(after)], after)
        low, high = flagged.searchsorted([start, stop])
        ends = union(start + rows, flagged[low:high])
        fits = len(ends) * following[path].row_bytes <= allowance
        kept = (ends, stored[ends - start]) if fits else None
        results.append(_Result(path, start + rows, tolerated, kept))
    return results
