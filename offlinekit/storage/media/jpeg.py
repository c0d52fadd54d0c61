"""Frames that Minari stored as one JPEG file each."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offlinekit.core.dtypes import fitting_shape
from offlinekit.core.errors import DataError, import_extra
from offlinekit.core.types import Array, Shape

# Gives the files of some rows, as bytes or as arrays of them.
Files = Callable[[slice], Sequence[Any] | Array]


def is_jpeg(file: Any) -> bool:
    data = bytes(file)
    return data.startswith(b"\xff\xd8\xff") and data.endswith(b"\xff\xd9")


class JpegFrames:
    """Frames that are decoded when read, by Pillow, so that they equal what Minari loads."""

    dtype = np.dtype(np.uint8)

    def __init__(self, files: Files, rows: int, stated: Shape | None, where: str) -> None:
        self._files, self._where = files, where
        self._pillow = import_extra("PIL.Image", "images", f"{where}: decoding its JPEG frames")
        self._frame = _shape_of(self._open(files(slice(0, 1))[0], 0))
        self.shape = (rows, *fitting_shape(self._frame, stated))

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        frames = np.empty((stop - start, *self._frame), self.dtype)
        for at, file in enumerate(self._files(slice(start, stop))):
            image = self._open(file, start + at)
            if _shape_of(image) != self._frame:
                raise self._damaged(start + at, "is not of the size of the first")
            try:
                frames[at] = np.asarray(image)
            except OSError as error:
                raise self._damaged(start + at, "is cut short or damaged") from error
        return frames.reshape(len(frames), *self.shape[1:])

    def _open(self, file: Any, row: int) -> Any:
        try:
            return self._pillow.open(io.BytesIO(bytes(file)), formats=["JPEG"])
        except OSError as error:
            raise self._damaged(row, "is not a JPEG file") from error

    def _damaged(self, row: int, fault: str) -> DataError:
        return DataError(
            f"{self._where}: frame {row:,} {fault}. Copy or download the dataset again."
        )


def _shape_of(image: Any) -> Shape:
    channels = len(image.getbands())
    return (image.height, image.width, *((channels,) if channels > 1 else ()))
