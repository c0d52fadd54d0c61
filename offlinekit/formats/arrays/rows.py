"""Reads what vector environments give: arrays of shape (steps, envs, ...), and automatic resets.

A vector environment resets each of its environments by itself, in one of two ways. Say that an
episode ends at row 9, in the final state F, and that the next one starts in S:

    mode        row 9             row 10            row 11
    next-step   ... -> F, flag    F -> S, no step   S -> ...
    same-step   ... -> S, flag    S -> ...

In the second, F is only in the infos, if anywhere.

Aligns episodes whose first or last row is no step.

An episode of T steps has T+1 observations. Tools that keep all arrays equally long give the
actions and rewards a dummy row (-), at one end or the other:

                              observation   action       reward
    --first-row placeholder   s0 s1 s2      -  a0 a1     -  r0 r1     Dreamer, ExORL, V-D4RL
    --last-row final          s0 s1 s2      a0 a1 -      r0 r1 -      RLDS, OGBench
    both                      s0 s1 s2      a0 a1 -      -  r0 r1

Here the dummies are taken out, which leaves T actions and rewards for the T+1 observations.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base.messages import DataError, counted, log
from offlinekit.base.types import TEXT, Array, BoolArray, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import promoted
from offlinekit.fields.field import BLOCK_BYTES, ArrayField, Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS
from offlinekit.formats.arrays.final_infos import FINAL_NAMES
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.assemble import breaks
from offlinekit.formats.assemble.boundaries import Recordings
from offlinekit.formats.assemble.breaks import among, union
from offlinekit.storage import cache
from offlinekit.storage.inputs import raw_bytes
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


_BOTH_READINGS = (
    "If a row holds the action that led to its observation, as Dreamer's do, use --first-row "
    "placeholder; if each last row holds only the final observation, as in RLDS, --last-row final; "
    "if every row is a step, --first-row step."
)


class Zeros(NamedTuple):
    """For each episode, which of its rows are all zeros."""

    # The action and the reward of the first row.
    first: BoolArray
    # The action of the second row, and that of the last.
    second: BoolArray
    last: BoolArray


def is_zero(field: Field, rows: IndexArray) -> BoolArray:
    """Whether each of these rows is all zeros or NaN, which is what None is often saved as."""
    values = np.nan_to_num(field.take(rows))
    return np.asarray(~values.any(axis=tuple(range(1, values.ndim))))


def settle_options(
    parts: Sequence[tuple[NamedArrays, IndexArray]], options: FlatOptions, where: str
) -> FlatOptions:
    """Return the options, with the dummy rows that the source shows if they state none.

    RLDS and Dreamer use the same names, so only the values tell them apart, and they tell for a
    whole source. `parts` are its arrays, or those of some episodes, each with the episodes' rows.
    """
    if options.first_row or options.last_row or options.autoreset:
        return options
    if len(parts) == 1 and not options.map:
        _warn_if_like_ogbench(*parts[0], where)
    if not (parts := [(named, lengths) for named, lengths in parts if _may_have_dummies(named)]):
        return options
    named = parts[0][0]
    if {"step_type", "next_step_type"} <= named.fields.keys():
        log.info(f"{where}: as in TF-Agents, each last row holds only the final observation.")
        return replace(options, last_row="final")
    zeros = Zeros(*map(np.concatenate, zip(*(_zeros(*part) for part in parts), strict=True)))
    if "step_type" in named.fields:
        if not zeros.first.all():
            raise DataError(
                f"{where}: step_type shows that each episode has one row more than it has steps, "
                f"but not at which end. {_BOTH_READINGS}"
            )
        log.info(f"{where}: as in dm_env, each first row has no action and no reward.")
        return replace(options, first_row="placeholder")
    if "actions" in options.map or "actions" not in named.fields:
        return options

    if "rewards" in named.fields and {"discount", "is_first"} & named.fields.keys():
        # A zero is no sign if it is a discrete action, or if the agent is often idle.
        actions = named.fields["actions"]
        is_vector = actions.kind == "float" and len(actions.row_shape) == 1
        is_single = np.concatenate([lengths == 1 for _, lengths in parts])
        stands_out = is_vector & (is_single | ~(zeros.second | zeros.last))
        if zeros.first.all() and stands_out.mean() > 0.5:
            log.warning(
                f"{where}: each episode starts with a zero action and reward, as Dreamer's and "
                "ExORL's do, so those are left out and the rest move up a row. Confirm that with "
                "--first-row placeholder, or read the rows as they are with --first-row step."
            )
            return replace(options, first_row="placeholder")
        if zeros.first.all() or (zeros.first & stands_out).any():
            log.warning(
                f"{where}: {'its' if zeros.first.all() else 'only some'} episodes start with a "
                "zero action and reward, which may be chance, so no row was moved. The actions may "
                f"be one row late. {_BOTH_READINGS}"
            )
            return options
    has_is_last = "is_last" in named.fields or named.mapping.get("episode_terminals") == "is_last"
    if has_is_last and zeros.last.all():
        log.warning(
            f"{where}: each episode ends with a zero action, which is read as a step. If those "
            "rows hold only the final observation, as in RLDS, use --last-row final; if not, "
            "--last-row step."
        )
    return options


def _warn_if_like_ogbench(named: NamedArrays, lengths: IndexArray, where: str) -> None:
    """OGBench's files have no rewards, and `terminals` on the last of each 501 rows or so."""
    if named.mapping != {name: name for name in ("observations", "actions", "terminals")}:
        return
    is_even = len(lengths) > 1 and np.ptp(lengths) == 0 and lengths[0] > 1
    is_level = len(named.observations) == named.steps
    if is_even and is_level and len(named.flagged_rows("terminals")) == len(lengths):
        log.warning(
            f"{where}: it has no rewards, and a terminal every {lengths[0]:,} rows. If it is "
            "OGBench's, those rows are neither steps nor terminal states: use --last-row final "
            "--map timeouts=terminals. If it is read rightly, --last-row step."
        )


