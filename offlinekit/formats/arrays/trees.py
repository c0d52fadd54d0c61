"""The replay buffers of other libraries, which are told by the names of their attributes.

Finds the episodes in a tree that keeps them apart: as a list, a dict, or in every field.

A tree is what a file holds: nested dicts and lists, with a `Field` for each array left on disk.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, log
from offlinekit.base.types import BoolArray, Shape
from offlinekit.fields import paths
from offlinekit.fields.dtypes import as_text
from offlinekit.formats.arrays import axes
from offlinekit.formats.arrays.aliases import has_observations, with_aliases
from offlinekit.formats.arrays.axes import shape_of
from offlinekit.formats.arrays.episodes import EpisodeTrees, as_dict
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.arrays.order import Ring
from offlinekit.storage.numpy.trees import items_of, leaves, unwrapped

_SB3_ATTRIBUTES = {"buffer_size", "n_envs", "pos", "full", "observations"}
_SB3_ARRAYS = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts"),
    *("episode_starts", "returns", "values", "log_probs", "advantages", "action_masks"),
)


class Buffer(NamedTuple):
    """A buffer's arrays, without its settings, and how their rows are laid out."""

    arrays: Mapping[str, Any]
    rings: list[Ring]
    has_env_axis: bool


def buffer_in(tree: Any, where: str) -> Buffer | None:
    if not isinstance(tree, Mapping):
        return None
    if tree.keys() >= _SB3_ATTRIBUTES:
        return _stable_baselines(tree, where)
    if "maxsize" in tree or "metadata/attrs/maxsize" in tree:
        values = {n.removeprefix("metadata/attrs/"): v for n, v in leaves(tree, where).items()}
        if paths.under(values, "_meta/obs"):
            return _tianshou(values)
    return None


def _stable_baselines(buffer: Mapping[str, Any], where: str) -> Buffer:
    """A replay or rollout buffer of Stable-Baselines3: (slots, envs, ...), written at `pos`."""
    slots, envs, position = (int(buffer[name]) for name in ("buffer_size", "n_envs", "pos"))
    arrays = leaves({name: buffer[name] for name in _SB3_ARRAYS if name in buffer}, where)
    _warn_of_scaled_actions(buffer, where)
    if buffer.get("generator_ready"):
        # Training has flattened a rollout buffer's arrays to (envs * slots, ...), but for these.
        for name in arrays.keys() - {"rewards", "episode_starts"}:
            values = np.asarray(arrays[name])
            is_number = name in ("returns", "values", "log_probs", "advantages")
            row_shape = () if is_number else values.shape[1:]
            arrays[name] = values.reshape(envs, slots, *row_shape).swapaxes(0, 1)
    if not buffer["full"]:
        return Buffer(arrays, [Ring(position)], has_env_axis=True)
    # To save memory, it may write each next observation over the observation of the oldest row.
    spoilt = int(bool(buffer.get("optimize_memory_usage")))
    return Buffer(arrays, [Ring(slots, position % slots, spoilt=spoilt)], has_env_axis=True)


def _warn_of_scaled_actions(buffer: Mapping[str, Any], where: str) -> None:
    """SAC, TD3 and DDPG store each action as their policy gives it, and not as it was taken."""
    space = buffer.get("action_space")
    if "dones" in buffer and isinstance(space, Mapping) and "low" in space and "high" in space:
        low, high = np.ravel(space["low"]), np.ravel(space["high"])
        if (low != -1).any() or (high != 1).any():
            log.warning(
                f"{where}: Stable-Baselines3's algorithms store actions scaled to [-1, 1], and "
                f"they are read so. The environment's run from {low} to {high}: `edit` can scale "
                "them back."
            )


def without_next_group(tree: Any, where: str) -> Any:
    """Give usual names to a rollout of TorchRL, which has what each step led to under `next`."""
    if not isinstance(tree, Mapping) or ("next" not in tree and "next/done" not in tree):
        return tree
    if not (values := leaves(tree, where)).keys() >= {"next/done", "next/reward"}:
        return tree
    outcomes = ("reward", "done", "terminated", "truncated")
    arrays = {n: v for n, v in values.items() if n not in outcomes and not n.startswith("next/")}
    for name in paths.under(values, "next"):
        key = name.removeprefix("next/")
        if key in outcomes:
            flags = np.asarray(values[name])
            arrays[key] = flags[..., 0] if flags.ndim > 1 and flags.shape[-1] == 1 else flags
        elif paths.root_of(key) in ("observation", "state", "obs"):
            arrays[f"next_{key}"] = values[name]
    if "terminated" in arrays:
        arrays["truncated"] = arrays.get("truncated", arrays["done"] > arrays["terminated"])
        del arrays["done"]
    return arrays


