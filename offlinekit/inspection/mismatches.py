"""Compares pairs of arrays value by value, a block at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128

from offlinekit.base import runner
from offlinekit.base.types import TEXT, Array, BoolArray, FloatArray, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import Field, origins
from offlinekit.storage.blocks import Span, pieces_of
from offlinekit.storage.media.mp4 import Packets
from offlinekit.storage.media.pictures import PictureFrames
from offlinekit.storage.media.video import ClipFrames

# The stored form of this many frames is compared at once.
_MARKED_ROWS = 256


@dataclass(frozen=True)
class Tolerance:
    """Numbers agree when |a - b| <= atol + rtol * |b|. NaN agrees with NaN alone."""

    atol: float = 0.0
    rtol: float = 0.0


@dataclass(frozen=True)
class Mismatch:
    """Two values that differ. `gap` is infinite if they are no numbers, or one is not finite."""

    index: tuple[int, ...]
    a: Any
    b: Any
    gap: float


@dataclass(frozen=True)
class Tally:
    """How many values of two arrays differ, with the first and the largest of the differences."""

    count: int = 0
    first: Mismatch | None = None
    # Among those with a finite gap.
    largest: Mismatch | None = None
    # The largest gap that the tolerance let pass.
    tolerated: float = 0.0

    def then(self, later: "Tally") -> "Tally":
        """Add the tally of the rows that follow."""
        candidates = (each for each in (self.largest, later.largest) if each)
        return Tally(
            self.count + later.count,
            self.first or later.first,
            max(candidates, key=lambda mismatch: mismatch.gap, default=None),
            max(self.tolerated, later.tolerated),
        )

    def among(self, rows: IndexArray) -> "Tally":
        """Given that it is a tally of these rows only, number them as the whole array does."""

        def placed(found: Mismatch | None) -> Mismatch | None:
            return found and replace(found, index=(int(rows[found.index[0]]), *found.index[1:]))

        return replace(self, first=placed(self.first), largest=placed(self.largest))


def tallies(pairs: Mapping[str, tuple[Field, Field]], tolerance: Tolerance) -> dict[str, Tally]:
    """Compare the rows that both arrays of each pair have. Their rows are of one size."""
    # Frames that are stored alike are the same, and only the others are decoded.
    unlike = {}
    for path, (a, b) in pairs.items():
        if a.encoding and a.encoding == b.encoding:
            unlike[path] = _rows_stored_unlike(a, b)
    compared = dict(pairs)
    for path, rows in unlike.items():
        compared[path] = views.take(pairs[path][0], rows), views.take(pairs[path][1], rows)

    shorter = {path: min(pair, key=len) for path, pair in compared.items()}
    totals = dict.fromkeys(pairs, Tally())
    work = partial(_tally_piece, compared, tolerance)
    for piece in runner.anywhere(work, pieces_of(shorter), "Comparing"):
        for path, tally in piece:
            totals[path] = totals[path].then(tally)
    for path, rows in unlike.items():
        totals[path] = totals[path].among(rows)
    return totals


def _rows_stored_unlike(a: Field, b: Field) -> IndexArray:
    def unlike_from(start: int) -> IndexArray:
        rows = np.arange(start, min(start + _MARKED_ROWS, len(a), len(b)))
        marks = _marks(a, rows)
        return rows.compress((marks != _marks(b, rows)) | (marks == ""))

    found = runner.in_threads(unlike_from, range(0, min(len(a), len(b)), _MARKED_ROWS))
    return np.concatenate([np.empty(0, np.int64), *found])


def _marks(field: Field, rows: IndexArray) -> Array:
    """Return a digest of all that each frame is decoded from, or "" where that is not known."""
    marks = np.full(len(rows), "", object)
    for places, origin, its_rows in origins(field, rows):
        if isinstance(origin, PictureFrames):
            marks[places] = [xxh3_128(file).hexdigest() for file in origin.files.take(its_rows)]
        elif isinstance(origin, ClipFrames) and origin.encoding:
            marks[places] = _marks_in_video(origin, its_rows)
    return marks


def _marks_in_video(video: ClipFrames, frames: IndexArray) -> list[str]:
    """A frame is made of the packets from its key frame to its own, whichever file they are in."""
    index = video.checked_index()
    packets = Packets.around(video.clip, int(frames.min()), int(frames.max()) + 1)
    if packets is None:
        return [""] * len(frames)
    by_stamp, so_far = {}, xxh3_128()
    numbers, settings = packets.numbers, repr(index.settings).encode()
    places = index.packets[numbers.start : numbers.stop]
    first = int(places[:, 0].min())
    data = video.clip.read(first, int(places[:, :2].sum(axis=1).max()) - first).data
    for number, (offset, size, stamp) in zip(numbers, places.tolist(), strict=True):
        if index.is_key[number]:
            so_far = xxh3_128(settings)
        so_far.update(data[offset - first :][:size])
        by_stamp[stamp] = so_far.hexdigest()
    return [by_stamp[stamp] for stamp in index.stamps[frames].tolist()]


def _tally_piece(
    pairs: Mapping[str, tuple[Field, Field]], tolerance: Tolerance, piece: list[Span]
) -> list[tuple[str, Tally]]:
    results = []
    for path, start, stop in piece:
        first, second = pairs[path]
        # Where all values differ, the work takes many times their size.
        step = max(1, first.block_rows // 4)
        a, b = first.read(start, stop), second.read(start, stop)
        for row in range(0, stop - start, step):
            tally = _tally(a[row : row + step], b[row : row + step], start + row, tolerance)
            results.append((path, tally))
    return results


def _tally(first: Array, second: Array, start: int, tolerance: Tolerance) -> Tally:
    places = np.flatnonzero(first.ravel() != second.ravel())
    if len(places) == 0:
        return Tally()
    a, b = first.ravel()[places], second.ravel()[places]
    gaps, agree = _gaps(a, b, tolerance)

    def mismatch(at: np.intp) -> Mismatch:
        row, *rest = map(int, np.unravel_index(places[at], first.shape))
        gap = float(gaps[at]) if np.isfinite(gaps[at]) else math.inf
        return Mismatch((start + row, *rest), _plain(a[at]), _plain(b[at]), gap)

    finite = np.isfinite(gaps)
    tolerated = float(gaps.max(where=agree & finite, initial=0.0))
    if agree.all():
        return Tally(tolerated=tolerated)
    measured = np.where(finite & ~agree, gaps, -1.0)
    largest = mismatch(measured.argmax()) if measured.max() >= 0 else None
    return Tally(int((~agree).sum()), mismatch(agree.argmin()), largest, tolerated)


def _gaps(a: Array, b: Array, tolerance: Tolerance) -> tuple[FloatArray, BoolArray]:
    """For values that are not equal: how far apart they are, and whether they agree even so."""
    if a.dtype == TEXT:
        return np.full(len(a), np.inf), np.zeros(len(a), bool)
    with np.errstate(invalid="ignore", over="ignore"):
        if a.dtype.kind != "f" and b.dtype.kind != "f":
            # A double cannot tell neighbouring seeds or timestamps apart, and no integer type
            # holds both int64 and uint64. So the upper and lower 32 bits are subtracted apart.
            (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
            gaps = np.abs((a_high - b_high) * 2.0**32 + (a_low - b_low))
        else:
            gaps = np.abs(np.subtract(a, b, dtype=np.float64))
        allowed = tolerance.atol + tolerance.rtol * np.abs(b.astype(np.float64))
        return gaps, (np.isfinite(gaps) & (gaps <= allowed)) | (np.isnan(a) & np.isnan(b))


def _halves(integers: Array) -> tuple[FloatArray, FloatArray]:
    high, low = np.divmod(integers if integers.itemsize == 8 else integers.astype(int), 1 << 32)
    return high.astype(np.float64), low.astype(np.float64)


def _plain(value: Any) -> Any:
    """Return a value for JSON: a float with no more digits than its type has, and NaN as text.

    Bytes are given as hexadecimal digits.
    """
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, np.floating):
        return float(str(value)) if np.isfinite(value) else str(value)
    return value.item() if isinstance(value, np.generic) else value
