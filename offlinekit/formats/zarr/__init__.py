"""The Zarr replay buffers of diffusion_policy and UMI: `data/<key>` and `meta/episode_ends`."""

import zipfile
from collections.abc import Iterable

from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.export import Carried
from offlinekit.formats.format import Format, Holds, Probe, RemoteFolder, Written
from offlinekit.formats.zarr.layout import GROUP_FILES, ZarrOptions


def detect(probe: Probe[ZarrOptions]) -> bool:
    if probe.path.is_dir():
        return any((probe.path / name).is_file() for name in GROUP_FILES)
    if not probe.head.startswith(b"PK"):
        return False
    if probe.path.name.lower().endswith(".zarr.zip"):
        return True
    try:
        with zipfile.ZipFile(probe.path) as archive:
            return any(name.endswith(GROUP_FILES) for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def read(probe: Probe[ZarrOptions]) -> Dataset:
    from offlinekit.formats.zarr import reader

    return reader.read(probe)


def files_needed(remote: RemoteFolder, options: ZarrOptions) -> Iterable[str] | None:
    if not any(name in remote.names for name in GROUP_FILES):
        return None
    from offlinekit.formats.zarr import reader

    return reader.files_needed(remote, options)


def write(dataset: Dataset, target: PathLike, *, field: Carried = {}) -> Written:
    """Write a folder in version 2 of Zarr, or one file if its name ends in `.zip`."""
    from offlinekit.formats.zarr import writer

    return writer.write(dataset, target, field)


FORMAT = Format(
    "zarr",
    detect,
    read,
    write,
    ZarrOptions,
    files_needed=files_needed,
    tried=25,
    holds=Holds(columns=True, metadata=True),
)
