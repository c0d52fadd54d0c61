"""Fields made fit for random access: held in memory, or mapped from their files."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Literal, TypeAlias

from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, rebuilt, walk
from offlinekit.storage.blocks import read_whole
from offlinekit.storage.hdf5.fields import ContiguousField

Cache: TypeAlias = Literal["all", "low_dim", "none"]


def for_random_access(fields: Mapping[str, Field], cache: Cache) -> dict[str, Field]:
    """Load the fields that `cache` covers, and map the others where their layout allows."""
    covered = {
        name: field
        for name, field in fields.items()
        if cache == "all" or (cache == "low_dim" and field.kind != "image")
    }
    mapped = {name: rebuilt(field, _memory_mapped) for name, field in fields.items()}
    return mapped | {
        name: Cached(values, mapped[name] if _is_all_mapped(mapped[name]) else None)
        for name, values in read_whole(covered).items()
    }


def _memory_mapped(leaf: Field) -> Field:
    return MemoryMapped(leaf) if isinstance(leaf, ContiguousField) else leaf


def _is_all_mapped(field: Field) -> bool:
    """Whether any row can be had with no decoding: every leaf is mapped, or needs no file."""
    leaves = (each for each in walk(field) if not each.below)
    return all(
        isinstance(leaf, MemoryMapped | views.Constant | views.RowNumbers) for leaf in leaves
    )


class Cached(ArrayField):
    """A field in memory. If it can be mapped it is pickled as the map, which workers then share."""

    def __init__(self, values: Array, mapped: Field | None) -> None:
        super().__init__(values)
        self.mapped = mapped

    def take(self, rows: IndexArray) -> Array:
        return self.values.take(rows, axis=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Cached, (self.values, None)) if self.mapped is None else (copy, (self.mapped,))


class MemoryMapped(Field):
    """An uncompressed array of a file. Processes that map it share one copy in memory."""

    def __init__(self, base: ContiguousField) -> None:
        self.base, self.shape, self.dtype = base, base.shape, base.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.base.read(start, stop)

    def take(self, rows: IndexArray) -> Array:
        values = self.base.memory_map()
        # `take` is faster than indexing, but first copies all of an array that is not aligned.
        taken = values.take(rows, axis=0) if values.flags.aligned else values[rows]
        return taken.astype(self.dtype, copy=False)
