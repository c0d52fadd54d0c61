"""The names in a replay buffer, and its reading options."""

from dataclasses import dataclass, field

from offlinekit.formats.arrays.options import NameMap
from offlinekit.formats.format import ReadOptions

ENDS = "meta/episode_ends"
# The file that describes a group, and an array, in version 2 and in version 3 of Zarr.
GROUP_FILES = (".zgroup", "zarr.json")
ARRAY_FILES = (".zarray", "zarr.json")


@dataclass(frozen=True)
class ZarrOptions(ReadOptions):
    """The option that replay buffers share with flat files, where `FlatOptions` explains it."""

    map: NameMap = field(default_factory=dict)
