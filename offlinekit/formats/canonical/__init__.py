"""offlinekit's own format: one HDF5 file, or a folder of them. See docs/format.md."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.holders import open_holder, read_folder
from offlinekit.formats.canonical.reader import read_file
from offlinekit.formats.canonical.shards import is_shard_folder, shard_files
from offlinekit.formats.format import Format, Probe
from offlinekit.storage.hdf5.tree import Hdf5File


def detect(probe: Probe) -> bool:
    if probe.hdf5 is None:
        return probe.path.is_dir() and is_shard_folder(probe.path)
    return str(probe.hdf5.attrs(lambda name: name == "format").get("format")) == layout.FORMAT


def read(probe: Probe) -> Dataset:
    if probe.path.is_dir():
        dataset = read_folder(probe.path, probe.name)
    else:
        dataset = read_file(probe.require_hdf5(), open_holder)
    return dataset.choosing(probe.options.keep, probe.options.drop)


def files_of(probe: Probe) -> list[Hdf5File]:
    """Return the one file, or all the shards."""
    if probe.path.is_dir():
        return shard_files(probe.path, probe.name, open_holder)
    return [probe.require_hdf5().file]


FORMAT = Format(layout.FORMAT, detect=detect, read=read, tried=0)
