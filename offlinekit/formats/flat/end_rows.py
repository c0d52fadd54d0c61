"""Aligns episodes whose first or last row is no step.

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
from typing import NamedTuple

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, BoolArray, IndexArray
from offlinekit.formats.flat.aliases import END_FLAGS
from offlinekit.formats.flat.naming import NamedArrays
from offlinekit.formats.flat.options import FlatOptions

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
