"""Reads episode marks: arrays other than flags that give the episodes, or the rows' order."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS, spelling
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.assemble.breaks import NO_ROWS, among, leads_to, union

# Next observations show that environments alternate only if there are at least this many.
_PROVING_ROWS = 16
_MOST_ENVS = 16384
# dm_env's codes in `step_type`. Every other row has a 1.
_FIRST, _LAST = 0, 2
# These marks say something of each row, so they stay, as infos.
_KEPT = (*aliases.EPISODE_IDS, "is_first", "step_type")


@dataclass(frozen=True, eq=False)
class Recordings:
    """How the rows divide into stretches that were recorded apart, such as one per environment."""

    # The last row of each recording but the last.
    ends: IndexArray = field(default_factory=lambda: NO_ROWS)
    # The first rows of those that begin part of the way through an episode.
    mid_episode: IndexArray = field(default_factory=lambda: NO_ROWS)
    is_vector_env: bool = False

    def last_rows(self, steps: int) -> IndexArray:
        return np.append(self.ends[self.ends < steps - 1], steps - 1)

    def without(self, rows: IndexArray) -> Self:
        """Return the same recordings, once these rows have been taken out."""
        ends = np.unique(self.ends - rows.searchsorted(self.ends, "right"))
        mid_episode = self.mid_episode - rows.searchsorted(self.mid_episode)
        return replace(self, ends=ends[ends >= 0], mid_episode=mid_episode)


def marks_among(names: Iterable[str], given: Mapping[str, str]) -> list[str]:
    """Return the names that are marks, the most trusted first."""
    spelt = {spelling(name): name for name in sorted(names)}
    order = dict.fromkeys((*given, *aliases.EPISODE_MARKS))
    return [spelt[mark] for mark in order if mark in spelt and mark in aliases.EPISODE_MARKS]


def stated_lengths(
    named: NamedArrays, given: Mapping[str, str], recordings: Recordings
) -> IndexArray | None:
    """Return the lengths of the episodes, if a mark gives them."""
    steps, fields = named.steps, named.fields
    for name in ("indices", *marks_among(fields, given)):
        if name not in fields or fields[name].row_shape not in ((), (1,)):
            continue
        stops = _stops(name, np.asarray(fields[name]).ravel(), named)
        if stops is not None and stops[-1] == steps and (np.diff(stops, prepend=0) > 0).all():
            log.info(f"{named.where}: {named.their_name(name)} says where the episodes end.")
            if spelling(name) not in _KEPT:
                del fields[name]
            return np.diff(union(stops.astype(np.int64), recordings.ends + 1), prepend=0)
        if name != "indices":
            log.warning(f"{named.where}: ignored {name}, which does not fit the {steps:,} steps.")
    return _lengths_by_step_numbers(named, recordings)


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


def _lengths_by_step_numbers(named: NamedArrays, recordings: Recordings) -> IndexArray | None:
    """Go by a count of steps that starts again at each flag, and at other rows too."""
    if named.has_successors:
        return None  # They show every reset, whereas a `t` may be the hour of the day.
    name, numbers = _column(named, aliases.STEP_NUMBERS)
    if numbers is None or numbers.dtype.kind not in "iuf" or numbers.min() not in (0, 1):
        return None
    ends = np.flatnonzero(numbers[1:] != numbers[:-1] + 1)
    restarts = ends[~among(ends, recordings.ends)] + 1
    if (numbers[restarts] != numbers.min()).any() or 2 * len(ends) >= len(numbers):
        return None  # It is no count of steps.
    flagged = named.flagged_rows(*END_FLAGS)
    known = union(flagged[flagged < named.steps - 1], recordings.ends)
    if len(ends) == len(known) or not among(known, ends).all():
        return None
    log.info(f"{named.where}: an episode starts wherever {name} starts again.")
    return np.diff(ends, prepend=-1, append=named.steps - 1)


def _column(named: NamedArrays, usual: Collection[str]) -> tuple[str, Array | None]:
    """Return the name and values of an array with one of these names, and a value per step."""
    for name, values in named.fields.items():
        if spelling(name) in usual and values.shape == (named.steps,) and named.steps > 1:
            return name, values[:]
    return "", None


def sort_rows(named: NamedArrays, recordings: Recordings) -> Recordings:
    """Put the rows in order, where their step numbers or their environments show another."""
    if len(named.observations) != named.steps:
        return recordings
    order = _order_by_step_numbers(named)
    if order is not None:
        named.take(views.Runs.of_rows(order), named.steps)
        return Recordings()

    envs = _envs_by_name(named)
    if envs is None:
        envs = _envs_by_successors(named)
    if envs is None:
        return recordings
    count = envs.max() + 1
    log.info(f"{named.where}: the rows of {count:,} environments alternate, and are sorted.")
    recording_of_row = recordings.ends.searchsorted(np.arange(len(envs)))
    order = np.lexsort((envs, recording_of_row))
    named.take(views.Runs.of_rows(order), named.steps)
    ends = union(np.flatnonzero(np.diff(envs[order])), recordings.ends)
    mid_episode = np.append(0, ends + 1) if len(recordings.mid_episode) else NO_ROWS
    return Recordings(ends, mid_episode, is_vector_env=True)


def _order_by_step_numbers(named: NamedArrays) -> IndexArray | None:
    """Return the rows by episode and step, unless they are in order or the numbers have gaps."""
    name, episodes = _column(named, aliases.EPISODE_IDS)
    if episodes is None:
        return None
    counter, numbers = _column(named, aliases.STEP_NUMBERS)
    if numbers is None or numbers.dtype.kind not in "iuf":
        return None
    ids, ranks = np.unique(episodes, return_inverse=True)
    is_same = episodes[1:] == episodes[:-1]
    are_together = (~is_same).sum() < len(ids)
    if are_together and (numbers[1:] > numbers[:-1])[is_same].all():
        return None
    order: IndexArray = np.lexsort((numbers, ranks))
    counts_on = (np.diff(numbers[order]) == 1) | (np.diff(ranks[order]) > 0)
    if not counts_on.all():
        return None
    log.info(f"{named.where}: its rows were out of order, so {name} and {counter} give it.")
    return order


def _envs_by_name(named: NamedArrays) -> IndexArray | None:
    """Return each row's environment, unless those come in runs, which may be whole episodes."""
    _, ids = _column(named, aliases.ENV_IDS)
    if ids is None:
        return None
    distinct, envs = np.unique(ids, return_inverse=True)
    changes = np.flatnonzero(np.diff(envs))
    unflagged = changes[~among(changes, named.flagged_rows(*END_FLAGS))]
    alternate = 3 * len(unflagged) >= len(envs) and len(changes) >= 2 * len(distinct)
    return envs if alternate else None


