"""The recordings of ALOHA and Mobile ALOHA, which ACT trains on: an HDF5 file per episode."""

from contextlib import suppress
from typing import Annotated

from offlinekit.base.messages import DataError
from offlinekit.base.options import Option
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.aloha.layout import CAMERAS, QPOS, AlohaOptions
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Holds, Probe, Written

# A folder is told by this many of its files, since the first may be a damaged one.
_FILES_TRIED = 5


def detect(probe: Probe[AlohaOptions]) -> bool:
    if not probe.path.is_dir():
        return _is_episode(probe)
    files = sorted([*probe.path.glob("[!.]*.hdf5"), *probe.path.glob("[!.]*.h5")])
    for path in files[:_FILES_TRIED]:
        with suppress(DataError):
            if _is_episode(Probe(path, probe.options)):
                return True
    return False


def _is_episode(probe: Probe[AlohaOptions]) -> bool:
    if not probe.has(QPOS, "action"):
        return False
    return probe.has(CAMERAS) or "sim" in probe.require_hdf5().attrs(lambda name: name == "sim")


def read(probe: Probe[AlohaOptions]) -> Dataset:
    from offlinekit.formats.aloha import reader

    return reader.read(probe)


def write(
    dataset: Dataset,
    target: PathLike,
    *,
    compression: Compression = "auto",
    field: Carried = {},
    jpeg_quality: Annotated[int | None, Option("Q", least=1, most=100)] = None,
) -> Written:
    """Write a folder with a file for each episode.

    Args:
        jpeg_quality: ALOHA: store the cameras as JPEG of this quality, as Mobile ALOHA does with
            50. Default: the JPEG files of an ALOHA recording, and otherwise the exact pixels.
    """
    from offlinekit.formats.aloha import writer

    return writer.write(dataset, target, compression, field, jpeg_quality)


FORMAT = Format(
    "aloha",
    detect,
    read,
    write,
    AlohaOptions,
    writes_in_parts=True,
    tried=48,
    holds=Holds(columns=True),
)
