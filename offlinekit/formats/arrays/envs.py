"""Reads what vector environments give: arrays of shape (steps, envs, ...), and automatic resets.

A vector environment resets each of its environments by itself, in one of two ways. Say that an
episode ends at row 9, in the final state F, and that the next one starts in S:

    mode        row 9             row 10            row 11
    next-step   ... -> F, flag    F -> S, no step   S -> ...
    same-step   ... -> S, flag    S -> ...

In the second, F is only in the infos, if anywhere.
"""

from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting, counted, log
from offlinekit.base.types import TEXT, Array, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import BLOCK_BYTES, ArrayField, Field
from offlinekit.fields.meaning import UNSTATED
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.evidence import Move, move_after
from offlinekit.formats.arrays.final_infos import FINAL_NAMES
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.order import Recordings
from offlinekit.formats.arrays.rows import is_zero
from offlinekit.formats.assemble.breaks import NO_ROWS, among, leads_to, union
from offlinekit.storage import cache
from offlinekit.storage.inputs import StoredRows, raw_bytes
from offlinekit.storage.scratch import ScratchFile


def split_final_row(named: NamedArrays) -> None:
    """Make next observations of observations that have one row more than there are steps."""
    steps = named.steps
    for path, field in named.under("observations").items():
        if len(field) == steps + 1:
            named.fields[path] = views.first_rows(field, steps)
            after = views.take(field, views.Runs(np.array([1]), np.array([steps])))
            named.fields.setdefault(f"next_{path}", after)


def drop_env_axis(named: NamedArrays) -> None:
    """Make (steps, 1, ...) into (steps, ...)."""
    for name, field in named.fields.items():
        if field.row_shape[:1] == (1,) and paths.root_of(name) != "metadata":
            named.fields[name] = views.reshape_rows(field, field.row_shape[1:])


def count_envs(named: NamedArrays) -> int:
    """Return the size of the second axis, which the observations and actions must share."""
    fields = named.under("observations", "next_observations", "actions")
    counts = {field.row_shape[:1] for field in fields.values()}
    if len(counts) > 1 or () in counts:
        raise DataError(
            "{where}: {axes} needs a second axis of one size in each array, but {shapes}. Leave "
            "it out if the steps are those of one environment.",
            where=named.where,
            axes=Setting("axes", "steps,envs"),
            shapes=", ".join(f"{path} has shape {field.shape}" for path, field in fields.items()),
        )
    return named.observations.shape[1]


def refuse_env_axis(named: NamedArrays) -> None:
    """Refuse flags with a value for each of several observations in a row, naming the option."""
    observed = named.observations.row_shape[:1]
    if observed in ((), (1,)):
        return
    for name, field in named.under(*paths.FLAGS).items():
        if field.row_shape[:1] == observed:
            raise DoubtError(
                named.where,
                f"{named.their_name(name)} has shape {field.shape}, but a step has one flag",
                Reading("the second axis is environments", axes="steps,envs"),
            )


def point_out_axis_of_one(named: NamedArrays) -> None:
    """A vector environment of one, or a batch of one for a network, leaves such an axis."""
    observed = named.observations.shape
    fields = [named.observations, *named.under("actions", "rewards").values()]
    if len(observed) == 3 and all(field.row_shape[:1] == (1,) for field in fields):
        log.info(
            f"{named.where}: its observations have shape {observed}. Drop the axis of 1 with "
            + Setting("axes", "steps,envs")
            + "."
        )


def separate_envs(named: NamedArrays, recordings: Recordings) -> Recordings:
    """Lay the steps of each environment end to end, and return where each one's stop."""
    envs = count_envs(named)
    if envs == 1:
        drop_env_axis(named)
        return recordings
    split_final_row(named)
    steps = named.steps
    for name, field in named.fields.items():
        if len(field) != steps or paths.root_of(name) == "metadata":
            continue
        if field.row_shape[:1] == (envs,):
            named.fields[name] = EnvByEnv(field)
        else:  # What all the environments share, such as the time, is repeated for each.
            again = views.Runs(np.zeros(envs, np.int64), np.full(envs, steps))
            named.fields[name] = views.take(field, again)
    log.info(f"{named.where}: read {counted(steps, 'step')} of each of {envs:,} environments.")

    firsts = np.arange(envs) * steps
    ends = np.add.outer(firsts, recordings.last_rows(steps)).ravel()
    mid_episode = np.add.outer(firsts, recordings.mid_episode).ravel()
    for mark in aliases.EPISODE_STARTS:
        if mark in named.fields:
            mid_episode = union(mid_episode, firsts[~named.flags(mark).take(firsts)])
    return Recordings(ends[:-1], mid_episode, is_vector_env=True)


