"""Runs of consecutive steps, padded at an episode's ends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Annotated, Literal, NamedTuple, TypeAlias, Unpack

import numpy as np

from offlinekit.base.messages import DataError, UsageError, counted, listing, warn
from offlinekit.base.options import Option, with_options_of
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray, Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.columns import Relative
from offlinekit.edits.edit import Arrays
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.training.batches import Batch
from offlinekit.training.items import ItemIndex, Items, Target
from offlinekit.training.reader import RowReader, for_random_access
from offlinekit.training.relative import RelativeChunks, relative_steps, with_chunk_figures
from offlinekit.training.selection import CHOSEN, Selection, SelectionOptions, Sources

PadValue: TypeAlias = float | Literal["repeat", "raw-zero"]


class _Span(NamedTuple):
    """The steps at which a window has some fields, counted from t."""

    # The key of `offsets` that gave it, if any.
    name: str | None
    # One number, for fields with no time axis, or a list.
    offsets: IndexArray
    paths: list[str]


@with_options_of(Selection)
class Windows(Items):
    """The window at step t holds steps `t - frame_stack + 1` to `t + seq_length - 1`.

    It never crosses an episode's ends: there it is padded or, without padding, does not exist.
    With T = `frame_stack - 1 + seq_length`, `windows[i]` is a dict of arrays of shape (T, ...), and
    `windows[indices]` one of shape (B, T, ...). The defaults are robomimic's `SequenceDataset`.
    With `offsets`, each field has steps of its own, as with LeRobot's `delta_timestamps`.

    Args:
        source: A path, a dataset id, a `Dataset`, or a list of them.
        frame_stack: How many steps a window has up to and including t.
        seq_length: How many steps it has from t on.
        offsets: In place of those two: the steps to give of each field, group or glob, counted
            from t, such as `{"observations": [-1, 0], "actions": range(16)}`. A later entry wins.
            Other fields are step t alone, with no time axis. `pad_masks` has an array for each
            key, which is false on padding.
        relative: For a field of actions, the observation to subtract from all its steps, taken at
            t. Either may have columns: `{"actions[0:7]": "observations/joints"}`. `normalize`
            comes after that, with the figures of all the chunks.
        pad_frame_stack: Pad the windows that start before their episode, or else leave them out.
        pad_seq_length: The same for those that end after it.
        pad_side: Where the padding for steps after the episode's end goes. With `left`, the real
            steps are always a window's last ones, as in Decision Transformer.
        pad_values: What padding holds, for all fields or for each field, group or glob (a later
            entry wins): `repeat`, the nearest real step; a number, as it is; or `raw-zero`, zeros
            normalized as the field was.
        pad_mask: Add `pad_mask`, (T, 1), which is false on padding.
        next_observations: Add `next_observations`, and `has_next`, (T,). Where that is false the
            successor is unknown, and the row is repeated.
        goal: Add `goal`, with no time axis: the observation after the episode's last step, or at
            that step if it is unknown. It is never the absorbing state.
    """

    def __init__(
        self,
        source: Sources,
        *,
        frame_stack: Annotated[int, Option(least=1)] = 1,
        seq_length: Annotated[int, Option(least=1)] = 1,
        offsets: Mapping[str, Sequence[int] | IndexArray] | None = None,
        relative: Mapping[str, str] | None = None,
        pad_frame_stack: bool = True,
        pad_seq_length: bool = True,
        pad_side: Literal["right", "left"] = "right",
        pad_values: PadValue | Mapping[str, PadValue] = "repeat",
        pad_mask: bool = False,
        next_observations: bool = False,
        goal: bool = False,
        **options: Unpack[SelectionOptions],
    ) -> None:
        before, after = frame_stack - 1, seq_length - 1
        if offsets is not None and (before or after or pad_mask or pad_side == "left"):
            raise UsageError(
                "offsets gives each field its own steps, and its own entry in pad_masks. "
                "Leave out frame_stack, seq_length, pad_mask and pad_side."
            )
        self._pads_left, self._pad_mask = pad_side == "left", pad_mask
        self._successors, self._relative = next_observations, relative or {}

        selection = Selection(**options)
        needed = partial(_relative_fields, relative) if relative else None
        super().__init__(selection, selection.apply(source, needed))
        raw = self.dataset
        self.stops = self._stops_of(raw)
        self._goal_rows = _goal_rows(raw, self.loops) if goal else None
        if offsets is None:
            fields = list(chain(*selection.paths_in(raw)))
            self._spans = [_Span(None, np.arange(-before, after + 1), fields)]
        else:
            self._spans = self._spans_of(offsets)
            reach = np.concatenate([[0], *(span.offsets.ravel() for span in self._spans)])
            before, after = -int(reach.min()), int(reach.max())
        if before or after or goal:
            self.require_episodes("`goal`" if goal else "A window")
        # How many real steps a window needs before and after its own.
        self._margins = (0 if pad_frame_stack else before), (0 if pad_seq_length else after)
        self._index_steps()

        self._chunks = RelativeChunks(self._prepare(), selection.cache)
        # Relative actions are read raw, since they can be edited only once they are chunks.
        readable = self.dataset.with_rows({path: raw[path] for path in self._chunks.paths})
        self.reader = RowReader(readable, selection, finals=next_observations or goal)
        self._fills = _fills_of(self.dataset, self.reader.paths, pad_values)

    def _span_of(self, path: str) -> _Span:
        """A field that is not read counts as step t alone, or as the whole of a plain window."""
        return next((span for span in self._spans if path in span.paths), self._spans[-1])

    def _relative_steps(self, raw: Dataset) -> list[Relative]:
        steps = []
        for step in relative_steps(raw, self._relative):
            # An action with no time axis is no chunk, and has a state of its own.
            steps.append(replace(step, per_step=self._span_of(step.field).offsets.ndim == 0))
        return steps

    def _statistics(self, raw: Dataset, fields: list[str]) -> Json:
        stats, steps = super()._statistics(raw, fields), self._relative_steps(raw)
        if not steps:
            return stats
        runs = self._index_of(raw).rows
        if len(runs) == 0:
            # An input whose episodes are too short for any window still needs some figures.
            runs = views.Runs(raw.first_rows, raw.lengths)
        offsets = self._span_of(steps[0].field).offsets.ravel()
        return with_chunk_figures(stats, raw, steps, runs, offsets)

    def _spans_of(self, offsets: Mapping[str, Sequence[int] | IndexArray]) -> list[_Span]:
        """Return a span for each key of `offsets`, and last one for the fields that none covers."""
        observations, actions, others = self.selection.paths_in(self.dataset)
        where = f"{self.dataset.name}: offsets, among the fields that are read"
        steps: dict[str | None, IndexArray] = {}
        # The key that covers each field.
        keys: dict[str, str | None] = dict.fromkeys([*observations, *actions, *others])
        for name, given in offsets.items():
            numbers = np.asarray(given)
            if numbers.ndim != 1 or len(numbers) == 0 or numbers.dtype.kind not in "iu":
                raise UsageError(
                    f"offsets[{name!r}] must list whole numbers of steps, as in "
                    'offsets={"observations": [-1, 0], "actions": range(16)}.'
                )
            steps[name] = numbers.astype(np.int64)
            keys |= dict.fromkeys(paths.matching(keys, name, where), name)
        steps[None] = np.zeros((), np.int64)

        def require_alike(fields: list[str], reason: str) -> None:
            for path in fields:
                if not np.array_equal(steps[keys[path]], steps[keys[fields[0]]]):
                    raise UsageError(f"Give {listing(fields)} the same offsets: {reason}.")

        require_alike(actions, "they are joined into one array")
        if self._successors:
            require_alike(observations, "next_observations has one has_next for all")
        spans = []
        for key, numbers in steps.items():
            spans.append(_Span(key, numbers, [path for path in keys if keys[path] == key]))
        return spans

    def _stops_of(self, dataset: Dataset) -> IndexArray:
        ends = dataset.offsets[1:]
        return ends if self.selection.self_loops else ends - dataset.ends_in_loop

    def _index_of(self, dataset: Dataset) -> ItemIndex:
        """Let a window start at each chosen step that has enough real steps on either side."""
        before, after = self._margins
        starts, stops = dataset.first_rows + before, self._stops_of(dataset) - after
        if self._goal_rows is not None:
            # A piece that is only a self-loop has no observation that could be its goal.
            stops = np.where(dataset.ends_in_loop & (dataset.lengths == 1), starts, stops)
        return ItemIndex(dataset, starts, stops, dataset.step_masks.get(CHOSEN))

    def _index_steps(self) -> None:
        dataset, name, size = self.dataset, self.dataset.name, sum(self._margins) + 1
        needed, short = counted(size, "step"), int((self.stops - dataset.first_rows < size).sum())
        if short == self.episodes:
            raise DataError(
                f"{name}: a window needs {needed}, and the longest episode has "
                f"{(self.stops - dataset.first_rows).max():,}. Shorten it, or pad it."
            )
        self.index = self._index_of(dataset)
        if len(self) == 0:
            raise DataError(
                f"{name}: {self.selection.step_rule or 'goal=True'} leaves no step at which a "
                "window can start. Choose other steps, or pad the windows."
            )
        if short:
            warn(
                "episodes-give-no-window",
                f"{name}: no window comes from {counted(short, 'episode')} of fewer than {needed}.",
            )

    def trajectory(self, index: int) -> Batch:
        """Return one episode whole, with no padding.

        Args:
            index: Its place among the chosen episodes.
        """
        self.dataset.require_episodes("A trajectory")
        if not -self.episodes <= index < self.episodes:
            raise IndexError(f"episode {index} is out of range: there are {self.episodes}")
        episode = views.RowNumbers(self.episodes)[index]
        first = self.dataset.first_rows[episode]
        steps = np.arange(first, self.stops[episode])
        is_real = np.ones(len(steps), bool)
        batch = self.reader.as_batch(self._read(self.reader.paths, steps, is_real, first, episode))
        if self._pad_mask:
            batch["pad_mask"] = is_real[..., None]
        return self.cast(batch | self._of_episodes(first, episode))

    def returns_of(self, indices: IndexArray) -> FloatArray:
        """Return the sum of the rewards of these windows' real steps, before `normalize`."""
        rows, episodes = self.index.locate(indices)
        steps, is_real = self._steps(rows, episodes, self._span_of("rewards").offsets.ravel())
        rewards = self._rewards.take(steps.ravel()).reshape(steps.shape)
        returns: FloatArray = rewards.sum(axis=-1, where=is_real, dtype=np.float64)
        return returns

    @cached_property
    def _rewards(self) -> Field:
        rewards = {"rewards": self.selected.dataset.rewards}
        return for_random_access(rewards, self.selection.cache)["rewards"]

    def fetch(self, rows: IndexArray, episodes: IndexArray, target: Target | None = None) -> Batch:
        arrays: Arrays = {}
        masks: Batch = {}
        for span in self._spans:
            steps, is_real = self._steps(rows, episodes, span.offsets)
            arrays |= self._read(span.paths, steps, is_real, rows, episodes)
            if target and span is self._span_of("rewards"):
                arrays |= target.rewards_and_masks(steps)
            if span.name is not None:
                masks.setdefault("pad_masks", {})[span.name] = is_real
            elif self._pad_mask:
                masks["pad_mask"] = is_real[..., None]
        return self.reader.as_batch(arrays) | masks | self._of_episodes(rows, episodes)

    def _steps(
        self, rows: IndexArray, episodes: IndexArray, offsets: IndexArray
    ) -> tuple[IndexArray, BoolArray]:
        """Return the nearest real row to each that is wanted, and whether it is that very row."""
        if offsets.ndim == 0:
            return rows, np.ones(np.shape(rows), bool)
        wanted = rows[..., None] + offsets
        first, last = self.dataset.offsets[episodes][..., None], self.stops[episodes][..., None] - 1
        if self._pads_left:
            first = np.maximum(first, wanted[..., :1])
            wanted = wanted - np.maximum(wanted[..., -1:] - last, 0)
        steps = np.minimum(np.maximum(wanted, first), last)
        return steps, steps == wanted

    def _read(
        self,
        fields: list[str],
        steps: IndexArray,
        is_real: BoolArray,
        rows: IndexArray,
        episodes: IndexArray,
    ) -> Arrays:
        """Return some fields at `steps`, padded, for the windows whose own steps are `rows`."""
        reader, arrays = self.reader, {}
        owners = episodes[..., None] if steps.ndim > episodes.ndim else episodes
        observed = [path for path in fields if path in reader.observations]
        if observed and self._successors:
            arrays = reader.observe_before_and_after(steps, steps, owners, observed)
        elif observed:
            arrays = reader.observe(steps, owners, observed)
        for path in fields:
            if path not in observed:
                arrays[path] = self._chunks.apply(path, reader.take(path, steps), rows)
        for path in arrays.keys() & self._fills.keys():
            arrays[path] = _padded(arrays[path], is_real, self._fills[path])
        return arrays

    def _of_episodes(self, rows: IndexArray, episodes: IndexArray) -> Batch:
        batch = super()._of_episodes(rows, episodes)
        if self._goal_rows is not None:
            batch["goal"] = self.reader.observations_at(self._goal_rows[episodes], episodes)
        return batch


