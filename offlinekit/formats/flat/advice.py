"""The message for a source whose names are unknown: its arrays, and a command to try.

The command is guessed from names, shapes and a few values. Nothing is ever read by such a guess.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np

from offlinekit.core import paths
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field, dtype_name
from offlinekit.core.spelling import flag_of
from offlinekit.core.types import TEXT, Array
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.storage.numpy.trees import Arrays

_MOST_LISTED = 30
# Words that give an array away, in the order in which they are tried.
_HINTS = {
    "next_observations": r"next|prime|tp1",
    "timeouts": r"trunc|time_?out|time_?limit",
    "dones": r"done",
    "terminals": r"termina|finish|stop|(^|_)end(ed)?$",
    "rewards": r"(^|_)rew|reward",
    "episode_ids": r"^(ep|episode|traj|trajectory|trial|run|rollout)(_?(id|idx|index|num))?$",
    "actions": r"(^|[_/])act|ctrl|control|cmd|command|torque|^u$",
    "observations": r"obs|state|^x$",
}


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
            advice = "Name them with --map observations=NAME."
        else:
            # In a tuple, it is the next state that is None at some steps.
            with_gaps = [n for n, fault in faults.items() if n.isdigit() and "lack" in fault]
            guesses = dict(zip(["next_observations"], with_gaps, strict=False)) | guesses
            advice = "Check these guesses, and then try" + _command(source, guesses, options)
        held = "It holds:\n" + "\n".join(lines) + "\n" if lines else "It holds no arrays. "
        return cls(f"{where}: no array has a usual name for observations. {held}{advice}")


def _command(source: str, guesses: Mapping[str, str], options: FlatOptions) -> str:
    words = []
    for ours, theirs in {**options.map, **guesses}.items():
        words += ["--map", f"{ours}={theirs}"]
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
    if not free:
        return {}
    rows = Counter(len(array) for array in free.values()).most_common(1)[0][0]
    free = {name: array for name, array in free.items() if abs(len(array) - rows) <= 1}
    guesses: dict[str, str] = {}

    def choose(ours: str, names: list[str]) -> None:
        rivals = ("dones", "terminals") if ours in ("dones", "terminals") else (ours,)
        if names and {*mapping, *guesses}.isdisjoint(rivals):
            guesses[ours] = ",".join(names)
            for name in names:
                del free[name]

    in_tuples = {name for name in free if paths.root_of(name).isdigit()}
    for ours, hint in _HINTS.items():
        hinted = (name for name in free if re.search(hint, name.lower()))
        names = [name for name in hinted if ours == "timeouts" or name not in in_tuples]
        choose(ours, names if ours.endswith(("observations", "actions")) else names[:1])
    vectors = [name for name, array in free.items() if len(array.shape) > 1]
    if not in_tuples:
        # A wrong `rewards` is worse than none, so of named arrays only the observations are tried.
        choose("observations", vectors or [*free])
        return dict(sorted(guesses.items(), key=lambda item: item[0] != "observations"))

    # The members of a tuple. They come in the order (state, action, reward, flags), with the next
    # state anywhere.
    free = {name: array for name, array in free.items() if name.isdigit()}
    first = free[next(iter(free))] if free else None
    choose("observations", [*free][:1])
    choose("next_observations", [name for name in free if _follows(free[name], first)][:1])
    choose("actions", [*free][:1])
    numbers = [name for name, array in free.items() if array.shape[1:] in ((), (1,))]
    choose("rewards", [name for name in numbers if free[name].dtype != bool][:1])
    # Beside a time limit in the infos, as the old Gym has it, the one flag is set at every end.
    for flag in ("dones",) if "timeouts" in guesses else paths.FLAGS:
        flags = (name for name in numbers if name in free and np.isin(free[name][:], (0, 1)).all())
        choose(flag, [*flags][:1])
    return guesses


def _follows(after: Field | Array, before: Field | Array | None) -> bool:
    """Whether most of the first rows of `after` are the row after them in `before`."""
    if before is None or after.shape != before.shape or len(before) < 2:
        return False
    count = min(len(before) - 1, 32)
    same = (after[:count] == before[1 : count + 1]).reshape(count, -1).all(axis=1)
    return bool(same.mean() >= 0.5)
