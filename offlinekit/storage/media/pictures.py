"""Frames that are stored as one JPEG or PNG file each."""

import math
import struct
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from offlinekit.core import limits, views
from offlinekit.core.description import Description, default_kind
from offlinekit.core.dtypes import fitting_shape
from offlinekit.core.errors import DataError, counted, import_extra
from offlinekit.core.fields import Field, origins
from offlinekit.core.types import Array, IndexArray, Shape
from offlinekit.storage.media.codecs import Codec

# What each kind of file starts with, and what stands at its end.
_SIGNATURES = {"jpeg": b"\xff\xd8\xff", "png": b"\x89PNG\r\n\x1a\n"}
_ENDINGS = {"jpeg": b"\xff\xd9", "png": b"IEND"}
PICTURE_ENCODINGS = tuple(_SIGNATURES)
_MOST_EMPTY_ROWS = 16
# Where a PNG file states its bit depth and its channels.
_PNG_MODE = slice(24, 26)


class PictureFrames(Field):
    """An image field whose frames are decoded when they are read.

    Args:
        files: A field of `bytes`, with one file in each row.
        encoding: `jpeg` or `png`.
        where: How messages refer to the field.
    """

    encoding: str

    def __init__(
        self, files: Field, encoding: str, row_shape: Shape, dtype: np.dtype[Any], where: str
    ) -> None:
        self.files, self.encoding, self.where = files, encoding, where
        self.shape, self.dtype = (len(files), *row_shape), dtype
        self._fitting_modes: set[bytes] = set()
        if default_kind(row_shape, dtype) != "image":
            self.description = Description(kind="image")

    @classmethod
    def like_first(cls, files: Field, where: str, stated: Shape | None = None) -> Field | None:
        """Return frames of the shape of the first file, or None if that is no JPEG or PNG.

        Args:
            stated: The row shape that the source declares, such as (H, W, 1) for grey frames.
        """
        # A camera that starts late leaves its first rows empty.
        rows = range(min(len(files), _MOST_EMPTY_ROWS))
        first = next(filter(None, (files.read(row, row + 1)[0] for row in rows)), b"")
        encoding = _encoding_of(first)
        if encoding is None or (sides := _sides(encoding, first)) is None:
            return None
        if math.prod(sides) > limits.MAX_ROW_BYTES // 8:
            raise DataError(
                f"{where}: its frames are {sides[1]:,} by {sides[0]:,} pixels, past the limit of "
                "256 MiB a row. Leave the field out with --drop."
            )
        if encoding == "jpeg":
            found, dtype = (*sides, *(() if _is_grey_jpeg(first) else (3,))), np.dtype(np.uint8)
        else:
            try:
                frame = _imagecodecs().png_decode(first)
            except (RuntimeError, ValueError) as error:
                raise _damaged(where, 0, "is cut short or damaged") from error
            found, dtype = frame.shape, frame.dtype
        shape = fitting_shape(found, stated)
        return cls(files, encoding, shape if shape[:2] == sides else found, dtype, where)

    @property
    def holds_gil(self) -> bool:
        return False  # Decoding takes most of the time, and lets go of it.

    def read(self, start: int, stop: int) -> Array:
        return self._decoded(self.files.read(start, stop), np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        if len(set(rows.tolist())) < len(rows):
            distinct, places = np.unique(rows, return_inverse=True)
            return self.take(distinct)[places]
        return self._decoded(self.files.take(rows), rows)

    def stamp(self, start: int, stop: int) -> str | None:
        return self.files.stamp(start, stop)

    def checked_files(self, rows: IndexArray) -> list[bytes]:
        """Return these rows' files, to be copied. Their headers and endings are checked."""
        files: list[bytes] = self.files.take(rows).tolist()
        for row, file in zip(rows.tolist(), files, strict=True):
            self._require_header(file, row)
            if file.rfind(_ENDINGS[self.encoding]) < 0:
                raise _damaged(self.where, row, "is cut short or damaged")
            # Only decoding tells how many channels a palette has, so one of each mode is decoded.
            if self.encoding == "png" and file[_PNG_MODE] not in self._fitting_modes:
                self._decoded([file], np.array([row]))
                self._fitting_modes.add(file[_PNG_MODE])
        return files

    def _decoded(self, files: Array | list[bytes], rows: IndexArray) -> Array:
        frames = self.empty(len(rows))
        decode = _decode_jpeg if self.encoding == "jpeg" else _decode_png
        for frame, row, file in zip(frames, rows.tolist(), files, strict=True):
            try:
                decode(file, frame)
            except (RuntimeError, ValueError, KeyError) as error:
                self._require_header(file, row)
                if isinstance(error, _OtherModeError):
                    raise self._unlike(row, str(error)) from error
                raise _damaged(self.where, row, "is cut short or damaged") from error
        return frames

    def _require_header(self, file: bytes, row: int) -> None:
        sides = _sides(self.encoding, file)
        if not file:
            raise DataError(
                f"{self.where}: frame {row:,} is empty, as when a camera drops one. Give every "
                "step a picture, such as the one before it, or leave the field out with --drop."
            )
        if sides is None:
            if (found := _encoding_of(file)) and found != self.encoding:
                raise self._unlike(row, f"is a {found.upper()} file")
            raise _damaged(self.where, row, f"is not a {self.encoding.upper()} file")
        if sides != self.shape[1:3]:
            raise DataError(
                f"{self.where}: frame {row:,} is {sides[1]}x{sides[0]}, but the first is "
                f"{self.shape[2]}x{self.shape[1]}. Save them at one size, or use --drop."
            )
        if self.encoding == "jpeg" and self.shape[3:] != (3,) and not _is_grey_jpeg(file):
            raise self._unlike(row, "is in colour")

    def _unlike(self, row: int, fact: str) -> DataError:
        return DataError(
            f"{self.where}: frame {row:,} {fact}, unlike the first. Save them all in one way, or "
            "use --drop."
        )


class _OtherModeError(ValueError):
    """A sound file whose channels or depth are not those of its field."""


def _encoding_of(file: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if file.startswith(start)), None)