def _may_have_dummies(named: NamedArrays) -> bool:
    names = {*named.fields, named.mapping.get("episode_terminals")}
    fields = named.under("observations", "actions", "rewards")
    return (
        not names.isdisjoint(("step_type", "discount", "is_first", "is_last"))
        and not named.under("next_observations")
        and {len(field) for field in fields.values()} == {named.steps} != {0}
        and all(field.dtype != TEXT for field in named.under("actions", "rewards").values())
    )


def _zeros(named: NamedArrays, lengths: IndexArray) -> Zeros:
    def are_zero(rows: IndexArray, *groups: str) -> BoolArray:
        found = [is_zero(field, rows) for field in named.under(*groups).values()]
        return np.asarray(np.all([np.ones(len(rows), bool), *found], axis=0))

    lasts = lengths.cumsum() - 1
    firsts = lasts - lengths + 1
    return Zeros(
        are_zero(firsts, "actions", "rewards"),
        are_zero(np.minimum(firsts + 1, lasts), "actions"),
        are_zero(lasts, "actions"),
    )


def starts_with_zeros(named: NamedArrays) -> bool:
    """Whether one episode's first action and reward are zero, beside as many observations."""
    is_level = len(named.observations) == named.steps > 0
    return is_level and bool(_zeros(named, np.array([named.steps])).first.all())


def drop_dummy_rows(named: NamedArrays, lengths: IndexArray, options: FlatOptions) -> None:
    """Take a row of each episode out of the actions, rewards and flags.

    `lengths` counts the rows of each episode's observations. An array that is shorter already
    stays as it is.
    """
    fields, rows = named.fields, int(lengths.sum())
    stops = lengths.cumsum()
    without_first = views.Runs(stops - lengths + 1, lengths - 1)
    without_last = views.Runs(stops - lengths, lengths - 1)
    is_late = options.first_row == "placeholder"
    if "terminals" not in fields and "discount" in fields and (is_late or "step_type" in fields):
        fields["terminals"] = views.Mapped(np.logical_not, fields["discount"])
        if not is_late:  # The final row's discount belongs to no step.
            fields["terminals"] = views.filled(named.flags("terminals"), stops - 1, False)

    late = {"rewards", "discount"} if is_late else set()
    if is_late and options.last_row != "final":
        late.add("actions")
    for name, field in named.under("actions", "rewards", "discount", "next_observations").items():
        moves_up = paths.root_of(name) in late
        if len(field) == rows:
            fields[name] = views.take(field, without_first if moves_up else without_last)
    for name in END_FLAGS:
        if name in fields and len(fields[name]) == rows:
            flags = named.flags(name)
            if not is_late:  # A flag on the final row tells how the step before it ended.
                ended = stops[flags.take(stops - 1) & (lengths > 1)]
                flags = views.filled(flags, ended - 2, True)
            fields[name] = views.take(flags, without_first if is_late else without_last)
