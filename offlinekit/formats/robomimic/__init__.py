"""robomimic and its relatives: one HDF5 file with a group per demonstration under `data`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from offlinekit.base.messages import DataError
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.paths import natural_key
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Holds, Probe, Written
from offlinekit.formats.robomimic.options import DemoOptions
from offlinekit.storage.hdf5.tree import Group


def detect(probe: Probe) -> bool:
    if probe.path.is_dir():
        first = next(_hdf5_files(probe.path), None)
        with suppress(DataError):  # Whichever format the folder is in reports a damaged file.
            return first is not None and detect(Probe(first, probe.options))
        return False
    data = probe.require_hdf5()["data"] if probe.has("data") else None
    if not isinstance(data, Group):
        return False
    has_demos = any(re.fullmatch(r"demo_?\d+", name) for name in data.names())
    return has_demos or bool(data.attrs(lambda name: name in ("env_args", "env_info")))


def _hdf5_files(folder: Path, levels: int = 1) -> Iterator[Path]:
    """Yield a folder's HDF5 files. Failing any, its subfolders': libero/suite/task.hdf5."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    members = sorted(visible, key=lambda path: natural_key(path.name))
    files = [path for path in members if path.suffix.lower() in (".hdf5", ".h5")]
    if files or not levels:
        yield from files
        return
    for path in members:
        if path.is_dir() and os.access(path, os.R_OK):
            yield from _hdf5_files(path, levels - 1)


def read(probe: Probe[DemoOptions]) -> Dataset:
    from offlinekit.formats.robomimic import reader

    if probe.path.is_dir():
        return reader.read_folder(probe, list(_hdf5_files(probe.path)))
    return reader.read_file(probe)


def write(
    dataset: Dataset,
    target: PathLike,
    *,
    compression: Compression = "auto",
    exclude_next_obs: bool = False,
    field: Carried = {},
) -> Written:
    """Write one file, with a demo for each episode.

    Args:
        exclude_next_obs: robomimic: leave out next_obs, which doubles the file. The observation
            after each demo's last step is then lost.
    """
    from offlinekit.formats.robomimic.writer import write_file

    return write_file(dataset, target, compression, field, exclude_next_obs=exclude_next_obs)


FORMAT = Format(
    "robomimic",
    detect,
    read,
    write,
    options=DemoOptions,
    tried=30,
    holds=Holds(
        final_observations=True,
        final_infos=True,
        columns=True,
        episode_masks=True,
        metadata=True,
        splits=True,
    ),
)
