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

from offlinekit.core import paths, views
from offlinekit.core.dtypes import promoted
from offlinekit.core.errors import DataError, counted
from offlinekit.core.feedback import log
from offlinekit.core.fields import BLOCK_BYTES, ArrayField, Field
from offlinekit.core.types import TEXT, Array, IndexArray
from offlinekit.formats.flat import aliases, breaks
from offlinekit.formats.flat.boundaries import Recordings
from offlinekit.formats.flat.breaks import among, union
from offlinekit.formats.flat.end_rows import is_zero
from offlinekit.formats.flat.final_infos import FINAL_NAMES
from offlinekit.formats.flat.naming import NamedArrays
from offlinekit.storage import cache
from offlinekit.storage.digests import raw_bytes
from offlinekit.storage.scratch import ScratchField, ScratchFile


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
    if len(counts := {field.row_shape[:1] for field in fields.values()}) > 1 or () in counts:
        shapes = ", ".join(f"{path} has shape {field.shape}" for path, field in fields.items())
        raise DataError(
            f"{named.where}: --axes steps,envs needs a second axis of one size in each array, but "
            f"{shapes}. Leave it out if the steps are those of one environment."
        )
    return named.observations.shape[1]


def refuse_env_axis(named: NamedArrays) -> None:
    """Refuse flags with a value for each of several observations in a row, naming the option."""
    observed = named.observations.row_shape[:1]
    for name, field in named.under(*paths.FLAGS).items():
        if field.row_shape[:1] == observed and observed not in ((), (1,)):
            raise DataError(
                f"{named.where}: {named.mapping.get(name, name)} has shape {field.shape}, where "
                "one flag per step belongs. If the second axis is environments, use "
                "--axes steps,envs."
            )


def point_out_axis_of_one(named: NamedArrays) -> None:
    """A vector environment of one, or a batch of one for a network, leaves such an axis."""
    observed = named.observations.shape
    others = named.under("actions", "rewards").values()
    if len(observed) == 3 and all(f.row_shape[:1] == (1,) for f in (named.observations, *others)):
        log.warning(
            f"{named.where}: its observations have shape {observed}. Drop the axis of 1 with "
            "--axes steps,envs, or keep it with --axes steps."
        )


def separate_envs(named: NamedArrays, recordings: Recordings) -> Recordings:
    """Lay the steps of each environment end to end, and return where each one's stop."""
    if (envs := count_envs(named)) == 1:
        drop_env_axis(named)
        return recordings
    split_final_row(named)
    steps = named.steps
    for name, field in named.fields.items():
        if len(field) != steps or paths.root_of(name) == "metadata":
            continue
        if field.row_shape[:1] == (envs,):
            named.fields[name] = _EnvByEnv(field)
        else:  # What all the environments share, such as the time, is repeated for each.
            again = views.Runs(np.zeros(envs, np.int64), np.full(envs, steps))
            named.fields[name] = views.take(field, again)
    log.info(f"{named.where}: read {counted(steps, 'step')} of each of {envs:,} environments.")

    starts = np.arange(envs)[:, None] * steps
    ends = (starts + np.append(recordings.ends, steps - 1)).ravel()
    mid_episode = (starts + recordings.mid_episode).ravel()
    for mark in named.fields.keys() & aliases.EPISODE_STARTS:
        firsts = starts.ravel()
        mid_episode = union(mid_episode, firsts[~named.flags(mark).take(firsts)])
    return Recordings(ends[:-1], mid_episode, is_vector_env=True)


class _EnvByEnv(Field):
    """An array of shape (steps, envs, ...) as (envs * steps, ...), one environment after another.

    On disk, one environment's rows are scattered over the whole array. So the first read copies
    them into order, to a temporary file if they are many.
    """

    def __init__(self, base: Field) -> None:
        self.base, self.steps, self.envs = base, len(base), base.shape[1]
        self.shape, self.dtype = (self.steps * self.envs, *base.shape[2:]), base.dtype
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
        return ScratchField(scratch, 0, self.shape, self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        # A worker may be on another machine, so it makes a copy of its own.
        return {**vars(self), "_ordered": None}


def _episode_ends(named: NamedArrays) -> IndexArray:
    has_flags = bool(named.under(*paths.FLAGS))
    return named.flagged_rows(*paths.FLAGS if has_flags else ["episode_terminals"])


def undo_next_step(named: NamedArrays, recordings: Recordings) -> Recordings:
    """Leave out the row after each flag. Its observation is the episode's final one."""
    split_final_row(named)
    fields, steps = named.fields, named.steps
    ends, stops = _episode_ends(named), recordings.last_rows(steps)
    ends = ends[~np.isin(ends - 1, ends) | np.isin(ends - 1, stops)]  # A reset row ends nothing.
    followed = ends[~among(ends, stops)]
    resets = followed + 1

    if not named.under("next_observations"):
        _add_next_observations(named)
        fields["has_next"] = views.Mapped(np.logical_not, views.flags_at(stops, steps))
    elif 2 * (leads := breaks.leads_to(fields, followed, resets)).sum() < len(leads):
        raise DataError(
            f"{named.where}: row {resets[~leads][0]:,} follows a flag, but its observation is not "
            "the final one, so it is a real step. Leave out --autoreset next-step."
        )
    else:
        resets = resets[leads]  # Elsewhere the user reset it, or another recording begins.
    if "rewards" in fields and len(earning := resets[~is_zero(fields["rewards"], resets)]):
        log.warning(
            f"{named.where}: row {earning[0]:,} is left out as a reset, but it has a reward, which "
            "a vector environment's resets do not. If it is a step, use --autoreset same-step."
        )

    if "episode_terminals" in fields:
        fields["episode_terminals"] = views.flags_at(ends, steps)
    starts = np.append(0, resets + 1)
    named.take(views.Runs(starts, np.append(resets, steps) - starts), steps)
    log.info(f"{named.where}: left out {counted(len(resets), 'row')} that only reset.")
    return recordings.without(resets)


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
    unknown = np.empty(0, np.int64)
    if not named.under("next_observations"):
        if not finals:
            return
        _add_next_observations(named)
        unknown = stops[~among(stops, ends)]
    elif not finals:
        # Some loggers put the final observation in by themselves, at all flags or only at timeouts.
        followed = ends[~among(ends, stops)]
        unknown = followed[breaks.leads_to(fields, followed, followed + 1)]
        if len(unknown) or not len(followed):
            unknown = union(unknown, ends[among(ends, stops)])
    for path, final in finals.items():
        values = promoted(views.take(final, ends), fields[path].dtype, f"{named.where}: {path}")
        fields[path] = views.Patched(fields[path], ends, values)
    fields["has_next"] = views.Mapped(np.logical_not, views.flags_at(unknown, steps))


def _take_final_observations(named: NamedArrays) -> dict[str, Field]:
    """Remove the final observations from the infos. Return them by the path that they patch."""
    observations = named.under("observations")
    for group in (prefix + name for prefix in ("infos/", "") for name in FINAL_NAMES):
        names = {path: group + path.removeprefix("observations") for path in observations}
        shapes = (getattr(named.fields.get(name), "shape", None) for name in names.values())
        if [*shapes] == [field.shape for field in observations.values()]:
            return {f"next_{path}": named.fields.pop(name) for path, name in names.items()}
    return {}
