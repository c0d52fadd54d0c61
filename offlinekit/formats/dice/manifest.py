"""Where a dice export keeps its manifest: out of sight of the code that loads its arrays.

In HDF5 it is the root attribute `manifest`. NumPy lists every member of an `.npz` as an array, so
there it is stored in the archive but left out of its list of members, and the archive's comment
says where it lies.
"""

import base64
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from offlinekit.base import limits
from offlinekit.base.types import Array, IndexArray
from offlinekit.formats.format import Probe

FORMAT, FORMAT_VERSION = "offlinekit-dice", 2
_MEMBER = "manifest.json"
# A zip member's data follows a header of this size, and its name.
_HEADER_BYTES = 30
_COMMENT = re.compile(rb"offlinekit manifest: (\d{1,12}) bytes at (\d{1,18}), CRC (\d{1,10})")


def append_to_npz(path: Path, text: str) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_MEMBER), text)
        entry = archive.filelist.pop()
        offset = entry.header_offset + _HEADER_BYTES + len(_MEMBER)
        comment = f"offlinekit manifest: {entry.file_size} bytes at {offset}, CRC {entry.CRC}"
        archive.comment = comment.encode()


def stored_text(probe: Probe) -> str | None:
    """Return an export's manifest, or None if it has none."""
    if probe.hdf5 is not None:
        text = str(probe.hdf5.attrs(lambda name: name == "manifest").get("manifest", ""))
        return text if f'"format": "{FORMAT}"' in text else None
    with zipfile.ZipFile(probe.path) as archive, open(probe.path, "rb") as file:
        place = _COMMENT.fullmatch(archive.comment)
        if not place:
            return None
        size, offset, checksum = map(int, place.groups())
        file.seek(offset)
        content = file.read(min(size, limits.MAX_LOADED_BYTES))
    # Another tool may have packed the archive again, and kept only the comment.
    return content.decode() if zlib.crc32(content) == checksum else None


def packed(column: Array) -> str:
    """Return whole numbers as short text. JSON would take a megabyte for a large mixture."""
    return base64.b64encode(zlib.compress(column.astype("<i8").tobytes(), 1)).decode()


def unpacked(text: str) -> IndexArray:
    content = zlib.decompressobj().decompress(base64.b64decode(text), limits.MAX_LOADED_BYTES)
    return np.frombuffer(content, "<i8").astype(np.int64)
