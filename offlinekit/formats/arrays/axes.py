"""Tells what the leading axes of a source are: steps, episodes or environments.

Arrays of shape (A, B, ...) may be A episodes of B steps, A steps of B environments, or A steps
whose observation is a matrix. The option `axes` says which. Without it, the shapes, the flags and
the next observations decide.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import log
from offlinekit.base.types import Array, BoolArray, Shape
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import BLOCK_BYTES
from offlinekit.fields.meaning import default_kind
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.aliases import END_FLAGS
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.storage.numpy.trees import items_of, leaves, stacked, unwrapped

_ONE_PER_STEP = ("rewards", *paths.FLAGS)
# A layout is told from this many items of a list: the first alone may be a one-step episode.
_GLANCE = 16
# In rows this short, what follows a flag is too little to tell padding by.
_FEW_ENVS = 4
# Along the axis of time, the state moves this many times less than from episode to episode.
_PLAINLY = 3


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
    """Return the value under each of our top-level names; of a group, its first member."""
    fields: dict[str, Any] = {}
    for ours, theirs in aliases.with_aliases(values, given).items():
        if aliases.COLUMNS.fullmatch(theirs) and ours != "observations":
            continue  # The whole array's shape is not that of these columns.
        for name in aliases.members(theirs, values):
            fields.setdefault(paths.root_of(ours), values[name])
    return fields


def lengths_name(values: Mapping[str, Any], given: Mapping[str, str]) -> str | None:
    """Return the name of the array that gives the episodes' lengths."""
    mapped = [given[name] for name in aliases.EPISODE_LENGTHS if name in given]
    usual = [name for name in aliases.EPISODE_LENGTHS if name not in given]
    return next((name for name in mapped + usual if name in values), None)


def _fits(steps: Shape, observed: Shape) -> bool:
    """Whether T rows stand beside T or T+1 observations."""
    return bool(steps and observed) and observed[0] - steps[0] in (0, 1)


def is_ragged(rows: Any) -> bool:
    """Whether the first items of a list differ in length."""
    if not isinstance(rows, list | tuple):
        return False
    return len({shape_of(row)[:1] for row in rows[:_GLANCE]}) > 1


def _shapes_in(tree: Mapping[Any, Any], given: Mapping[str, str], where: str) -> dict[str, Shape]:
    """Return the shape under each of our top-level names."""
    fields = by_our_names(leaves(tree, where), given)
    return {name: shape_of(value) for name, value in fields.items()}


def are_episodes(items: list[Any], options: FlatOptions, where: str) -> bool:
    """Whether the items of a list are episodes, rather than steps."""
    if options.axes == "episodes,steps":
        return bool(items)
    sample = [unwrapped(item) for item in items[:_GLANCE]]
    if not (sample and isinstance(sample[0], Mapping)):
        if _are_pairs_of_tuples(sample):
            return False
        return _are_episodes_of_tuples([items_of(item) or [] for item in sample], options, where)

    shapes = [_shapes_in(item, options.map, where) for item in sample if isinstance(item, Mapping)]
    if not any("observations" in each for each in shapes):
        if steps_member(sample[0], options.map) is not None:
            return True
        # It is refused either way. This only decides which shapes the message lists.
        return any(len(shape_of(value)) == 2 for value in leaves(sample[0], where).values())
    if options.axes is None:
        return any(_is_episode(each) for each in shapes)
    lengths = {each.get("observations", ())[:1] for each in shapes}
    if len(lengths) > 1:
        return True
    return options.axes == "steps,envs" and all(_has_two_axes(each) for each in shapes)


def is_step(tree: Mapping[Any, Any], options: FlatOptions, where: str) -> bool:
    """Whether a dict is one step, by its single reward and its one action."""
    shapes = _shapes_in(tree, options.map, where)
    if len(shapes.get("actions", ())) > 1:
        return False
    return "observations" not in shapes or not _is_episode(shapes)


def names_observations(value: Any, given: Mapping[str, str]) -> bool:
    """Whether a value is a dict with observations in it."""
    if not isinstance(value, Mapping):
        return False
    return aliases.has_observations((paths.root_of(as_text(key)) for key in value), given)


def steps_member(episode: Mapping[Any, Any], given: Mapping[str, str]) -> Any:
    """Return the key under which an episode lists its steps, as in {"seed": 1, "steps": [...]}."""
    if names_observations(episode, given):
        return None
    for key, member in episode.items():
        if isinstance(member, list) and member and names_observations(member[0], given):
            return key
    return None


