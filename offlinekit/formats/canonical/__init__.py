"""offlinekit's own format: one HDF5 file, or a folder of them. See docs/format.md."""

from offlinekit.core.dataset import Dataset
from offlinekit.formats.canonical.layout import FORMAT
from offlinekit.formats.canonical.reader import read_file
from offlinekit.formats.common.probe import Probe


def detect(probe: Probe) -> bool:
    if probe.hdf5 is None:
        return False
    return str(probe.hdf5.attrs(lambda name: name == "format").get("format")) == FORMAT


def read(probe: Probe) -> Dataset:
    options = probe.options
    options.allow_only((), probe.name, "a canonical file, whose episodes are already settled")
    dataset = read_file(probe.require_hdf5())
    chosen = options.choose([*dataset.fields], probe.name)
    return dataset.with_fields(chosen)
