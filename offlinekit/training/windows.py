"""Runs of consecutive steps, padded at an episode's ends."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, Unpack

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError, UsageError, counted, require_choice
from offlinekit.core.feedback import log
from offlinekit.core.transforms import absorbing_style, affines
from offlinekit.core.types import Array, BoolArray, IndexArray
from offlinekit.training.batches import Batch
from offlinekit.training.items import ItemIndex, Items, Target
from offlinekit.training.reader import RowReader
from offlinekit.training.selection import Selection, SelectionOptions, Sources, whole_number
from offlinekit.training.signatures import with_options_of

PadValue: TypeAlias = float | Literal["repeat", "raw-zero"]


@with_options_of(Selection)
class Windows(Items):
    """The window at step t holds steps `t - frame_stack + 1` to `t + seq_length - 1`.

    It never crosses an episode's ends: there it is padded or, without padding, does not exist.
    With T = `frame_stack - 1 + seq_length`, `windows[i]` is a dict of arrays of shape (T, ...), and
    `windows[indices]` one of shape (B, T, ...). The defaults are robomimic's `SequenceDataset`.

    Args:
        source: A path, a dataset id, a `Dataset`, or a list of them.
        frame_stack: How many steps a window has up to and including t.
        seq_length: How many steps it has from t on.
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
        frame_stack: int = 1,
        seq_length: int = 1,
        pad_frame_stack: bool = True,
        pad_seq_length: bool = True,
        pad_side: Literal["right", "left"] = "right",
        pad_values: PadValue | Mapping[str, PadValue] = "repeat",
        pad_mask: bool = False,
        next_observations: bool = False,
        goal: bool = False,
        **options: Unpack[SelectionOptions],
    ) -> None:
        before = whole_number("frame_stack", frame_stack) - 1
        after = whole_number("seq_length", seq_length) - 1
        require_choice("pad_side", pad_side, ("right", "left"))
        self._span, self._pads_left = np.arange(-before, after + 1), pad_side == "left"
        self._pad_mask, self._successors = pad_mask, next_observations

        super().__init__(source, Selection(**options))
        self.stops = self.dataset.offsets[1:] - (self.loops & (not self.selection.self_loops))
        self._goal_rows = _goal_rows(self.dataset, self.loops) if goal else None
        self._index_steps(0 if pad_frame_stack else before, 0 if pad_seq_length else after)
        if before or after:
            self.warn_if_single_steps("a window")
        self.reader = RowReader(self.dataset, self.selection, finals=next_observations or goal)
        self._fills = _fills(self.dataset, self.reader.paths, pad_values)

    def _index_steps(self, before: int, after: int) -> None:
        """Let a window start at each step that has this many real steps before and after it."""
        dataset, name, needed = self.dataset, self.dataset.name, counted(before + after + 1, "step")
        starts, stops = dataset.first_rows + before, self.stops - after
        short = int((stops <= starts).sum())
        if short == self.episodes:
            raise DataError(
                f"{name}: a window needs {needed}, and the longest episode has "
                f"{(self.stops - dataset.first_rows).max():,}. Shorten it, or pad it."
            )
        if self._goal_rows is not None:
            # A piece that is only a self-loop has no observation that could be its goal.
            stops = np.where(self.loops & (dataset.lengths == 1), starts, stops)
        self.index = ItemIndex(dataset, starts, stops, self.selected.step_mask)
        if len(self) == 0:
            raise DataError(
                f"{name}: {self.selection.step_rule or 'goal=True'} leaves no step at which a "
                "window can start. Choose other steps, or pad the windows."
            )
        if short:
            log.warning(
                f"{name}: no window comes from {counted(short, 'episode')} of fewer than {needed}."
            )

    def trajectory(self, index: int) -> Batch:
        """Return one episode whole, with no padding.

        Args:
            index: Its place among the chosen episodes.
        """
        if not -self.episodes <= index < self.episodes:
            raise IndexError(f"episode {index} is out of range: there are {self.episodes}")
        episode = views.RowNumbers(self.episodes)[index]
        first = self.dataset.first_rows[episode]
        steps = np.arange(first, self.stops[episode])
        return self._read(steps, np.ones(len(steps), bool), episode) | self._origins(first, episode)

    def fetch(self, rows: IndexArray, episodes: IndexArray, target: Target | None = None) -> Batch:
        wanted = rows[..., None] + self._span
        first = np.maximum(wanted[..., :1], self.dataset.offsets[episodes][..., None])
        last = self.stops[episodes][..., None] - 1
        if self._pads_left:
            wanted = wanted - np.maximum(wanted[..., -1:] - last, 0)
        steps = np.minimum(np.maximum(wanted, first), last)
        return self._read(steps, steps == wanted, episodes, target) | self._origins(rows, episodes)

    def _read(
        self,
        steps: IndexArray,
        is_real: BoolArray,
        episodes: IndexArray,
        target: Target | None = None,
    ) -> Batch:
        reader, owners = self.reader, episodes[..., None]
        if self._successors:
            arrays = reader.observe_before_and_after(steps, steps, owners)
        else:
            arrays = reader.observe(steps, owners)
        arrays |= {path: reader.take(path, steps) for path in (*reader.actions, *reader.others)}
        if target:
            arrays["rewards"] = target.rewards_at(steps).astype(np.float32)
            arrays["masks"] = (steps != target.rows[..., None]).astype(np.float32)
        for path in arrays.keys() & self._fills.keys():
            arrays[path] = _padded(arrays[path], is_real, self._fills[path])
        batch = reader.as_batch(arrays)
        if self._pad_mask:
            batch["pad_mask"] = is_real[..., None]
        if self._goal_rows is not None:
            batch["goal"] = reader.observations_at(self._goal_rows[episodes], episodes)
        return batch


