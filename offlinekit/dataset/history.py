"""Reading and joining histories: the stages that a dataset went through, oldest first.

An entry is `{"stage": ..., "options": ...}`. One that joined datasets also has their histories, in
`inputs`. If those were nested as they stand, appending to a dataset every day would nest them a
level deeper each time. So an input that was itself joined keeps its history before the entry, and
`continues` gives its place among the inputs.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from offlinekit.base.types import Json
from offlinekit.fields import paths

History: TypeAlias = Sequence[Json]


def entries(history: History) -> Iterator[Json]:
    """Yield every entry, those of joined inputs too. A stage comes after all that led to it."""
    for entry in history:
        for earlier in entry.get("inputs", ()):
            yield from entries(earlier)
        yield entry


def options_of(history: History, stage: str) -> list[Json]:
    """Return the options of each run of a stage, the latest first."""
    return [entry["options"] for entry in entries(history) if entry["stage"] == stage][::-1]


def joined(entry: Json, inputs: Sequence[History]) -> tuple[Json, ...]:
    """Return the history of a dataset that the stage `entry` made of these inputs."""
    depths = [_depth(history) for history in inputs]
    nested = [list(history) for history in inputs]
    if max(depths) == 0:
        return ({**entry, "inputs": nested},)
    deepest = depths.index(max(depths))
    nested[deepest] = []
    return (*inputs[deepest], {**entry, "inputs": nested, "continues": deepest})


def _depth(history: History) -> int:
    nested = (earlier for entry in history for earlier in entry.get("inputs", ()))
    return max((1 + _depth(earlier) for earlier in nested), default=0)


def to_go_path(path: str) -> str:
    """Return the field in which `derive --to-go` puts the sums of the field `path`."""
    return "returns_to_go" if path == "rewards" else f"{path}_to_go"


def discount_of(history: History, path: str) -> float | None:
    """Return the discount of a field of sums to go, or None if `derive` did not work it out."""
    for entry in reversed(list(entries(history))):
        options = entry["options"] if entry["stage"] in ("derive", "apply", "edit") else {}
        summed = [*options.get("to_go", ()), *(["rewards"] if "returns_to_go" in options else [])]
        if path in map(to_go_path, summed):
            return float(options.get("discount", 1.0))
        if path in (*options.get("attach", ()), *options.get("made", ())):
            break
        for old, new in options.get("rename", {}).items():
            if paths.is_under(path, new):
                path = old.removesuffix("?") + path.removeprefix(new)
                break
    return None


def given_by_user(entry: Json) -> set[str]:
    """Return the fields and columns in which `derive` or `apply` put a user's own values."""
    options = entry["options"] if entry["stage"] in ("derive", "apply") else {}
    return {name for key in ("attach", "compute", "made") for name in options.get(key, ())}


def euler_conventions(history: History) -> frozenset[str]:
    """Return the conventions by which `edit` has turned Euler angles into another form."""
    edits = options_of(history, "edit")
    return frozenset(options.get("euler", "xyz") for options in edits if _reads_euler(options))


def _reads_euler(options: Json) -> bool:
    conversions = options.get("rotation", {}).values()
    return "rot6d" in options or any(each.startswith("euler") for each in conversions)
