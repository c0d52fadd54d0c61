"""Tells steps from episodes, by the shapes of what a tree holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offlinekit.core import limits, paths
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import kind_of
from offlinekit.core.types import Shape
from offlinekit.formats.common import aliases
from offlinekit.storage.trees import items_of, leaves, unwrapped

_ONE_PER_STEP = ("rewards", *paths.FLAGS)
# A layout is told from this many items of a list: the first alone may be a one-step episode.
_GLANCE = 16


def shape_of(value: Any, depth: int = 0) -> Shape:
    """The shape that a value has if all its items are like its first. A dict counts as a row."""
    value = unwrapped(value)
    if depth > limits.MAX_NESTING:
        return ()
    if isinstance(value, Mapping):
        return shape_of(next(iter(value.values()), None), depth + 1) or (1,)
    if isinstance(value, list | tuple):
        return (len(value), *shape_of(value[0], depth + 1)) if value else (0,)
    return getattr(value, "shape", ())


def by_our_names(values: Mapping[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
    """Return the value under each of our top-level names; of a group, its first."""
    fields: dict[str, Any] = {}
    for ours, theirs in aliases.with_aliases(values, given).items():
        for name in paths.under(values, theirs):
            fields.setdefault(paths.root_of(ours), values[name])
    return fields


def are_episodes(items: list[Any], given: Mapping[str, str], where: str) -> bool:
    """Whether the items of a list are episodes, rather than steps."""
    return any(_is_episode(unwrapped(item), given, where) for item in items[:_GLANCE])


def _is_episode(item: Any, given: Mapping[str, str], where: str) -> bool:
    if not isinstance(item, Mapping):
        # One step has a single reward or flag. An episode is steps, or arrays with rows.
        parts = items_of(item)
        return bool(parts) and all(shape_of(part) for part in parts or ())
    shapes = {name: shape_of(v) for name, v in by_our_names(leaves(item, where), given).items()}
    observed, rewards, actions = map(shapes.get, ("observations", "rewards", "actions"))
    if observed is None:
        return True  # It is refused either way, and this names what it holds.
    if rewards is not None:
        return bool(rewards) and (
            rewards[0] > 1 or (_fits(rewards, observed) and len(observed) > 1)
        )
    return len(observed) > 1 and (actions is None or _fits(actions, observed))


def _fits(steps: Shape, observed: Shape) -> bool:
    """Whether T rows stand beside T or T+1 observations."""
    return bool(steps and observed) and observed[0] - steps[0] in (0, 1)


def has_row_per_episode(fields: Mapping[str, Any]) -> bool:
    """Whether the fields are indexed by episode and then by step."""
    observed = shape_of(fields.get("observations"))
    if len(observed) < 2:
        return False
    for name in (name for name in _ONE_PER_STEP if name in fields):
        shape = shape_of(fields[name])
        if len(shape) > 1 and shape[0] == observed[0]:
            # Rows of one number each are steps, however the observations are shaped.
            longest = max(shape_of(item)[:1] for item in _glance(fields[name]))
            return longest > (1,) and _fits(shape[1:], observed[1:])
        if name == "rewards":
            return False
    # With nothing else to go by, a list of arrays is episodes unless they are pictures.
    if not isinstance(fields["observations"], list | tuple):
        return False
    if "actions" in fields and not _fits(shape_of(fields["actions"])[1:], observed[1:]):
        return False
    varies = len({shape_of(item)[:1] for item in _glance(fields["observations"])}) > 1
    is_picture = len(observed) == 4 and kind_of(observed[1:], np.dtype(np.uint8)) == "image"
    return varies or (len(observed) > 2 and not is_picture)


def _glance(rows: Any) -> list[Any]:
    return list(rows[:_GLANCE] if isinstance(rows, list | tuple) else rows[:1])


def require_episodes_first(fields: Mapping[str, Any], where: str) -> None:
    """Arrays of shape (A, B, ...) may also be A steps of B environments. The flags tell."""
    flags = [
        np.asarray(fields[name]) for name in paths.FLAGS if len(shape_of(fields.get(name))) > 1
    ]
    # A `not_done` array is mostly ones.
    ends = [flag == 0 if (flag[:, 0] != 0).all() else flag != 0 for flag in flags]
    if any(end[:, :-1].any() for end in ends):
        raise DataError(
            f"{where}: its arrays have two leading axes, and flags are set before the end of the "
            "second. If they are padded episodes, save their `lengths` too; if they are steps of "
            "several environments, save each environment apart."
        )
    episodes, steps = shape_of(fields["observations"])[:2]
    note = f"{where}: read the first axis as {episodes:,} episodes and the second as {steps:,} rows"
    if any(end.any() for end in ends):
        log.info(f"{note}.")
    else:
        log.warning(f"{note}; no flag confirms that.")
