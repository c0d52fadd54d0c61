"""The demos of a file as episodes."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from offlinekit.core import paths, views
from offlinekit.core.errors import DataError
from offlinekit.core.fields import ArrayField
from offlinekit.core.types import Array
from offlinekit.formats.episodic.protocol import Rows
from offlinekit.formats.options import ReadOptions
from offlinekit.formats.robomimic.columns import columns_of
from offlinekit.formats.robomimic.layout import DEMO_NAME, INITIAL_STATE, Layout, layout_of
from offlinekit.storage.cache import Recent
from offlinekit.storage.hdf5.fields import GzipField, field_of
from offlinekit.storage.hdf5.tree import Group, Hdf5File, Leaf

# Whatever their length, these have a row per step, or one value for the demo.
_PER_STEP = ("obs", "next_obs", "states", "actions_abs", "action_dict", "datagen_info")
_PER_DEMO = (INITIAL_STATE, "src_demo_inds")
# An unknown array with the wrong number of rows is a value of the demo up to this size.
_LARGEST_VALUE_BYTES = 64 << 10
# From this size on, finding an array's chunks costs less than inflating through h5py.
_LARGE_BYTES = 1 << 20


class Demos:
    """Opens demos by name. It is also the dataset's input."""

    batch_size = 32
    most_open = 16

    def __init__(self, file: Hdf5File, options: ReadOptions) -> None:
        self.file, self.options = file, options
        # Listing `data` costs as much as reading many demos, so it is done once.
        self._data: Recent[Group] = Recent(1)
        self.names = sorted(filter(self._is_demo, self.data.names()), key=paths.natural_key)
        self.layout = layout_of(self.data, self.names)

    @property
    def data(self) -> Group:
        return self._data.get(None, lambda: self.file.root.group("data"))

    def _is_demo(self, name: str) -> bool:
        if name.startswith("demo") and name[-1].isdigit():
            return True
        node = self.data[name]
        return isinstance(node, Group) and any(key in node for key in ("obs", "states", "actions"))

    def open(self, key: str) -> "Demo":
        return Demo(self.data.group(key), self.layout, self.options)

    def where(self, key: str) -> str:
        return f"{self.file.name}: data/{key}"

    def label(self, key: str) -> str:
        return key

    def files(self, key: str) -> Iterable[Path]:
        return ()

    def close(self) -> None:
        self._data.clear()
        self.file.close()


