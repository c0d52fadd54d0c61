"""The `imitation` library's folders: a Hugging Face dataset on disk, with a row per trajectory."""

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.format import Format, Probe


def detect(probe: Probe[FlatOptions]) -> bool:
    has_splits = (probe.path / "dataset_dict.json").is_file()
    return has_splits or ((probe.path / "state.json").is_file() and any(probe.path.glob("*.arrow")))


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.imitation import reader

    return reader.read(probe)


FORMAT = Format("imitation", detect=detect, read=read, options=FlatOptions, tried=45)