def _is_episode(shapes: Mapping[str, Shape]) -> bool:
    """Whether a dict of these shapes is an episode. A step has a single reward."""
    observed = shapes.get("observations")
    rewards, actions = shapes.get("rewards"), shapes.get("actions")
    if observed is None:
        return True
    if rewards is not None:
        is_one_step_episode = _fits(rewards, observed) and len(observed) > 1
        return bool(rewards) and (rewards[0] > 1 or is_one_step_episode)
    return len(observed) > 1 and (actions is None or _fits(actions, observed))


def _has_two_axes(shapes: Mapping[str, Shape]) -> bool:
    """Whether the observations share two leading axes with the rewards, a flag or the actions."""
    observed = shapes.get("observations", ())
    others = [shapes[name] for name in (*_ONE_PER_STEP, "actions") if name in shapes]
    other = others[0] if others else observed
    if len(other) < 2 or other[1:2] != observed[1:2]:
        return False
    return len(observed) > 2 or other[1] > 1


def _are_pairs_of_tuples(items: list[Any]) -> bool:
    """Whether each item is a step such as ((x, y), (dx, dy)). An episode's steps are in a list."""
    for item in items:
        if not isinstance(item, tuple) or len(item) != len(items[0]) or len(item) > 3:
            return False
        for part in item:
            if not (isinstance(part, tuple) and all(map(np.isscalar, part))):
                return False
    return True


def _are_episodes_of_tuples(items: list[list[Any]], options: FlatOptions, where: str) -> bool:
    """Each item is a step such as (state, action), a list of steps, or (states, actions)."""
    if not (items and all(items)):
        return False
    kinds = {type(part) for part in chain.from_iterable(items)}
    differ_in_length = len({len(item) for item in items}) > 1
    hold_steps = len(kinds) == 1 and issubclass(kinds.pop(), tuple | Mapping)
    if hold_steps and (differ_in_length or options.axes != "steps"):
        return True
    if not all(shape_of(part) for part in chain.from_iterable(items)):
        return False  # A single reward or flag is a step's.
    if differ_in_length or len({shape_of(item[0])[0] for item in items}) > 1:
        return True
    if options.axes:
        return False
    shapes = [shape_of(part) for part in items[0]]
    if np.ptp([shape[0] for shape in shapes]) > 1:
        return False
    if all(len(shape) == 1 for shape in shapes):
        advice = Reading("each is an episode", axes="episodes,steps").advice
        log.info(f"{where}: read each tuple as a step. " + advice)
        return False
    return True


def has_row_per_episode(
    values: Mapping[str, Any], fields: Mapping[str, Any], options: FlatOptions, where: str
) -> bool:
    """Whether a dict's arrays are indexed by episode and then by step.

    Args:
        values: All the arrays, by path.
        fields: Those that have our names, by those names.
    """
    observations = fields["observations"]
    observed = shape_of(observations)
    if len(observed) < 2:
        return False
    if options.axes:
        return options.axes == "episodes,steps" or is_ragged(observations)
    actions_fit = "actions" not in fields or _fits(shape_of(fields["actions"])[1:], observed[1:])
    lengths = values.get(lengths_name(values, options.map) or "")
    if actions_fit and _are_lengths_of_rows(lengths, observed):
        return True

    telling = _telling_numbers(fields, observed)
    if telling is not None:
        shape = shape_of(telling)
        has_two_axes = len(shape) > 1 and shape[0] == observed[0]
        # Rows of one number each are steps, however the observations are shaped.
        if has_two_axes and (shape[1] > 1 or is_ragged(telling)):
            return _fits(shape[1:], observed[1:])
    elif actions_fit and _lists_episodes(observations, observed):
        return True
    if not actions_fit or any(mark in values for mark in aliases.EPISODE_MARKS):
        return False
    return _actions_show_episodes(fields, observed, where)


def _telling_numbers(fields: Mapping[str, Any], observed: Shape) -> Any:
    """Return the rewards or flags whose shape tells the axes; None if none does.

    One flag for each row tells nothing, and nor does one reward beside a ragged list.
    """
    for name in _ONE_PER_STEP:
        if name not in fields:
            continue
        shape = shape_of(fields[name])
        if len(shape) > 1 and shape[0] == observed[0]:
            return fields[name]
        if name == "rewards" and not is_ragged(fields["observations"]):
            return fields[name]
    return None


