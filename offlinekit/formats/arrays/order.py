"""Reads episode marks: arrays other than flags that give the episodes, or the rows' order."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from offlinekit.base.messages import DataError, log
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS, spelling
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.evidence import Move, move_after
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble.breaks import NO_ROWS, among, leads_to, union

# Next observations show that environments alternate only if there are at least this many.
_PROVING_ROWS = 16
_MOST_ENVS = 16384
# dm_env's codes in `step_type`. Every other row has a 1.
_FIRST, _LAST = 0, 2
# These marks say something of each row, so they stay, as infos.
_KEPT = (*aliases.EPISODE_IDS, "is_first", "step_type", "step_numbers")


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
    named: NamedArrays, options: FlatOptions, recordings: Recordings
) -> IndexArray | None:
    """Return the lengths of the episodes, if a mark gives them."""
    steps, fields = named.steps, named.fields
    misfits = []
    for name in ("indices", *marks_among(fields, options.map)):
        if name not in fields or fields[name].row_shape not in ((), (1,)):
            continue
        stops = _stops(name, np.asarray(fields[name]).ravel(), named)
        if stops is not None and stops[-1] == steps and (np.diff(stops, prepend=0) > 0).all():
            log.info(f"{named.where}: {named.their_name(name)} says where the episodes end.")
            if spelling(name) not in _KEPT:
                del fields[name]
            return np.diff(union(stops.astype(np.int64), recordings.ends + 1), prepend=0)
        if name != "indices":
            misfits.append(name)
    lengths = _lengths_by_step_numbers(named, recordings)
    if misfits and lengths is None:
        _refuse_misfit(misfits[0], named, options)
    return lengths


def _refuse_misfit(name: str, named: NamedArrays, options: FlatOptions) -> None:
    """A mark that does not fit may be a statistic, if something else shows the ends."""
    fact = f"{named.their_name(name)} does not fit its {named.steps:,} steps"
    if name in options.map:
        raise DataError(f"{named.where}: {fact}. Check that it marks these episodes.")
    shows_ends = named.has_successors or len(named.flagged_rows(*END_FLAGS)) > 0
    if not shows_ends and options.boundaries == "auto" and not options.max_episode_steps:
        raise DoubtError(
            named.where,
            f"{fact}, and nothing else shows where episodes end",
            Reading("the state jumps at each reset", boundaries="jumps"),
            Reading("it is all one episode", boundaries="flags"),
        )


def _stops(name: str, values: Array, named: NamedArrays) -> Array | None:
    """Return the row after each episode's last, by what an array of this name holds."""
    steps, mark = named.steps, spelling(name)
    if mark in aliases.EPISODE_IDS:
        changes = _changes(values)
        # The ids of shuffled rows say where each came from, and nothing of these episodes.
        are_shuffled = 2 * len(changes) > steps and len(changes) >= 2 * len(np.unique(values))
        if len(values) != steps or (are_shuffled and named.has_successors):
            return None
        return np.append(changes + 1, steps)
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

    if mark == "step_numbers" and len(values) == steps:
        ends = union(np.flatnonzero(np.diff(values) != 1), named.flagged_rows(*END_FLAGS))
        rows = ends + 1
    elif mark == "step_type":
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


def _changes(ids: Array) -> IndexArray:
    """Return the rows after which another id comes."""
    return np.flatnonzero(ids[1:] != ids[:-1])


def check_step_numbers(named: NamedArrays, lengths: IndexArray) -> None:
    """Refuse episodes whose steps count by one, but skip some numbers or go back."""
    if named.has_successors:
        return  # They show which rows follow one another.
    name, numbers = _column(named, aliases.STEP_NUMBERS)
    if numbers is None or numbers.dtype.kind not in "iuf" or (numbers % 1).any():
        return
    rows = np.arange(len(numbers) - 1)
    rows = rows[~among(rows, lengths.cumsum() - 1)]
    strides = np.diff(numbers.astype(np.int64))[rows]
    gaps = rows[strides > 1]
    if len(gaps) and (strides == 1).any():
        row = gaps[0]
        raise DoubtError(
            named.where,
            f"{name} goes from {numbers[row]:,} to {numbers[row + 1]:,} after row {row:,}",
            Reading("steps are missing, so that episodes end there", map={"step_numbers": name}),
            Reading("each row does follow the one before", map={f"infos/{name}": name}),
        )


