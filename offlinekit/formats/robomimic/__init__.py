"""robomimic and its relatives: one HDF5 file with a group per demonstration under `data`."""

import re

from offlinekit.core.dataset import Dataset
from offlinekit.core.types import PathLike
from offlinekit.formats.exporting import Compression
from offlinekit.formats.format import Format
from offlinekit.formats.probe import Probe
from offlinekit.storage.hdf5.tree import Group


def detect(probe: Probe) -> bool:
    if not probe.has("data") or not isinstance(data := probe.require_hdf5()["data"], Group):
        return False
    has_demos = any(re.fullmatch(r"demo_?\d+", name) for name in data.names())
    return has_demos or bool(data.attrs(lambda name: name in ("env_args", "env_info")))


def read(probe: Probe) -> Dataset:
    from offlinekit.formats.robomimic.reader import read_file

    return read_file(probe)


def exported_keys(dataset: Dataset) -> dict[str, str]:
    """Return the key by which a robomimic config names each observation and action of an export."""
    from offlinekit.formats.robomimic.members import action_keys, observation_keys

    return observation_keys(dataset) | action_keys(dataset)


def paths_read_back(dataset: Dataset) -> dict[str, str]:
    """Return the path that each observation and action has once it is exported and read again."""
    return {
        path: f"{'observations' if path in dataset.paths('observations') else 'infos'}/{key}"
        for path, key in exported_keys(dataset).items()
    }


def write(dataset: Dataset, target: PathLike, *, compression: Compression = "auto") -> None:
    from offlinekit.formats.robomimic.writer import write_file

    write_file(dataset, target, compression)


FORMAT = Format("robomimic", detect=detect, read=read, write=write, tried=30)
