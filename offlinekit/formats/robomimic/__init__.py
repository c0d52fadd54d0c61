"""robomimic and its relatives: one HDF5 file with a group per demonstration under `data`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from offlinekit.base.messages import DataError
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields.paths import natural_key
from offlinekit.formats.arrays.options import FlatOptions, NameMap
from offlinekit.formats.export import Carried, Compression
from offlinekit.formats.format import Format, Probe, ReadOptions
from offlinekit.storage.hdf5.tree import Group


@dataclass(frozen=True)
class DemoOptions(ReadOptions):
    """The options that demos share with flat files, where `FlatOptions` explains them."""

    map: NameMap = field(default_factory=dict)
    first_row: Literal["step", "placeholder"] | None = None
    last_row: Literal["step", "final"] | None = None

    @cached_property
    def flat(self) -> FlatOptions:
        return FlatOptions(map=self.map, first_row=self.first_row, last_row=self.last_row)


def detect(probe: Probe) -> bool:
    if probe.path.is_dir():
        first = next(_hdf5_files(probe.path), None)
        with suppress(DataError):  # Whichever format the folder is in reports a damaged file.
            return first is not None and detect(Probe(first, probe.options))
        return False
    if not probe.has("data") or not isinstance(data := probe.require_hdf5()["data"], Group):
        return False
    has_demos = any(re.fullmatch(r"demo_?\d+", name) for name in data.names())
    return has_demos or bool(data.attrs(lambda name: name in ("env_args", "env_info")))


def _hdf5_files(folder: Path, levels: int = 1) -> Iterator[Path]:
    """Yield a folder's HDF5 files. Failing any, its subfolders': libero/suite/task.hdf5."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    members = sorted(visible, key=lambda path: natural_key(path.name))
    files = [path for path in members if path.suffix.lower() in (".hdf5", ".h5")]
    yield from files
    for path in members if levels and not files else ():
        if path.is_dir() and os.access(path, os.R_OK):
            yield from _hdf5_files(path, levels - 1)


def read(probe: Probe[DemoOptions]) -> Dataset:
    from offlinekit.formats.robomimic import reader

    if probe.path.is_dir():
        return reader.read_folder(probe, list(_hdf5_files(probe.path)))
    return reader.read_file(probe)


def exported_keys(dataset: Dataset) -> dict[str, str]:
    """Return the key by which a robomimic config names each observation and action of an export."""
    from offlinekit.formats.robomimic.writer import observation_keys

    actions = {p: p.replace("actions/", "action_dict/", 1) for p in dataset.paths("actions")}
    return observation_keys(dataset) | actions


def paths_read_back(dataset: Dataset) -> dict[str, str]:
    """Return the path that each observation and action has once it is exported and read again."""
    return {
        path: f"{'observations' if path in dataset.paths('observations') else 'infos'}/{key}"
        for path, key in exported_keys(dataset).items()
    }


def write(
    dataset: Dataset,
    target: PathLike,
    *,
    compression: Compression = "auto",
    exclude_next_obs: bool = False,
    field: Carried = {},
) -> None:
    """Write one file, with a demo for each episode.

    Args:
        exclude_next_obs: robomimic: leave out next_obs, which doubles the file. The observation
            after each demo's last step is then lost.
    """
    from offlinekit.formats.robomimic.writer import write_file

    write_file(dataset, target, compression, field, exclude_next_obs=exclude_next_obs)


FORMAT = Format("robomimic", detect, read, write, options=DemoOptions, tried=30)