def _envs_by_successors(named: NamedArrays) -> IndexArray | None:
    """(steps, envs, ...) that was flattened has each next observation `envs` rows further on."""
    fields, half = named.fields, named.steps // 2
    sizes = {len(values) for values in named.under("next_observations").values()}
    if sizes != {named.steps} or half < _PROVING_ROWS:
        return None
    rows = np.arange(min(half, 4 * _PROVING_ROWS))
    if leads_to(fields, rows, rows + 1).mean() > 0.5:
        return None
    most = min(half, _MOST_ENVS, max(named.observations.block_rows, 64))
    counts = np.arange(2, most + 1)
    follows_first_row = leads_to(fields, np.zeros_like(counts), counts)
    for count in counts[follows_first_row][:_PROVING_ROWS].tolist():
        # The rows that do not lead there are the ends of episodes.
        if leads_to(fields, rows, rows + count).mean() > 0.75:
            envs: IndexArray = np.arange(named.steps) % count
            return envs
    return None


def marks_several(named: NamedArrays) -> bool:
    """Whether the marks or the timeouts of what should be one episode say that it is more."""
    steps = named.steps
    for name in ("timeouts", "episode_terminals"):
        if name in named.fields:
            flags = named.flags(name)[:]
            if (flags[:-1] & ~flags[1:]).any():
                return True
    for name in (*marks_among(named.fields, {}), *named.under("episodes/length")):
        values = named.fields[name]
        if spelling(name) in aliases.EPISODE_STARTS:
            is_several = values[1:steps].any()
        elif spelling(name) == "step_type":
            is_several = (values[1:] == _FIRST).any()
        else:
            is_several = len(values) not in (1, steps, steps + 1)
        if is_several:
            return True
    return False
