"""What windows and transitions share: they are numbered items, each of which starts at one row."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError, UsageError, counted, warn
from offlinekit.base.types import Array, IndexArray, Json
from offlinekit.dataset.change import apply
from offlinekit.dataset.dataset import Dataset, End
from offlinekit.dataset.take import take
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Edit
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.nesting import nest
from offlinekit.measure.columns import statistics
from offlinekit.measure.files import StoredStatistics
from offlinekit.stages.normalize import normalize
from offlinekit.training.batches import Batch, with_floats_as
from offlinekit.training.collation import LazyItems
from offlinekit.training.normalizer import Loaded, Normalizer
from offlinekit.training.reader import RowReader
from offlinekit.training.relative import Prepared, require_same_steps
from offlinekit.training.selection import CHOSEN, Input, Selected, Selection


class Target(NamedTuple):
    """A goal for each item, whose rewards take the place of the dataset's."""

    rows: IndexArray
    # The reward of a step that is not at the goal, and of the one that is.
    elsewhere: float
    reached: float

    def rewards_and_masks(self, steps: IndexArray) -> dict[str, Array]:
        """`steps` has a row for each item, or a last axis of several."""
        goals = self.rows[..., None] if steps.ndim > self.rows.ndim else self.rows
        is_goal = steps == goals
        rewards = np.where(is_goal, self.reached, self.elsewhere)
        return {"rewards": rewards.astype(np.float32), "masks": (~is_goal).astype(np.float32)}


