"""Depth cameras, which LeRobot stores as 12-bit video or as a TIFF file in each row."""

import io
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offlinekit.base.messages import DataError, import_extra
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.fields import views
from offlinekit.fields.field import Field, origins
from offlinekit.fields.meaning import Meaning

UNITS = ("mm", "m")
_HIGHEST_CODE = 4095
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")


@dataclass(frozen=True)
class Scale:
    """How the codes of a video, from 0 to 4095, stand for distances. The defaults are LeRobot's.

    Attributes:
        unit: `mm`, which are held as uint16, or `m`, which are held as float32.
        nearest: The distance in metres that 0 stands for, as `farthest` is that of 4095.
        is_logarithmic: Whether codes are evenly spaced in log(distance + shift), or in distance.
    """

    unit: str = "mm"
    nearest: float = 0.01
    farthest: float = 10.0
    shift: float = 3.5
    is_logarithmic: bool = True

    @classmethod
    def stated_in(cls, facts: Json, where: str) -> Self:
        """Read what info.json says of a camera."""
        keys = {
            "unit": "depth_unit",
            "nearest": "video.depth_min",
            "farthest": "video.depth_max",
            "shift": "video.shift",
            "is_logarithmic": "video.use_log",
        }
        scale = cls(
            **{name: facts[key] for name, key in keys.items() if facts.get(key) is not None}
        )
        if not scale._is_sound():
            raise DataError(f"{where}: its depth unit or range makes no sense. Correct info.json.")
        return scale

    def _is_sound(self) -> bool:
        numbers = (self.nearest, self.farthest, self.shift)
        if self.unit not in UNITS or not all(isinstance(each, int | float) for each in numbers):
            return False
        if self.is_logarithmic and not self.nearest + self.shift > 0:
            return False
        return 0 <= self.nearest < self.farthest < math.inf

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self.unit == "mm" else np.float32)

    def _spaced(self, metres: Any) -> Any:
        """Return the measure in which codes are evenly spaced."""
        return np.log(metres + self.shift) if self.is_logarithmic else metres

    def distances(self, codes: Array) -> Array:
        ends = self._spaced(self.nearest), self._spaced(self.farthest)
        table = np.linspace(*ends, _HIGHEST_CODE + 1)
        if self.is_logarithmic:
            table = np.exp(table) - self.shift
        if self.unit == "mm":
            table = np.rint(1000 * table).clip(0, np.iinfo(np.uint16).max)
        return table.astype(self.dtype).take(codes, mode="clip")

    def codes(self, distances: Array) -> Array:
        metres = distances / (1000 if self.unit == "mm" else 1)
        low, high = self._spaced(self.nearest), self._spaced(self.farthest)
        fraction = (self._spaced(metres.clip(self.nearest, self.farthest)) - low) / (high - low)
        codes: Array = np.rint(np.nan_to_num(fraction) * _HIGHEST_CODE).astype(np.uint16)
        return codes


class DepthFrames(views.Mapped):
    """The distances that a video's codes stand for."""

    def __init__(self, codes: Field, scale: Scale) -> None:
        super().__init__(
            scale.distances, codes, description=Meaning(kind="image", units=scale.unit)
        )
        self.scale = scale


def codes_of(distances: Field, scale: Scale) -> Field:
    """Return what a video is to hold. Codes that were read from one stay so, and can be copied."""
    _, origin, rows = next(origins(distances, np.arange(len(distances))))
    if isinstance(origin, DepthFrames) and origin.scale == scale and len(rows) == len(distances):
        return views.take(origin.below[0], rows)
    return views.Mapped(scale.codes, distances)


def is_tiff(file: object) -> bool:
    return isinstance(file, bytes) and file.startswith(_TIFF_SIGNATURES)


def encode_tiff(frame: Array) -> bytes:
    """Encode a frame of one channel, without compression, as LeRobot does."""
    pillow, file = import_extra("PIL.Image", "images", "Writing TIFF frames"), io.BytesIO()
    pillow.fromarray(np.ascontiguousarray(frame.reshape(frame.shape[:2]))).save(file, "TIFF")
    return file.getvalue()


class TiffFrames(Field):
    """Frames of the shape (H, W, channels), of a field that has a TIFF file in each row."""

    description = Meaning(kind="image")

    def __init__(self, files: Field, where: str) -> None:
        self._files, self._where = files, where
        first = self._frame(files.read(0, 1)[0], 0)
        self.shape, self.dtype = (len(files), *first.shape), first.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        frames = self.empty(len(rows))
        for frame, row, file in zip(frames, rows.tolist(), self._files.take(rows), strict=True):
            decoded = self._frame(file, row)
            if (decoded.shape, decoded.dtype) != (self.row_shape, self.dtype):
                raise DataError(
                    f"{self._where}: frame {row:,} is of another size or type than the first. "
                    "Save them all in one way."
                )
            frame[:] = decoded
        return frames

    def _frame(self, file: bytes, row: int) -> Array:
        try:
            return np.atleast_3d(_imagecodecs().tiff_decode(file))
        except (RuntimeError, ValueError, IndexError) as error:
            raise DataError(
                f"{self._where}: frame {row:,} is damaged. Copy or download the dataset again."
            ) from error


def _imagecodecs() -> Any:
    return import_extra("imagecodecs", "images", "Reading TIFF frames")
