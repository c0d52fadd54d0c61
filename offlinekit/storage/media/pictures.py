"""Frames that are stored as one JPEG or PNG file each, and other arrays whose rows are bytes.

People store a JPEG per step in many ways: as fixed-length strings, as variable-length bytes, or as
rows of uint8 that are padded with zeros. A reader passes each per-step array to `recognised`.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import h5py
import numpy as np

from offlinekit.base import limits
from offlinekit.base.messages import DataError, Setting, counted, import_extra
from offlinekit.base.types import TEXT, Array, IndexArray, Shape
from offlinekit.fields import views
from offlinekit.fields.dtypes import as_byte_string, fitting_shape
from offlinekit.fields.field import BLOCK_BYTES, Field, origins
from offlinekit.fields.meaning import Meaning, default_kind
from offlinekit.fields.views import Runs
from offlinekit.storage.hdf5.tree import Leaf
from offlinekit.storage.media.codecs import Codec

# What each kind of file starts with, and what stands at its end.
_SIGNATURES = {"jpeg": b"\xff\xd8\xff", "png": b"\x89PNG\r\n\x1a\n"}
_ENDINGS = {"jpeg": b"\xff\xd9", "png": b"IEND"}
PICTURE_ENCODINGS = tuple(_SIGNATURES)
_MOST_EMPTY_ROWS = 16
# Where a PNG file states its bit depth and its channels.
_PNG_MODE = slice(24, 26)

BYTES = Meaning(kind="bytes")
# No JPEG or PNG file is shorter than this.
_SHORTEST_PICTURE = 64
# Strings are read this many rows at a time at first, when nothing is known of their size.
_FIRST_ROWS = 64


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
            self.description = Meaning(kind="image")

    @classmethod
    def like_first(cls, files: Field, where: str, stated: Shape | None = None) -> Field | None:
        """Return frames of the shape of the first file, or None if that is no JPEG or PNG.

        Args:
            stated: The row shape that the source declares, such as (H, W, 1) for grey frames.
        """
        first = _first_file(files)
        encoding = _encoding_of(first)
        if encoding is None:
            return None
        sides = _sides(encoding, first)
        if sides is None:
            return None
        if math.prod(sides) > limits.MAX_ROW_BYTES // 8:
            raise DataError(
                f"{where}: its frames are {sides[1]:,} by {sides[0]:,} pixels, past the limit of "
                "256 MiB a row. Leave the field out with " + Setting("drop") + "."
            )
        found: Shape
        if encoding == "jpeg":
            found = sides if _is_grey_jpeg(first) else (*sides, 3)
            dtype = np.dtype(np.uint8)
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
                "step a picture, such as the one before it, or leave the field out with "
                + Setting("drop")
                + "."
            )
        if sides is None:
            found = _encoding_of(file)
            if found and found != self.encoding:
                raise self._unlike(row, f"is a {found.upper()} file")
            raise _damaged(self.where, row, f"is not a {self.encoding.upper()} file")
        if sides != self.shape[1:3]:
            raise DataError(
                f"{self.where}: frame {row:,} is {sides[1]}x{sides[0]}, but the first is "
                f"{self.shape[2]}x{self.shape[1]}. Save them at one size, or use "
                + Setting("drop")
                + "."
            )
        if self.encoding == "jpeg" and self.shape[3:] != (3,) and not _is_grey_jpeg(file):
            raise self._unlike(row, "is in colour")

    def _unlike(self, row: int, fact: str) -> DataError:
        return DataError(
            f"{self.where}: frame {row:,} {fact}, unlike the first. Save them all in one way, or "
            "use " + Setting("drop") + "."
        )


class _OtherModeError(ValueError):
    """A sound file whose channels or depth are not those of its field."""


def _first_file(files: Field) -> bytes:
    """A camera that starts late leaves its first rows empty."""
    for row in range(min(len(files), _MOST_EMPTY_ROWS)):
        file: bytes = files.read(row, row + 1)[0]
        if file:
            return file
    return b""


def _encoding_of(file: bytes) -> str | None:
    for encoding, signature in _SIGNATURES.items():
        if file.startswith(signature):
            return encoding
    return None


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
    for places, origin, inner in origins(field, rows):
        if isinstance(origin, PictureFrames) and codec.copies(origin):
            for place, file in zip(places.tolist(), origin.checked_files(inner), strict=True):
                files[place] = file
    others = [place for place, file in enumerate(files) if not file]
    if others:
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
    png = _imagecodecs().PNG
    # The default tries every filter on each line and then searches for repeats. On camera frames
    # that takes seven times as long as this, and saves a sixteenth.
    settings = {"level": 1, "strategy": png.STRATEGY.RLE, "filter": png.FILTER.PAETH}
    return bytes(_imagecodecs().png_encode(np.ascontiguousarray(frame), **settings))


@cache
def _simplejpeg() -> Any:
    return import_module("simplejpeg")


def _imagecodecs() -> Any:
    return import_extra("imagecodecs", "images", "Reading or writing PNG frames")


# Arrays of bytes

Stored: TypeAlias = Leaf | Field | Array | Sequence[Any]


def recognised(stored: Stored, where: str, shape: Shape | None = None) -> Field | None:
    """Return the field that an array holds if it is pictures or bytes, and None for any other.

    Args:
        stored: The array as its file has it, before any bytes are turned into text.
        where: How messages refer to it.
        shape: The shape of one frame, if the source states it.
    """
    if isinstance(stored, list | tuple):
        stored = _objects(stored)
    if not isinstance(stored, Leaf | Field | np.ndarray):
        return None
    if not stored.shape or stored.shape[0] == 0:
        return None
    dtype = stored.stored_dtype if isinstance(stored, Leaf) else stored.dtype
    if dtype == np.uint8 and len(stored.shape) == 2 and stored.shape[1] >= _SHORTEST_PICTURE:
        return PictureFrames.like_first(ByteRows(stored, is_padded=True), where, shape)
    if dtype.kind not in "SVO" or dtype.names:
        return None
    if stored.shape[1:] not in ((), (1,)):
        return None
    if dtype.kind == "O":
        sample = _stored_rows(stored, 0, min(_FIRST_ROWS, stored.shape[0]))
        if not all(map(_is_bytes, sample.flat)):
            return None

    frames = PictureFrames.like_first(ByteRows(stored, is_padded=True), where, shape)
    if frames:
        return frames
    if dtype.kind != "V" and _holds_text(stored, dtype):
        return None
    return ByteRows(stored, is_padded=False)


def _holds_text(stored: Leaf | Field | Array, dtype: np.dtype[Any]) -> bool:
    """Whether every row is UTF-8. An HDF5 array that says so is believed if its first rows are."""
    is_declared = getattr(h5py.check_string_dtype(dtype), "encoding", None) == "utf-8"
    rows = min(stored.shape[0], _FIRST_ROWS) if is_declared else stored.shape[0]
    start, count = 0, _FIRST_ROWS
    while start < rows:
        items = _stored_rows(stored, start, min(start + count, rows)).ravel().tolist()
        if any(isinstance(item, np.ndarray | bytearray) for item in items[:_FIRST_ROWS]):
            return False
        content = b"\n".join(item for item in items if isinstance(item, bytes))
        if not _is_text(content):
            return False
        start += count
        rows_in_a_block = BLOCK_BYTES * count // (len(content) + count * dtype.itemsize)
        count = max(1, min(4 * count, rows_in_a_block))
    return True


def holds_byte_rows(leaf: Leaf) -> bool:
    """Whether an HDF5 array is of variable-length uint8, which is how we store bytes."""
    return len(leaf.shape) == 1 and h5py.check_vlen_dtype(leaf.stored_dtype) == np.dtype(np.uint8)


class ByteRows(Field):
    """Each row of an array as one `bytes` object.

    Args:
        is_padded: Whether zeros at the end of a row are padding. No JPEG or PNG ends in one.
    """

    description = BYTES

    def __init__(self, stored: Leaf | Field | Array, *, is_padded: bool) -> None:
        self.shape, self.dtype, self._is_padded = stored.shape[:1], TEXT, is_padded
        # A leaf would keep its file open, so it is found again for each read.
        self._leaf = (stored.file, stored.path) if isinstance(stored, Leaf) else None
        self._array = None if isinstance(stored, Leaf) else stored

    @property
    def holds_gil(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> Array:
        stored = self._leaf[0].root.leaf(self._leaf[1]) if self._leaf else self._array
        assert stored is not None
        values = _stored_rows(stored, start, stop)
        if values.dtype.kind == "O":
            items = list(map(as_byte_string, values.flat))
        else:
            # Not `tolist`, which drops the zeros at the end of a fixed-length string.
            items = [values[row : row + 1].tobytes() for row in range(len(values))]
        if self._is_padded:
            items = [item.rstrip(b"\0") for item in items]
        return _objects(items)

    def stamp(self, start: int, stop: int) -> str | None:
        return f"{self._leaf[0].stamp} {self._leaf[1]} {start} {stop}" if self._leaf else None

    def take(self, rows: IndexArray) -> Array:
        spans = Runs.of_rows(rows).spans(0, len(rows))
        return np.concatenate([self.empty(0), *(self.read(*span) for span in spans)])


def _stored_rows(stored: Leaf | Field | Array, start: int, stop: int) -> Array:
    if isinstance(stored, Leaf):
        return stored.stored(slice(start, stop))
    return stored.read(start, stop) if isinstance(stored, Field) else stored[start:stop]


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, TEXT, len(items))


def _is_bytes(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return bool(item.dtype == np.uint8 and item.ndim == 1)
    return isinstance(item, bytes | bytearray)


def _is_text(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False
