"""Reads the chosen fields at any rows, from memory or mapped from their files."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.edit import Arrays, side_by_side
from offlinekit.fields import views
from offlinekit.fields.field import ArrayField, Field, rebuilt, walk
from offlinekit.fields.nesting import nest
from offlinekit.formats.canonical.digests import sampling
from offlinekit.formats.canonical.mapped import MappedParts
from offlinekit.formats.canonical.shards import Sharded
from offlinekit.storage.blocks import read_whole
from offlinekit.storage.hdf5.fields import ContiguousField
from offlinekit.training import batches
from offlinekit.training.batches import Batch
from offlinekit.training.selection import Cache, Selection

_FEW_CHANNELS = 4
# Few enough to stay in the processor's cache while all their channels are copied.
_CACHED_PIXELS = 1 << 15


class RowReader:
    """One gather a field, however many rows are asked for.

    Rows come in an array of any shape, and the episodes that hold them broadcast against it.

    Args:
        dataset: The chosen episodes.
        selection: Which fields to read, and which of them to hold in memory.
        finals: Whether the observations after each episode's last step will be asked for.
        frame_stack: How many observations are joined into one.
    """

    def __init__(
        self, dataset: Dataset, selection: Selection, *, finals: bool, frame_stack: int = 1
    ) -> None:
        self._dataset, self._frame_stack = dataset, frame_stack
        self.observations, self.actions, self.others = selection.paths_in(dataset)
        self.paths = [*self.observations, *self.actions, *self.others]
        self._scaled = {
            path
            for path in self.observations
            if selection.scale_images and batches.holds_pixels(dataset[path])
        }
        self._has_final = dataset.has_final(self.observations)
        self._ends = dataset.offsets[1:]

        cache = selection.cache
        self._fields = for_random_access({p: dataset[p] for p in (*self.paths, "terminals")}, cache)
        ended = [path for path in self.observations if finals and path in dataset.finals]
        self._finals = for_random_access({p: dataset.finals[p].values for p in ended}, cache)

    def take(self, path: str, rows: IndexArray) -> Array:
        """Return rows of a field, in an array that the caller may write into."""
        field = self._fields[path]
        values = field.take(rows.ravel())
        is_own = values.flags.writeable and values.flags.c_contiguous
        return (values if is_own else values.copy()).reshape(rows.shape + field.row_shape)

    def observe(self, rows: IndexArray, episodes: IndexArray, only: Sequence[str] = ()) -> Arrays:
        """Return the observations at these rows: all, or `only` some.

        The row just past an episode's end stands for its final observation or, where that is
        unknown, for its last row again.
        """
        fields = only or self.observations
        if self._frame_stack == 1:
            return self._frames(fields, rows, episodes)
        earlier = np.add.outer(np.arange(1 - self._frame_stack, 1), rows)
        frames = self._frames(
            fields, np.maximum(earlier, self._dataset.offsets[episodes]), episodes
        )
        return {path: _stacked(each, self._dataset[path]) for path, each in frames.items()}

    def observe_before_and_after(
        self,
        rows: IndexArray,
        last_rows: IndexArray,
        episodes: IndexArray,
        only: Sequence[str] = (),
    ) -> Arrays:
        """Return the observations at `rows`, those that follow `last_rows`, and `has_next`."""
        # One gather for both, so that an encoded frame is decoded once.
        both = self.observe(np.array([rows, last_rows + 1]), episodes, only)
        has_next: BoolArray = self._has_final[episodes] | (last_rows + 1 < self._ends[episodes])
        return {
            **{path: pair[0] for path, pair in both.items()},
            **{f"next_{path}": pair[1] for path, pair in both.items()},
            "has_next": has_next,
        }

    def observations_at(self, rows: IndexArray, episodes: IndexArray) -> Any:
        """As `observe`, in the form of a batch's `observations`: an array, or nested dicts."""
        return nest(self.observe(rows, episodes))["observations"]

    def as_batch(self, arrays: Mapping[str, Array]) -> Batch:
        """Nest arrays as their paths say, with the members of grouped actions joined."""
        if self.actions in ([], ["actions"]):
            return nest(arrays)
        first = self.actions[0]
        leading = arrays[first].ndim - len(self._fields[first].row_shape)
        joined = side_by_side(*(arrays[path] for path in self.actions), leading=leading)
        others = {path: values for path, values in arrays.items() if path not in self.actions}
        return nest(others | {"actions": joined})

    def _frames(self, fields: Sequence[str], rows: IndexArray, episodes: IndexArray) -> Arrays:
        is_final = rows == self._ends[episodes]
        inside, final_places = rows - is_final, np.flatnonzero(is_final)
        ended = None
        if len(final_places):
            ended = self._dataset.episode_of(inside.take(final_places))
        arrays = {}
        for path in fields:
            row_shape, values = self._fields[path].row_shape, self.take(path, inside)
            if ended is not None and path in self._finals:
                known = self._dataset.finals[path].known[ended]
                finals = self._finals[path].take(ended[known])
                values.reshape(rows.size, *row_shape)[final_places[known]] = finals
            arrays[path] = batches.as_observation(values, row_shape, path in self._scaled)
        return arrays


def _stacked(frames: Array, field: Field) -> Array:
    """Join frames that lie along the first axis: on an image's channels, or else the last axis."""
    if field.kind == "image" and len(field.row_shape) == 2:
        frames = frames[..., None]
    if field.channel_axis == 0:
        return np.concatenate(frames, axis=-3)
    count, channels = len(frames), frames.shape[-1]
    if field.kind != "image" or channels > _FEW_CHANNELS:
        return np.concatenate(frames, axis=-1)
    # NumPy is slow to copy a few bytes at a time, so this copies one channel of many pixels.
    pixels = frames.reshape(count, -1, channels)
    stacked = np.empty((pixels.shape[1], count, channels), frames.dtype)
    for start in range(0, len(stacked), _CACHED_PIXELS):
        block = slice(start, start + _CACHED_PIXELS)
        for frame, channel in np.ndindex(count, channels):
            stacked[block, frame, channel] = pixels[frame, block, channel]
    return stacked.reshape(*frames.shape[1:-1], count * channels)


def for_random_access(fields: Mapping[str, Field], cache: Cache) -> dict[str, Field]:
    """Load the fields that `cache` covers, and map the others where their layout allows."""
    result: dict[str, Field] = {}
    covered = {}
    for name, field in fields.items():
        result[name] = Sampled(rebuilt(field, _memory_mapped))
        if cache == "all" or (cache == "low_dim" and field.kind != "image"):
            covered[name] = field
    for name, values in read_whole(covered).items():
        result[name] = Cached(values, result[name] if _is_all_mapped(result[name]) else None)
    return result


def _memory_mapped(leaf: Field) -> Field:
    if isinstance(leaf, Sharded):
        return leaf.memory_mapped()
    return MemoryMapped(leaf) if isinstance(leaf, ContiguousField) else leaf


def _is_all_mapped(field: Field) -> bool:
    """Whether any row can be had with no decoding: every leaf is mapped, or needs no file."""
    leaves = (each for each in walk(field) if not each.below)
    return all(
        isinstance(leaf, MemoryMapped | MappedParts | views.Constant | views.RowNumbers)
        for leaf in leaves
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


class Sampled(Field):
    """A field of which a few rows are read at a time, from all over its files."""

    def __init__(self, base: Field) -> None:
        self.below, self.shape, self.dtype = (base,), base.shape, base.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        with sampling():
            return self.below[0].take(rows)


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
