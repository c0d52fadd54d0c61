"""The names in a replay buffer, and its reading options."""

import re
from dataclasses import dataclass, field
from typing import Literal

from offlinekit.formats.arrays.options import NameMap
from offlinekit.formats.format import ReadOptions

ENDS = "meta/episode_ends"
# The file that describes a group, and an array, in version 2 and in version 3 of Zarr.
GROUP_FILES = (".zgroup", "zarr.json")
ARRAY_FILES = (".zarray", "zarr.json")
# What diffusion_policy and UMI record beside the observations: a clock, the operator's marks, and
# each episode's first and last pose in every row. A policy must see none of them.
_EXTRAS = re.compile(r"timestamps?|stage|robot\d+_demo_(start|end)_pose")
_OUR_KEYS = {"action": "actions", "reward": "rewards", "terminal": "terminals"}


@dataclass(frozen=True)
class ZarrOptions(ReadOptions):
    """The reading options of replay buffers. `FlatOptions` explains `map`.

    Args:
        missing_chunks: Zarr: whether a chunk that has no file was left out for being all zeros.
    """

    map: NameMap = field(default_factory=dict)
    missing_chunks: Literal["lost", "zeros"] = "lost"


def path_of(key: str) -> str:
    """Return the field that an array under `data` is, unless its name is another usual one."""
    if key in _OUR_KEYS:
        return _OUR_KEYS[key]
    return f"infos/{key}" if _EXTRAS.fullmatch(key) else f"observations/{key}"