class EnvByEnv(Field):
    """An array of shape (steps, envs, ...) as (envs * steps, ...), one environment after another.

    On disk, one environment's rows are scattered over the whole array. So the first read copies
    them into order, to a temporary file if they are many.
    """

    def __init__(self, base: Field) -> None:
        self.base, self.steps, self.envs = base, len(base), base.shape[1]
        self.shape, self.dtype = (self.steps * self.envs, *base.shape[2:]), base.dtype
        # A meaning describes the last axis, which in a field of numbers was the environments.
        self.description = base.description if self.row_shape else UNSTATED
        self._ordered: Field | None = None
        self._lock = cache.Lock()

    def read(self, start: int, stop: int) -> Array:
        return self._in_order().read(start, stop)

    def take(self, rows: IndexArray) -> Array:
        return self._in_order().take(rows)

    def _in_order(self) -> Field:
        with self._lock:
            if self._ordered is None:
                is_small = len(self) * self.row_bytes <= BLOCK_BYTES or self.dtype == TEXT
                self._ordered = self._loaded() if is_small else self._spooled()
            return self._ordered

    def _loaded(self) -> Field:
        return ArrayField(self.base.read(0, self.steps).swapaxes(0, 1).reshape(self.shape))

    def _spooled(self) -> Field:
        scratch = ScratchFile()
        for start, stop in self.base.spans():
            by_env = np.ascontiguousarray(self.base.read(start, stop).swapaxes(0, 1))
            for env, rows in enumerate(by_env):
                scratch.write(raw_bytes(rows), (env * self.steps + start) * self.row_bytes)
        return StoredRows(scratch, 0, self.shape, self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        # A worker may be on another machine, so it makes a copy of its own.
        return {**vars(self), "_ordered": None}


def _episode_ends(named: NamedArrays) -> IndexArray:
    if named.under(*paths.FLAGS):
        return named.flagged_rows(*paths.FLAGS)
    return named.flagged_rows("episode_terminals")


def undo_next_step(named: NamedArrays, recordings: Recordings) -> Recordings:
    """Leave out the row after each flag. Its observation is the episode's final one."""
    split_final_row(named)
    fields, steps = named.fields, named.steps
    ends, stops = _episode_ends(named), recordings.last_rows(steps)
    is_reset = np.isin(ends - 1, ends) & ~np.isin(ends - 1, stops)
    ends = ends[~is_reset]  # A row that only resets ends nothing.
    resets = ends[~among(ends, stops)] + 1
    if named.has_successors:
        resets = _confirmed_resets(named, resets)
    else:
        _add_next_observations(named)
        fields["has_next"] = views.Mapped(np.logical_not, views.flags_at(stops, steps))
    _check_no_reward(named, resets)

    if "episode_terminals" in fields:
        fields["episode_terminals"] = views.flags_at(ends, steps)
    starts = np.append(0, resets + 1)
    named.take(views.Runs(starts, np.append(resets, steps) - starts), steps)
    log.info(f"{named.where}: left out {counted(len(resets), 'row')} that only reset.")
    return recordings.without(resets)


def _confirmed_resets(named: NamedArrays, resets: IndexArray) -> IndexArray:
    """Return those that begin in the final state. Elsewhere the user reset the environment."""
    is_reset = leads_to(named.fields, resets - 1, resets)
    if 2 * is_reset.sum() < len(is_reset):
        raise DataError(
            "{where}: row {row:,} follows a flag, but its observation is not the final one, so it "
            "is a real step. Leave out {mode}.",
            where=named.where,
            row=resets[~is_reset][0],
            mode=Setting("autoreset", "next-step"),
        )
    return resets[is_reset]


def _check_no_reward(named: NamedArrays, resets: IndexArray) -> None:
    if "rewards" not in named.fields:
        return
    earning = resets[~is_zero(named.fields["rewards"], resets)]
    # A wrapper may have added to every reward.
    if len(earning) and move_after(named.fields, earning, resets) is not Move.JUMPS:
        raise DoubtError(
            named.where,
            f"row {earning[0]:,} follows a flag, but it has a reward, which a reset does not",
            Reading("it is a step", autoreset="same-step"),
        )


def _add_next_observations(named: NamedArrays) -> None:
    """Let each row's successor be the row after it, and the last row's be itself."""
    steps = named.steps
    after = views.Runs(np.array([1, steps - 1]), np.array([steps - 1, 1]))
    for path, field in named.under("observations").items():
        named.fields[f"next_{path}"] = views.take(field, after)


def undo_same_step(named: NamedArrays, recordings: Recordings) -> None:
    """At each flag, replace the next episode's start by the final observation, or by "unknown"."""
    split_final_row(named)
    fields, steps = named.fields, named.steps
    ends, stops = _episode_ends(named), recordings.last_rows(steps)
    finals = _take_final_observations(named)
    if not (finals or named.has_successors):
        return
    unknown = NO_ROWS
    if not finals:
        unknown = _ends_that_lead_to_a_start(named, ends, stops)
    elif not named.has_successors:
        _add_next_observations(named)
        unknown = stops[~among(stops, ends)]
    for path, final in finals.items():
        values = promoted(views.take(final, ends), fields[path].dtype, f"{named.where}: {path}")
        fields[path] = views.Patched(fields[path], ends, values)
    fields["has_next"] = views.Mapped(np.logical_not, views.flags_at(unknown, steps))


def _ends_that_lead_to_a_start(
    named: NamedArrays, ends: IndexArray, stops: IndexArray
) -> IndexArray:
    """Some loggers put the final observation in by themselves, at all flags or only at timeouts."""
    is_stop = among(ends, stops)
    followed = ends[~is_stop]
    unknown = followed[leads_to(named.fields, followed, followed + 1)]
    if len(followed) and not len(unknown):
        return NO_ROWS
    # No row follows the end of a recording, so nothing can show that it has a final observation.
    return union(unknown, ends[is_stop])


def _take_final_observations(named: NamedArrays) -> dict[str, Field]:
    """Remove the final observations from the infos. Return them by the path that they patch."""
    fields = named.fields
    groups = [f"infos/{name}" for name in FINAL_NAMES] + list(FINAL_NAMES)
    for group in groups:
        names = {}
        for path in named.under("observations"):
            names[path] = group + path.removeprefix("observations")
        if not all(name in fields for name in names.values()):
            continue
        if all(fields[name].shape == fields[path].shape for path, name in names.items()):
            return {f"next_{path}": fields.pop(name) for path, name in names.items()}
    return {}
