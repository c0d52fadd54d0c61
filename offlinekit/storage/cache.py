"""Keeps decoded data in memory, so that it is not decompressed twice. No result depends on it.

All of it comes out of one budget, in one of two ways:

- `recent` holds what may be wanted again soon, such as a chunk of which only some rows were read.
  It makes room by dropping what was used longest ago.
- `reserve` grants room for data that its owner keeps for a later pass over the dataset. Nothing is
  dropped for it: where the data is larger than the budget, the oldest block is the very one that
  the next pass starts with.
"""

import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from offlinekit.base.types import Array, IndexArray
from offlinekit.fields.field import Field
from offlinekit.fields.views import overlaps

Value = TypeVar("Value")

BUDGET_BYTES = 160 << 20
# The part of the budget that cannot be reserved, because `recent` has it.
_RECENT_SHARE = 0.3


class Lock:
    """A reentrant lock that is free after a fork or a pickle, whichever thread held it before."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, threading.RLock())
        self._by_process[process].acquire()

    def __exit__(self, *exception: object) -> None:
        self._by_process[os.getpid()].release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


class LruCache(Generic[Value]):
    """The most recently used values, up to a total weight. The newest stays whatever it weighs.

    It is empty after a fork or a pickle, so its values may hold open files. A value is always
    dropped outside the lock, since closing a file can wait for other locks.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = Lock()
        self._weight = 0
        # Each value with its weight. The one that was used longest ago comes first.
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        _caches.add(self)

    def get(self, key: Hashable, make: Callable[[], Value], weight: int = 1) -> Value:
        """Return the value for `key`, making it if need be. Two threads may both make it."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
                return entry[0]
        return self.put(key, make(), weight)

    def put(self, key: Hashable, value: Value, weight: int = 1) -> Value:
        """Store `value`, unless `key` has one already. Returns the one that it now has."""
        dropped = []
        with self._lock:
            if key in self._entries:
                return self._entries[key][0]
            self._entries[key] = value, weight
            self._weight += weight
            while self._weight > self.capacity and len(self._entries) > 1:
                _, (oldest, its_weight) = self._entries.popitem(last=False)
                self._weight -= its_weight
                dropped.append(oldest)
        return value

    def pop(self, key: Hashable) -> Value | None:
        """Remove the value for `key` and return it, or None if there is none."""
        with self._lock:
            value, weight = self._entries.pop(key, (None, 0))
            self._weight -= weight
        return value

    def keys(self) -> list[Hashable]:
        with self._lock:
            return list(self._entries)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def clear(self) -> None:
        with self._lock:
            dropped = self._entries
            self._entries, self._weight = OrderedDict(), 0
        dropped.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, (self.capacity,)


_caches: weakref.WeakSet[LruCache[Any]] = weakref.WeakSet()

# Weighed in bytes. Start each key with an object of your own, so that no other can equal it.
recent: LruCache[Any] = LruCache(int(BUDGET_BYTES * _RECENT_SHARE))

_reserved_bytes = 0
_reserving = Lock()


def room() -> int:
    """Return how many bytes can still be reserved."""
    return BUDGET_BYTES - recent.capacity - _reserved_bytes


def reserve(owner: object, size: int) -> bool:
    """Take `size` more bytes of the budget for as long as `owner` lives, if they are free."""
    with _reserving:
        if size > room():
            return False
        _count_reserved(size)
    weakref.finalize(owner, _count_reserved, -size)
    return True


def _count_reserved(size: int) -> None:
    global _reserved_bytes
    with _reserving:
        _reserved_bytes += size


class CachedField(Field):
    """A field that is costly to read and is read more than once. It keeps the blocks that fit."""

    def __init__(self, base: Field, rows: int) -> None:
        """`rows` is the length of the blocks that are kept: best, that of the stored chunks."""
        self.base, self.shape, self.dtype, self._rows = base, base.shape, base.dtype, rows
        self._offsets = np.append(np.arange(0, len(base), rows), len(base))
        # Only the first blocks can ever fit. In one array they are read without being joined, and
        # the system gives it memory only as it is filled.
        blocks = min(len(self._offsets) - 1, BUDGET_BYTES // (rows * self.row_bytes))
        self._kept: Array | None = None
        self._is_kept = np.zeros(blocks, bool)
        self._locks = [Lock() for _ in range(blocks)]

    def read(self, start: int, stop: int) -> Array:
        touched = overlaps(self._offsets, start, stop)
        blocks = [block for block, _, _ in touched]
        kept = self._keeping(blocks)
        if kept is not None:
            values = kept[start:stop]
            values.flags.writeable = False
            return values
        if len(blocks) <= 1 or not self._is_kept[blocks[0] : blocks[-1] + 1].any():
            return self.base.read(start, stop)
        # Some of the blocks are kept and some are not, so each is read by itself.
        parts = []
        for block, low, high in touched:
            first = self._offsets[block]
            parts.append(self.read(first + low, first + high))
        return np.concatenate(parts)

    def take(self, rows: IndexArray) -> Array:
        first = rows.min(initial=len(self)) // self._rows
        last = rows.max(initial=0) // self._rows
        if last < len(self._is_kept) and self._is_kept[first : last + 1].all():
            kept = self._kept
        else:
            blocks = np.flatnonzero(np.bincount(rows // self._rows))
            kept = self._keeping(blocks.tolist())
        return super().take(rows) if kept is None else kept.take(rows, axis=0)

    def _keeping(self, blocks: list[int]) -> Array | None:
        """Keep those of these blocks that fit. Returns the kept rows if they all do."""
        fitting = [self._keep(block) for block in blocks]
        return self._kept if all(fitting) else None

    def _keep(self, block: int) -> bool:
        if block >= len(self._is_kept):
            return False
        start, stop = self._offsets[block : block + 2].tolist()
        with self._locks[block]:
            if not self._is_kept[block] and reserve(self, (stop - start) * self.row_bytes):
                with _reserving:
                    if self._kept is None:
                        self._kept = self.empty(int(self._offsets[len(self._is_kept)]))
                self._kept[start:stop] = self.base.read(start, stop)
                self._is_kept[block] = True
        return bool(self._is_kept[block])

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedField, (self.base, self._rows)


def clear_all() -> None:
    """Empty every `LruCache`, which closes the files that their values hold open."""
    for cache in list(_caches):
        cache.clear()


# Python 3.11 has a lock in each `cached_property`, which a thread may hold at a fork. The parent
# lists them: a child would copy every page of memory that it looked at on the way.
_properties: dict[str, list[cached_property[Any]]] = {}


def _list_properties() -> None:
    for name in sys.modules.copy().keys() - _properties.keys():
        module = sys.modules.get(name) if name.startswith("offlinekit.") else None
        members = vars(module).copy().values() if module else ()
        classes = [each for each in members if isinstance(each, type) and each.__module__ == name]
        of_classes = chain.from_iterable(vars(each).values() for each in classes)
        _properties[name] = [each for each in of_classes if isinstance(each, cached_property)]


def _free_property_locks() -> None:
    for each in chain.from_iterable(_properties.values()):
        vars(each)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    os.register_at_fork(before=_list_properties, after_in_child=_free_property_locks)
os.register_at_fork(after_in_child=clear_all)