class ItemIndex:
    """Maps an item's number to its row and episode, in memory per run of rows and not per row.

    An item starts at each of an episode's rows `starts:stops` that `mask` allows.
    """

    def __init__(
        self, dataset: Dataset, starts: IndexArray, stops: IndexArray, mask: Field | None
    ) -> None:
        self.rows = views.Runs(starts, stops - starts)
        if mask is not None:
            self.rows = _allowed(self.rows, mask)
        # With runs cut at the episodes' ends, one search finds both the row and the episode.
        self.starts, self.stops = _cut(self.rows, dataset.offsets)
        self._first_items = views.offsets_of(self.stops - self.starts)
        self._shifts = self.starts - self._first_items[:-1]
        self._episodes = dataset.episode_of(self.starts)
        # The number of each episode's first item, and then the number of items.
        self.episode_offsets: IndexArray = self._first_items[
            self._episodes.searchsorted(np.arange(dataset.episodes + 1))
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def locate(self, indices: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the row at which each of these items starts, and its episode."""
        runs = self._first_items.searchsorted(indices, "right") - 1
        return indices + self._shifts[runs], self._episodes[runs]

    def number_of(self, rows: IndexArray) -> IndexArray:
        """Return the item that starts at each row or, where none does, some other item."""
        runs = (self.starts.searchsorted(rows, "right") - 1).clip(min=0)
        numbers: IndexArray = (rows - self._shifts[runs]).clip(0, len(self) - 1)
        return numbers


def _allowed(rows: views.Runs, mask: Field) -> views.Runs:
    """Return those of the rows at which the mask is true, reading it a block at a time."""
    flags = views.take(mask, rows)
    starts, lengths = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for start, stop in flags.spans():
        runs = views.Runs.of_rows(rows.between(start, stop)[flags.read(start, stop)])
        starts.append(runs.starts)
        lengths.append(np.diff(runs.offsets))
    return views.Runs(np.concatenate(starts), np.concatenate(lengths))


def _cut(rows: views.Runs, cuts: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the start and stop of each run, with a run that crosses a cut split there."""
    starts, stops = rows.starts, rows.starts + np.diff(rows.offsets)
    crossed = cuts[starts.searchsorted(cuts, "left") > stops.searchsorted(cuts, "right")]
    return np.union1d(starts, crossed), np.union1d(stops, crossed)


def chosen_steps(dataset: Dataset) -> ItemIndex:
    """Return the steps that `step_mask` and `where_step` leave of a part, or of all the parts."""
    mask = dataset.step_masks.get(CHOSEN)
    return ItemIndex(dataset, dataset.first_rows, dataset.offsets[1:], mask)


class Items(ABC):
    """A sequence of items. `items[i]` is one, and `items[indices]` a batch.

    The public members are `at`, `episodes`, `labels`, `stats` and `normalizer`. The others are what
    samplers draw by. A subclass sets those that are only declared here.
    """

    index: ItemIndex
    reader: RowReader
    # Per episode: the row after the last one that an item may hold.
    stops: IndexArray
    _groups: list[Prepared]

    def __init__(self, selection: Selection, selected: Selected) -> None:
        self.selection, self.selected, self.dataset = selection, selected, selected.dataset
        # Per episode: whether it ends in the self-loop of an absorbing state.
        self.loops = self.dataset.ends_in_loop
        self._columns = selection.episode_columns(self.dataset)

    def _prepare(self) -> list[Prepared]:
        """Do to `dataset` what `relative` and `normalize` ask."""
        selection, selected = self.selection, self.selected
        for pattern in selection.normalize or {}:
            paths.matching(self.dataset.fields, pattern, self.dataset.name)
        if selection.per_source:
            serving = [[each] for each in selected.sources if each.is_served.any()]
            pairs = list(zip(selected.parts, serving, strict=True))
        else:
            pairs = [(selected.dataset, list(selected.sources))]
        groups = []
        for raw, sources in pairs:
            edits = [*self._relative_steps(raw), *self._normalizations(raw, sources)]
            groups.append(Prepared(raw, edits))
        if any(group.edits for group in groups):
            self.dataset = selection.joined([apply(raw, *edits) for raw, edits in groups])
        self._groups = groups
        return groups

    def _relative_steps(self, raw: Dataset) -> list[Relative]:
        """Return the edits that come before `normalize`."""
        return []

    def _normalizations(self, raw: Dataset, sources: Sequence[Input]) -> Sequence[Edit]:
        """Return what the `normalize` stage is to do to `raw`, which is made of `sources`."""
        methods = {}
        for pattern, method in (self.selection.normalize or {}).items():
            # An input may lack a field that another has.
            if any(paths.matches(path, pattern) for path in raw.fields):
                methods[pattern] = method
        if not methods:
            return []
        stats, relative = self.selection.stats, self._relative_steps(raw)
        if stats is None:
            raw = self._fitted(raw, sources)
            if relative or CHOSEN in raw.step_masks:
                stats = self._statistics(raw, self._measured(raw, raw.variables))
        normalized = normalize(raw, field=methods, stats=stats)
        edits = normalized.manifest.sources[0].edits[len(raw.manifest.sources[0].edits) :]
        if self.selection.stats is not None:
            stored = StoredStatistics.of(self.selection.stats)
            for edit in edits:
                require_same_steps(stored, edit.field, relative)
        return edits

    def _fitted(self, raw: Dataset, sources: Sequence[Input]) -> Dataset:
        """Return the episodes to take the figures of `raw` from."""
        pairs = [(each, self.selection.fitted(each)) for each in sources]
        if all(np.array_equal(chosen, each.is_served) for each, chosen in pairs):
            return raw
        parts = [each.part(chosen) for each, chosen in pairs if chosen.any()]
        if not parts:
            raise DataError(
                f"{raw.name}: where={self.selection.where!r} holds for no episode of the training "
                "side, which the figures come from. Give `stats`, such as another object's."
            )
        return self.selection.joined(parts)

    def _measured(self, raw: Dataset, fields: Iterable[str]) -> list[str]:
        """Return those of the fields that need figures: images and flags only if they are named."""
        named = self.selection.normalize or {}
        return [path for path in fields if raw[path].kind in ("float", "integer") or path in named]

    def _statistics(self, raw: Dataset, fields: list[str]) -> Json:
        """Return statistics of the chosen steps. The returns stay those of whole episodes."""
        if CHOSEN not in raw.step_masks:
            return statistics(raw, fields)
        runs = chosen_steps(raw)
        if len(runs) == 0:
            raise DataError(
                f"{raw.name}: {self.selection.step_rule} leaves no step. Choose other steps."
            )
        steps = take(raw, runs.starts, runs.stops)
        return statistics(steps, fields) | {"returns": statistics(raw, [])["returns"]}

    @property
    def episodes(self) -> int:
        """How many episodes were chosen."""
        return self.dataset.episodes

    @property
    def labels(self) -> tuple[str, ...]:
        """The label for each place of `label_id`."""
        return self.selected.labels

    @cached_property
    def stats(self) -> Json:
        """The figures that `normalize` finds: of the chosen steps of the training side."""
        if self.selection.per_source and self.selection.normalize:
            raise UsageError(
                "With per_source, each dataset has figures of its own. Take them with "
                "offlinekit.stats, or keep them all with `.normalizer.save`."
            )
        raw = self._fitted(self.selected.dataset, self.selected.sources)
        return self._statistics(raw, self._measured(raw, self.reader.paths))

    @cached_property
    def normalizer(self) -> Normalizer:
        """Gives live observations the form they have in these batches, and maps actions back."""
        chosen, selected = self.selection, self.selected
        numbers = selected.inputs if selected.input_count > 1 else self.dataset.columns["source"]
        labels = [self.labels[place] for place in selected.label_ids]
        raw, edits = self._groups[0]
        transforms: Sequence[Edit] | None = self.dataset.manifest.transforms
        if any(isinstance(edit, Relative) for edit in edits):
            # The caller asked for the subtraction here, so it is undone in either form.
            transforms = (*raw.manifest.transforms, *edits) if len(self._groups) == 1 else None
        return Normalizer(
            self.dataset,
            chosen.observations,
            chosen.actions,
            chosen.scale_images,
            loaded=Loaded(transforms, numbers, labels, chosen.dtype),
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: Any) -> Batch:
        """Return one item; or a batch, for a slice or an array of indices."""
        indices = views.RowNumbers(len(self))[list(index) if isinstance(index, tuple) else index]
        return self.cast(self.fetch(*self.index.locate(indices)))

    def at(self, episode: ArrayLike, step: ArrayLike) -> Batch:
        """Return the item at a step of an episode; or a batch, for arrays of them.

        Args:
            episode: Its number in the source, as `positions` gives it.
            step: Its place in that episode.
        """
        return self[self.indices_at(episode, step)]

    def indices_at(self, episode: ArrayLike, step: ArrayLike) -> IndexArray:
        episodes, steps = np.broadcast_arrays(episode, step)
        if episodes.dtype.kind not in "iu" or steps.dtype.kind not in "iu":
            raise UsageError("An episode and a step are whole numbers, as `positions` gives them.")
        numbers = self.selected.numbers
        places = numbers.searchsorted(episodes).clip(max=len(numbers) - 1)
        rows = self.dataset.offsets[places] + steps.astype(np.int64)
        indices = self.index.number_of(rows)
        found_rows, found_places = self.index.locate(indices)
        is_found = (numbers[found_places] == episodes) & (found_rows == rows)
        if not is_found.all():
            raise DataError(
                f"{self.dataset.name}: no item starts at step {steps[~is_found][0]} of episode "
                f"{episodes[~is_found][0]}. Check that the episode is on the chosen side, and that "
                "the step is one of its chosen steps."
            )
        return indices

    def positions_of(self, indices: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Undo `indices_at`."""
        rows, episodes = self.index.locate(indices)
        return self.selected.numbers[episodes], rows - self.dataset.offsets[episodes]

    def cast(self, batch: Batch) -> Batch:
        """Give a finished batch the `dtype` that was asked for."""
        result: Batch = with_floats_as(self.selection.dtype, batch)
        return result

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Batch]:
        """Gather a batch, and hand it over as the items that a PyTorch `DataLoader` asks for."""
        return LazyItems(self[indices], len(indices))

    def __repr__(self) -> str:
        size = f"{len(self):,} in {counted(self.episodes, 'episode')}"
        return f"<{type(self).__name__} of {self.dataset.name}: {size}>"

    @abstractmethod
    def fetch(self, rows: IndexArray, episodes: IndexArray, target: Target | None = None) -> Batch:
        """Return the items that start at these rows."""

    def require_episodes(self, option: str) -> None:
        """For an option that reaches along an episode."""
        self.dataset.require_episodes(option)
        columns = self.dataset.columns
        is_piece = (columns["end"] == End.CUT) | (columns["first_step"] > 0)
        single = np.count_nonzero(is_piece & (self.dataset.lengths == 1))
        if 2 * single > self.episodes:
            warn(
                "mostly-single-steps",
                f"{self.dataset.name}: {single:,} of its {counted(self.episodes, 'episode')} are "
                f"single steps cut from longer ones, so there is no other step to reach. Keep "
                "the episodes whole: mark the steps with `mask`, and give that as step_mask.",
            )

    def _of_episodes(self, rows: IndexArray, episodes: IndexArray) -> Batch:
        """Return what an item has once and not per step: its label, position and columns."""
        batch = {}
        if self._columns:
            batch = nest({name: each[episodes] for name, each in self._columns.items()})
        if self.labels:
            is_label = self.selected.label_ids[episodes][..., None] == np.arange(len(self.labels))
            batch["label_id"] = is_label.astype(np.float32)
        if self.selection.positions:
            batch["episode"] = self.selected.numbers[episodes]
            batch["step"] = rows - self.dataset.offsets[episodes]
        return batch
