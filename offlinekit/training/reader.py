"""Reads the chosen fields at any rows, in the form that a batch has them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.edit import side_by_side
from offlinekit.fields.field import Field
from offlinekit.training import batches
from offlinekit.training.access import for_random_access
from offlinekit.training.batches import Batch
from offlinekit.training.selection import Selection

# Arrays by path, before `RowReader.as_batch` nests them.
Arrays: TypeAlias = dict[str, Array]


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

        cache = selection.cache or "none"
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
        return batches.nested(self.observe(rows, episodes))["observations"]

    def as_batch(self, arrays: Mapping[str, Array]) -> Batch:
        """Nest arrays as their paths say, with the members of grouped actions joined."""
        if self.actions in ([], ["actions"]):
            return batches.nested(arrays)
        first = self.actions[0]
        leading = arrays[first].ndim - len(self._fields[first].row_shape)
        joined = side_by_side(*(arrays[path] for path in self.actions), leading=leading)
        others = {path: values for path, values in arrays.items() if path not in self.actions}
        return batches.nested(others | {"actions": joined})

    def _frames(self, fields: Sequence[str], rows: IndexArray, episodes: IndexArray) -> Arrays:
        is_final = rows == self._ends[episodes]
        inside, final_places = rows - is_final, np.flatnonzero(is_final)
        ended = self._dataset.episode_of(inside.take(final_places)) if len(final_places) else None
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
    return np.concatenate(frames, axis=-3 if field.channel_axis == 0 else -1)