def _are_lengths_of_rows(lengths: Any, observed: Shape) -> bool:
    """Whether there is a length for each row, and so more steps than rows."""
    if len(observed) < 3 or shape_of(lengths)[:1] != observed[:1]:
        return False
    counts = np.asarray(lengths)
    return counts.dtype.kind in "biuf" and bool(counts.sum() > observed[0])


def _are_pictures(observed: Shape) -> bool:
    return len(observed) == 4 and default_kind(observed[1:], np.dtype(np.uint8)) == "image"


def _lists_episodes(observations: Any, observed: Shape) -> bool:
    """With nothing else to go by, a list of arrays is episodes unless they are pictures."""
    if not isinstance(observations, list | tuple):
        return False
    return is_ragged(observations) or (len(observed) > 2 and not _are_pictures(observed))


def _actions_show_episodes(fields: Mapping[str, Any], observed: Shape, where: str) -> bool:
    """Go by the actions, where no reward or flag has two axes. The state may settle it."""
    actions = shape_of(fields.get("actions"))
    if len(observed) < 3 or observed[1] < 2 or actions[1:2] == (1,):
        return False
    # A reward or a flag for each row suits steps of several agents, as well as whole episodes.
    has_one_per_row = any(name in fields for name in ("rewards", *END_FLAGS))
    if len(actions) > 2 and (not has_one_per_row or observed[1] > actions[1]):
        return True
    if len(actions) > 2 or not (has_one_per_row or _are_pictures(observed)):
        if moves_along(fields) == 1:
            return True
        raise DoubtError(
            where,
            f"its observations have shape {observed}",
            Reading(f"they are {observed[0]:,} steps", axes="steps"),
            Reading(f"they are {observed[0]:,} episodes", axes="episodes,steps"),
        )
    return False


def end_flags(values: Mapping[str, Any], given: Mapping[str, str]) -> BoolArray | None:
    """Return the (A, B) array of where any flag marks an end; None if no flag has two axes."""
    mapping, ends = aliases.with_aliases(values, given), []
    for ours in END_FLAGS:
        theirs = mapping.get(ours, "")
        flags = _regular(values[theirs]) if len(shape_of(values.get(theirs))) > 1 else None
        if flags is None:
            continue
        is_inverted = aliases.flag_name(theirs, given) in aliases.NOT_DONE
        is_set = flags == 0 if is_inverted else flags != 0
        ends.append(is_set.reshape(*flags.shape[:2], -1).any(axis=2))
    return np.any(ends, axis=0) if len({each.shape for each in ends}) == 1 else None


def _regular(value: Any) -> Array | None:
    """Return a value as an array of numbers, unless it is ragged or empty."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


def is_padding_after(flags: BoolArray, observations: Any) -> bool:
    """Whether each row of observations only repeats one value after its first flag.

    The observation right after the flag may be the final one, so it is let off.
    """
    for episode in np.flatnonzero(flags[:, :-1].any(axis=1)).tolist():
        rows = np.asarray(_first_members([observations[episode]])[0])
        rest = rows[flags[episode].argmax() + 2 :]
        is_nan = rest != rest
        if not ((rest == rest[-1:]) | is_nan).all():
            return False
    return True


def is_vector_env(tree: Any, options: FlatOptions, where: str) -> bool:
    """Whether the data proves that its first two axes are steps and environments."""
    items = items_of(tree)
    if items is not None:
        tree = _stacked_head(items)
    if not isinstance(tree, Mapping) or not aliases.has_observations(map(str, tree), options.map):
        return False
    values = leaves(tree, where)
    fields = by_our_names(values, options.map)
    observed = shape_of(fields.get("observations"))
    stepped = _shape_by_env(fields, observed, options)
    if not _fits(stepped, observed) or lengths_name(values, options.map):
        return False
    if observed[1] == 1:
        return "actions" not in fields or shape_of(fields["actions"])[1:2] == (1,)
    if observed[0] > stepped[0]:
        return True  # Only the axis of the steps can have a row more.

    head = _head(fields["observations"])
    if head is None or len(head) < 2:
        return False
    following = _head(fields["next_observations"]) if "next_observations" in fields else None
    if following is not None and following.shape == head.shape:
        down = _share_equal(following[:-1], head[1:])
        return down >= 0.5 and down > _share_equal(following[:, :-1], head[:, 1:])

    # Episodes end in their last column, or in padding. And most steps of environments end nothing.
    flags = end_flags(values, options.map) if items is None else None
    if flags is None or not flags.any():
        return items is None and moves_along(fields) == 0
    if not flags[:, :-1].any() or flags.any(axis=1).all():
        return False
    if observed[1] > _FEW_ENVS and is_padding_after(flags, fields["observations"]):
        return False
    # What is left to rule out is (envs, steps). There the state moves in small steps along axis 1.
    down, across = _usual_move(head, 0), _usual_move(head, 1)
    return 2 * down < across or (observed[0] > observed[1] and down < 2 * across)


def _stacked_head(items: list[Any]) -> dict[Any, Any] | None:
    """Return the first items of a list as a dict of lists, if they are dicts or tuples."""
    steps = []
    for item in items[: 4 * _GLANCE]:
        step = dict(enumerate(item)) if isinstance(item, tuple) else item
        if not isinstance(step, Mapping):
            return None
        steps.append(step)
    return stacked(steps)


def _shape_by_env(fields: Mapping[str, Any], observed: Shape, options: FlatOptions) -> Shape:
    """Return the shape of rewards or flags that share the observations' second axis, or ()."""
    # An axis of 1 is one of environments only if the user says that a vector environment gave it.
    fewest = 1 if options.resets_itself and len(observed) > 2 else 2
    if len(observed) < 2 or observed[1] < fewest:
        return ()
    for name in _ONE_PER_STEP:
        shape = shape_of(fields.get(name))
        if shape[1:2] == observed[1:2]:
            return shape
    return ()


