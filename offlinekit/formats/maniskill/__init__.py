"""ManiSkill's recordings: an HDF5 group per episode, and a JSON file that describes them."""

import re
from pathlib import Path

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Format, Probe
from offlinekit.storage.hdf5.guards import is_hdf5
from offlinekit.storage.inputs import read_text

GROUP = re.compile(r"traj_(\d+)")


def recordings_at(path: Path) -> list[Path]:
    """Return this file, or the `.h5` files in this folder, that have ManiSkill's JSON beside."""
    files = sorted(path.glob("[!.]*.h5")) if path.is_dir() else [path]
    described = (file for file in files if file.with_suffix(".json").is_file() and is_hdf5(file))
    return [file for file in described if '"env_info"' in read_text(file.with_suffix(".json"))]


def detect(probe: Probe[FlatOptions]) -> bool:
    recordings = (Probe(path, probe.options) for path in recordings_at(probe.path))
    return any(any(map(GROUP.fullmatch, each.require_hdf5().names())) for each in recordings)


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.maniskill import reader

    return reader.read(probe)


# Before DROID, whose files are also called `trajectory.h5`.
FORMAT = Format("maniskill", detect=detect, read=read, options=FlatOptions, tried=35)
