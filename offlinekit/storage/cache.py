"""Two bounded caches that spare decompression. Neither changes any result."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

from offlinekit.core.fields import Field
from offlinekit.core.types import Array
from offlinekit.core.views import overlaps

Value = TypeVar("Value")

_RETAINED_BYTES = 112 << 20


class Recent(Generic[Value]):
    """The most recently used values, up to a total weight. The newest stays whatever it weighs.

    It comes up empty after a fork or a pickle, so values may hold open files.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()
        _recents.add(self)

    def clear(self) -> None:
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._weight = 0

    def get(self, key: Hashable, make: Callable[[], Value], weight: int = 1) -> Value:
        """Return the value for `key`, making it if need be. Two threads may both make it."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        value = make()
        with self._lock:
            if key in self._entries:
                return self._entries[key][0]
            self._entries[key] = value, weight
            self._weight += weight
            while self._weight > self.capacity and len(self._entries) > 1:
                self._weight -= self._entries.popitem(last=False)[1][1]
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._weight -= self._entries.pop(key)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self.capacity,)


_recents: weakref.WeakSet[Recent[Any]] = weakref.WeakSet()


def empty_recents() -> None:
    """Let go of every recent value, and so of the files that they hold open."""
    for recent in list(_recents):
        for key in list(recent._entries):
            recent.discard(key)


def _clear_after_fork() -> None:
    for recent in _recents:
        recent.clear()


os.register_at_fork(after_in_child=_clear_after_fork)


class Retained(Field):
    """A field that is costly to read and is read more than once, so its blocks are kept.

    All such fields share one budget. Once it is spent nothing more is kept, and nothing is evicted:
    on repeated passes over more data than fits, that keeps the most.
    """

    def __init__(self, base: Field, rows: int) -> None:
        """`rows` is the length of the blocks that are kept: best, that of the stored chunks."""
        self.base, self.shape, self.dtype, self._rows = base, base.shape, base.dtype, rows
        self._offsets = np.append(np.arange(0, len(base), rows), len(base))
        self._blocks: dict[int, Array] = {}
        self._locks = [threading.Lock() for _ in self._offsets]
        self.kept_bytes = 0
        _retained.add(self)

    def read(self, start: int, stop: int) -> Array:
        pieces = [self._piece(*touched) for touched in overlaps(self._offsets, start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([self.empty(0), *pieces])

    @property
    def gathered_rows(self) -> int:
        return self._rows  # Reading within one kept block copies nothing.

    def _piece(self, block: int, low: int, high: int) -> Array:
        first, last = self._offsets[block : block + 2].tolist()
        size = (last - first) * self.row_bytes
        with self._locks[block]:
            if block not in self._blocks and _spent() + size <= _RETAINED_BYTES:
                self.kept_bytes += size
                values = self.base.read(first, last)
                values.flags.writeable = False
                self._blocks[block] = values
        if block in self._blocks:
            return self._blocks[block][low:high]
        return self.base.read(first + low, first + high)

    def __reduce__(self) -> tuple[Any, ...]:
        return Retained, (self.base, self._rows)


_retained: weakref.WeakSet[Retained] = weakref.WeakSet()


def _spent() -> int:
    return sum(field.kept_bytes for field in list(_retained))