def moves_along(fields: Mapping[str, Any]) -> int | None:
    """Return which of the first two axes is time, if the observations show it plainly."""
    head = _head(fields["observations"])
    if head is None or min(head.shape[:2]) < 2 or head.ndim < 3:
        return None
    following = _head(fields["next_observations"]) if "next_observations" in fields else None
    if following is not None and following.shape == head.shape:
        if _share_equal(following[:-1], head[1:]) >= 0.5:
            return 0
        return 1 if _share_equal(following[:, :-1], head[:, 1:]) >= 0.5 else None
    down, across = _usual_move(head, 0), _usual_move(head, 1)
    if _PLAINLY * across < down:
        return 1
    return 0 if _PLAINLY * down < across else None


def _usual_move(states: Array, axis: int) -> float:
    """The median, as resets and the start of padding are jumps along any axis."""
    moves = np.abs(np.diff(states.astype(np.float32), axis=axis))
    sizes = moves.reshape(*moves.shape[:2], -1).mean(axis=2)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def _head(rows: Any) -> Array | None:
    """Return the first few rows as one array; of dicts, those of the first member."""
    row_bytes = 8 * int(np.prod(shape_of(rows)[1:]))
    head = rows[: max(2, min(4 * _GLANCE, BLOCK_BYTES // max(1, row_bytes)))]
    return _regular(_first_members(head))


def _first_members(rows: Any) -> Any:
    """Of a list of dicts, return the list of their first members. Anything else stays as it is."""
    while items_of(rows) and all(isinstance(row, Mapping) and row for row in rows):
        rows = [next(iter(row.values())) for row in rows]
    return rows


def _share_equal(first: Array, second: Array) -> float:
    return float((first == second).reshape(*first.shape[:2], -1).all(axis=2).mean())


def confirm_episodes(flags: BoolArray | None, fields: Mapping[str, Any], where: str) -> None:
    """For (A, B, ...) arrays that only their shape makes episodes: see that the data agrees."""
    observed = shape_of(fields["observations"])
    episodes, rows = observed[:2]
    has_early_flags = flags is not None and flags[:, :-1].any()
    # A few flags in the last column are also what the last of several environments leaves.
    all_end_in_flags = flags is not None and flags[:, -1].all()
    stepped = shape_of(fields.get("actions", fields.get("rewards")))
    has_final_rows = stepped[:2] == (episodes, rows - 1)
    if has_early_flags:
        fact, kind = "flags are set before the end of the second", "padded episodes"
    elif all_end_in_flags or has_final_rows or episodes == 1 or moves_along(fields) == 1:
        log.info(f"{where}: read its first axis as {episodes:,} episodes, of {rows:,} rows each.")
        return
    else:
        fact, kind = "nothing shows which is time", "episodes"
    raise DoubtError(
        where,
        f"its arrays have two leading axes, {observed[:2]}, and {fact}",
        Reading(f"they are {episodes:,} {kind}", axes="episodes,steps"),
        Reading(f"they are steps of {rows:,} environments or agents", axes="steps,envs"),
    )
