"""Reads a flat HDF5 file that uses D4RL's names."""

from offlinekit.core.dataset import Dataset
from offlinekit.core.manifest import Source
from offlinekit.formats.common.flat_hdf5 import read_flat_hdf5
from offlinekit.formats.common.probe import Probe


def detect(probe: Probe) -> bool:
    return probe.has("observations", "terminals")


def read(probe: Probe) -> Dataset:
    return read_flat_hdf5(probe, Source(probe.base_name, "d4rl"), probe.options.map)
