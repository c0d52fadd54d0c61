"""Home-made arrays: `.npz`, `.npy`, pickles, HDF5 with other names, and folders of them."""

from offlinekit.core.dataset import Dataset
from offlinekit.formats.flat.options import FlatOptions
from offlinekit.formats.format import Format
from offlinekit.formats.probe import Probe


def detect(probe: Probe[FlatOptions]) -> bool:
    from offlinekit.formats.arrays import reader

    return reader.detect(probe)


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.arrays import reader

    return reader.read(probe)


# It takes in much, so every other format is asked first.
FORMAT = Format("arrays", detect=detect, read=read, options=FlatOptions, tried=90)
