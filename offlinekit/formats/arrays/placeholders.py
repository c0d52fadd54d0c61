"""Aligns episodes as Dreamer, DrQ and ExORL save them.

There a row holds the action that led to its observation, so each episode starts with an action and
a reward of zero. Without those rows, it has T actions for T+1 observations. RLDS uses the same
names for rows that are already aligned, so only the values tell, and they tell for a whole source.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.feedback import log
from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, BoolArray, IndexArray
from offlinekit.formats.arrays.naming import Named

KEEP_ADVICE = "To read the rows as they are, name the actions: --map actions={}."


class Signs(NamedTuple):
    """What each episode shows."""

    starts_with_zeros: BoolArray
    # The zeros are no choice among whole numbers, no idle start, and no padding at both ends.
    stands_out: BoolArray


def signs_of(named: Named, lengths: IndexArray, given: Mapping[str, str]) -> Signs | None:
    """Return None if the names and shapes rule out placeholders."""
    fields, starts = named.fields, lengths.cumsum() - lengths
    actions, rewards = fields.get("actions"), fields.get("rewards")
    if (
        actions is None
        or rewards is None
        or "actions" in given
        or not {"discount", "is_first"} & fields.keys()
        or paths.under(fields, "next_observations")
        or TEXT in (actions.dtype, rewards.dtype)
        or {len(fields[p]) for p in (*paths.under(fields, "observations"), "actions", "rewards")}
        != {lengths.sum()}
        or not len(actions)
    ):
        return None
    lasts = starts + lengths - 1
    idles = _is_zero(actions, np.minimum(starts + 1, lasts)) | _is_zero(actions, lasts)
    is_vector = (actions.kind, len(actions.row_shape)) == ("float", 1)
    return Signs(
        _is_zero(actions, starts) & _is_zero(rewards, starts), is_vector & (~idles | (lengths == 1))
    )


def _is_zero(field: Field, rows: IndexArray) -> BoolArray:
    return np.asarray(~field.take(rows).reshape(len(rows), -1).any(axis=1))


def are_present(signs: Sequence[Signs | None], named: Named, where: str) -> bool:
    """Decide for the source, and say so unless nothing hints at placeholders."""
    if not (seen := [each for each in signs if each]):
        return False
    zeros, stands_out = (np.concatenate(parts) for parts in zip(*seen, strict=True))
    advice = KEEP_ADVICE.format(named.mapping.get("actions", "NAME"))
    if zeros.all() and 2 * stands_out.sum() > len(zeros):
        log.warning(
            f"{where}: each episode starts with a zero action and reward, as Dreamer's and "
            f"ExORL's do, so those are left out and the rest move up a row. {advice}"
        )
        return True
    if zeros.all() or (zeros & stands_out).any():
        log.warning(
            f"{where}: {'its' if zeros.all() else 'only some'} episodes start with a zero action "
            "and reward, which may be chance, so no row was moved. If a row holds the action that "
            "led to it, as Dreamer's do, the actions are one row late: save the actions, rewards "
            "and flags without each episode's first. If not, --map the actions to silence this."
        )
    return False


def drop(named: Named, lengths: IndexArray) -> None:
    fields = named.fields
    if "terminals" not in fields and "discount" in fields:
        fields["terminals"] = views.Mapped(np.logical_not, fields["discount"])
    later = views.Runs(lengths.cumsum() - lengths + 1, lengths - 1)
    for name in ("actions", "rewards", "discount", *paths.FLAGS, "episode_terminals"):
        if name in fields and len(fields[name]) == lengths.sum():
            fields[name] = views.take(fields[name], later)