class Demo:
    def __init__(self, group: Group, layout: Layout, options: ReadOptions) -> None:
        self.group, self.layout, self.options = group, layout, options
        self._leaves: dict[str, Leaf] = {}
        self._arrays: dict[str, Rows] = {}
        self._dropped: list[str] = []

    @cached_property
    def _attrs(self) -> dict[str, Array]:
        return self.group.attrs()

    @cached_property
    def _members(self) -> dict[str, Leaf]:
        self._leaves |= (members := self.group.leaves(self._is_dropped))
        return members

    def _is_dropped(self, stored: str) -> bool:
        """An array that `--drop` names is not even opened, so that it cannot be in the way."""
        path = self.layout.our_path(stored)
        holds_flat = stored in ("obs", "next_obs") and paths.root_of(path) == "infos"
        if holds_flat or paths.root_of(stored) in _PER_DEMO:
            return False
        dropping = [pattern for pattern in self.options.drop if paths.matches(path, pattern)]
        names_inside = any(
            p.startswith(f"{path}/") and p not in dropping for p in self.options.drop
        )
        if is_dropped := bool(dropping) and not names_inside and not self.options.wants(path):
            self._dropped.append(path)
        return is_dropped

    @cached_property
    def _length(self) -> int:
        stated = self._attrs.get("num_samples")
        # Isaac Lab states 0 for a demo without actions.
        if stated is not None and stated.size == 1 and stated.dtype.kind in "iuf" and stated.any():
            return int(stated.item())
        telling = (self.layout.actions, "dones", "rewards", "obs", "states")
        for node in (self.group[name] for name in telling if name in self.group):
            leaves = [node] if isinstance(node, Leaf) else node.leaves().values()
            if rows := next((leaf.shape[0] for leaf in leaves if leaf.shape), 0):
                return rows
        return 0

    def length(self) -> int:
        return self._length

    def paths(self) -> list[str]:
        stored = [name for name in self._members if self._is_per_step(name)]
        found = [*map(self.layout.our_path, stored), *self._dropped]
        for path in filter(self.options.wants, found):
            root = paths.root_of(path)
            if root == "next_observations" and path.removeprefix("next_") not in found:
                raise DataError(
                    f"{self.group.where} has {self.layout.stored_path(path)}, but no such "
                    f"observation. Leave it out with --drop {path}."
                )
            if root == "actions" and (shape := self.array(path).shape)[:1] != (self._length,):
                raise DataError(
                    f"{self.group.where} has {shape[0] if shape else 0:,} rows of {path}, but its "
                    f"num_samples or other arrays say {self._length:,}. Correct what is wrong."
                )
        return found

    def _is_per_step(self, stored: str) -> bool:
        leaf, root = self._members[stored], paths.root_of(stored)
        if not self.layout.our_path(stored).startswith("infos/"):
            return True
        # Where there is no simulator, `states` is empty.
        if root in _PER_DEMO or not leaf.shape or leaf.shape[0] == 0:
            return False
        has_rows = leaf.shape[0] - self._length in (0, 1)
        return has_rows or root in _PER_STEP or _size(leaf) > _LARGEST_VALUE_BYTES

    def array(self, path: str) -> Rows:
        if path not in self._arrays:
            self._arrays[path] = self._rows(path)
        return self._arrays[path]

    def _rows(self, path: str) -> Rows:
        stored = self.layout.stored_path(path)
        leaf = self._leaf(stored)
        if paths.root_of(path) == "observations" and self.has_states_after_steps:
            return self._states_from_start(
                leaf, self._leaf(stored.replace("states", INITIAL_STATE, 1))
            )
        if _size(leaf) >= _LARGE_BYTES and isinstance(field := field_of(leaf), GzipField):
            return field
        return leaf

    def _leaf(self, stored: str) -> Leaf:
        return self._leaves.get(stored) or self.group.leaf(stored)

    @property
    def has_states_after_steps(self) -> bool:
        return self.layout.observations == "states" and INITIAL_STATE in self.group

    def _states_from_start(self, states: Leaf, initial: Leaf) -> Rows:
        if initial.shape != (1, *states.shape[1:]) or initial.dtype != states.dtype:
            raise DataError(
                f"{initial.where} is not one row like those of states, so the state before the "
                "first action is unknown. Leave that observation out with --drop."
            )
        return views.concatenate([ArrayField(initial[:]), ArrayField(states.load())])

    def value_arrays(self) -> dict[str, Leaf]:
        """Return the arrays that hold a value of the whole demo."""
        members = self._members.items()
        return {name: leaf for name, leaf in members if _size(leaf) and not self._is_per_step(name)}

    def columns(self) -> dict[str, Array | str]:
        values = {_column_path(name): value for name, value in self._attrs.items()}
        values |= {name: leaf.load() for name, leaf in self.value_arrays().items()}
        if "datagen_info" in self.group and self.options.wants("infos/datagen_info"):
            # MimicGen notes its environment interface here.
            notes = self.group["datagen_info"].attrs().items()
            values |= {f"datagen_info/{paths.escape(name)}": value for name, value in notes}
        return {**columns_of(values), DEMO_NAME: self.group.path.rpartition("/")[2]}


def _column_path(attribute: str) -> str:
    return "/".join(map(paths.escape, attribute.split("/")))


def _size(leaf: Leaf) -> int:
    return math.prod(leaf.shape) * leaf.stored_dtype.itemsize