def _goal_rows(dataset: Dataset, loops: BoolArray) -> IndexArray:
    """Per episode: the row past its end or, if that is the absorbing state, its last real row."""
    rows = dataset.offsets[1:]
    if absorbing_style(dataset.manifest) and "observations" in dataset:
        # A piece that was cut just before a self-loop also ends in that state.
        is_absorbed = loops | (dataset.final("observations").values[:, -1] == 1)
        rows = np.maximum(rows - is_absorbed - loops, dataset.first_rows)
    return rows


def _fills(
    dataset: Dataset, fields: list[str], given: PadValue | Mapping[str, PadValue]
) -> dict[str, Array]:
    """Return what padding holds, for each array of a window that does not repeat a step."""
    chosen: dict[str, PadValue] = {}
    for pattern, value in (given if isinstance(given, Mapping) else {"*": given}).items():
        if not isinstance(value, int | float | np.number) and value not in ("repeat", "raw-zero"):
            raise UsageError(f'pad_values takes a number, "repeat" or "raw-zero", not {value!r}.')
        chosen |= dict.fromkeys(
            paths.matching(fields, pattern, f"{dataset.name}: pad_values"), value
        )
    fills = {
        path: _raw_zero(dataset, path) if value == "raw-zero" else np.array(value)
        for path, value in chosen.items()
        if value != "repeat" and dataset[path].is_numeric
    }
    for path in paths.under(fills, "observations"):
        fills |= {f"next_{path}": fills[path], "has_next": np.array(False)}
    return fills


def _raw_zero(dataset: Dataset, path: str) -> Array:
    """Return what a row of zeros would have become, had it been in the source."""
    if not (steps := affines(dataset.manifest, path)):
        return np.array(0)
    row = np.zeros(dataset[path].row_shape)
    has_indicator = path == "observations" and absorbing_style(dataset.manifest)
    scaled = row[:-1] if has_indicator else row
    for step in steps:
        scaled[...] = step.apply(scaled)
    return row


def _padded(values: Array, is_real: BoolArray, fill: Array) -> Array:
    """Put `fill` at the other steps. Flags and integers widen to hold it: False and True, and 2."""
    if values.dtype.kind != "f":
        is_whole = bool(np.all(np.isfinite(fill)) and np.all(fill == np.round(fill)))
        if not is_whole:
            values = values.astype(np.result_type(values.dtype, np.float32))
        elif not np.array_equal(fill.astype(np.int64).astype(values.dtype), fill):
            values = values.astype(np.int64)
    values[~is_real] = fill
    return values
