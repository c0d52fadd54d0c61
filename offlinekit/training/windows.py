"""Runs of consecutive steps, as robomimic's `SequenceDataset` gives them."""

from typing import Any

import numpy as np

from offlinekit.core import views
from offlinekit.core.errors import DataError, counted
from offlinekit.core.feedback import log
from offlinekit.core.types import IndexArray
from offlinekit.training.batches import Batch
from offlinekit.training.items import Items
from offlinekit.training.selection import Selection, Sources, whole_number

_OPTIONS = (
    "frame_stack",
    "seq_length",
    "pad_frame_stack",
    "pad_seq_length",
    "pad_mask",
    "next_observations",
    "goal",
)


class Windows(Items):
    """The window at step t holds steps `t - frame_stack + 1` to `t + seq_length - 1`.

    It never crosses an episode's ends: there it repeats the first or last step, or, without that
    padding, does not exist. `windows[i]` is a dict of arrays of shape (T, ...), and
    `windows[indices]` one of shape (B, T, ...).

    `source` is a path, an id, a `Dataset`, or a list of them. The other options are `observations`,
    `actions`, `fields`, `mask`, `step_mask`, `self_loops`, `labels`, `normalize`, `stats`,
    `scale_images` and `cache`: see docs/training.md.
    """

    def __init__(
        self,
        source: Sources,
        *,
        frame_stack: int = 1,
        seq_length: int = 1,
        pad_frame_stack: bool = True,
        pad_seq_length: bool = True,
        pad_mask: bool = False,
        next_observations: bool = False,
        goal: bool = False,
        **options: Any,
    ) -> None:
        before = whole_number("frame_stack", frame_stack) - 1
        after = whole_number("seq_length", seq_length) - 1
        super().__init__(source, Selection.of(options, _OPTIONS))
        self._span = np.arange(-before, after + 1)
        self._pad_mask, self._successors, self._goal = pad_mask, next_observations, goal

        unpadded = (0 if pad_frame_stack else before), (0 if pad_seq_length else after)
        starts, stops = self._dataset.first_rows + unpadded[0], self._stops - unpadded[1]
        self._index(starts, stops)
        self._report_unused(int((stops <= starts).sum()), sum(unpadded) + 1)
        self._load(finals=next_observations or goal)

    def _report_unused(self, short: int, needed: int) -> None:
        name = self._dataset.name
        if short == self.episodes:
            raise DataError(
                f"{name}: a window needs {counted(needed, 'step')}, and the longest episode has "
                f"{(self._stops - self._dataset.first_rows).max():,}. Shorten it, or pad it."
            )
        if len(self) == 0:
            raise DataError(
                f"{name}: the step mask {self._selection.step_mask!r} leaves no step at which a "
                "window can start. Choose another mask, or pad the windows."
            )
        if short:
            log.warning(
                f"{name}: no window comes from {counted(short, 'episode')} of fewer than "
                f"{counted(needed, 'step')}."
            )

    def trajectory(self, index: int) -> Batch:
        """Return one of the chosen episodes whole, with no padding."""
        if not -self.episodes <= index < self.episodes:
            raise IndexError(f"episode {index} is out of range: there are {self.episodes}")
        episode = views.RowNumbers(self.episodes)[index]
        return self._window(
            np.arange(self._dataset.first_rows[episode], self._stops[episode]), episode
        )

    def _fetch(self, rows: IndexArray, episodes: IndexArray) -> Batch:
        return self._window(rows[..., None] + self._span, episodes)

    def _window(self, wanted: IndexArray, episodes: IndexArray) -> Batch:
        owners = episodes[..., None]
        rows = np.minimum(
            np.maximum(wanted, self._dataset.offsets[owners]), self._stops[owners] - 1
        )
        batch = self._steps(rows, owners, successors=self._successors)
        if self._pad_mask:
            batch["pad_mask"] = (rows == wanted)[..., None]
        if self._goal:
            batch["goal"] = self._observe(self._goal_rows(episodes), episodes)
        return batch | self._label_ids(episodes)

    def _goal_rows(self, episodes: IndexArray) -> IndexArray:
        """The absorbing state is no goal, so there the last observation before it is."""
        rows = self._end_of(episodes) - 2 * self._loops[episodes]
        return np.maximum(rows, self._dataset.offsets[episodes])
