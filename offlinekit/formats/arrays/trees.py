"""Finds the episodes in a tree that keeps them apart: as a list, a dict, or in every field.

A tree is what a file holds: nested dicts and lists, with a `Field` for each array left on disk.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, log
from offlinekit.base.types import Array, BoolArray, IndexArray, Shape
from offlinekit.fields import paths, views
from offlinekit.fields.dtypes import as_text
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import UNSTATED
from offlinekit.formats.arrays import axes
from offlinekit.formats.arrays.aliases import has_observations, with_aliases
from offlinekit.formats.arrays.axes import names_observations, shape_of
from offlinekit.formats.arrays.doubts import DoubtError, Reading
from offlinekit.formats.arrays.envs import EnvByEnv
from offlinekit.formats.arrays.episodes import EpisodeTrees, as_dict
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.storage.cache import LruCache
from offlinekit.storage.inputs import reading
from offlinekit.storage.numpy.trees import items_of, leaves, unwrapped

_NUMBERED = re.compile(r"(?P<before>\D*?)[-_. ]*(?P<number>\d+)[-_. ]*(?P<after>\D*)")
# d3rlpy numbers the members of a tuple observation too: `observations_12_0`.
_D3RLPY_MEMBER = re.compile(r"(?P<field>\D+)_(?P<number>\d+)_(?P<member>\d+)")
# A tuple with more members than this is taken for steps or episodes.
_MOST_FIELDS = 8
_MASKED = Reading("an array tells the real steps", map={"episode_lengths": "NAME"})


class ListedEpisodes(EpisodeTrees):
    """Episodes that came out of one file, each a tree of its own."""

    may_be_steps = True

    def __init__(self, where: str, trees: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
        super().__init__(where, [*trees], shared)
        self.trees = [*trees.values()]

    def tree(self, index: int) -> Any:
        return self.trees[index]


class _RowPerEpisode(EpisodeTrees):
    """Fields that each have an item per episode.

    If the episodes were all padded to `padded_steps`, `lengths` has their real steps.
    """

    has_used_lengths = True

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
                count = self.lengths[index] + final_rows
                item = views.first_rows(item, count) if isinstance(item, Field) else item[:count]
        if isinstance(items, Field) and items.description != UNSTATED and item.ndim > 1:
            return views.with_description(ArrayField(item), items.description)
        return item


class _Unbatched(EpisodeTrees):
    """The episodes of parts, such as files, that may each hold a batch of them."""

    has_used_lengths = True

    def __init__(self, parts: EpisodeTrees, options: FlatOptions) -> None:
        self.parts, self.options = parts, options
        self._batches: LruCache[EpisodeTrees] = LruCache(1)
        # For each episode, its part and its place in that.
        self.places: list[tuple[int, int]] = []
        names = []
        for part, name in enumerate(parts.names):
            for index, inner in enumerate(self._batch(part).names):
                self.places.append((part, index))
                names.append(f"{name}: {inner}" if inner else name)
        super().__init__(parts.where, names, parts.shared)

    def _batch(self, part: int) -> EpisodeTrees:
        return self._batches.get(part, lambda: self._open(part))

    def _open(self, part: int) -> EpisodeTrees:
        where = self.parts.place(part)
        with reading(where):
            tree = unboxed(self.parts.whole(part), self.options, where)
            batch = episodes_in(tree, self.options, where)
        return batch or ListedEpisodes(where, {"": tree}, {})

    def tree(self, index: int) -> Any:
        part, inner = self.places[index]
        return self._batch(part).tree(inner)

    def files(self, index: int) -> Iterable[Path]:
        return self.parts.files(self.places[index][0])


def unbatched(parts: EpisodeTrees, index: int, options: FlatOptions) -> EpisodeTrees | None:
    """Return the episodes in all the parts, if this part is a batch of them, and not flat."""
    where = parts.place(index)
    tree = unboxed(parts.whole(index), options, where)
    if isinstance(parts, _Unbatched | _RowPerEpisode) or not episodes_in(tree, options, where):
        return None
    return _Unbatched(parts, options)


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
    if "observations" not in fields:
        return None
    if _is_time_major(values, fields, options, where):
        values = _by_second_axis(values, shape_of(fields["observations"]))
        return _rows_as_episodes(values, axes.by_our_names(values, options.map), options, where)
    if axes.has_row_per_episode(values, fields, options, where):
        return _rows_as_episodes(values, fields, options, where)
    return None


def _is_time_major(
    values: Mapping[str, Any], fields: Mapping[str, Any], options: FlatOptions, where: str
) -> bool:
    """Whether padded arrays are (steps, episodes, ...), by their lengths or their mask."""
    stated: Any = values.get(axes.lengths_name(values, options.map) or "")
    shape, observed = shape_of(stated), shape_of(fields["observations"])
    if len(observed) < 3 or not shape or options.axes in ("steps", "episodes,steps"):
        return False
    if isinstance(fields["observations"], list | tuple):
        return False
    if len(shape) == 1 or shape[1] == 1:
        if shape[0] != observed[1] or np.sum(stated) == observed[0]:
            return False
        if observed[0] != observed[1]:
            return True
    else:
        is_real = np.asarray(stated).reshape(shape[:2]) != 0
        runs_down, runs_across = _has_leading_ones(is_real.T), _has_leading_ones(is_real)
        if not (runs_down and runs_across):
            return runs_down
    # The arrays are square, or the episodes are sorted by their lengths.
    time = 0 if options.axes else axes.moves_along(fields)
    if time is None:
        raise DoubtError(
            where,
            f"its arrays have two leading axes, {observed[:2]}, and its lengths fit either",
            Reading("the first is the episodes", axes="episodes,steps"),
            Reading("the first is the steps", axes="steps,envs"),
        )
    return time == 0


def _has_leading_ones(mask: BoolArray) -> bool:
    """Whether no row of a mask is set again once it has been clear."""
    return not (mask[:, 1:] > mask[:, :-1]).any()


def _by_second_axis(values: Mapping[str, Any], observed: Shape) -> dict[str, Any]:
    """Turn each array of (steps, episodes, ...) into a list with the rows of each episode."""
    result = dict(values)
    for name, value in values.items():
        shape = shape_of(value)
        if shape[1:2] != observed[1:2] or observed[0] - shape[0] not in (0, 1):
            continue
        rows = EnvByEnv(value if isinstance(value, Field) else ArrayField(np.asarray(value)))
        starts = np.arange(shape[1]) * shape[0]
        runs = [views.Runs(np.array([start]), np.array([shape[0]])) for start in starts]
        result[name] = [views.take(rows, run) for run in runs]
    return result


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
        return episodes

    is_listed = isinstance(observations, list | tuple)
    if is_listed and options.axes != "episodes,steps":
        return episodes
    flags = axes.end_flags(values, options.map)
    if not options.axes:
        axes.confirm_episodes(flags, fields, where)
    if steps is not None and options.boundaries != "flags":
        lengths = _lengths_by_flags(flags, fields, steps, where)
        episodes.padded_steps, episodes.lengths = (
            steps,
            _without_zeros(lengths, fields, steps, where),
        )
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
        rows = stated.reshape(len(stated), -1)
        lengths = rows.sum(axis=1)
        is_mask = rows.shape[1] > 1
        if is_mask and not _has_leading_ones(rows != 0):
            raise DataError(
                f"{where}: its mask of real steps is set again after some padding. Save each "
                "episode's steps first, and its padding after them."
            )
        if ((lengths >= 0) & (lengths <= steps)).all():
            return [int(length) for length in lengths]
    raise DataError(f"{where}: its lengths do not fit episodes of {steps:,} rows.")


def _lengths_by_flags(
    flags: BoolArray | None, fields: Mapping[str, Any], steps: int, where: str
) -> IndexArray:
    """End each episode at its first flag, having made sure that only padding follows."""
    observations = fields["observations"]
    if flags is None:
        return np.full(len(observations), steps)
    if not axes.is_padding_after(flags, observations):
        raise DoubtError(
            where,
            "flags are set before the end of the second axis, and no padding follows them",
            Reading("each row holds several episodes", boundaries="flags"),
            _MASKED,
        )
    return np.where(flags.any(axis=1), flags.argmax(axis=1) + 1, steps)


def _without_zeros(
    lengths: IndexArray, fields: Mapping[str, Any], steps: int, where: str
) -> list[int]:
    """Leave out the rows at an episode's end that are zeros, or NaN, in every array."""
    result: list[int] = lengths.tolist()
    for episode in np.flatnonzero(lengths == steps).tolist():
        filled = _filled_steps(fields, episode, steps)
        if filled in (0, steps):
            continue
        first = np.asarray(fields["observations"][episode][0])
        if first.dtype.kind == "f" and first.size > 1:
            result[episode] = filled
        elif filled < steps - 1:
            # State 0, action 0 and no reward can be a step of a small world.
            fact = f"episode {episode} ends in rows of zeros"
            raise DoubtError(where, fact, _MASKED, Reading("they are steps", boundaries="flags"))
    if result != lengths.tolist():
        log.info(f"{where}: the rows of zeros at the ends of episodes are left out, as padding.")
    return result


def _filled_steps(fields: Mapping[str, Any], episode: int, steps: int) -> int:
    """Return the number of steps up to the last that is not all zeros."""
    filled = 0
    for name in ("rewards", "actions", "observations"):
        if filled == steps or len(shape_of(fields.get(name))) < 2:
            continue
        rows = np.asarray(fields[name][episode])
        if rows.dtype.kind not in "biuf":
            return steps
        is_filled = np.nan_to_num(rows).reshape(len(rows), -1).any(axis=1)
        final_rows = len(rows) - steps
        if is_filled.any():
            filled = max(filled, int(np.flatnonzero(is_filled)[-1]) + 1 - final_rows)
    return filled
