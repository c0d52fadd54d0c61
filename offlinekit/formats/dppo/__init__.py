"""Whole episodes end to end in one `.npz`, with their lengths, as DPPO trains on."""

from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats import seal
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Holds, Probe, Written


def detect(probe: Probe[FlatOptions]) -> bool:
    """DPPO's own files have usual names, and are left to the `arrays` format."""
    if not probe.head.startswith(b"PK"):
        return False
    return (seal.record_of(probe.path) or {}).get("format") == "dppo"


def read(probe: Probe[FlatOptions]) -> Dataset:
    from offlinekit.formats.dppo import files

    return files.read(probe)


def write(
    dataset: Dataset, target: PathLike, *, compression: Compression = "auto", field: Carried = {}
) -> Written:
    from offlinekit.formats.dppo import files

    return files.write(dataset, target, compression, field)


FORMAT = Format("dppo", detect, read, write, FlatOptions, tried=6, holds=Holds())
