"""Home-made arrays: `.npz`, `.npy`, pickles, HDF5 with other names, and folders of them."""

from collections.abc import Iterable

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Format, Probe, RemoteFolder


def detect(probe: Probe[FlatOptions]) -> bool:
    from offlinekit.formats.arrays import reader

    return reader.detect(probe)


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.arrays import reader

    return reader.read(probe)


def files_needed(remote: RemoteFolder, options: FlatOptions) -> Iterable[str] | None:
    from offlinekit.formats.arrays.files import first_episode_files

    return first_episode_files(remote.names, options.limit) if options.limit else None


# It takes in much, so every other format is asked first.
FORMAT = Format(
    "arrays", detect=detect, read=read, options=FlatOptions, files_needed=files_needed, tried=90
)
