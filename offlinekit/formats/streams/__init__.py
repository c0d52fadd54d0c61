"""Streams that have clocks of their own: their alignment, and folders that hold them as files."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.format import Format, Probe
from offlinekit.formats.streams.options import FolderOptions


def detect(probe: Probe[FolderOptions]) -> bool:
    from offlinekit.formats.streams import layout

    return probe.path.is_dir() and layout.has_streams(probe.path)


def read(probe: Probe[FolderOptions]) -> Dataset:
    from offlinekit.formats.streams import folders

    return folders.read(probe)


# Before `arrays` and `tables`, which would pair the same files by row.
FORMAT = Format("streams", detect=detect, read=read, options=FolderOptions, tried=85)
