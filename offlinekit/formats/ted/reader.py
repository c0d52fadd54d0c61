"""The arrays of a `ted` export: a file of raw values for each, described by `meta.json`."""

from pathlib import Path
from urllib.parse import unquote

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, Json
from offlinekit.fields.field import Field
from offlinekit.storage.inputs import InputFile, raw_bytes, read_json, reading
from offlinekit.storage.numpy.trees import Arrays


def ted_arrays(folder: Path) -> Arrays:
    """Names come from the folder's listing, so that none in `meta.json` can lead out of it."""
    arrays: Arrays = {}
    for description in sorted(folder.rglob("meta.json")):
        group = description.parent
        present = {unquote(path.name): path for path in group.iterdir()}
        with reading(str(description)):
            for key, entry in read_json(description).items():
                if not isinstance(entry, dict):
                    continue
                name = f"{key}.memmap" if "dtype" in entry else key
                if name not in present:
                    raise DataError(f"{group}: {name} is missing. Export it again.")
                if "dtype" in entry:
                    path = present[name].relative_to(folder).with_suffix("").as_posix()
                    arrays[path] = _Tensor(InputFile(present[name]), entry)
    return arrays


class _Tensor(Field):
    def __init__(self, file: InputFile, entry: Json) -> None:
        self.file, self.shape = file, tuple(map(int, entry["shape"]))
        self.dtype = np.dtype(entry["dtype"].removeprefix("torch."))
        if self.dtype.kind not in "biuf" or min(self.shape) < 0:
            raise ValueError("it describes no array of numbers")
        if file.size != (len(self) * self.row_bytes if all(self.shape) else 0):
            raise DataError(f"{file.name}: its size does not fit {self.shape}. Export it again.")

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        self.file.read_into(raw_bytes(values), start * self.row_bytes)
        return values
