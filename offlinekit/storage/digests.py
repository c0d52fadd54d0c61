"""xxh3-128 digests of array content. Chunking, compression and byte order do not change them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from offlinekit.core.dtypes import as_byte_string, held
from offlinekit.core.fields import ArrayField, Field, dtype_name
from offlinekit.core.types import TEXT, Array


class Digest:
    """Hashes a line such as `float32 17`, the dtype and the row shape, then the rows in order.

    Numbers go in as little-endian bytes in C order. Each text goes in as its UTF-8 and a zero
    byte, and each value of the kind `bytes` after its length, as a little-endian uint64.
    """

    def __init__(self, field: Field) -> None:
        self._is_bytes = field.kind == "bytes"
        dtype = "bytes" if self._is_bytes else dtype_name(field.dtype)
        header = " ".join([dtype, *map(str, field.row_shape)])
        self._hash = xxhash.xxh3_128(f"{header}\n".encode())

    def update(self, rows: Array) -> None:
        if self._is_bytes:
            for item in map(as_byte_string, rows.flat):
                self._hash.update(len(item).to_bytes(8, "little") + item)
        elif rows.dtype == TEXT:
            self._hash.update("".join(f"{text}\0" for text in rows.flat).encode())
        else:
            self._hash.update(raw_bytes(rows.astype(rows.dtype.newbyteorder("<"), copy=False)))

    def hex(self) -> str:
        return self._hash.hexdigest()


def raw_bytes(values: Array) -> memoryview:
    """Return the bytes of an array in C order. They are its own memory if it is contiguous."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def digest_of(field: Field) -> str:
    digest = Digest(field)
    for block in field.blocks():
        digest.update(block)
    return digest.hex()


def digest_of_array(values: Array) -> str:
    """Hash metadata. A single value counts as one row, and fixed-length bytes as text."""
    return digest_of(ArrayField(np.atleast_1d(held(values))))


def digest_of_file(path: Path) -> str:
    """Hash a file's bytes, as `xxhsum -H2` does."""
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def digest_of_lines(lines: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest(
        "".join(f"{line}\n" for line in lines).encode(errors="replace")
    )
