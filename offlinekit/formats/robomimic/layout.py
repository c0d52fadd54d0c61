"""Which arrays of a file's demos are the observations and the actions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from offlinekit.core import paths
from offlinekit.core.errors import DataError
from offlinekit.storage.hdf5.tree import Group, Leaf

# robomimic's own name for observations that are one array.
FLAT = "flat"
# Isaac Lab records `states` after each step, and the state before the first one here.
INITIAL_STATE = "initial_state"
# The episode column that holds each demo's name.
DEMO_NAME = "attrs/demo_name"


@dataclass(frozen=True)
class Layout:
    """The same for all the demos of a file, so that one which lacks an array counts as bad."""

    observations: str = "obs"
    actions: str = "actions"

    @cached_property
    def _roots(self) -> dict[str, str]:
        roots = {self.observations: "observations", self.actions: "actions"}
        if self.observations != "states":
            roots[f"next_{self.observations}"] = "next_observations"
        return roots | {"rewards": "rewards", "dones": "terminals"}

    def our_path(self, stored: str) -> str:
        for theirs, ours in self._roots.items():
            if paths.is_under(stored, theirs):
                return ours + stored.removeprefix(theirs)
        return f"infos/{stored}"

    def stored_path(self, path: str) -> str:
        for theirs, ours in self._roots.items():
            if paths.is_under(path, ours):
                return theirs + path.removeprefix(ours)
        return path.removeprefix("infos/")


def layout_of(data: Group, demos: Sequence[str]) -> Layout:
    """`states` and `action_dict` stand in only if no demo has `obs`, or `actions`."""
    observations, actions = "states", "action_dict"
    for name in demos:
        with suppress(DataError):  # The scan reports it.
            demo = data.group(name)
            if "actions" in demo:
                actions = "actions"
            if observations == "states" and "obs" in demo:
                obs = demo["obs"]
                if isinstance(obs, Leaf) or obs.names():
                    is_flat = isinstance(obs, Group) and obs.names() == [FLAT]
                    observations = f"obs/{FLAT}" if is_flat else "obs"
        if observations != "states" and actions == "actions":
            break
    return Layout(observations, actions)
