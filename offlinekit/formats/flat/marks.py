"""Reads episode marks: arrays other than flags that say where episodes end."""

from collections.abc import Iterable, Mapping

import numpy as np

from offlinekit.core.feedback import log
from offlinekit.core.types import Array, IndexArray
from offlinekit.formats.flat import aliases
from offlinekit.formats.flat.breaks import union
from offlinekit.formats.flat.naming import NamedArrays

_ENV_IDS = ("env", "env_id", "env_idx", "env_index")
_GLANCE_ROWS = 1 << 16
# dm_env's codes in `step_type`. Every other row has a 1.
_FIRST, _LAST = 0, 2
# These marks say something of each row, so they stay, as infos.
_KEPT = (*aliases.EPISODE_IDS, "is_first", "step_type")


def marks_among(names: Iterable[str], given: Mapping[str, str]) -> list[str]:
    """Return the names that are marks, the most trusted first."""
    spelt = {name.lower(): name for name in sorted(names)}
    order = dict.fromkeys((*given, *aliases.EPISODE_MARKS))
    return [spelt[mark] for mark in order if mark in spelt and mark in aliases.EPISODE_MARKS]


def stated_lengths(
    named: NamedArrays, given: Mapping[str, str], recording_ends: IndexArray
) -> IndexArray | None:
    """Return the lengths of the episodes, if a mark gives them."""
    steps, fields = named.steps, named.fields
    for name in (
        name for name in fields if name.lower() in _ENV_IDS and len(fields[name]) == steps
    ):
        ids = fields[name][:_GLANCE_ROWS]
        if ids.ndim == 1 and np.count_nonzero(ids[1:] != ids[:-1]) >= 2 * len(np.unique(ids)):
            log.warning(
                f"{named.where}: by {name}, the rows of several environments alternate, and they "
                "are read as those of one. Sort them by it first."
            )
    for name in ("indices", *marks_among(fields, given)):
        if name not in fields or fields[name].row_shape not in ((), (1,)):
            continue
        stops = _stops(name, np.asarray(fields[name]).ravel(), named)
        if stops is not None and stops[-1] == steps and (np.diff(stops, prepend=0) > 0).all():
            log.info(f"{named.where}: {named.mapping.get(name, name)} says where the episodes end.")
            if name.lower() not in _KEPT:
                del fields[name]
            return np.diff(union(stops.astype(np.int64), recording_ends + 1), prepend=0)
        if name != "indices":
            log.warning(f"{named.where}: ignored {name}, which does not fit the {steps:,} steps.")
    return None


def _stops(name: str, values: Array, named: NamedArrays) -> Array | None:
    """Return the row after each episode's last, by what an array of this name holds."""
    steps, mark = named.steps, name.lower()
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
            "read as one. If the rows of several environments alternate, sort them by it."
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
        if name.lower() in aliases.EPISODE_STARTS:
            is_several = field[1:steps].any()
        elif name.lower() == "step_type":
            is_several = (field[1:] == _FIRST).any()
        else:
            is_several = len(field) not in (1, steps, steps + 1)
        if is_several:
            return True
    return False
