"""One array of many shards, mapped into one stretch of memory, so that a batch is one gather.

Python's own maps will not do for this: each keeps its file open, and none can be given an address.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import Field
from offlinekit.formats.canonical.digests import Checked, rows_per_block
from offlinekit.storage.hdf5.fields import ContiguousField

# The same on Linux and macOS. The module `mmap` does not name it.
_MAP_FIXED = 0x10
# Linux gives a process 65,530 maps, and a sampler maps several fields.
_MOST_PARTS = 4096


@cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None).mmap
    pointer, number = ctypes.c_void_p, ctypes.c_int
    function.argtypes = pointer, ctypes.c_size_t, number, number, number, ctypes.c_int64
    function.restype = pointer
    return function


class MappedParts(Field):
    """A field whose parts are plain arrays in files of their own.

    A part is mapped, and a block of it checked, when a row of it is first asked for.

    Args:
        base: The same rows, read in the usual way.
        offsets: The row at which each part starts, and then the number of rows.
        part: Opens the part of a number.
    """

    def __init__(self, base: Field, offsets: IndexArray, part: Callable[[int], Field]) -> None:
        self.base, self._offsets, self._part = base, offsets, part
        self.shape, self.dtype, self.description = base.shape, base.dtype, base.description

    def read(self, start: int, stop: int) -> Array:
        return self.base.read(start, stop)

    @cached_property
    def _space(self) -> "_Space":
        return _Space(self._offsets, self.row_bytes, rows_per_block(self))

    def take(self, rows: IndexArray) -> Array:
        space = self._space
        parts = self._offsets.searchsorted(rows, "right") - 1
        inner = rows - self._offsets[parts]
        blocks = space.first_blocks[parts] + inner // space.block_rows
        is_new = ~space.is_ready[blocks]
        if is_new.any():
            if not all(map(self._map, np.unique(parts[is_new]).tolist())):
                return self.base.take(rows)
            self.base.take(rows[is_new])  # Reading them has their blocks checked.
            space.is_ready[blocks] = True
        gathered: Array = space.rows_by_byte[space.starts[parts] + inner * space.row_bytes]
        return gathered.view(self.dtype).reshape(len(rows), *self.row_shape)

    def _map(self, number: int) -> bool:
        """Map a part, unless it is mapped already. Returns whether that could be done."""
        space = self._space
        if space.starts[number] >= 0:
            return True
        part = self._part(number)
        stored = part.below[0] if isinstance(part, Checked) else part
        if not isinstance(stored, ContiguousField) or stored.stored_dtype != self.dtype:
            return False
        if number >= _MOST_PARTS:
            return False
        # A map starts at a page of the file, which may be before the array does.
        lead = stored.offset % mmap.PAGESIZE
        address = space.rows_by_byte.ctypes.data + int(space.places[number])
        descriptor = stored.file.handle(stored.file.descriptor_type)
        mapped_at = _system_mmap()(
            address,
            lead + len(stored) * space.row_bytes,
            mmap.PROT_READ,
            mmap.MAP_SHARED | _MAP_FIXED,
            descriptor.number,
            stored.offset - lead,
        )
        if mapped_at != address:
            return False
        space.starts[number] = space.places[number] + lead
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_space"}


class _Space:
    """Addresses that are set aside for the parts. They take no memory, and go with this object.

    Attributes:
        places: For each part, the byte at which its room starts.
        starts: For each part, the byte at which its first row lies; -1 until it is mapped.
        rows_by_byte: Item i is the bytes of the row that starts at byte i.
        is_ready: For each block of each part, whether it is mapped and checked.
    """

    def __init__(self, offsets: IndexArray, row_bytes: int, block_rows: int) -> None:
        self.row_bytes, self.block_rows = row_bytes, block_rows
        lengths = np.diff(offsets)
        pages = lengths * row_bytes // mmap.PAGESIZE + 2
        self.places = views.offsets_of(pages * mmap.PAGESIZE)
        self.starts = np.full(len(lengths), -1)
        size = int(self.places[-1])
        reserved = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.rows_by_byte: Array = np.ndarray(
            (size - row_bytes + 1,), f"V{row_bytes}", reserved, strides=(1,)
        )
        self.first_blocks = views.offsets_of(lengths // block_rows + 1)
        self.is_ready = np.zeros(self.first_blocks[-1], bool)
