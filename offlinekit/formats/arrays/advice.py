"""What to say of a source whose names are unknown: its arrays, and the options to try.

Those are guessed from names, shapes and a few values. Nothing is ever read by such a guess.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import numpy as np

from offlinekit.base.messages import DataError, listing, log
from offlinekit.base.spelling import flag_of
from offlinekit.base.types import TEXT, Array
from offlinekit.fields import paths
from offlinekit.fields.field import Field, dtype_name
from offlinekit.formats.arrays import aliases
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
        """Make the message. `mapping` has the names that were recognised or given.

        `faults` says what is wrong with each value that makes no array.
        """
        listed = {name: array for name, array in arrays.items() if array.shape} or arrays
        width = max(map(len, [*listed][:_MOST_LISTED]), default=0)
        lines = [
            f"  {name:{width}}  {array.shape} {dtype_name(array.dtype)}"
            for name, array in [*listed.items()][:_MOST_LISTED]
        ]
        if len(listed) > _MOST_LISTED:
            lines.append(f"  and {len(listed) - _MOST_LISTED:,} more")
        if "observations" not in (guesses := _guess_names(arrays, mapping)):
            advice = _how_to_name(listed, faults)
        else:
            # In a tuple, it is the next state that is None at some steps.
            with_gaps = [n for n, fault in faults.items() if n.isdigit() and "lack" in fault]
            guesses = dict(zip(["next_observations"], with_gaps, strict=False)) | guesses
            advice = "Check these guesses, and then try" + _command(source, guesses, options)
        if len(listed) == 1 and len((only := next(iter(listed.items())))[1].shape) > 1:
            words = _as_options({"observations": f"{only[0]}[0:3]", "actions": f"{only[0]}[3:]"})
            advice = (
                f"If it holds several fields, take its columns as in {shlex.join(words)}\n{advice}"
            )
        held = "It holds:\n" + "\n".join(lines) + "\n" if lines else "It holds no arrays. "
        return cls(f"{where}: no array has a usual name for observations. {held}{advice}")


def _how_to_name(arrays: Arrays, faults: Mapping[str, str]) -> str:
    if faults and not arrays:
        return "{} makes none: {}.".format(*next(iter(faults.items())))
    advice = "Name them with --map observations=NAME"
    if arrays and all(len(array.shape) == 1 for array in arrays.values()):
        return (
            f"{advice}, or list their columns, as in --map observations={','.join([*arrays][:3])}"
        )
    return f"{advice}."


def warn_of_unread(
    fields: Mapping[str, Field], mapping: Mapping[str, str], steps: int, where: str
) -> None:
    """Point out arrays that would pass as infos, but seem to be what the source otherwise lacks."""
    _warn_of_masks(fields, mapping, where)
    has_ends = not mapping.keys().isdisjoint(("terminals", "episode_terminals"))
    if has_ends and mapping.keys() >= {"actions", "rewards"}:
        return
    free = {
        name: field
        for name, field in fields.items()
        if len(field) == steps > 1
        and field.is_numeric
        and "/" not in name
        and name not in aliases.FLAT_ROOTS
    }
    is_marked = has_ends or any(aliases.spelling(name) in aliases.EPISODE_MARKS for name in fields)
    taken = [*map(paths.root_of, mapping), "observations", *(["episode_ids"] if is_marked else [])]
    if guesses := _by_hints(free, taken):
        log.warning(
            f"{where}: what has no usual name goes under infos: {listing(guesses.values())}. "
            f"If this guess is right, use {shlex.join(_as_options(guesses))}; if not, "
            f"{shlex.join(_as_options(dict.fromkeys(guesses, '')))}"
        )


def _warn_of_masks(fields: Mapping[str, Field], mapping: Mapping[str, str], where: str) -> None:
    """SERL and RLPD set `dones` at every end, and `masks` to 0 at a terminal state alone."""
    dones, masks = fields.get("terminals"), fields.get("masks")
    if dones is None or masks is None or masks.shape != dones.shape or "timeouts" in mapping:
        return
    if mapping.get("terminals") in aliases.DONE and _is_flag(dones) and _is_flag(masks):
        is_done, goes_on = dones[:_GLANCE_ROWS] != 0, masks[:_GLANCE_ROWS] != 0
        if (is_done | goes_on).all() and (is_done & goes_on).any():
            log.warning(
                f"{where}: every done step is read as a terminal, though masks is 1 at some. If "
                "those are time limits, use --map not_dones=masks; if not, --map infos/masks=masks"
            )


def _as_options(mapping: Mapping[str, str]) -> list[str]:
    return [word for ours, theirs in mapping.items() for word in ("--map", f"{ours}={theirs}")]


def _command(source: str, guesses: Mapping[str, str], options: FlatOptions) -> str:
    words = _as_options({**options.map, **guesses})
    for name in ("axes", "autoreset", "first_row", "last_row", "filled_rows", "oldest_row"):
        if (value := getattr(options, name)) is not None:
            words += [flag_of(name), str(value)]
    if not os.path.exists(source):
        return f" {shlex.join(words)}"
    return f":\n  offlinekit convert {shlex.join([source, *words])} -o converted.hdf5"


def _guess_names(arrays: Arrays, mapping: Mapping[str, str]) -> dict[str, str]:
    """Return a likely array for each of our names that `mapping` lacks."""
    free = {
        name: array
        for name, array in arrays.items()
        if array.shape
        and array.dtype != TEXT
        and not any(paths.is_under(name, used) for used in ("metadata", *mapping.values()))
    }
    rows = Counter(len(array) for array in free.values()).most_common(1)[0][0] if free else 0
    free = {name: array for name, array in free.items() if abs(len(array) - rows) <= 1}
    if rows < 2:
        return {}
    # `numpy.savez` calls the arrays that it is given no names for `arr_0`, `arr_1` and so on.
    if members := {n: array for n, array in free.items() if n.removeprefix("arr_").isdigit()}:
        limits = [name for name in free if re.search(_HINTS["timeouts"], name.lower())]
        return _by_position(members, limits[:1])

    guesses = {}
    # `next_x` beside `x` gives both away.
    twins = {twin: name for name in free if (twin := _NEXT.sub("", name)) != name and twin in free}
    twins = {twin: name for twin, name in twins.items() if not _is_flag(free[name])}
    followers = [*twins.values()] or [name for name in free if _NEXT.search(name)]
    successors = {name: free.pop(name) for name in followers}
    if twins:
        guesses["observations"] = ",".join(twins)
        free = {name: array for name, array in free.items() if name not in twins}
    guesses |= _by_hints(free, [*mapping, *guesses])
    # A wrong `rewards` is worse than none, so only the observations are tried without a hint.
    others = [name for name, array in free.items() if len(array.shape) > 1]
    others = others or [name for name in free if not aliases.is_usual(name)]
    if not (observed := guesses.pop("observations", ",".join(others))):
        return {}
    if len(successors) == len(observed.split(",")):
        guesses["next_observations"] = ",".join(successors)
    return {"observations": observed, **guesses}


def _by_hints(free: dict[str, Any], taken: Collection[str]) -> dict[str, str]:
    """Guess from their names what the `free` arrays are, and take those out of it."""
    guesses: dict[str, str] = {}
    for ours, hint in _HINTS.items():
        rivals = _TERMINAL_ROLES if ours in _TERMINAL_ROLES else (ours,)
        if not {*taken, *guesses}.isdisjoint(rivals):
            continue
        names = [name for name in free if re.search(hint, name.lower())]
        if ours in ("timeouts", *_TERMINAL_ROLES):
            names = [name for name in names if _is_flag(free[name])]
            # A mask of all ones is one of the real steps, and marks no end.
            names = [n for n in names if "mask" not in n.lower() or 0.5 < _share_set(free[n]) < 1]
        elif ours == "rewards" and len(names) > 1:
            continue  # They may be the terms of a sum.
        elif ours not in ("observations", "actions"):
            names = [name for name in names if _is_one_number(free[name])]
        if ours in _TERMINAL_ROLES and names and _share_set(free[names[0]]) > 0.5:
            ours = "not_dones"
        if names := names if ours in ("observations", "actions") else names[:1]:
            guesses[ours] = ",".join(names)
        for name in names:
            del free[name]
    return guesses


def _by_position(members: Arrays, limits: list[str]) -> dict[str, str]:
    """A tuple goes (state, action, reward, flags), with the next state anywhere.

    `limits` has the name of a time limit in the infos, if there is one. Beside it, as in the old
    Gym, the one flag is set at every end.
    """
    first, *rest = members
    are_columns = all(len(array.shape) == 1 for array in members.values())
    is_wide = len(members) > _LONGEST_TUPLE or members[first].dtype.kind == "f"
    if are_columns and is_wide and not any(_follows(members[n], members[first]) for n in rest):
        return {}  # A table with no header, where a state may take any number of columns.
    guesses = {"observations": first}

    def choose(ours: str, names: Iterable[str]) -> None:
        if (name := next(iter(names), None)) is not None:
            guesses[ours] = name
            rest.remove(name)

    choose("next_observations", (name for name in rest if _follows(members[name], members[first])))
    choose("actions", rest)
    numbers = (name for name in rest if _is_one_number(members[name]))
    choose("rewards", (name for name in numbers if members[name].dtype != bool))
    flags = [name for name in rest if _is_flag(members[name])]
    if flags and _share_set(members[flags[0]]) > 0.5:
        choose("not_dones", flags)
    else:
        choose("dones" if limits else "terminals", flags)
    return guesses | dict(zip(["timeouts"], limits or flags[1:], strict=False))


def _is_one_number(array: Field | Array) -> bool:
    return array.shape[1:] in ((), (1,))


def _is_flag(array: Field | Array) -> bool:
    """A flag may have a second axis, of steps or of environments."""
    return len(array.shape) <= 2 and bool(np.isin(array[:_GLANCE_ROWS], (0, 1)).all())


def _share_set(flags: Field | Array) -> float:
    return float(np.mean(flags[:_GLANCE_ROWS]))


def _follows(after: Field | Array, before: Field | Array | None) -> bool:
    """Whether most of the first rows of `after` are the row after them in `before`."""
    if before is None or after.shape != before.shape or len(before) < 2:
        return False
    count = min(len(before) - 1, 32)
    same = (after[:count] == before[1 : count + 1]).reshape(count, -1).all(axis=1)
    return bool(same.mean() >= 0.5)
