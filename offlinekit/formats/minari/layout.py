"""Minari's names for things, and where a dataset's files lie."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from offlinekit.base import limits
from offlinekit.base.messages import DataError
from offlinekit.formats.format import Probe, ReadOptions
from offlinekit.storage.hdf5.tree import Group
from offlinekit.storage.inputs import read_json

MAIN_FILE = "main_data.hdf5"
METADATA_FILE = "metadata.json"
NAMESPACE_FILE = "namespace_metadata.json"
TABLE_STORAGES = ("arrow", "parquet")
# `[namespace/]name-v0`. Minari needs a namespace to have at least two characters.
DATASET_ID = re.compile(r"(?:[-\w]{2,}/|(?:[-\w]+/){2,})?[-\w]+-v\d+")
EPISODE_GROUP = re.compile(r"episode_(0|[1-9][0-9]{0,17})")
EPISODE_FOLDER = re.compile(r"(0|[1-9][0-9]{0,17})")

# Our name for each member of an episode -> Minari's.
MEMBERS = {
    "observations": "observations",
    "actions": "actions",
    "rewards": "rewards",
    "terminals": "terminations",
    "timeouts": "truncations",
    "infos": "infos",
}
# Episode attributes that follow from the data. They are computed afresh, never carried.
REWARD_STATISTICS = ("sum", "mean", "std", "min", "max")
COMPUTED = ("id", "total_steps", *(f"rewards_{name}" for name in REWARD_STATISTICS))

# What an export adds, so that reading it gives the dataset back. Minari ignores these.
# A key of metadata.json: the members that Minari demands, but that hold only stand-ins.
ABSENT = "offlinekit_absent"
# A key of metadata.json, in exports of 0.1.0: the steps per second, and each field's meaning.
DESCRIBED = "offlinekit_described"
# An attribute of an episode: the observations whose last row only repeats the one before.
PADDED = "offlinekit_padded"


@dataclass(frozen=True)
class MinariOptions(ReadOptions):
    """The options of every format, and one more.

    Args:
        trust_order: Minari: take the blocks of a very long Arrow or Parquet episode as they lie.
    """

    trust_order: bool = False


def root_folder() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def namespaces(dataset_id: str) -> list[Path]:
    """Return the namespaces of an id, innermost first: `a/b` and `a` for `a/b/c-v0`."""
    return list(Path(dataset_id).parents[:-1])


def mark_namespaces(dataset_id: str) -> None:
    """Give the folders above a dataset in Minari's root the file that makes them namespaces."""
    for namespace in namespaces(dataset_id):
        file = root_folder() / namespace / NAMESPACE_FILE
        if not file.exists():
            file.write_text("{}")


def tuple_member(index: int) -> str:
    """Return the name that a member of a Tuple space has in HDF5."""
    return f"_index_{index}"


def find(folder: Path, name: str) -> Path | None:
    """Return a file of a data folder, whatever the case of its ending."""
    stem, ending = os.path.splitext(name)
    return next(filter(Path.is_file, (folder / name, folder / (stem + ending.upper()))), None)


def data_folder(folder: Path) -> Path | None:
    """Return the folder that holds the files, given a dataset's folder or that one itself."""
    return next(filter(_holds_data, (folder / "data", folder)), None)


def _holds_data(folder: Path) -> bool:
    if find(folder, MAIN_FILE) or any(find(folder / "0", f"part-0.{e}") for e in TABLE_STORAGES):
        return True
    with suppress(DataError):
        file = find(folder, METADATA_FILE)
        metadata = read_json(file) if file else None
        return isinstance(metadata, dict) and {"data_format", "total_episodes"} <= metadata.keys()
    return False


def collection(folder: Path, depth: int = 0) -> list[Path]:
    """Return the datasets in a root or a namespace; none if the folder holds other data too."""
    if depth >= limits.MAX_NESTING:
        return []
    found = []
    for child in sorted(folder.iterdir()):
        if child.name.startswith(".") or child.suffix.lower() in (".json", ".md", ".txt"):
            continue
        if child.is_dir() and data_folder(child):
            found.append(child)
        elif (child / NAMESPACE_FILE).is_file():
            found += collection(child, depth + 1)
        else:
            return []
    return found


def detect(probe: Probe) -> bool:
    if probe.path.is_dir():
        return bool(data_folder(probe.path) or collection(probe.path))
    root = probe.hdf5
    if root is None:
        return False
    first = next(filter(EPISODE_GROUP.fullmatch, root.names()), None)
    if probe.path.name.lower() == MAIN_FILE:
        return first is not None or not root.names()
    node = None if first is None else root[first]
    return isinstance(node, Group) and "truncations" in node
