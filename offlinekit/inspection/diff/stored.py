"""Files taken as the arrays they store, with no episodes: HDF5, NumPy's, pickles and TED."""

import zipfile
from pathlib import Path

from offlinekit.core.dtypes import held
from offlinekit.core.feedback import log
from offlinekit.formats.ted.reader import is_ted, ted_arrays
from offlinekit.storage.files import reading
from offlinekit.storage.hdf5.fields import field_of
from offlinekit.storage.hdf5.tree import Group
from offlinekit.storage.numpy.reader import container_of, open_arrays
from offlinekit.storage.numpy.trees import Arrays


def is_export(path: Path, root: Group | None, dice_mark: str) -> bool:
    """Whether a file, whose HDF5 root is given if it has one, is laid out as dice or ted is."""
    if root is not None:
        return dice_mark in root
    if path.is_dir():
        return is_ted(path)
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{dice_mark}.npy" in archive.namelist()


def stored_arrays(name: str, root: Group | None) -> Arrays | None:
    """Return every array in a file, by path; None if it is no plain file of arrays."""
    if root is not None:
        return _hdf5_arrays(root)
    with reading(name):
        if is_ted(Path(name)):
            return ted_arrays(Path(name))
        container = container_of(name) if Path(name).is_file() else None
    if container is None:
        return None
    arrays, stem = open_arrays(name), Path(name).stem
    # A lone array is named after its file, and two files have different names.
    return {"array": arrays[stem]} if [*arrays] == [stem] and container != "npz" else arrays


def _hdf5_arrays(root: Group) -> Arrays:
    arrays: Arrays = {}
    for path, leaf in root.leaves().items():
        if not leaf.is_plain:
            log.warning(f"{root.where}: left out {path}, of type {leaf.stored_dtype}.")
        else:
            arrays[path] = field_of(leaf) if leaf.shape else held(leaf.load())
    return arrays
