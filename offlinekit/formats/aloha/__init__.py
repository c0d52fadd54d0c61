"""The recordings of ALOHA and Mobile ALOHA, which ACT trains on: an HDF5 file per episode."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from offlinekit.base.messages import DataError
from offlinekit.base.options import Option
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.options import FlatOptions
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Probe

CAMERAS = "observations/images"
QPOS = "observations/qpos"
# A folder is told by this many of its files, since the first may be a damaged one.
_FILES_TRIED = 5


@dataclass(frozen=True)
class AlohaOptions(FlatOptions):
    """The options of home-made arrays, and one more.

    Args:
        jpeg_order: ALOHA: bgr if the JPEG frames have red and blue swapped, as its recorder leaves
            them. Default: bgr in a file that is marked `compress`, and otherwise rgb.
    """

    jpeg_order: Literal["rgb", "bgr"] | None = None


def detect(probe: Probe[AlohaOptions]) -> bool:
    if not probe.path.is_dir():
        if not probe.has(QPOS, "action"):
            return False
        return probe.has(CAMERAS) or "sim" in probe.require_hdf5().attrs(lambda name: name == "sim")
    files = sorted(path for end in ("hdf5", "h5") for path in probe.path.glob(f"[!.]*.{end}"))
    for path in files[:_FILES_TRIED]:
        with suppress(DataError):
            if path.is_file() and detect(Probe(path, probe.options)):
                return True
    return False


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
) -> None:
    """Write a folder with a file for each episode.

    Args:
        jpeg_quality: ALOHA: store the cameras as JPEG of this quality, as Mobile ALOHA does with
            50. Default: the exact pixels.
    """
    from offlinekit.formats.aloha import writer

    writer.write(dataset, target, compression, field, jpeg_quality)


FORMAT = Format("aloha", detect, read, write, AlohaOptions, writes_in_parts=True, tried=48)
