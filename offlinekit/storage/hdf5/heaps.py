"""Finds the damage on which the HDF5 library loops for ever, before it reads any text.

Text lies in "global heaps". The library walks a heap by its objects' sizes, and never gets past a
size of zero. It holds the GIL meanwhile, so not even Ctrl-C would be answered.
"""

import re
import struct
from pathlib import Path

# Nothing lists a file's heaps, so they are searched for, where attributes lie: at its two ends.
_SEARCHED_BYTES = 4 << 20
_HEAP = re.compile(rb"GCOL\x01...(.{8})", re.S)
_OBJECT = struct.Struct("<H6xQ")


def require_sound_heaps(path: Path) -> bool:
    """Raise ValueError for a heap that would hang. The result only marks the file as checked."""
    with open(path, "rb") as file:
        size = file.seek(0, 2)
        for start in {0, max(0, size - _SEARCHED_BYTES)}:
            file.seek(start)
            data = file.read(_SEARCHED_BYTES)
            for heap in _HEAP.finditer(data):
                end = min(len(data), heap.start() + int.from_bytes(heap[1], "little"))
                if _stalls(data, heap.end(), end):
                    raise ValueError(f"its text at byte {start + heap.start():,} is damaged")
    return True


def _stalls(data: bytes, at: int, end: int) -> bool:
    while at + _OBJECT.size <= end:
        number, size = _OBJECT.unpack_from(data, at)
        # Object 0 is the free space, whose size counts its header. Sizes wrap at 64 bits.
        step = (_OBJECT.size + -(-size // 8) * 8 if number else size) % (1 << 64)
        if step == 0:
            return True
        at += step
    return False
