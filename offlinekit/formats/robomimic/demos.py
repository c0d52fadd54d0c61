"""The demos of one file, as episodes."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, Setting
from offlinekit.base.types import Array
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.formats.arrays import aliases
from offlinekit.formats.arrays.names import NamedArrays, settle_terminals, with_joined
from offlinekit.formats.arrays.rows import drop_dummy_rows
from offlinekit.formats.assemble import ArrayEpisode, Episode, Episodes
from offlinekit.formats.robomimic.attributes import columns_of
from offlinekit.formats.robomimic.layout import DEMO_NAME, INITIAL_STATE, layout_of, rows_of
from offlinekit.formats.robomimic.options import DemoOptions
from offlinekit.storage.cache import LruCache
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf
from offlinekit.storage.media.pictures import recognised

# A demo whose `num_samples` disagrees with its arrays has it in this column, for the reader to see.
WRONG_COUNT = "attrs/num_samples"

# Whatever their length, the former have a row per step, and the latter one value for the demo.
_PER_STEP = ("obs", "next_obs", "states", "actions_abs", "action_dict", "datagen_info")
_PER_DEMO = (INITIAL_STATE, "src_demo_inds")
# An unknown array with the wrong number of rows is a value of the demo up to this size.
_LARGEST_VALUE_BYTES = 64 << 10
# From this size on, finding an array's chunks costs less than inflating them through h5py.
_LARGE_BYTES = 1 << 20


class Demos(Episodes):
    """The groups under `data`, in the order of their numbers.

    Args:
        prefix: Put before each demo's name, where the file is one of several in a folder.
    """

    most_open = 16

    def __init__(self, file: Hdf5File, options: DemoOptions, prefix: str = "") -> None:
        self.file, self.options = file, options
        self._data: LruCache[Group] = LruCache(1)
        self.groups = sorted(filter(self._is_demo, self.data.names()), key=paths.natural_key)
        self.layout = layout_of(self.data, self.groups, options.flat)
        super().__init__(file.name, [prefix + name for name in self.groups])

    @property
    def data(self) -> Group:
        return self._data.get(None, lambda: self.file.root.group("data"))

    def close(self) -> None:
        self._data.clear()

    def _is_demo(self, name: str) -> bool:
        if name.startswith("demo") and name[-1].isdigit():
            return True
        telling = ("obs", "observations", "states", "actions", "action")
        node = self.data[name]
        return isinstance(node, Group) and any(key in node for key in telling)

    def demo(self, index: int) -> "Demo":
        return Demo(self.data.group(self.groups[index]), self)

    def open(self, index: int) -> Episode:
        demo, options = self.demo(index), self.options
        if not options.flat.has_dummy_rows:
            return demo
        rows, named = demo.rows_of("observations"), NamedArrays(demo.group.where, {})
        for path in demo.paths():
            # What is not wanted is never read, but must be there for `--drop` to match.
            unread = views.Constant((0,), 0, np.uint8)
            named.fields[path] = demo.array(path) if options.wants(path) else unread
        if rows > 1:
            drop_dummy_rows(named, np.array([rows]), options.flat)
        return ArrayEpisode(named.fields, demo.columns(), max(0, rows - 1))

    def place(self, index: int) -> str:
        return f"{self.where}: data/{self.groups[index]}"


class Demo(Episode):
    def __init__(self, group: Group, demos: Demos) -> None:
        self.group, self._layout, self._options = group, demos.layout, demos.options
        self._leaves: dict[str, Leaf] = {}
        self._arrays: dict[str, Field] = {}
        self._dropped: list[str] = []

    @cached_property
    def _attrs(self) -> dict[str, Array]:
        return self.group.attrs()

    @cached_property
    def _members(self) -> dict[str, Leaf]:
        """Every array that is not dropped, by its path in the demo."""
        members = self.group.leaves(lambda s: self._layout.disowns(s) or self._is_dropped(s))
        self._leaves |= members
        return members

    @cached_property
    def _steps(self) -> dict[str, Field]:
        """The arrays that have a row per step, once the globs and lists of `--map` are joined."""
        arrays = {name: leaf for name, leaf in self._members.items() if self._is_per_step(name)}
        if not self._layout.has_joins:
            return {**arrays}
        joined = with_joined({**arrays}, self._options.map, self.group.where)
        return {name: field for name, field in joined.items() if isinstance(field, Field)}

    def _is_dropped(self, stored: str) -> bool:
        """An array that `--drop` names is not even opened, so that it cannot be in the way."""
        if not self._options.drop or self._layout.has_joins or paths.root_of(stored) in _PER_DEMO:
            return False
        path, drop = self._layout.our_path(stored), self._options.drop
        if any(name.startswith(f"{stored}/") for name in self._layout.names.values()):
            return False  # It holds a field that goes by another name, as `obs` holds `obs/flat`.
        matching = [pattern for pattern in drop if paths.matches(path, pattern)]
        # A pattern that names something inside must find it, or it would be taken for a typo.
        names_inside = any(p.startswith(f"{path}/") and p not in matching for p in drop)
        if not matching or names_inside or self._options.wants(path):
            return False
        self._dropped.append(path)
        return True

    @cached_property
    def _stated_length(self) -> int | None:
        stated = self._attrs.get("num_samples")
        # Isaac Lab states 0 for a demo without actions.
        if stated is None or stated.size != 1 or stated.dtype.kind not in "iuf" or not stated.any():
            return None
        return int(stated.item())

    @cached_property
    def _length(self) -> int:
        """The arrays decide. `num_samples` only tells T from T+1 where all may have a final row."""
        for root in ("actions", "terminals", "rewards"):
            rows = self.rows_of(root)
            if rows:
                return rows
        rows = self.rows_of("observations") or self._rows_at("states")
        return rows - 1 if self._stated_length == rows - 1 else rows

    def rows_of(self, root: str) -> int:
        """Return the rows of the arrays under one of our names, or 0 if there are none."""
        for path in paths.under(self._layout.names, root):
            stored = self._layout.names[path]
            rows = self._rows_at(stored) if stored else 0
            if rows:
                return rows
        return 0

    def _rows_at(self, stored: str) -> int:
        leaves = [self._members[name] for name in aliases.members(stored, self._members)]
        if leaves:
            return next(filter(None, map(rows_of, leaves)), 0)
        # A dropped array counts too, as the length must not depend on what is read.
        with suppress(DataError):
            return rows_of(self.group[stored])
        return 0

    def length(self) -> int:
        return self._length

    def paths(self) -> list[str]:
        found = [*map(self._layout.our_path, self._steps), *self._dropped]
        for path in filter(self._options.wants, paths.under(found, "next_observations")):
            if path.removeprefix("next_") not in found and self.array(path).shape[:1] != (0,):
                raise DataError(
                    "{where} has {stored}, but no such observation. Leave it out with {drop}.",
                    where=self.group.where,
                    stored=self._layout.stored_path(path),
                    drop=Setting("drop", path),
                )
        for path in filter(self._options.wants, paths.under(found, "actions")):
            # Any other array may end with a value after the last step, but not an action.
            if self.array(path).shape[:1] == (self._length + 1,):
                raise DataError(
                    f"{self.group.where} has {self._length + 1:,} rows of {path} for "
                    f"{self._length:,} steps."
                )
        return found

    def _is_per_step(self, stored: str) -> bool:
        leaf, root = self._members[stored], paths.root_of(stored)
        if not self._layout.our_path(stored).startswith("infos/"):
            return True
        # Where there is no simulator, `states` is empty.
        if root in _PER_DEMO or not leaf.shape or leaf.shape[0] == 0:
            return False
        has_rows = leaf.shape[0] - self._length in (0, 1)
        return has_rows or root in _PER_STEP or leaf.stored_bytes > _LARGEST_VALUE_BYTES

    def array(self, path: str) -> Field:
        if path not in self._arrays:
            self._arrays[path] = self._open_array(path)
        return self._arrays[path]

    def _open_array(self, path: str) -> Field:
        stored = self._layout.stored_path(path)
        leaf = self._steps[stored] if self._layout.has_joins else self._leaf(stored)
        if not isinstance(leaf, Leaf):
            return leaf
        if paths.root_of(path) == "observations" and self.has_states_after_steps:
            initial = self._leaf(stored.replace("states", INITIAL_STATE, 1))
            return _states_from_start(leaf, initial)
        if path == "terminals" and (stored != "dones" or "timeouts" in self._layout.names):
            named = NamedArrays(self.group.where, {**self._layout.names}, {path: leaf})
            timeouts = self._layout.names.get("timeouts", "")
            if timeouts in self.group:
                named.fields["timeouts"] = self._leaf(timeouts)
            settle_terminals(named, self._options.map)
            return named.fields[path]
        frames = recognised(leaf, leaf.where)
        if frames is not None:
            return frames
        return field_of(leaf) if leaf.stored_bytes >= _LARGE_BYTES else leaf

    def _leaf(self, stored: str) -> Leaf:
        return self._leaves[stored] if stored in self._leaves else self.group.leaf(stored)

    @property
    def has_states_after_steps(self) -> bool:
        return self._layout.observations == "states" and INITIAL_STATE in self.group

    def value_arrays(self) -> dict[str, Leaf]:
        """Return the arrays that hold a value of the whole demo."""
        filled = ((name, leaf) for name, leaf in self._members.items() if leaf.stored_bytes)
        return {name: leaf for name, leaf in filled if not self._is_per_step(name)}

    def columns(self) -> dict[str, Any]:
        values = {_column_path(name): value for name, value in self._attrs.items()}
        values |= {name: leaf.load() for name, leaf in self.value_arrays().items()}
        if "datagen_info" in self.group and self._options.wants("infos/datagen_info"):
            # MimicGen notes its environment interface here.
            notes = self.group["datagen_info"].attrs().items()
            values |= {f"datagen_info/{paths.escape(name)}": value for name, value in notes}
        columns = columns_of(values) | {DEMO_NAME: self.group.path.rpartition("/")[2]}
        if self._stated_length not in (None, self._length):
            columns[WRONG_COUNT] = np.array(self._stated_length)
        return columns


def _states_from_start(states: Leaf, initial: Leaf) -> Field:
    """Return T+1 states: the initial one, and then those after each step."""
    if initial.shape != (1, *states.shape[1:]) or initial.dtype != states.dtype:
        raise DataError(
            f"{initial.where} is not one row like those of states, so the state before the "
            "first action is unknown. Leave that observation out with " + Setting("drop") + "."
        )
    return views.concatenate([ArrayField(initial[:]), ArrayField(states.load())])


def _column_path(attribute: str) -> str:
    return "/".join(map(paths.escape, attribute.split("/")))
