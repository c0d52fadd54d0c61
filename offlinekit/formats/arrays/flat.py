"""Being replaced by `reader`."""

from typing import Any

from offlinekit.dataset.dataset import Dataset
from offlinekit.formats.arrays.reader import read_flat_hdf5, read_tree

__all__ = ["read_flat_hdf5", "read_steps"]


def read_steps(named: Any, source: Any, options: Any, hints: Any = None) -> Dataset:
    return read_tree(named, name=named.where, source=source, options=options, hints=hints)