def _relative_fields(relative: Mapping[str, str], dataset: Dataset) -> list[str]:
    return list(chain(*(step.inputs for step in relative_steps(dataset, relative))))


def _goal_rows(dataset: Dataset, loops: BoolArray) -> IndexArray:
    """Per episode: the row past its end or, if that is the absorbing state, its last real row."""
    rows = dataset.offsets[1:]
    if dataset.manifest.absorbing_style and "observations" in dataset:
        # A piece that was cut just before a self-loop also ends in that state.
        is_absorbed = loops | (dataset.final("observations").values[:, -1] == 1)
        rows = np.maximum(rows - is_absorbed - loops, dataset.first_rows)
    return rows


def _fills_of(
    dataset: Dataset, fields: list[str], given: PadValue | Mapping[str, PadValue]
) -> dict[str, Array]:
    """Return what padding holds, for each array of a window that does not repeat a step."""
    by_pattern = given if isinstance(given, Mapping) else {"*": given}
    chosen: dict[str, PadValue] = {}
    for pattern, value in by_pattern.items():
        if not isinstance(value, int | float | np.number) and value not in ("repeat", "raw-zero"):
            raise UsageError(f'pad_values takes a number, "repeat" or "raw-zero", not {value!r}.')
        for path in paths.matching(fields, pattern, f"{dataset.name}: pad_values"):
            chosen[path] = value
    fills = {}
    for path, value in chosen.items():
        if value == "repeat" or not dataset[path].is_numeric:
            continue
        fills[path] = _raw_zero(dataset, path) if value == "raw-zero" else np.array(value)
        if paths.is_under(path, "observations"):
            fills[f"next_{path}"], fills["has_next"] = fills[path], np.array(False)
    return fills


