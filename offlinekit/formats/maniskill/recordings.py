"""Finds ManiSkill's recordings."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from offlinekit.fields import paths
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Probe
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.inputs import read_text

GROUP = re.compile(r"traj_(\d+)")
# Demonstrations lie in a folder for each task, way of making them, and perhaps object.
_DEEPEST = 3
# To tell a tree, this many folders are looked into at each level.
_FOLDERS_TRIED = 3


def detect(probe: Probe[FlatOptions]) -> bool:
    for path in recordings_at(probe.path, _FOLDERS_TRIED):
        names = Probe(path, probe.options).require_hdf5().names()
        if any(GROUP.fullmatch(name) for name in names):
            return True
    return False


def recordings_at(path: Path, most_folders: int | None = None, depth: int = 0) -> Iterator[Path]:
    """Yield this file, or the `.h5` files under this folder, that have ManiSkill's JSON beside."""
    if not path.is_dir():
        yield from filter(_is_recording, [path])
        return
    with os.scandir(path) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    files = [entry.name for entry in entries if entry.name.endswith(".h5")]
    yield from filter(_is_recording, [path / name for name in sorted(files)])
    folders = [entry.name for entry in entries if entry.is_dir()] if depth < _DEEPEST else []
    for name in sorted(folders, key=paths.natural_key)[:most_folders]:
        if os.access(path / name, os.R_OK):
            yield from recordings_at(path / name, most_folders, depth + 1)


def _is_recording(file: Path) -> bool:
    description = file.with_suffix(".json")
    return description.is_file() and is_hdf5(file) and '"env_info"' in read_text(description)
