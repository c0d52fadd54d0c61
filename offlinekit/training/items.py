"""What windows and transitions share: numbered items, fetched by one gather a field."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from offlinekit.core import views
from offlinekit.core.absorbing import ends_in_loop
from offlinekit.core.errors import counted
from offlinekit.core.fields import Field
from offlinekit.core.transforms import affines
from offlinekit.core.types import TEXT, Array, IndexArray, Json
from offlinekit.stages.normalize import Normalize
from offlinekit.statistics.per_column import statistics
from offlinekit.training import batches
from offlinekit.training.access import for_random_access
from offlinekit.training.batches import Batch
from offlinekit.training.normalizer import Normalizer
from offlinekit.training.selection import Selection, Sources


class Items(ABC):
    """A sequence of items, each of which starts at one row. A subclass calls `_index`."""

    def __init__(self, source: Sources, selection: Selection) -> None:
        self._selection, self._selected = selection, selection(source)
        dataset = self._selected.dataset
        if selection.normalize:
            dataset = Normalize(field=selection.normalize, stats=selection.stats)(dataset)
        self._dataset = dataset
        self._observations = batches.chosen_paths(dataset, "observations", selection.observations)
        self._actions = batches.action_paths(dataset, selection.actions)
        self._others = selection.other_paths(dataset)
        self._scaled = {
            path
            for path in self._observations
            if selection.scale_images and batches.holds_pixels(dataset[path])
        }
        self._has_final = dataset.has_final(self._observations)
        self._loops = ends_in_loop(dataset)
        # Per episode: the row after the last one that an item may hold.
        self._stops: IndexArray = dataset.offsets[1:] - (self._loops & (not selection.self_loops))

    def _index(self, starts: IndexArray, stops: IndexArray) -> None:
        """Let an item start at each of the rows `starts:stops` that the step mask allows."""
        self._rows = views.Runs(starts, stops - starts)
        if (name := self._selection.step_mask) is not None:
            self._rows = _allowed(self._rows, self._dataset.step_masks[name])

    def _load(self, *, finals: bool) -> None:
        dataset, cache = self._dataset, self._selection.cache or "none"
        used = (*self._observations, *self._actions, *self._others)
        self._fields = for_random_access({path: dataset[path] for path in used}, cache)
        ended = [path for path in self._observations if finals and path in dataset.finals]
        self._finals = for_random_access({p: dataset.finals[p].values for p in ended}, cache)

    @property
    def episodes(self) -> int:
        return self._dataset.episodes

    @property
    def labels(self) -> tuple[str, ...]:
        """The label for each place of `label_id`."""
        return self._selected.labels

    @cached_property
    def stats(self) -> Json:
        """Statistics of the chosen episodes, pooled over all inputs, as `normalize` found them."""
        dataset = self._selected.dataset
        normalized = {step.field for step in affines(self._dataset.manifest)}
        fields = [
            p for p in self._fields if dataset[p].kind in ("float", "integer") or p in normalized
        ]
        return statistics(dataset, fields)

    @cached_property
    def normalizer(self) -> Normalizer:
        """Gives live observations the form they have in these batches, and maps actions back."""
        chosen = self._selection
        return Normalizer(self._dataset, chosen.observations, chosen.actions, chosen.scale_images)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Batch:
        """Return one item; or a batch, for a slice or an array of indices."""
        indices = views.RowNumbers(len(self))[list(index) if isinstance(index, tuple) else index]
        rows = self._rows.at(indices)
        return self._fetch(rows, self._dataset.episode_of(rows))

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Gather a batch and hand it over item by item, as a PyTorch `DataLoader` asks."""
        batch = batches.map_arrays(_collatable, self[indices])
        return [batches.map_arrays(itemgetter(item), batch) for item in range(len(indices))]

    def __repr__(self) -> str:
        size = f"{len(self):,} in {counted(self.episodes, 'episode')}"
        return f"<{type(self).__name__} of {self._dataset.name}: {size}>"

    @abstractmethod
    def _fetch(self, rows: IndexArray, episodes: IndexArray) -> Batch:
        """Return the items that start at these rows."""

    def _steps(self, rows: IndexArray, episodes: IndexArray, *, successors: bool) -> Batch:
        """Return the fields at rows of any shape. `episodes` broadcasts against them."""
        if successors:
            # One gather for both, so that a compressed frame is decoded once.
            both = self._observe(np.array([rows, rows + 1]), episodes)
            batch = {
                name: batches.map_arrays(itemgetter(half), both)
                for half, name in enumerate(("observations", "next_observations"))
            }
            batch["has_next"] = self._has_final[episodes] | (rows + 1 < self._end_of(episodes))
        else:
            batch = {"observations": self._observe(rows, episodes)}
        if actions := [_take(self._fields[path], rows) for path in self._actions]:
            is_group = self._actions != ["actions"]
            batch["actions"] = batches.joined(actions, rows.shape) if is_group else actions[0]
        return batch | batches.nested({p: _take(self._fields[p], rows) for p in self._others})

    def _observe(self, rows: IndexArray, episodes: IndexArray) -> Any:
        """The row past an episode's end stands for its final value, or else its last row again."""
        is_final = rows == self._end_of(episodes)
        inside, places = rows - is_final, np.flatnonzero(is_final)
        ended = self._dataset.episode_of(inside.take(places))
        arrays = {}
        for path in self._observations:
            field = self._fields[path]
            values = _take(field, inside)
            if len(ended) and path in self._finals:
                known = self._dataset.finals[path].known[ended]
                finals = self._finals[path].take(ended[known])
                values.reshape(rows.size, *field.row_shape)[places[known]] = finals
            arrays[path] = batches.as_observation(values, field.row_shape, path in self._scaled)
        return batches.nested(arrays)["observations"]

    def _end_of(self, episodes: IndexArray) -> IndexArray:
        return self._dataset.offsets[episodes + 1]

    def _label_ids(self, episodes: IndexArray) -> Batch:
        if not self.labels:
            return {}
        is_label = self._selected.label_ids[episodes][..., None] == np.arange(len(self.labels))
        return {"label_id": is_label.astype(np.float32)}

    def _episode_offsets(self) -> IndexArray:
        """Return the index of each episode's first item, and then the number of items."""
        runs, rows = self._rows, self._dataset.offsets
        run = (runs.starts.searchsorted(rows, "right") - 1).clip(min=0)
        reached = runs.offsets[run] + rows - runs.starts[run]
        offsets: IndexArray = reached.clip(runs.offsets[run], runs.offsets[run + 1])
        return offsets


def _take(field: Field, rows: IndexArray) -> Array:
    """Return rows of any shape, in an array that is the caller's own."""
    values = field.take(rows.ravel())
    is_own = values.flags.writeable and values.flags.c_contiguous
    return (values if is_own else values.copy()).reshape(rows.shape + field.row_shape)


def _collatable(values: Array) -> Any:
    return values.tolist() if values.dtype == TEXT else values


def _allowed(rows: views.Runs, mask: Field) -> views.Runs:
    flags, none = views.take(mask, rows), np.empty(0, np.int64)
    blocks = [views.Runs.of_rows(rows.between(*span)[flags.read(*span)]) for span in flags.spans()]
    return views.Runs(
        np.concatenate([none, *(block.starts for block in blocks)]),
        np.concatenate([none, *(np.diff(block.offsets) for block in blocks)]),
    )
