"""Fields made fit for random access: held in memory, or mapped from their files."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from offlinekit.core import views
from offlinekit.core.fields import ArrayField, Field, rebuilt
from offlinekit.core.types import Array, IndexArray
from offlinekit.storage.blocks import read_whole
from offlinekit.storage.hdf5.fields import ContiguousField

CACHES = ("all", "low_dim", "none")


def for_random_access(fields: Mapping[str, Field], cache: str) -> dict[str, Field]:
    """Load the fields that `cache` covers, and map the others where their layout allows."""
    covered = {
        name: field
        for name, field in fields.items()
        if cache == "all" or (cache == "low_dim" and field.kind != "image")
    }
    arrays, result = read_whole(covered), {}
    for name, field in fields.items():
        unmapped: list[Field] = []
        result[name] = mapped = _mapped(field, unmapped)
        if name in arrays:
            result[name] = Cached(arrays[name], None if unmapped else mapped)
    return result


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
    def __init__(self, base: ContiguousField) -> None:
        self.base, self.shape, self.dtype = base, base.shape, base.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.base.read(start, stop)

    def take(self, rows: IndexArray) -> Array:
        values = self.base.memory_map()
        # `take` is faster than indexing, but first copies all of an array that is not aligned.
        taken = values.take(rows, axis=0) if values.flags.aligned else values[rows]
        return taken.astype(self.dtype, copy=False)


def _mapped(field: Field, unmapped: list[Field]) -> Field:
    """Return the same view over memory maps. What cannot be mapped is added to `unmapped`."""

    def map_leaf(leaf: Field) -> Field:
        if isinstance(leaf, ContiguousField):
            return MemoryMapped(leaf)
        if not isinstance(leaf, views.Constant | views.RowNumbers):
            unmapped.append(leaf)
        return leaf

    return rebuilt(field, map_leaf)
