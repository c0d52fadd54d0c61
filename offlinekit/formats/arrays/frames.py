"""Fields that have a file for each row: a folder of frames, or a recording with a file per step."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import TEXT, Array
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import Meaning
from offlinekit.storage.inputs import InputFile, reading
from offlinekit.storage.media.pictures import PictureFrames
from offlinekit.storage.numpy.files import open_tree

_PICTURES = (".jpg", ".jpeg", ".png")


class ArrayFiles(Field):
    """Each row is an `.npy` file, or the array of one name in an `.npz` file."""

    def __init__(self, files: Sequence[Path], name: str | None = None) -> None:
        self.files, self.name = files, name
        first = self._row(0)
        self.shape, self.dtype = (len(files), *first.shape), first.dtype

    @property
    def holds_gil(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        for row in range(start, stop):
            found = self._row(row)
            if found.shape != self.row_shape or found.dtype != self.dtype:
                raise DataError(
                    f"{self.files[row]}: {self.name or 'it'} is {found.dtype} of shape "
                    f"{found.shape}, but {self.dtype} of shape {self.row_shape} in "
                    f"{self.files[0].name}. Save every step alike."
                )
            values[row - start] = found
        return values

    def _row(self, row: int) -> Array:
        tree = open_tree(InputFile(self.files[row]))
        if self.name is None:
            return np.asarray(tree)
        if not isinstance(tree, Mapping) or self.name not in tree:
            raise DataError(f"{self.files[row]} has no {self.name}. Copy or download it again.")
        return np.asarray(tree[self.name])


class FileContents(Field):
    """Each row is the bytes of a file."""

    description = Meaning(kind="bytes")

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.shape, self.dtype = files, (len(files),), TEXT

    def read(self, start: int, stop: int) -> Array:
        values = self.empty(stop - start)
        for row, file in enumerate(self.files[start:stop]):
            with reading(str(file)):
                values[row] = file.read_bytes()
        return values


def frames_in(files: Sequence[Path]) -> Field | None:
    """Return a folder's files as frames, if they are pictures or bare arrays, named by number."""
    patterns = {re.sub(r"\d+", "0", file.name) for file in files}
    if len(files) < 2 or len(patterns) > 1:
        return None
    ending = files[0].suffix.lower()
    if ending in _PICTURES:
        return PictureFrames.like_first(FileContents(files), str(files[0].parent))
    if ending == ".npy" and isinstance(open_tree(InputFile(files[0])), Field | np.ndarray):
        return ArrayFiles(files)
    return None
