"""Where the files of a TFDS folder lie, and the reading options of RLDS."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from offlinekit.formats.arrays.options import NameMap
from offlinekit.formats.format import ReadOptions

INFO, FEATURES, METADATA = "dataset_info.json", "features.json", "metadata.json"
# The metadata that holds a source's features.json, as text.
SOURCE_FEATURES = "rlds/features.json"
# DROID's published sets, and no others, have this feature.
DROID_KEY = "steps/action_dict/cartesian_velocity"
_VERSION_GLOB = "[0-9]*.[0-9]*.[0-9]*"
# A folder with more members than this is no dataset's, so no time is spent looking into each.
_MOST_CONFIGS = 100


@dataclass(frozen=True)
class RldsOptions(ReadOptions):
    """The options that RLDS shares with flat files, where `FlatOptions` explains them."""

    map: NameMap = field(default_factory=dict)
    last_row: Literal["step", "final"] | None = None


def versions_at(path: Path) -> list[Path]:
    """Return the folders that hold shards: this one, or `[config/]1.0.0` below it."""
    if (path / FEATURES).is_file() and (path / INFO).is_file():
        return [path]
    if not path.is_dir() or len(os.listdir(path)) > _MOST_CONFIGS:
        return []
    found = [*path.glob(f"{_VERSION_GLOB}/{INFO}"), *path.glob(f"[!.]*/{_VERSION_GLOB}/{INFO}")]
    return sorted(info.parent for info in found)
