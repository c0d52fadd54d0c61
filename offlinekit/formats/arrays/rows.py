"""Aligns episodes whose first or last row is no step.

An episode of T steps has T+1 observations. Tools that keep all arrays equally long give the
actions and rewards a dummy row (-), at one end or the other:

                               observation   action       reward
    first_row="placeholder"    s0 s1 s2      -  a0 a1     -  r0 r1     Dreamer, ExORL, V-D4RL
    last_row="final"           s0 s1 s2      a0 a1 -      r0 r1 -      RLDS, OGBench
    both                       s0 s1 s2      a0 a1 -      -  r0 r1

Here the dummies are taken out, which leaves T actions and rewards for the T+1 observations.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from offlinekit.base.messages import log
from offlinekit.base.types import TEXT, BoolArray, IndexArray
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.formats.arrays.aliases import END_FLAGS
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.names import NamedArrays
from offlinekit.formats.arrays.options import FlatOptions

# Some arrays, and the rows of each episode in them.
Part: TypeAlias = tuple[NamedArrays, IndexArray]

PLACEHOLDERS = Reading(
    "a row holds the action that led to its observation, as Dreamer's do", first_row="placeholder"
)
FINAL_ROWS = Reading("each last row holds only the final observation, as in RLDS", last_row="final")
ALL_STEPS = Reading("every row is a step", first_row="step")

# Only the tools that add dummy rows use these names.
_TELLING_NAMES = ("step_type", "discount", "is_first", "is_last")


class _Zeros(NamedTuple):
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


def infer_dummy_rows(parts: Sequence[Part], options: FlatOptions, where: str) -> FlatOptions:
    """Return the options, with the dummy rows that the source shows if they state none.

    RLDS and Dreamer use the same names, so only the values tell them apart, and they tell for a
    whole source. `parts` are its arrays, or those of some of its episodes.
    """
    if options.first_row or options.last_row or options.resets_itself:
        return options
    if len(parts) == 1 and len(parts[0][1]) > 1 and not options.map:
        _check_not_ogbench(*parts[0], where)
    parts = [part for part in parts if _may_have_dummies(part[0])]
    if not parts:
        return options
    named = parts[0][0]
    if "step_type" in named.fields and "next_step_type" in named.fields:
        log.info(f"{where}: as in TF-Agents, each last row holds only the final observation.")
        return replace(options, last_row="final")

    zeros = _zeros(parts)
    if "step_type" in named.fields:
        if not zeros.first.all():
            fact = "step_type shows that each episode has a row too many, but not at which end"
            raise DoubtError(where, fact, PLACEHOLDERS, FINAL_ROWS, ALL_STEPS)
        log.info(f"{where}: as in dm_env, each first row has no action and no reward.")
        return replace(options, first_row="placeholder")
    if "actions" in options.map or "actions" not in named.fields:
        return options
    if _has_placeholders(parts, zeros, where):
        return replace(options, first_row="placeholder")
    if "is_last" in _names_in(named) and zeros.last.all():
        fact = "each episode ends with a zero action"
        raise DoubtError(where, fact, FINAL_ROWS, ALL_STEPS)
    return options


def _has_placeholders(parts: Sequence[Part], zeros: _Zeros, where: str) -> bool:
    """Whether the first action and reward of each episode stand out as zeros."""
    fields = parts[0][0].fields
    if "rewards" not in fields or not ("discount" in fields or "is_first" in fields):
        return False
    if not zeros.first.all():
        return False
    # A zero is no sign if it is a discrete action, or if the agent is often idle.
    is_vector = fields["actions"].kind == "float" and len(fields["actions"].row_shape) == 1
    is_single = np.concatenate([lengths == 1 for _, lengths in parts])
    stands_out = is_single | ~(zeros.second | zeros.last)
    if not is_vector or stands_out.mean() <= 0.5:
        fact = (
            "each episode starts with a zero action and reward, so the actions may be one row late"
        )
        raise DoubtError(where, fact, PLACEHOLDERS, FINAL_ROWS, ALL_STEPS)
    log.info(
        f"{where}: each episode starts with a zero action and reward, as Dreamer's and ExORL's do, "
        "so those are left out and the rest move up a row. " + ALL_STEPS.advice
    )
    return True


def _check_not_ogbench(named: NamedArrays, lengths: IndexArray, where: str) -> None:
    """OGBench's files have no rewards, and `terminals` on the last of each 501 or 1,001 rows."""
    if named.mapping != {name: name for name in ("observations", "actions", "terminals")}:
        return
    is_even = np.ptp(lengths) == 0 and lengths[0] > 1 and lengths[0] % 100 == 1
    is_level = len(named.observations) == named.steps
    if is_even and is_level and len(named.flagged_rows("terminals")) == len(lengths):
        raise DoubtError(
            where,
            f"it has no rewards, and a terminal every {lengths[0]:,} rows",
            Reading(
                "it is OGBench's, where those rows are neither steps nor terminal states",
                last_row="final",
                map={"timeouts": "terminals"},
            ),
            ALL_STEPS,
        )


def _names_in(named: NamedArrays) -> set[str]:
    """Return the names of the arrays, with the source's own for its end flags."""
    return {*named.fields, named.their_name("episode_terminals")}


def _may_have_dummies(named: NamedArrays) -> bool:
    if _names_in(named).isdisjoint(_TELLING_NAMES) or named.has_successors or not named.steps:
        return False
    if any(field.dtype == TEXT for field in named.under("actions", "rewards").values()):
        return False
    fields = named.under("observations", "actions", "rewards")
    return all(len(field) == named.steps for field in fields.values())


def _zeros(parts: Sequence[Part]) -> _Zeros:
    first, second, last = [], [], []
    for named, lengths in parts:
        last_rows = lengths.cumsum() - 1
        first_rows = last_rows - lengths + 1
        first.append(_are_zero(named, first_rows, "actions", "rewards"))
        second.append(_are_zero(named, np.minimum(first_rows + 1, last_rows), "actions"))
        last.append(_are_zero(named, last_rows, "actions"))
    return _Zeros(np.concatenate(first), np.concatenate(second), np.concatenate(last))


def _are_zero(named: NamedArrays, rows: IndexArray, *groups: str) -> BoolArray:
    are_zero = np.ones(len(rows), bool)
    for field in named.under(*groups).values():
        are_zero &= is_zero(field, rows)
    return are_zero


def starts_with_zeros(named: NamedArrays) -> bool:
    """Whether one episode's first action and reward are zero, beside as many observations."""
    is_level = len(named.observations) == named.steps > 0
    return is_level and bool(_are_zero(named, np.array([0]), "actions", "rewards").all())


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
        if name not in fields or len(fields[name]) != rows:
            continue
        flags = named.flags(name)
        if not is_late:  # A flag on the final row tells how the step before it ended.
            ended = stops[flags.take(stops - 1) & (lengths > 1)]
            flags = views.filled(flags, ended - 2, True)
        fields[name] = views.take(flags, without_first if is_late else without_last)
