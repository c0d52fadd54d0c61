"""Finds ManiSkill's recordings."""

import re
from pathlib import Path

from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Probe
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.inputs import read_text

GROUP = re.compile(r"traj_(\d+)")


def detect(probe: Probe[FlatOptions]) -> bool:
    for path in recordings_at(probe.path):
        names = Probe(path, probe.options).require_hdf5().names()
        if any(GROUP.fullmatch(name) for name in names):
            return True
    return False


def recordings_at(path: Path) -> list[Path]:
    """Return this file, or the `.h5` files in this folder, that have ManiSkill's JSON beside."""
    files = sorted(path.glob("[!.]*.h5")) if path.is_dir() else [path]
    return [file for file in files if _is_recording(file)]


def _is_recording(file: Path) -> bool:
    description = file.with_suffix(".json")
    return description.is_file() and is_hdf5(file) and '"env_info"' in read_text(description)
