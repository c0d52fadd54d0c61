"""offlinekit's own format: one HDF5 file, or a folder of them. See docs/format.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from offlinekit.base.options import Option
from offlinekit.base.types import PathLike
from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.canonical import layout
from offlinekit.formats.canonical.holders import Opener
from offlinekit.formats.canonical.shards import is_shard_folder
from offlinekit.formats.format import Format, Probe

_NOT_THIN = "this input is not thin"


def detect(probe: Probe) -> bool:
    if probe.hdf5 is None:
        return probe.path.is_dir() and is_shard_folder(probe.path)
    return layout.is_canonical(probe.hdf5)


def read(
    probe: Probe,
    *,
    holder: Annotated[
        Sequence[PathLike], Option("PATH", recorded=False, needless_elsewhere=_NOT_THIN)
    ] = (),
) -> Dataset:
    """Open a canonical file, or a folder of shards.

    Args:
        probe: The input.
        holder: Where a holder of a thin file now is.
    """
    opener = Opener(probe.options.accept_edits, tuple(Path(path).absolute() for path in holder))
    if probe.path.is_dir():
        dataset = opener.folder(probe.path, probe.name)
    else:
        dataset = opener.file(probe.require_hdf5())
    return dataset.choosing(probe.options.keep, probe.options.drop)


FORMAT = Format(layout.FORMAT, detect=detect, read=read, tried=0)
