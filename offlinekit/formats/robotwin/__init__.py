"""RoboTwin 2's demonstrations: an HDF5 file for each episode, and their instructions beside."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Format, Probe
from offlinekit.formats.robotwin.layout import detect


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.robotwin import reader

    return reader.read(probe)


FORMAT = Format("robotwin", detect=detect, read=read, options=FlatOptions, tried=47)
