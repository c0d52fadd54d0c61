"""CALVIN's folders: an `.npz` file for each step, and the first and last step of each episode."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.calvin.layout import CalvinOptions, sides_in
from offlinekit.formats.format import Format, Probe


def detect(probe: Probe[CalvinOptions]) -> bool:
    return bool(sides_in(probe.path))


def read(probe: Probe[CalvinOptions]) -> Dataset:
    from offlinekit.formats.calvin import reader

    return reader.read(probe)


# Early, as other formats would list its millions of files to tell.
FORMAT = Format("calvin", detect=detect, read=read, options=CalvinOptions, tried=15)
