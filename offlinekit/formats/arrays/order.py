"""Puts the rows of a preallocated buffer in the order in which they were recorded.

Such a buffer has a fixed number of slots. Until it is full, the last ones hold no data. After that
each new row overwrites the oldest, so the rows begin somewhere in the middle and wrap around.

Reads episode marks: arrays other than flags that give the episodes, or the rows' order.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, counted, log
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS, spelling
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import breaks
from offlinekit.formats.assemble.boundaries import Recordings
from offlinekit.formats.assemble.breaks import NO_ROWS, leads_to, union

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


# Next observations show that environments alternate only if there are at least this many.
_PROVING_ROWS = 16
_MOST_ENVS = 16384
# dm_env's codes in `step_type`. Every other row has a 1.
_FIRST, _LAST = 0, 2
# These marks say something of each row, so they stay, as infos.
_KEPT = (*aliases.EPISODE_IDS, "is_first", "step_type")


def marks_among(names: Iterable[str], given: Mapping[str, str]) -> list[str]:
    """Return the names that are marks, the most trusted first."""
    spelt = {spelling(name): name for name in sorted(names)}
    order = dict.fromkeys((*given, *aliases.EPISODE_MARKS))
    return [spelt[mark] for mark in order if mark in spelt and mark in aliases.EPISODE_MARKS]


def stated_lengths(
    named: NamedArrays, given: Mapping[str, str], recording_ends: IndexArray
) -> IndexArray | None:
    """Return the lengths of the episodes, if a mark gives them."""
    steps, fields = named.steps, named.fields
    for name in ("indices", *marks_among(fields, given)):
        if name not in fields or fields[name].row_shape not in ((), (1,)):
            continue
        stops = _stops(name, np.asarray(fields[name]).ravel(), named)
        if stops is not None and stops[-1] == steps and (np.diff(stops, prepend=0) > 0).all():
            log.info(f"{named.where}: {named.mapping.get(name, name)} says where the episodes end.")
            if spelling(name) not in _KEPT:
                del fields[name]
            return np.diff(union(stops.astype(np.int64), recording_ends + 1), prepend=0)
        if name != "indices":
            log.warning(f"{named.where}: ignored {name}, which does not fit the {steps:,} steps.")
    return _lengths_by_step_numbers(named, recording_ends)


def _lengths_by_step_numbers(named: NamedArrays, recording_ends: IndexArray) -> IndexArray | None:
    """Go by a count of steps that starts again at each flag, and at other rows too."""
    if named.under("next_observations"):
        return None  # They show every reset, whereas a `t` may be the hour of the day.
    name, numbers = _column(named, aliases.STEP_NUMBERS)
    if numbers is None or numbers.dtype.kind not in "iuf" or numbers.min() not in (0, 1):
        return None
    ends = np.flatnonzero(numbers[1:] != numbers[:-1] + 1)
    flagged = named.flagged_rows(*END_FLAGS)
    flagged = union(flagged[flagged < named.steps - 1], recording_ends)
    starts_again = numbers[np.setdiff1d(ends, recording_ends) + 1] == numbers.min()
    is_counting = starts_again.all() and 2 * len(ends) < len(numbers)
    if not is_counting or len(ends) == len(flagged) or len(union(ends, flagged)) > len(ends):
        return None
    log.info(f"{named.where}: an episode starts wherever {name} starts again.")
    return np.diff(ends, prepend=-1, append=named.steps - 1)


def _column(named: NamedArrays, usual: Collection[str]) -> tuple[str, Array | None]:
    """Return the name and values of an array with one of these names, and a value per step."""
    for name, field in named.fields.items():
        if spelling(name) in usual and field.shape == (named.steps,) and named.steps > 1:
            return name, field[:]
    return "", None


def sort_rows(named: NamedArrays, recordings: Recordings) -> Recordings:
    """Put the rows in order, where their step numbers or their environments show another."""
    if len(named.observations) != named.steps:
        return recordings
    name, episodes = _column(named, aliases.EPISODE_IDS)
    if episodes is not None:
        counter, numbers = _column(named, aliases.STEP_NUMBERS)
        if numbers is not None and (order := _order_of_steps(episodes, numbers)) is not None:
            log.info(f"{named.where}: its rows were out of order, so {name} and {counter} give it.")
            named.take(views.Runs.of_rows(order), named.steps)
            return Recordings()

    if (envs := _envs_by_name(named)) is None and (envs := _envs_by_successors(named)) is None:
        return recordings
    log.info(
        f"{named.where}: the rows of {envs.max() + 1:,} environments alternate, and are sorted."
    )
    order = np.lexsort((envs, recordings.ends.searchsorted(np.arange(len(envs)))))
    named.take(views.Runs.of_rows(order), named.steps)
    ends = union(np.flatnonzero(np.diff(envs[order])), recordings.ends)
    mid_episode = np.append(0, ends + 1) if len(recordings.mid_episode) else NO_ROWS
    return Recordings(ends, mid_episode, is_vector_env=True)


def _envs_by_name(named: NamedArrays) -> IndexArray | None:
    """Return each row's environment, unless those come in runs, which may be whole episodes."""
    if (ids := _column(named, aliases.ENV_IDS)[1]) is None:
        return None
    distinct, envs = np.unique(ids, return_inverse=True)
    changes = np.flatnonzero(np.diff(envs))
    unflagged = np.setdiff1d(changes, named.flagged_rows(*END_FLAGS))
    return envs if 3 * len(unflagged) >= len(envs) and len(changes) >= 2 * len(distinct) else None