def _tianshou(values: Mapping[str, Any]) -> Buffer:
    """A buffer of tianshou. A vector buffer has a ring for each environment, end to end."""
    slots = int(values["maxsize"])
    arrays = {
        name.removeprefix("_meta/"): values[name]
        for name in paths.under(values, "_meta")
        # In HDF5, an array of objects is the bytes of a pickle, which has no row per slot.
        if shape_of(values[name])[:1] == (slots,) or not name.startswith("_meta/info")
    }
    if arrays.keys() >= {"terminated", "truncated"}:
        arrays.pop("done", None)
    if "_offset" in values:
        starts, sizes, lasts = (
            np.asarray(values[n]) for n in ("_offset", "_lengths", "last_index")
        )
        positions = lasts - starts + 1
    else:
        starts, sizes = np.array([0]), np.array([values["_size"]])
        positions = np.array([values.get("_insertion_idx", values.get("_index", 0))])
    capacities = np.diff(starts, append=slots)
    oldest = np.where(sizes == capacities, positions % capacities, 0)
    rings = [Ring(*map(int, ring)) for ring in zip(sizes, oldest, starts, strict=True)]
    return Buffer(arrays, rings, has_env_axis=False)


_NUMBERED = re.compile(r"(?P<before>\D*?)[-_. ]*(?P<number>\d+)[-_. ]*(?P<after>\D*)")
# d3rlpy numbers the members of a tuple observation too: `observations_12_0`.
_D3RLPY_MEMBER = re.compile(r"(?P<field>\D+)_(?P<number>\d+)_(?P<member>\d+)")
# A tuple with more members than this is taken for steps or episodes.
_MOST_FIELDS = 8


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
        self.fields = {n: v for n, v in values.items() if axes.shape_of(v)[:1] == (count,)}
        shared = {name: value for name, value in values.items() if name not in self.fields}
        super().__init__(where, episode_names(count), shared)
        self.padded_steps = 0
        self.lengths: list[int] = []

    def tree(self, index: int) -> Any:
        tree = {name: items[index] for name, items in self.fields.items()}
        if not self.lengths:
            return tree
        return {name: self._unpadded(value, self.lengths[index]) for name, value in tree.items()}

    def _unpadded(self, value: Any, steps: int) -> Any:
        for final_rows in (0, 1):
            if axes.shape_of(value)[:1] == (self.padded_steps + final_rows,):
                return value[: steps + final_rows]
        return value


def episode_names(count: int) -> list[str]:
    return [f"episode {index}" for index in range(count)]


def is_numbered(name: str) -> bool:
    return any(character.isdigit() for character in name)


def episodes_in(tree: Any, options: FlatOptions, where: str) -> EpisodeTrees | None:
    """Return the episodes of a tree; None if it is flat, with a row per step."""
    if (items := items_of(tree)) is not None:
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


def _names_observations(value: Any, given: Mapping[str, str]) -> bool:
    if not isinstance(value, Mapping):
        return False
    return has_observations((paths.root_of(as_text(key)) for key in value), given)


def _among_members(
    members: dict[str, Any], options: FlatOptions, where: str
) -> EpisodeTrees | None:
    """Find a dict of episodes, numbered arrays, or a list of episodes under some key."""
    names = [name for name, value in members.items() if _names_observations(value, options.map)]
    names = names or _numbered_alike(members)
    if names:
        trees = {name: members.pop(name) for name in sorted(names, key=paths.natural_key)}
        return ListedEpisodes(where, trees, members)

    if numbered := numbered_arrays(members, lambda name: axes.shape_of(members[name]), options):
        trees = {
            episode: {field: members.pop(name) for field, name in arrays.items()}
            for episode, arrays in numbered.items()
        }
        return ListedEpisodes(where, trees, members)
    name = _only_list(members, options.map)
    if name is not None and axes.are_episodes(members[name], options, where):
        return _listed(members.pop(name), members, where)
    if ragged := [rows for rows in members.values() if axes.is_ragged(rows)]:
        return _RowPerEpisode(where, members, len(ragged[0]))
    return None