def _is_grey_jpeg(file: bytes) -> bool:
    return bool(_simplejpeg().decode_jpeg_header(file, strict=False)[2] == "Gray")


def _damaged(where: str, row: int, fault: str) -> DataError:
    return DataError(f"{where}: frame {row:,} {fault}. Copy or download the dataset again.")


def _sides(encoding: str, file: bytes) -> tuple[int, int] | None:
    """Return the height and width in a file's header, or None if it has no sound header."""
    if not file.startswith(_SIGNATURES[encoding]):
        return None
    try:
        if encoding == "jpeg":
            height, width, _, _ = _simplejpeg().decode_jpeg_header(file, strict=False)
        else:
            width, height = struct.unpack_from(">II", file, 16)
    except (ValueError, KeyError, struct.error):
        return None
    return (height, width) if height > 0 and width > 0 else None


def _decode_jpeg(file: bytes, out: Array) -> None:
    """The pixels equal Pillow's, and so those that Minari and most other programs load."""
    colours = "RGB" if out.shape[2:] == (3,) else "GRAY"
    if colours == "GRAY" and not _is_grey_jpeg(file):
        raise _OtherModeError("is in colour")
    try:
        frame = _simplejpeg().decode_jpeg(file, colours, buffer=out)
    except ValueError as error:
        # Many USB cameras pad each frame before its end marker, which does no harm.
        if "extraneous bytes before marker 0xd9" not in str(error):
            raise
        frame = _simplejpeg().decode_jpeg(file, colours, buffer=out, strict=False)
    if frame.shape[:2] != out.shape[:2]:
        raise ValueError("it is of another size")


def _decode_png(file: bytes, out: Array) -> None:
    if _sides("png", file) != out.shape[:2]:
        raise ValueError("it is of another size")
    frame = _imagecodecs().png_decode(file)
    if (frame.dtype, frame.size) != (out.dtype, out.size):
        channels = counted(np.atleast_3d(frame).shape[2], "channel")
        raise _OtherModeError(f"has {channels} of {frame.dtype}")
    out[:] = frame.reshape(out.shape)


def files_of(field: Field, rows: IndexArray, codec: Codec) -> list[bytes]:
    """Return a JPEG or PNG file for each row: the one that it is stored as, or else a new one."""
    files = [b""] * len(rows)
    for places, origin, inner in () if codec.reencodes else origins(field, rows):
        if isinstance(origin, PictureFrames) and codec.copies(origin):
            for place, file in zip(places.tolist(), origin.checked_files(inner), strict=True):
                files[place] = file
    if others := [place for place, file in enumerate(files) if not file]:
        encode = encode_png if codec.name == "png" else partial(encode_jpeg, quality=codec.setting)
        frames = views.take(field, rows[others]).read(0, len(others))
        for place, frame in zip(others, frames, strict=True):
            files[place] = encode(frame)
    return files


def encode_jpeg(frame: Array, quality: int) -> bytes:
    """Encode a uint8 frame, RGB or grey. Colour is kept at half the resolution, as cameras do."""
    frame = np.ascontiguousarray(np.atleast_3d(frame))
    colours, sampling = ("RGB", "420") if frame.shape[2] == 3 else ("GRAY", "Gray")
    return bytes(_simplejpeg().encode_jpeg(frame, quality, colours, sampling))


def encode_png(frame: Array) -> bytes:
    """Encode a uint8 or uint16 frame of up to four channels, without loss."""
    return bytes(_imagecodecs().png_encode(np.ascontiguousarray(frame)))


@cache
def _simplejpeg() -> Any:
    return import_module("simplejpeg")


def _imagecodecs() -> Any:
    return import_extra("imagecodecs", "images", "Reading or writing PNG frames")
