"""Guesses what arrays of unknown names hold, from those names, their shapes and a few values.

The guesses go into messages, as options to try. Nothing is ever read by one.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, listing
from offlinekit.base.types import TEXT, Array
from offlinekit.fields import paths
from offlinekit.fields.field import Field, dtype_name
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.storage.numpy.trees import Arrays

_MOST_LISTED = 30
_GLANCE_ROWS = 1 << 16
# A step's tuple has at most a state, an action, a reward, a next state, two flags and an info.
_LONGEST_TUPLE = 7
_NEXT = re.compile(r"(?i)^(next|new)[_. ]?|[_. ]?(next|prime|tp1)")
# Words that give an array away, in the order in which they are tried.
_HINTS = {
    "timeouts": r"trunc|time_?out|time_?limit",
    "dones": r"done|(^|_)masks?$",
    "terminals": r"termina|finish|stop|game_?over|^dw$|(^|_)end(ed)?$",
    "rewards": r"(^|_)rew|reward",
    "episode_ids": r"^(ep|episode|traj|trajectory|trial|run|rollout|game)(_?(id|idx|index|num))?$",
    "actions": r"(^|[_/])act|ctrl|control|cmd|command|torque|^u$",
    "observations": r"obs|state|^x$",
}
# A source has at most one of these.
_TERMINAL_ROLES = ("terminals", *aliases.DONE_ROLES)
# A command to try must repeat these, if the user gave them.
_LAYOUT_OPTIONS = ("axes", "autoreset", "first_row", "last_row", "filled_rows", "oldest_row")


class UnknownNamesError(DataError):
    """No array has a name that is known to mean observations."""

    @classmethod
    def among(
        cls,
        arrays: Arrays,
        mapping: Mapping[str, str],
        options: FlatOptions,
        where: str,
        source: str,
        faults: Mapping[str, str] = {},
    ) -> Self:
        """Make the message, which lists the arrays and gives options to try.

        Args:
            mapping: The names that were recognised or given.
            source: The path to put in a command.
            faults: What is wrong with each value that makes no array.
        """
        listed = {name: array for name, array in arrays.items() if array.shape} or arrays
        guesses = _guess_names(arrays, mapping)
        if guesses:
            guesses = _next_state_with_gaps(faults) | guesses
            advice = "Check these guesses, and then try" + _command(source, guesses, options)
        else:
            advice = _how_to_name(listed, faults)
        return cls(
            "{where}: no array has a usual name for observations. {held}{columns}{advice}",
            where=where,
            held=_table_of(listed),
            columns=_how_to_take_columns(listed),
            advice=advice,
        )


def _table_of(arrays: Arrays) -> str:
    if not arrays:
        return "It holds no arrays. "
    names = list(arrays)[:_MOST_LISTED]
    width = max(len(name) for name in names)
    lines = ["It holds:"]
    for name in names:
        lines.append(f"  {name:{width}}  {arrays[name].shape} {dtype_name(arrays[name].dtype)}")
    if len(arrays) > len(names):
        lines.append(f"  and {len(arrays) - len(names):,} more")
    return "\n".join(lines) + "\n"


def _next_state_with_gaps(faults: Mapping[str, str]) -> dict[str, str]:
    """In a tuple, it is the next state that is None at some steps."""
    for name, fault in faults.items():
        if name.isdigit() and "lack" in fault:
            return {"next_observations": name}
    return {}


def _how_to_take_columns(arrays: Arrays) -> str:
    """A lone matrix may hold all the fields, side by side."""
    if len(arrays) != 1:
        return ""
    ((name, array),) = arrays.items()
    if len(array.shape) < 2:
        return ""
    example = Setting("map", {"observations": f"{name}[0:3]", "actions": f"{name}[3:]"})
    return "If it holds several fields, take its columns as in " + example + "\n"


def _how_to_name(arrays: Arrays, faults: Mapping[str, str]) -> str:
    if faults and not arrays:
        name = next(iter(faults))
        return f"{name} makes none: {faults[name]}."
    advice = "Name them with " + Setting("map", {"observations": "NAME"})
    if arrays and all(len(array.shape) == 1 for array in arrays.values()):
        example = Setting("map", {"observations": ",".join(list(arrays)[:3])})
        return advice + ", or list their columns, as in " + example
    return advice + "."


def _command(source: str, guesses: Mapping[str, str], options: FlatOptions) -> str:
    """Return a whole command for a file, and only the options for arrays that are in memory."""
    settings = [Setting("map", {**options.map, **guesses})]
    for name in _LAYOUT_OPTIONS:
        if getattr(options, name) is not None:
            settings.append(Setting(name, getattr(options, name)))
    words = Message(" ").join(settings)
    if not os.path.exists(source):
        return " " + words
    return f":\n  offlinekit convert {shlex.quote(source)} {words} -o converted.hdf5"


def check_unnamed(
    fields: Mapping[str, Field], mapping: Mapping[str, str], steps: int, where: str
) -> None:
    """Refuse arrays that would pass as infos, but seem to be what the source otherwise lacks."""
    _check_masks(fields, mapping, where)
    has_ends = "terminals" in mapping or "episode_terminals" in mapping
    free = {}
    for name, field in fields.items():
        is_at_top = "/" not in name and name not in aliases.FLAT_ROOTS
        if is_at_top and field.is_numeric and len(field) == steps > 1 and field.kind != "image":
            free[name] = field
    taken = ["observations", *map(paths.root_of, mapping)]
    if "episode_terminals" in mapping:
        taken += ["terminals", "timeouts"]
    if has_ends or any(aliases.spelling(name) in aliases.EPISODE_MARKS for name in fields):
        taken.append("episode_ids")
    guesses = _by_hints(free, taken)
    for ours, theirs in list(guesses.items()):
        # Flags and ids that never change would end no episode.
        is_mark = ours not in ("actions", "rewards")
        if is_mark and len(np.unique(fields[theirs][:_GLANCE_ROWS])) == 1:
            del guesses[ours]
    if guesses:
        raise DoubtError(
            where,
            f"{listing(guesses.values())} may be its {listing(guesses)}, under no usual name",
            Reading("that is right", map=guesses),
            Reading("not", map=dict.fromkeys(guesses, "")),
        )


def _check_masks(fields: Mapping[str, Field], mapping: Mapping[str, str], where: str) -> None:
    """SERL and RLPD set `dones` at every end, and `masks` to 0 at a terminal state alone."""
    if mapping.get("terminals") not in aliases.DONE or "timeouts" in mapping:
        return
    dones, masks = fields.get("terminals"), fields.get("masks")
    if dones is None or masks is None or masks.shape != dones.shape:
        return
    if not (_is_flag(dones) and _is_flag(masks)):
        return
    is_done, goes_on = dones[:_GLANCE_ROWS] != 0, masks[:_GLANCE_ROWS] != 0
    if (is_done | goes_on).all() and (is_done & goes_on).any():
        raise DoubtError(
            where,
            "masks is 1 at some steps that are done",
            Reading("those are time limits", map={"not_dones": "masks"}),
            Reading("they are terminal states", map={"infos/masks": "masks"}),
        )


def _guess_names(arrays: Arrays, mapping: Mapping[str, str]) -> dict[str, str]:
    """Return a likely array for each of our names that `mapping` lacks; none if no observations."""
    free = _free_arrays(arrays, mapping)
    # `numpy.savez` calls the arrays that it is given no names for `arr_0`, `arr_1` and so on.
    members = {name: free[name] for name in free if name.removeprefix("arr_").isdigit()}
    if members:
        limits = [name for name in free if re.search(_HINTS["timeouts"], name.lower())]
        return _by_position(members, limits[:1])

    # `next_x` beside `x` gives both away.
    twins = {}
    for name, array in free.items():
        twin = _NEXT.sub("", name)
        if twin != name and twin in free and not _is_flag(array):
            twins[twin] = name
    successors = list(twins.values()) or [name for name in free if _NEXT.search(name)]
    for name in (*twins, *successors):
        free.pop(name, None)
    guesses = {"observations": ",".join(twins)} if twins else {}
    guesses |= _by_hints(free, [*mapping, *guesses])

    # A wrong `rewards` is worse than none, so only the observations are tried without a hint.
    others = [name for name, array in free.items() if len(array.shape) > 1]
    others = others or [name for name in free if not aliases.is_usual(name)]
    observed = guesses.pop("observations", ",".join(others))
    if not observed:
        return {}
    if len(successors) == len(observed.split(",")):
        guesses["next_observations"] = ",".join(successors)
    return {"observations": observed, **guesses}


def _free_arrays(arrays: Arrays, mapping: Mapping[str, str]) -> Arrays:
    """Return the arrays of numbers that nothing has claimed, and that have a row per step."""
    claimed = ("metadata", *mapping.values())
    free = {}
    for name, array in arrays.items():
        is_claimed = any(paths.is_under(name, group) for group in claimed)
        if array.shape and array.dtype != TEXT and not is_claimed:
            free[name] = array
    if not free:
        return {}
    ((steps, _),) = Counter(len(array) for array in free.values()).most_common(1)
    if steps < 2:
        return {}
    return {name: array for name, array in free.items() if abs(len(array) - steps) <= 1}


def _by_hints(free: dict[str, Any], taken: Collection[str]) -> dict[str, str]:
    """Guess from their names what the `free` arrays are, and take those out of it."""
    guesses: dict[str, str] = {}
    for ours in _HINTS:
        rivals = _TERMINAL_ROLES if ours in _TERMINAL_ROLES else (ours,)
        if any(rival in taken or rival in guesses for rival in rivals):
            continue
        names = _hinted(ours, free)
        if not names:
            continue
        is_inverted = ours in _TERMINAL_ROLES and _share_set(free[names[0]]) > 0.5
        guesses["not_dones" if is_inverted else ours] = ",".join(names)
        for name in names:
            del free[name]
    return guesses


def _hinted(ours: str, free: Mapping[str, Any]) -> list[str]:
    """Return the arrays whose names hint at one of ours, and whose values suit it."""
    names = [name for name in free if re.search(_HINTS[ours], name.lower())]
    if ours in ("observations", "actions"):
        return names
    if ours == "rewards" and len(names) > 1:
        return []  # They may be the terms of a sum.
    if ours in ("rewards", "episode_ids"):
        return [name for name in names if _is_one_number(free[name])][:1]
    for name in names:
        if not _is_flag(free[name]):
            continue
        # A mask of all ones is one of the real steps, and marks no end.
        if "mask" not in name.lower() or 0.5 < _share_set(free[name]) < 1:
            return [name]
    return []


def _by_position(members: Arrays, limits: list[str]) -> dict[str, str]:
    """A tuple goes (state, action, reward, flags), with the next state anywhere.

    `limits` has the name of a time limit in the infos, if there is one. Beside it, as in the old
    Gym, the one flag is set at every end.
    """
    first, *rest = members
    following = [name for name in rest if _follows(members[name], members[first])]
    are_columns = all(len(array.shape) == 1 for array in members.values())
    is_wide = len(members) > _LONGEST_TUPLE or members[first].dtype.kind == "f"
    if are_columns and is_wide and not following:
        return {}  # A table with no header, where a state may take any number of columns.
    guesses = {"observations": first}

    def choose(ours: str, names: list[str]) -> None:
        if names:
            guesses[ours] = names[0]
            rest.remove(names[0])

    choose("next_observations", following)
    choose("actions", rest)
    numbers = [name for name in rest if _is_one_number(members[name])]
    choose("rewards", [name for name in numbers if members[name].dtype != bool])
    flags = [name for name in rest if _is_flag(members[name])]
    if flags and _share_set(members[flags[0]]) > 0.5:
        choose("not_dones", flags)
    else:
        choose("dones" if limits else "terminals", flags)
    timeouts = limits or flags[1:]
    if timeouts:
        guesses["timeouts"] = timeouts[0]
    return guesses


def _is_one_number(array: Field | Array) -> bool:
    return array.shape[1:] in ((), (1,))


def _is_flag(array: Field | Array) -> bool:
    """A flag may have a second axis, of steps or of environments."""
    return len(array.shape) <= 2 and bool(np.isin(array[:_GLANCE_ROWS], (0, 1)).all())


def _share_set(flags: Field | Array) -> float:
    return float(np.mean(flags[:_GLANCE_ROWS]))


def _follows(after: Field | Array, before: Field | Array) -> bool:
    """Whether most of the first rows of `after` are the row after them in `before`."""
    if after.shape != before.shape or len(before) < 2:
        return False
    count = min(len(before) - 1, 32)
    same = (after[:count] == before[1 : count + 1]).reshape(count, -1).all(axis=1)
    return bool(same.mean() >= 0.5)