def _numbered_alike(members: Mapping[str, Any]) -> list[str]:
    """Return the numbered members that are dicts with the same keys, or else lists of steps."""
    numbered = {name: value for name, value in members.items() if is_numbered(name)}
    dicts = [name for name, value in numbered.items() if isinstance(value, Mapping)]
    if len(dicts) > 1 and len({frozenset(members[name]) for name in dicts}) == 1:
        return dicts
    firsts = {
        name: value[0] for name, value in numbered.items() if isinstance(value, list) and value
    }
    lists = [name for name, first in firsts.items() if isinstance(first, Mapping | tuple)]
    return lists if len(lists) > 1 else []


def _only_list(members: Mapping[str, Any], given: Mapping[str, str]) -> str | None:
    """Return the name of the one member that is a list of steps or of episodes."""
    lists = {n: v for n, v in members.items() if isinstance(v, list) and v}
    names = [name for name, items in lists.items() if _names_observations(items[0], given)]
    if not names:
        # A list of tuples beside other arrays as long is a field, whose rows are the tuples.
        rows = [axes.shape_of(value)[:1] for value in members.values()]
        names = [
            name
            for name, items in lists.items()
            if isinstance(items[0], Mapping | tuple | list) and rows.count((len(items),)) == 1
        ]
    return names[0] if len(names) == 1 else None


def unboxed(tree: Any, options: FlatOptions, where: str, depth: int = 0) -> Any:
    """Return the data of a tree that only wraps it, as an agent's object does its buffer.

    What stands beside the data, such as the buffer's position, is kept beside it.
    """
    if _is_list_of_fields(items := items_of(tree) or []):
        return dict(enumerate(items))
    if _is_one_field(items):
        return {"array": items}
    if not isinstance(tree, Mapping) or has_observations(map(as_text, tree), options.map):
        return tree
    if depth > limits.MAX_NESTING:
        return tree  # It holds itself, and is refused for that later.
    members = _members(tree)
    if members.keys() == {"tensors"}:  # torch's TensorDataset.
        return members["tensors"]
    groups = [n for n, value in members.items() if isinstance(value, Mapping) and n != "metadata"]
    holders = [name for name in groups if _names_observations(members[name], options.map)]
    if not holders and (name := _only_list(members, options.map)) is not None:
        items = members.pop(name)
        while items[-1] is None:  # The unfilled slots of a preallocated list.
            items = items[:-1]
        if axes.are_episodes(items, options, where):
            return tree
        return {**members, **as_dict(items, where)}

    beside = members.keys() - {*groups, "metadata"}
    if not holders and not any(axes.shape_of(members[name]) for name in beside):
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
    if not 1 < len(items) <= _MOST_FIELDS or not any(isinstance(item, list) for item in items):
        return False
    shapes = [axes.shape_of(item) for item in items]
    if not all(shapes) or np.ptp([shape[0] for shape in shapes]) > 1:
        return False
    lists = (item for item in items if isinstance(item, list))
    are_even = all(len({len(axes.shape_of(row)) for row in rows}) == 1 for rows in lists)
    return are_even and len({(len(shape), shape[-1]) for shape in shapes if shape[1:]}) > 1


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
    for flag in (fields[name] for name in paths.FLAGS if name in fields):
        if axes.shape_of(flag) and (axes.is_ragged(flag) or np.any(flag[:-1])):
            return False
    return "observations" in fields


def split_number(name: str) -> tuple[str, str | None]:
    """Return the field and the episode that `obs_12` or `ep12_obs` names."""
    if not (match := _NUMBERED.fullmatch(name)):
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
        if is_d3rlpy and (match := _D3RLPY_MEMBER.fullmatch(name)):
            field, episode = f"{match['field']}/{match['member']}", match["number"]
        if episode is not None:
            episodes.setdefault(episode, {})[field] = name
    return {f"episode {name}": episodes[name] for name in sorted(episodes, key=paths.natural_key)}


