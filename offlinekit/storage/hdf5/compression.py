"""How the arrays of an HDF5 output are chunked and compressed."""

import deflate

from offlinekit.core.fields import Field
from offlinekit.core.types import TEXT, Array
from offlinekit.storage.digests import raw_bytes

# On camera frames, higher levels of libdeflate take much longer and save next to nothing.
GZIP_LEVEL = 2
_CHUNK_BYTES = 256 << 10


def filter_for(field: Field, compression: str) -> str | None:
    """Return the HDF5 filter for a field, or None to store it in one piece.

    `auto` compresses only images, so that all other arrays can be memory-mapped.
    """
    if field.dtype == TEXT or 0 in field.shape or compression == "none":
        return None
    if compression == "auto":
        return "gzip" if field.kind == "image" else None
    return compression


def chunk_rows_for(field: Field) -> int:
    """Return the rows of a chunk. Each frame has its own, so a random one inflates no others."""
    return 1 if field.kind == "image" else max(1, min(len(field), _CHUNK_BYTES // field.row_bytes))


def deflated(chunk: Array) -> bytearray:
    """Return a chunk as HDF5's gzip filter stores it. This runs in any thread."""
    return deflate.zlib_compress(raw_bytes(chunk), GZIP_LEVEL)
