"""xxh3-128 digests of array content. Chunking, compression and byte order do not change them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from offlinekit.core.dtypes import held
from offlinekit.core.fields import ArrayField, Field, dtype_name
from offlinekit.core.types import TEXT, Array


class Digest:
    """Hashes a line such as `float32 17`, the dtype and the row shape, then the rows in order.

    Numbers go in as little-endian bytes in C order; each text as its UTF-8 bytes and a zero byte.
    """

    def __init__(self, field: Field) -> None:
        header = " ".join([dtype_name(field.dtype), *map(str, field.row_shape)])
        self._hash = xxhash.xxh3_128(f"{header}\n".encode())

    def update(self, rows: Array) -> None:
        if rows.dtype == TEXT:
            self._hash.update("".join(f"{text}\0" for text in rows.flat).encode())
        else:
            self._hash.update(raw_bytes(rows.astype(rows.dtype.newbyteorder("<"), copy=False)))

    def hex(self) -> str:
        return self._hash.hexdigest()


def raw_bytes(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def digest_of(field: Field) -> str:
    digest = Digest(field)
    for block in field.blocks():
        digest.update(block)
    return digest.hex()


def digest_of_array(values: Array) -> str:
    """For metadata. A single value counts as one row, and fixed-length bytes as text."""
    return digest_of(ArrayField(np.atleast_1d(held(values))))


def digest_of_file(path: Path) -> str:
    """Of the bytes themselves, as `xxhsum -H2` gives it."""
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def digest_of_lines(lines: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest(
        "".join(f"{line}\n" for line in lines).encode(errors="replace")
    )