def _raw_zero(dataset: Dataset, path: str) -> Array:
    """Return what a row of zeros would have become, had it been in the source."""
    if dataset.manifest.is_per_source(path):
        raise DataError(
            f"{dataset.name}: each source has its own normalization of {path}, so a raw zero has "
            'no one value. Pad it with a number, or with "repeat".'
        )
    steps = dataset.manifest.affines(path)
    if not steps:
        return np.array(0)
    row = np.zeros(dataset[path].row_shape)
    has_indicator = path == "observations" and dataset.manifest.absorbing_style
    scaled = row[:-1] if has_indicator else row
    for step in steps:
        scaled[...] = step.apply(scaled)
    return row


def _padded(values: Array, is_real: BoolArray, fill: Array) -> Array:
    """Put `fill` at the other steps. Flags and integers widen to hold it: False and True, and 2."""
    if np.ndim(is_real) == 0:
        return values
    if values.dtype.kind != "f":
        is_whole = bool(np.all(np.isfinite(fill)) and np.all(fill == np.round(fill)))
        if not is_whole:
            values = values.astype(np.result_type(values.dtype, np.float32))
        elif not np.array_equal(fill.astype(np.int64).astype(values.dtype), fill):
            values = values.astype(np.int64)
    values[~is_real] = fill
    return values