def numbered_arrays(
    names: Collection[str], shape_of: Callable[[str], Shape], options: FlatOptions
) -> dict[str, dict[str, str]]:
    """As `by_number`, unless the numbers count the columns of a vector, or nothing at all."""
    episodes = by_number(names)
    sample = [*episodes.values()][:2]
    if not sample or options.axes == "episodes,steps":
        return episodes
    fields = {field for arrays in episodes.values() for field in arrays}
    if fields in ({"array"}, {"arr"}):  # `arr_0` is what `numpy.savez` was given no name for.
        members = (name for arrays in episodes.values() for name in arrays.values())
        if len({shape_of(name)[1:] for name in islice(members, _MOST_FIELDS)}) > 1:
            return {}  # They are the fields of a tuple.
    known = with_aliases(sample[0], options.map)
    are_alike = len(sample) == 2 and sample[0].keys() == sample[1].keys()
    if not (are_alike or paths.under(known, "observations")):
        return {}
    shapes = {shape_of(name) for arrays in sample for name in arrays.values()} - {()}
    plain = with_aliases((name for name in names if not is_numbered(name)), {})
    rows = {shape[:1] for shape in shapes}
    if len(rows) == 1 and any(shape_of(name)[:1] in rows for name in plain.values()):
        return {}  # One `reward` beside `obs_0` and `obs_1`.
    are_columns = len(shapes) == 1 and len(min(shapes)) == 1
    has_own_steps = not known.keys().isdisjoint(("rewards", *paths.FLAGS))
    return episodes if shapes and (has_own_steps or not are_columns) else {}


def _rows_as_episodes(
    values: Mapping[str, Any], fields: Mapping[str, Any], options: FlatOptions, where: str
) -> EpisodeTrees:
    observations = fields["observations"]
    episodes = _RowPerEpisode(where, values, len(observations))
    steps = _padded_steps(fields)
    if (name := axes.lengths_name(episodes.fields, options.map)) is not None:
        lengths = np.asarray(episodes.fields.pop(name))
        if steps is None:
            return episodes
        if lengths.dtype.kind in "biuf":  # It may also be a mask of the real steps.
            lengths = lengths.reshape(len(lengths), -1).sum(axis=1)
        if lengths.dtype.kind not in "iuf" or not ((lengths >= 0) & (lengths <= steps)).all():
            raise DataError(f"{where}: its lengths do not fit episodes of {steps:,} rows.")
    elif steps is not None and options.axes == "episodes,steps" and options.boundaries != "flags":
        lengths = _lengths_by_flags(axes.end_flags(values, options.map), fields, steps, where)
    else:
        if not (options.axes or isinstance(observations, list | tuple)):
            flags = axes.end_flags(values, options.map)
            axes.confirm_episodes(flags, axes.shape_of(observations), where)
        return episodes
    episodes.padded_steps, episodes.lengths = steps, lengths.astype(np.int64).tolist()
    return episodes


def _padded_steps(fields: Mapping[str, Any]) -> int | None:
    """Return the number of steps that every episode has, if they all have one."""
    # Rewards may be one number per episode.
    present = (fields[name] for name in ("actions", "rewards", "observations") if name in fields)
    stepped = next(value for value in present if len(axes.shape_of(value)) > 1)
    rows: Sequence[Any] | None = items_of(stepped)
    sizes = {axes.shape_of(row)[:1] for row in rows} if rows else {axes.shape_of(stepped)[1:2]}
    return sizes.pop()[0] if len(sizes) == 1 and () not in sizes else None


def _lengths_by_flags(
    flags: BoolArray | None, fields: Mapping[str, Any], steps: int, where: str
) -> Any:
    """End each episode at its first flag, having made sure that only padding follows."""
    observations = fields["observations"]
    lengths = np.full(len(observations), steps)
    if flags is not None:
        if not axes.is_padding_after(flags, observations):
            raise DataError(
                f"{where}: flags are set before the end of the second axis, and what follows them "
                "is no padding. If each row holds several episodes, add --boundaries flags; if an "
                "array tells the real steps, add --map episode_lengths=NAME."
            )
        lengths = np.where(flags.any(axis=1), flags.argmax(axis=1) + 1, steps)
    for episode in np.flatnonzero(lengths == steps).tolist() if steps > 2 else ():
        names = (name for name in ("rewards", "actions", "observations") if name in fields)
        tails = (np.asarray(fields[name][episode]) for name in names)
        if not any(tail.ndim and tail[-2:].any() for tail in tails):
            log.warning(
                f"{where}: episode {episode} ends in rows of zeros, which are read as steps. If an "
                "array tells the real steps, add --map episode_lengths=NAME."
            )
            break
    return lengths
