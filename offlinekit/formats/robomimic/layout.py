"""Which arrays of a file's demos are the observations, actions, rewards and flags."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array
from offlinekit.fields import paths
from offlinekit.fields.field import Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.advice import UnknownNamesError
from offlinekit.formats.arrays.names import renamed, with_joined
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.storage.hdf5.tree import Group, Leaf

# robomimic's own name for observations that are one array.
FLAT = "flat"
# Isaac Lab records `states` after each step, and the state before the first one here.
INITIAL_STATE = "initial_state"
# The episode column that holds each demo's name.
DEMO_NAME = "attrs/demo_name"
# Our name for each part of a demo -> robomimic's.
OWN_NAMES = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "actions",
    "rewards": "rewards",
    "terminals": "dones",
}
# Isaac Lab Mimic keeps its annotations among the observations. Some are made from the very action
# that a policy is to predict, so they are read as infos.
ANNOTATIONS = ("obs/datagen_info", "next_obs/datagen_info")
_PARTS = (*OWN_NAMES, "timeouts")
_ONE_NUMBER_PER_STEP = ("rewards", *paths.FLAGS)


@dataclass(frozen=True)
class Layout:
    """The same for all the demos of a file, so that one which lacks an array counts as bad.

    Attributes:
        names: Our path for an array or group -> the file's. Whatever is not listed is an info.
            An empty name says that the file has no such field, as `--map rewards=` does.
        has_joins: Whether some names are globs or lists, whose arrays `with_joined` makes.
    """

    names: Mapping[str, str]
    has_joins: bool
    # Every demo asks about the same few arrays, several times over.
    _our_paths: dict[str, str] = field(default_factory=dict)
    _stored_paths: dict[str, str] = field(default_factory=dict)

    @property
    def observations(self) -> str | None:
        return self.names.get("observations")

    def disowns(self, stored: str) -> bool:
        """Whether `--map` says that there is no such field as this array would be."""
        if all(self.names.values()):
            return False
        is_named = any(stored == paths.root_of(theirs) for theirs in self.names.values())
        absent = (OWN_NAMES.get(ours, ours) for ours, theirs in self.names.items() if not theirs)
        return not is_named and stored in absent

    def our_path(self, stored: str) -> str:
        if stored not in self._our_paths:
            self._our_paths[stored] = self._renamed(stored)
        return self._our_paths[stored]

    def _renamed(self, stored: str) -> str:
        ours_of = {theirs: ours for ours, theirs in sorted(self.names.items()) if theirs}
        return _moved(stored, ours_of) or f"infos/{stored}"

    def stored_path(self, path: str) -> str:
        if path not in self._stored_paths:
            self._stored_paths[path] = self._named_back(path)
        return self._stored_paths[path]

    def _named_back(self, path: str) -> str:
        theirs_of = {ours: theirs for ours, theirs in self.names.items() if theirs}
        return _moved(path, theirs_of) or path.removeprefix("infos/")


def _moved(path: str, new_names: Mapping[str, str]) -> str | None:
    """Return a path under the new name of the group that holds it, or None if none does."""
    groups = [group for group in new_names if paths.is_under(path, group)]
    if not groups:
        return None
    group = max(groups, key=len)  # The innermost, so that a member can leave its group.
    return new_names[group] + path.removeprefix(group)


def layout_of(data: Group, demos: Sequence[str], options: FlatOptions) -> Layout:
    """Choose each part's array: by `--map`, else by robomimic's name, else by a usual one."""
    found, given, where = _members(data, demos), options.map, data.file.name
    has_joins = False
    if given and found:
        stored = _arrays(found)
        joined = with_joined(stored, given, where)
        renamed(joined, given, where)  # It refuses a name that is not there.
        has_joins = joined.keys() != stored.keys()
        following = f"next_{given.get('observations')}"
        if following in joined and following not in stored:
            given = {**given, "next_observations": following}
    own = {"observations": ["obs"], "actions": ["actions", "action_dict"]}
    chosen = dict(given)
    for ours, candidates in own.items():
        free = [name for name in candidates if name in found and name not in given.values()]
        if free and not paths.under(given, ours):
            chosen[ours] = free[0]

    # Beside robomimic's own names, `r` or `d` is more likely a radius or a distance.
    usual = [name for name in found if len(name) > 1 or "obs" not in found]
    names = aliases.with_aliases(usual, chosen)
    telling = found.get(names.get("actions", ""), found.get(names.get("observations", "")))
    for ours in _ONE_NUMBER_PER_STEP:
        theirs = names.get(ours, "")
        is_guess = theirs not in ("", OWN_NAMES.get(ours), given.get(ours))
        if is_guess and not _is_number_per_step(found[theirs], telling):
            usual.remove(theirs)
    names = aliases.with_aliases(usual, chosen)
    names = {ours: theirs for ours, theirs in names.items() if ours in given or ours in _PARTS}
    if found and not paths.under(names, "observations"):
        raise UnknownNamesError.among(_arrays(found), names, options, where, where)

    # A later demo may have what the ones looked at lack.
    for ours in ("next_observations", "rewards", "terminals"):
        is_free = not paths.under(names, ours) and OWN_NAMES[ours] not in names.values()
        if is_free and (ours != "next_observations" or names.get("observations") == "obs"):
            names[ours] = OWN_NAMES[ours]
    obs = found.get("obs")
    if names.get("observations") == "obs" and isinstance(obs, Group) and obs.names() == [FLAT]:
        names["observations"] = f"obs/{FLAT}"
        if names.get("next_observations") == "next_obs":
            names["next_observations"] = f"next_obs/{FLAT}"
    if names.get("observations") == "obs":
        for group in ANNOTATIONS:
            if not paths.under(names.values(), group):
                names[f"infos/{group}"] = group
    return Layout(names, has_joins)


def _members(data: Group, demos: Sequence[str]) -> dict[str, Group | Leaf]:
    """Return the members that are not empty, of the demos up to one with `obs` and `actions`."""
    found: dict[str, Group | Leaf] = {}
    for name in demos:
        with suppress(DataError):  # The scan reports it.
            _add_members(data.group(name), found)
        if "obs" in found and "actions" in found:
            break
    return found


def _add_members(demo: Group, found: dict[str, Group | Leaf]) -> None:
    for name in demo.names():
        if name in found:
            continue
        with suppress(DataError):
            node = demo[name]
            is_filled = node.names() if isinstance(node, Group) else rows_of(node)
            if is_filled:
                found[name] = node


def _arrays(members: Mapping[str, Group | Leaf]) -> dict[str, Field | Array]:
    arrays: dict[str, Field | Array] = {}
    for name, node in members.items():
        leaves = node.leaves() if isinstance(node, Group) else {"": node}
        arrays |= {f"{name}/{path}".rstrip("/"): leaf for path, leaf in leaves.items()}
    return arrays


def rows_of(node: Group | Leaf) -> int:
    """Return the rows of an array, or of the first array in a group that has any."""
    leaves = [node] if isinstance(node, Leaf) else node.leaves().values()
    return next((leaf.shape[0] for leaf in leaves if leaf.shape and leaf.shape[0]), 0)


def _is_number_per_step(node: Group | Leaf, telling: Group | Leaf | None) -> bool:
    """Tell a `reward` for each step from a demo's total, by the rows of the actions or the like."""
    is_column = isinstance(node, Leaf) and node.shape[1:] in ((), (1,))
    return is_column and telling is not None and rows_of(telling) - rows_of(node) in (0, 1)
