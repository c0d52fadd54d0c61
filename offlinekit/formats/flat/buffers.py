"""Puts the rows of a preallocated buffer in the order in which they were recorded.

Such a buffer has a fixed number of slots. Until it is full, the last ones hold no data. After that
each new row overwrites the oldest, so the rows begin somewhere in the middle and wrap around.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.errors import DataError, counted
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT
from offlinekit.formats.flat import breaks
from offlinekit.formats.flat.boundaries import Recordings
from offlinekit.formats.flat.naming import NamedArrays
from offlinekit.formats.flat.options import FlatOptions

# The names under which buffers store how many slots are filled, and which is written next.
_SIZES = ("size", "current_size", "cur_size", "crt_size", "num_in_buffer", "n_transitions_stored")
_POSITIONS = ("ptr", "pointer", "pos", "position", "top", "cursor", "insert_index", "next_idx")
# These may be the position too, but often mean something else, so the rows must bear them out.
_COUNTERS = ("idx", "index", "count", "counter", "mem_cntr", "p")
_FULL = ("full", "is_full")
# Fewer rows of zeros than this may be steps.
_FEWEST_BLANK_ROWS = 3


class Ring(NamedTuple):
    """One buffer's slots: `filled` of them hold data, from row `start` of the arrays on."""

    filled: int
    # The slot of the oldest row. It is 0 until rows are overwritten.
    oldest: int = 0
    start: int = 0
    # How many of the oldest rows are spoilt.
    spoilt: int = 0


def unwind(named: NamedArrays, options: FlatOptions, rings: Sequence[Ring] = ()) -> Recordings:
    """Leave out unfilled slots and undo the wrap-around. Each ring becomes one recording.

    The options come first, then `rings`, then the size and position stored beside the arrays.
    """
    slots = named.steps
    if options.filled_rows is not None or options.oldest_row is not None:
        rings = [Ring(options.filled_rows or slots, options.oldest_row or 0)]
        if not rings[0].oldest < rings[0].filled <= slots:
            raise DataError(
                f"{named.where} has {counted(slots, 'row')}. --filled-rows cannot be more than "
                "that, and --oldest-row must be one of the filled rows, counting from 0."
            )
    elif not rings and slots and (stored := _stored_ring(named)):
        rings = [stored]
    if not rings:
        return Recordings()

    rings = [ring for ring in rings if ring.filled > ring.spoilt]
    starts, lengths = [], []
    for filled, oldest, start, spoilt in rings:
        starts += [start + oldest + spoilt, start]
        lengths += [filled - oldest - spoilt, oldest]
    runs = views.Runs(np.array(starts, np.int64), np.array(lengths, np.int64))
    if len(named.observations) == slots + 1 and not any(ring.oldest for ring in rings):
        named.take(views.Runs(np.array([0]), np.array([len(runs) + 1])), slots + 1)
    named.take(runs, slots)

    is_wrapped = np.array([ring.oldest > 0 for ring in rings], bool)
    if len(runs) < slots:
        log.info(f"{named.where}: read the {len(runs):,} filled rows of {slots:,}.")
    if is_wrapped.any():
        log.info(
            f"{named.where}: the buffer had wrapped around, so it is read from its oldest row."
        )
    offsets = views.offsets_of([ring.filled - ring.spoilt for ring in rings])
    return Recordings(offsets[1:-1] - 1, mid_episode=offsets[:-1][is_wrapped])


def _stored_ring(named: NamedArrays) -> Ring | None:
    """Return what a stored size and position say, where they agree with each other or the rows."""
    slots = named.steps
    size, position, counter, is_full = (
        _stored_number(named, names) for names in (_SIZES, _POSITIONS, _COUNTERS, _FULL)
    )
    written = counter if position is None else position
    if written is not None and is_full is not None:
        return Ring(slots, written % slots) if is_full else Ring(min(written, slots))
    if size is not None and size == written and size <= slots:
        return Ring(size)

    blank = _blank_rows(named)
    for filled in (size, written):
        if filled and 0 < slots - filled <= blank:
            return Ring(filled)
    if written and written % slots and not blank:
        is_stated = size == slots and position is not None
        last, first = np.array([slots - 1]), np.array([0])
        if is_stated or breaks.leads_to(named.fields, last, first).all():
            return Ring(slots, written % slots)

    if blank >= _FEWEST_BLANK_ROWS and blank < slots:
        log.warning(
            f"{named.where}: its last {blank:,} rows are all zeros, as a buffer's unfilled slots "
            f"are. Leave them out with --filled-rows {slots - blank}, or keep them with "
            f"--filled-rows {slots}."
        )
    elif (doubtful := position or size) and doubtful < slots:
        log.warning(
            f"{named.where}: it stores a size or position of {doubtful:,}, yet all its {slots:,} "
            f"rows hold values, and are read. If only the first are filled, use --filled-rows "
            f"{doubtful}; if the buffer has wrapped around, --oldest-row {doubtful}; if neither, "
            "--oldest-row 0."
        )
    return None


def _stored_number(named: NamedArrays, names: Sequence[str]) -> int | None:
    for path, value in named.singles.items():
        name = path.removeprefix("metadata/attrs/").lower()
        # `buffer_size` is the capacity, and an `n` with no underscore may count anything.
        name = re.sub(
            r"^_*(buffer_(?!size)|memory_(?!size))?", "", "size" if name == "_n" else name
        )
        if name in names and value.dtype.kind in "biu" and value >= 0:
            return int(value)
    return None


def _blank_rows(named: NamedArrays) -> int:
    """Return how many rows at the end are zeros in every array of the steps."""
    # Flags and rewards come first: they are small, and their last row usually settles it.
    groups = (*paths.FLAGS, "rewards", "actions", "observations", "next_observations")
    fields = [field for field in named.under(*groups).values() if len(field)]
    if any(field.dtype == TEXT or field[-1:].any() for field in fields):
        return 0
    blank = named.steps
    for field in fields:
        blank = _trailing_zeros(field, min(blank, len(field)))
    return blank


def _trailing_zeros(field: Field, most: int) -> int:
    count = 0
    while count < most:
        stop = len(field) - count
        rows = min(most - count, field.block_rows, max(1, count * 8))
        values = field.read(stop - rows, stop)
        if len(filled := np.flatnonzero(values.reshape(rows, -1).any(axis=1))):
            return count + rows - 1 - int(filled[-1])
        count += rows
    return count
