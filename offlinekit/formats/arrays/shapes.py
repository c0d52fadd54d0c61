"""Tells steps from episodes, by the shapes of what a tree holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offlinekit.core import limits, paths
from offlinekit.core.errors import DataError
from offlinekit.core.feedback import log
from offlinekit.core.fields import kind_of
from offlinekit.core.types import Shape
from offlinekit.formats.flat import aliases
from offlinekit.storage.numpy.trees import items_of, leaves, unwrapped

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


def has_row_per_episode(fields: Mapping[str, Any], values: Mapping[str, Any], where: str) -> bool:
    """Whether the fields are indexed by episode and then by step. `values` has all the arrays."""
    observed = shape_of(fields.get("observations"))
    if len(observed) < 2:
        return False
    acts_along = "actions" not in fields or _fits(shape_of(fields["actions"])[1:], observed[1:])
    if acts_along and any(_pads(values.get(name), observed) for name in aliases.EPISODE_LENGTHS):
        return True
    for name in (name for name in _ONE_PER_STEP if name in fields):
        shape = shape_of(fields[name])
        # Rows of one number each may be steps, however the observations are shaped.
        if len(shape) > 1 and shape[0] == observed[0]:
            if max(shape_of(item)[:1] for item in _glance(fields[name])) > (1,):
                return _fits(shape[1:], observed[1:])
            break
        if name == "rewards" and not _is_ragged(fields["observations"]):
            break
    else:
        if acts_along and _lists_episodes(fields, observed):
            return True
    is_cut = not values.keys().isdisjoint(aliases.EPISODE_MARKS)
    return acts_along and not is_cut and _stacks_episodes(fields, observed, where)


def _pads(lengths: Any, observed: Shape) -> bool:
    """Whether there is a length for each row, and so more steps than rows."""
    if len(observed) < 3 or shape_of(lengths) not in (observed[:1], (observed[0], 1)):
        return False
    counts = np.asarray(lengths)
    return counts.dtype.kind in "iuf" and bool(counts.sum() > observed[0])


def _is_picture(observed: Shape) -> bool:
    return len(observed) == 4 and kind_of(observed[1:], np.dtype(np.uint8)) == "image"


def _lists_episodes(fields: Mapping[str, Any], observed: Shape) -> bool:
    """With nothing else to go by, a list of arrays is episodes unless they are pictures."""
    if not isinstance(fields["observations"], list | tuple):
        return False
    return _is_ragged(fields["observations"]) or (len(observed) > 2 and not _is_picture(observed))


def _is_ragged(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and len({shape_of(r)[:1] for r in _glance(rows)}) > 1


def _stacks_episodes(fields: Mapping[str, Any], observed: Shape, where: str) -> bool:
    """Go by the actions, where no reward or flag has two axes. Warns if they leave it open."""
    actions = shape_of(fields.get("actions"))
    if len(observed) < 3 or observed[1] < 2 or actions[1:2] == (1,):
        return False
    # A reward or a flag for each row suits steps of several agents, as well as whole episodes.
    has_one_per_row = not fields.keys().isdisjoint((*_ONE_PER_STEP, "episode_terminals"))
    if len(actions) > 2 and (not has_one_per_row or observed[1] > actions[1]):
        return True
    if len(actions) > 2 or not (has_one_per_row or _is_picture(observed)):
        log.warning(
            f"{where}: read observations of shape {observed} as {observed[0]:,} steps. If they are "
            f"{observed[0]:,} episodes, save the steps of each in an array named `lengths`."
        )
    return False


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
    # A few flags in the last column are also what the last of several environments leaves.
    if ends and np.any([end[:, -1].reshape(len(end), -1).any(1) for end in ends], axis=0).all():
        log.info(f"{note}.")
    else:
        log.warning(
            f"{note}; no flags confirm that. If it is right, save their `lengths` too; if these "
            "are steps of several environments or agents, save each apart."
        )
