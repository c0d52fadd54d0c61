"""A history: the calls that made a dataset, oldest first. It is a record, and nothing acts on it.

An entry is `{"stage": ..., "options": ...}`, and its input is what the entries before it made. One
that joined datasets has their histories in `inputs` and, if some were given as options such as
`expert`, the `roles` of all. If those histories were nested as they stand, appending to a dataset
every day would nest them a level deeper each time. So an input that was itself joined keeps its
history before the entry, and `continues` gives its place among the inputs.

That is enough to run it again, with these further keys:

    input         what `convert` read: a name, size and digest; an id; or where it came `from`
    files         the same, for each file that an option names
    order         for an option of KEY=VALUE pairs, its keys as they were given, unless sorted
    statistics    by option, how the statistics that it took were made: see `for_statistics`
    unrepeatable  the options whose values were handed in from Python, and are not recorded
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from offlinekit.base.types import Json

History: TypeAlias = Sequence[Json]


def entries(history: History) -> Iterator[Json]:
    """Yield every entry, those of joined inputs too. A stage comes after all that led to it."""
    for entry in history:
        for earlier in entry.get("inputs", ()):
            yield from entries(earlier)
        yield entry


def joined(entry: Json, inputs: Sequence[History]) -> tuple[Json, ...]:
    """Return the history of a dataset that the stage `entry` made of these inputs."""
    depths = [_depth(history) for history in inputs]
    nested = [list(history) for history in inputs]
    if max(depths) == 0:
        return ({**entry, "inputs": nested},)
    deepest = depths.index(max(depths))
    nested[deepest] = []
    return (*inputs[deepest], {**entry, "inputs": nested, "continues": deepest})


def for_statistics(theirs: History, before: History) -> Json:
    """Return what an entry says of statistics that have a history of their own.

    They are mostly of the same data, so the entries that are `shared` with those `before` it are
    only counted.
    """
    shared = 0
    for one, other in zip(theirs, before, strict=False):
        if one != other:
            break
        shared += 1
    return {"shared": shared, "history": list(theirs[shared:])}


def of_statistics(described: Json, before: History) -> History:
    """Undo `for_statistics`."""
    return [*before[: described["shared"]], *described["history"]]


def _depth(history: History) -> int:
    depth = 0
    for entry in history:
        for earlier in entry.get("inputs", ()):
            depth = max(depth, 1 + _depth(earlier))
    return depth