def _envs_by_successors(named: NamedArrays) -> IndexArray | None:
    """(steps, envs, ...) that was flattened has each next observation `envs` rows further on."""
    fields, half = named.fields, named.steps // 2
    successors = named.under("next_observations").values()
    if (
        not successors
        or any(len(each) != named.steps for each in successors)
        or half < _PROVING_ROWS
    ):
        return None
    rows = np.arange(min(half, 4 * _PROVING_ROWS))
    if leads_to(fields, rows, rows + 1).mean() > 0.5:
        return None
    counts = np.arange(2, min(half, _MOST_ENVS, max(named.observations.block_rows, 64)) + 1)
    for count in counts[leads_to(fields, 0 * counts, counts)][:_PROVING_ROWS].tolist():
        # The rows that do not lead there are the ends of episodes.
        if leads_to(fields, rows, rows + count).mean() > 0.75:
            envs: IndexArray = np.arange(named.steps) % count
            return envs
    return None


def _order_of_steps(episodes: Array, numbers: Array) -> IndexArray | None:
    """Return the rows by episode and step, unless they are in order or the numbers have gaps."""
    is_same = episodes[1:] == episodes[:-1]
    if numbers.dtype.kind not in "iuf":
        return None
    ids, ranks = np.unique(episodes, return_inverse=True)
    if (~is_same).sum() < len(ids) and (numbers[1:] > numbers[:-1])[is_same].all():
        return None
    order: IndexArray = np.lexsort((numbers, ranks))
    counts_on = (np.diff(numbers[order]) == 1) | (np.diff(ranks[order]) > 0)
    return order if counts_on.all() else None


def _stops(name: str, values: Array, named: NamedArrays) -> Array | None:
    """Return the row after each episode's last, by what an array of this name holds."""
    steps, mark = named.steps, spelling(name)
    if mark in aliases.EPISODE_IDS:
        return _stops_of_ids(name, values, named) if len(values) == steps else None
    if values.dtype.kind not in "biuf":
        return None
    if mark == "indices":
        # The imitation library's split points. So common a name needs its T+1 observations too.
        has_finals = len(named.observations) == steps + len(values) + 1
        return np.append(values, steps) if has_finals else None
    if len(values) == 0:
        return None
    if mark in aliases.EPISODE_LENGTHS:
        return values.cumsum()

    if mark == "step_type":
        if len(values) != steps or not np.isin(values, (0, 1, 2)).all():
            return None
        rows = union(np.flatnonzero(values == _FIRST), np.flatnonzero(values == _LAST) + 1)
    elif len(values) in (steps, steps + 1) and np.isin(values, (0, 1)).all():
        # Flags. A recorder that sets the start flag after each step leaves one too many.
        rows = np.flatnonzero(values[:steps]) + (mark in aliases.EPISODE_ENDS)
    elif mark in aliases.EPISODE_ENDS:
        return values
    else:
        return np.append(values[(values > 0) & (values != steps)], steps)
    return union(rows[rows > 0], np.array([steps]))


def _stops_of_ids(name: str, ids: Array, named: NamedArrays) -> Array:
    changes = np.flatnonzero(ids[1:] != ids[:-1]) + 1
    if len(changes) >= 2 * len(np.unique(ids)):
        log.warning(
            f"{named.where}: {name} keeps coming back to earlier episodes, and each run of rows is "
            "read as one. If the rows of several episodes alternate, sort them by it."
        )
    return np.append(changes, len(ids))


def marks_several(named: NamedArrays) -> bool:
    """Whether the marks or the timeouts of what should be one episode say that it is more."""
    steps = named.steps
    for name in named.fields.keys() & ("timeouts", "episode_terminals"):
        flags = named.flags(name)[:]
        if (flags[:-1] & ~flags[1:]).any():
            return True
    for name in (*marks_among(named.fields, {}), *named.under("episodes/length")):
        field = named.fields[name]
        if spelling(name) in aliases.EPISODE_STARTS:
            is_several = field[1:steps].any()
        elif spelling(name) == "step_type":
            is_several = (field[1:] == _FIRST).any()
        else:
            is_several = len(field) not in (1, steps, steps + 1)
        if is_several:
            return True
    return False