def after_gaps(named: NamedArrays) -> IndexArray:
    """Return the rows before which `step_numbers` shows that some steps are missing."""
    _, numbers = _column(named, ["step_numbers"])
    return NO_ROWS if numbers is None else np.flatnonzero(np.diff(numbers) > 1) + 1


def reverse_if_newest_first(named: NamedArrays) -> bool:
    """Turn the rows round if their step numbers count down, and say whether they did."""
    _, numbers = _column(named, aliases.STEP_NUMBERS)
    if numbers is None or numbers.dtype.kind not in "iuf" or len(named.observations) != named.steps:
        return False
    if (numbers[1:] < numbers[:-1]).mean() <= 0.5 or numbers[-1] != numbers.min():
        return False
    rows = np.arange(min(named.steps - 1, _PROVING_ROWS))
    ends_in_flag = np.array_equal(named.flagged_rows(*END_FLAGS)[-1:], [named.steps - 1])
    if ends_in_flag or leads_to(named.fields, rows, rows + 1).mean() > 0.5:
        return False  # The rows are in order, and the numbers are of the steps that are left.
    named.take(views.Runs.of_rows(np.arange(named.steps)[::-1]), named.steps)
    return True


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
    if order is None and not len(recordings.ends):
        order = _order_by_ids(named)
    if order is not None:
        named.take(views.Runs.of_rows(order), named.steps)
        return Recordings()
    if reverse_if_newest_first(named):
        log.info(f"{named.where}: its steps count down, so the rows are read from the last.")
        return Recordings(named.steps - 2 - recordings.ends[::-1])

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
    """Return the rows by episode and step, unless they are in order or some have the same place."""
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
    counts_on = (numbers[order][1:] > numbers[order][:-1]) | (np.diff(ranks[order]) > 0)
    if not counts_on.all():
        return None
    log.info(f"{named.where}: its rows were out of order, so {name} and {counter} give it.")
    return order


def _order_by_ids(named: NamedArrays) -> IndexArray | None:
    """Return the rows by episode, if the rows of several alternate.

    Runs that were recorded one after another may also use an id again. Those stay as they are.
    """
    name, ids = _column(named, aliases.EPISODE_IDS)
    if ids is None:
        return None
    changes = _changes(ids)
    _, first_rows, ranks = np.unique(ids, return_index=True, return_inverse=True)
    if len(changes) < len(first_rows):
        return None
    order: IndexArray = np.argsort(first_rows[ranks], kind="stable")
    # A seam is where sorting would join two runs of rows that have the same id.
    is_seam = (np.diff(order) != 1) & (np.diff(ranks[order]) == 0)
    seams = np.flatnonzero(is_seam)
    before, after = order[seams], order[seams + 1]
    if np.isin(before, named.flagged_rows(*END_FLAGS)).mean() > 0.5:
        return None
    if named.has_successors:
        sample = slice(4 * _PROVING_ROWS)
        are_joined = leads_to(named.fields, before[sample], after[sample]).mean() > 0.5
    elif 2 * len(changes) > len(ids):
        are_joined = True  # Otherwise most episodes would have one step.
    else:
        ordered = {
            path: views.take(each, order) for path, each in named.under("observations").items()
        }
        are_joined = move_after(ordered, seams, _changes(ranks[order])) is Move.CONTINUES
    if not are_joined:
        return None
    log.info(f"{named.where}: the rows of several episodes alternate, so {name} sorts them.")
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
    for name in (*marks_among(named.fields, {}), *named.under("episodes/length")):
        values = named.fields[name]
        if spelling(name) in aliases.EPISODE_IDS and values.shape == (steps,):
            is_several = len(_changes(values[:])) > 0
        elif name == "step_numbers":
            is_several = (np.diff(values[:]) != 1).any()
        elif spelling(name) in aliases.EPISODE_LENGTHS and values.row_shape:
            is_several = True
        elif spelling(name) in aliases.EPISODE_LENGTHS and len(values) == steps:
            is_several = len(named.observations.shape) > 2 and values[:].sum() > steps
        elif spelling(name) in aliases.EPISODE_STARTS:
            is_several = values[1:steps].any()
        elif spelling(name) == "step_type":
            is_several = (values[1:] == _FIRST).any()
        else:
            is_several = len(values) not in (1, steps, steps + 1)
        if is_several:
            return True
    for name in ("timeouts", "episode_terminals"):
        if name in named.fields and named.fields[name].row_shape in ((), (1,)):
            flags = named.flags(name)[:]
            if (flags[:-1] & ~flags[1:]).any():
                return True
    return False
