"""ManiSkill's recordings: an HDF5 group per episode, and a JSON file that describes them."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Format, Probe
from offlinekit.formats.maniskill.recordings import detect


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.maniskill import reader

    return reader.read(probe)


# Before DROID, whose files are also called `trajectory.h5`.
FORMAT = Format("maniskill", detect=detect, read=read, options=FlatOptions, tried=35)
