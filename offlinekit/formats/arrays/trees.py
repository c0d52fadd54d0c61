"""Finds the episodes in a tree that keeps them apart: as a list, a dict, or in every field.

A tree is what a file holds: nested dicts and lists, with a `Field` for each array left on disk.
"""

import re
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, log
from offlinekit.base.types import Array, BoolArray, Shape
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import UNSTATED
from offlinekit.formats.arrays import axes
from offlinekit.formats.arrays.aliases import has_observations, with_aliases
from offlinekit.formats.arrays.axes import names_observations, shape_of
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.episodes import EpisodeTrees, as_dict
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.storage.numpy.trees import items_of, leaves, unwrapped

_NUMBERED = re.compile(r"(?P<before>\D*?)[-_. ]*(?P<number>\d+)[-_. ]*(?P<after>\D*)")
# d3rlpy numbers the members of a tuple observation too: `observations_12_0`.
_D3RLPY_MEMBER = re.compile(r"(?P<field>\D+)_(?P<number>\d+)_(?P<member>\d+)")
# A tuple with more members than this is taken for steps or episodes.
_MOST_FIELDS = 8
_MASKED = Reading("an array tells the real steps", map={"episode_lengths": "NAME"})


class ListedEpisodes(EpisodeTrees):
    """Episodes that came out of one file, each a tree of its own."""

    def __init__(self, where: str, trees: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
        super().__init__(where, [*trees], shared)
        self.trees = [*trees.values()]

    def tree(self, index: int) -> Any:
        return self.trees[index]


class _RowPerEpisode(EpisodeTrees):
    """Fields that each have an item per episode.

    If the episodes were all padded to `padded_steps`, `lengths` has their real steps.
    """

    def __init__(self, where: str, values: Mapping[str, Any], count: int) -> None:
        self.fields, shared = {}, {}
        for name, value in values.items():
            if shape_of(value)[:1] == (count,):
                self.fields[name] = value
            else:
                shared[name] = value
        super().__init__(where, episode_names(count), shared)
        self.padded_steps = 0
        self.lengths: list[int] = []

    def tree(self, index: int) -> Any:
        return {name: self._item(items, index) for name, items in self.fields.items()}

    def _item(self, items: Any, index: int) -> Any:
        item = items[index]
        if self.lengths and shape_of(item):
            final_rows = shape_of(item)[0] - self.padded_steps
            if final_rows in (0, 1):
                item = item[: self.lengths[index] + final_rows]
        if isinstance(items, Field) and items.description != UNSTATED and item.ndim > 1:
            return views.with_description(ArrayField(item), items.description)
        return item


def episode_names(count: int) -> list[str]:
    return [f"episode {index}" for index in range(count)]


def is_numbered(name: str) -> bool:
    return any(character.isdigit() for character in name)


def episodes_in(tree: Any, options: FlatOptions, where: str) -> EpisodeTrees | None:
    """Return the episodes of a tree; None if it is flat, with a row per step."""
    items = items_of(tree)
    if items is not None:
        return _listed(items, {}, where) if axes.are_episodes(items, options, where) else None
    if not isinstance(tree, Mapping):
        return None
    if not has_observations(map(as_text, tree), options.map):
        return _among_members(_members(tree), options, where)
    values = leaves(tree, where)
    fields = axes.by_our_names(values, options.map)
    if "observations" in fields and axes.has_row_per_episode(values, fields, options, where):
        return _rows_as_episodes(values, fields, options, where)
    return None


def _listed(items: list[Any], shared: Mapping[str, Any], where: str) -> EpisodeTrees:
    return ListedEpisodes(where, dict(zip(episode_names(len(items)), items, strict=True)), shared)


def _members(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a dict's members by name. Keys such as `ep_0/obs` and `ep_0/act` make one member."""
    members: dict[str, Any] = {}
    for key, value in tree.items():
        group, _, rest = as_text(key).partition("/")
        if rest and group not in tree:
            members.setdefault(group, {})[rest] = value
        else:
            members[as_text(key)] = unwrapped(value)
    return members


def _among_members(
    members: dict[str, Any], options: FlatOptions, where: str
) -> EpisodeTrees | None:
    """Find a dict of episodes, numbered arrays, or a list of episodes under some key."""
    names = [name for name, value in members.items() if names_observations(value, options.map)]
    names = names or _numbered_alike(members)
    if names:
        trees = {name: members.pop(name) for name in sorted(names, key=paths.natural_key)}
        return ListedEpisodes(where, trees, members)

    numbered = numbered_arrays(members, lambda name: shape_of(members[name]), options)
    if numbered:
        trees = {}
        for episode, arrays in numbered.items():
            trees[episode] = {field: members.pop(name) for field, name in arrays.items()}
        return ListedEpisodes(where, trees, members)
    only = _only_list(members, options.map)
    if only is not None and axes.are_episodes(members[only], options, where):
        return _listed(members.pop(only), members, where)
    for rows in members.values():
        if axes.is_ragged(rows):
            return _RowPerEpisode(where, members, len(rows))
    return None


def _numbered_alike(members: Mapping[str, Any]) -> list[str]:
    """Return the numbered members that are dicts with the same keys, or else lists of steps."""
    dicts, lists = [], []
    for name in filter(is_numbered, members):
        value = members[name]
        if isinstance(value, Mapping):
            dicts.append(name)
        elif isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
            lists.append(name)
    if len(dicts) > 1 and len({frozenset(members[name]) for name in dicts}) == 1:
        return dicts
    return lists if len(lists) > 1 else []


def _only_list(members: Mapping[str, Any], given: Mapping[str, str]) -> str | None:
    """Return the name of the one member that is a list of steps or of episodes."""
    lists = {name: value for name, value in members.items() if isinstance(value, list) and value}
    names = [name for name, items in lists.items() if names_observations(items[0], given)]
    if not names:
        # A list of tuples beside other arrays as long is a field, whose rows are the tuples.
        rows = [shape_of(value)[:1] for value in members.values()]
        for name, items in lists.items():
            if isinstance(items[0], Mapping | tuple | list) and rows.count((len(items),)) == 1:
                names.append(name)
    return names[0] if len(names) == 1 else None


def unboxed(tree: Any, options: FlatOptions, where: str, depth: int = 0) -> Any:
    """Return the data of a tree that only wraps it, as an agent's object does its buffer.

    What stands beside the data, such as the buffer's position, is kept beside it.
    """
    items = items_of(tree) or []
    if _is_list_of_fields(items):
        return dict(enumerate(items))
    if _is_one_field(items):
        return {"array": items}
    if not isinstance(tree, Mapping) or has_observations(map(as_text, tree), options.map):
        return tree
    if depth > limits.MAX_NESTING:
        return tree  # It holds itself, and is refused for that later.
    members = _members(tree)
    if list(members) == ["tensors"]:  # torch's TensorDataset.
        return members["tensors"]

    names = [name for name in members if name != "metadata"]
    groups = [name for name in names if isinstance(members[name], Mapping)]
    holders = [name for name in groups if names_observations(members[name], options.map)]
    only = None if holders else _only_list(members, options.map)
    if only is not None:
        items = members.pop(only)
        while items[-1] is None:  # The unfilled slots of a preallocated list.
            items = items[:-1]
        if axes.are_episodes(items, options, where):
            return tree
        return {**members, **as_dict(items, where)}

    if not holders and not any(shape_of(members[name]) for name in names if name not in groups):
        holders = groups  # No array stands beside them.
    if len(holders) != 1 or is_numbered(holders[0]):
        return tree
    inner = members.pop(holders[0])
    if type(tree.get(holders[0])) is dict and _is_one_episode(inner, options, where):
        return tree  # A dict of episodes that happens to have only one.
    return unboxed({**members, **inner}, options, where, depth + 1)


def _is_list_of_fields(items: list[Any]) -> bool:
    """Whether these are (states, actions, rewards), each a list, rather than steps or episodes.

    Steps would all begin alike, and so would episodes. The rows of one field are all alike.
    """
    if not 1 < len(items) <= _MOST_FIELDS:
        return False
    lists = [item for item in items if isinstance(item, list)]
    shapes = [shape_of(item) for item in items]
    if not lists or not all(shapes) or np.ptp([shape[0] for shape in shapes]) > 1:
        return False
    for rows in lists:
        if len({len(shape_of(row)) for row in rows}) > 1:
            return False
    kinds_of_row = {(len(shape), shape[-1]) for shape in shapes if len(shape) > 1}
    return len(kinds_of_row) > 1


def _is_one_field(items: list[Any]) -> bool:
    """Whether these are bare arrays that are all alike, and too many or uneven to be fields."""
    if not items or not all(isinstance(item, np.ndarray) and item.ndim for item in items):
        return False
    if len({item.shape[1:] for item in items}) > 1 or any(item.dtype.hasobject for item in items):
        return False
    return len(items) > _MOST_FIELDS or bool(np.ptp([len(item) for item in items]) > 1)


def _is_one_episode(tree: Mapping[Any, Any], options: FlatOptions, where: str) -> bool:
    """Whether a dict has observations, and no flag but on its last row."""
    fields = axes.by_our_names(leaves(tree, where), options.map)
    for name in paths.FLAGS:
        flags: Any = fields.get(name)
        if shape_of(flags) and (axes.is_ragged(flags) or np.any(flags[:-1])):
            return False
    return "observations" in fields


def split_number(name: str) -> tuple[str, str | None]:
    """Return the field and the episode that `obs_12` or `ep12_obs` names."""
    match = _NUMBERED.fullmatch(name)
    if not match:
        return name, None
    if match["after"]:
        return match["after"], match["before"] + match["number"]
    return match["before"] or "array", match["number"]


def by_number(names: Collection[str]) -> dict[str, dict[str, str]]:
    """Group `obs_1` with `act_1`. Return each episode's arrays by field, in natural order."""
    episodes: dict[str, dict[str, str]] = {}
    is_d3rlpy = "columns" in names and "num_episodes" in names
    for name in names:
        field, episode = split_number(name)
        match = _D3RLPY_MEMBER.fullmatch(name) if is_d3rlpy else None
        if match:
            field, episode = f"{match['field']}/{match['member']}", match["number"]
        if episode is not None:
            episodes.setdefault(episode, {})[field] = name
    return {f"episode {name}": episodes[name] for name in sorted(episodes, key=paths.natural_key)}


def numbered_arrays(
    names: Collection[str], shape_at: Callable[[str], Shape], options: FlatOptions
) -> dict[str, dict[str, str]]:
    """As `by_number`, unless the numbers count the columns of a vector, or nothing at all."""
    episodes = by_number(names)
    sample = list(episodes.values())[:2]
    if not sample or options.axes == "episodes,steps":
        return episodes
    if _are_fields_of_a_tuple(episodes.values(), shape_at):
        return {}
    known = with_aliases(sample[0], options.map)
    are_alike = len(sample) == 2 and sample[0].keys() == sample[1].keys()
    if not (are_alike or paths.under(known, "observations")):
        return {}

    sampled = chain.from_iterable(arrays.values() for arrays in sample)
    shapes = {shape_at(name) for name in sampled if shape_at(name)}
    if not shapes:
        return {}
    rows = {shape[:1] for shape in shapes}
    plain = with_aliases([name for name in names if not is_numbered(name)], {})
    if len(rows) == 1 and any(shape_at(name)[:1] in rows for name in plain.values()):
        return {}  # One `reward` beside `obs_0` and `obs_1`.
    are_columns = len(shapes) == 1 and len(min(shapes)) == 1
    has_own_steps = any(name in known for name in ("rewards", *paths.FLAGS))
    return episodes if has_own_steps or not are_columns else {}


def _are_fields_of_a_tuple(
    episodes: Collection[Mapping[str, str]], shape_at: Callable[[str], Shape]
) -> bool:
    """`arr_0` and `arr_1` are what `numpy.savez` was given no names for."""
    fields = set(chain.from_iterable(episodes))
    if fields not in ({"array"}, {"arr"}):
        return False
    (field,) = fields
    names = [arrays[field] for arrays in episodes][:_MOST_FIELDS]
    return len({shape_at(name)[1:] for name in names}) > 1


def _rows_as_episodes(
    values: Mapping[str, Any], fields: Mapping[str, Any], options: FlatOptions, where: str
) -> EpisodeTrees:
    observations = fields["observations"]
    episodes = _RowPerEpisode(where, values, len(observations))
    steps = _padded_steps(fields)
    name = axes.lengths_name(episodes.fields, options.map)
    if name is not None:
        stated = np.asarray(episodes.fields.pop(name))
        if steps is not None:
            episodes.padded_steps, episodes.lengths = steps, _lengths_in(stated, steps, where)
    elif steps is not None and options.axes == "episodes,steps" and options.boundaries != "flags":
        flags = axes.end_flags(values, options.map)
        episodes.padded_steps = steps
        episodes.lengths = _lengths_by_flags(flags, fields, steps, where)
    elif not options.axes and not isinstance(observations, list | tuple):
        flags = axes.end_flags(values, options.map)
        axes.confirm_episodes(flags, shape_of(observations), where)
    return episodes


def _padded_steps(fields: Mapping[str, Any]) -> int | None:
    """Return the number of steps that every episode has, if they all have one."""
    # Rewards may be one number per episode.
    names = ("actions", "rewards", "observations")
    stepped = next(fields[name] for name in names if len(shape_of(fields.get(name))) > 1)
    rows = items_of(stepped)
    sizes = {shape_of(row)[:1] for row in rows} if rows else {shape_of(stepped)[1:2]}
    return sizes.pop()[0] if len(sizes) == 1 and () not in sizes else None


def _lengths_in(stated: Array, steps: int, where: str) -> list[int]:
    """Read the lengths of padded episodes, or a mask of their real steps."""
    if stated.dtype.kind in "biuf":
        lengths = stated.reshape(len(stated), -1).sum(axis=1)
        if ((lengths >= 0) & (lengths <= steps)).all():
            return [int(length) for length in lengths]
    raise DataError(f"{where}: its lengths do not fit episodes of {steps:,} rows.")


def _lengths_by_flags(
    flags: BoolArray | None, fields: Mapping[str, Any], steps: int, where: str
) -> list[int]:
    """End each episode at its first flag, having made sure that only padding follows."""
    observations = fields["observations"]
    lengths = np.full(len(observations), steps)
    if flags is not None:
        if not axes.is_padding_after(flags, observations):
            raise DoubtError(
                where,
                "flags are set before the end of the second axis, and no padding follows them",
                Reading("each row holds several episodes", boundaries="flags"),
                _MASKED,
            )
        lengths = np.where(flags.any(axis=1), flags.argmax(axis=1) + 1, steps)
    for episode in np.flatnonzero(lengths == steps).tolist():
        if steps > 2 and _ends_in_zeros(fields, episode):
            fact = f"episode {episode} ends in rows of zeros"
            log.warning(DoubtError(where, fact, _MASKED).message)
            break
    return [int(length) for length in lengths]


def _ends_in_zeros(fields: Mapping[str, Any], episode: int) -> bool:
    for name in ("rewards", "actions", "observations"):
        if name in fields:
            rows = np.asarray(fields[name][episode])
            if rows.ndim and rows[-2:].any():
                return False
    return True
