"""The rows of action chunks, for statistics over what a policy is trained to give."""

from collections.abc import Sequence

import numpy as np

from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.columns import Relative
from offlinekit.fields.field import Field
from offlinekit.fields.views import Runs


class _Chunks(Field):
    def __init__(
        self,
        dataset: Dataset,
        path: str,
        starts: Runs,
        offsets: IndexArray,
        relative: Sequence[Relative],
    ) -> None:
        field = dataset[path]
        self.below = (field, *(dataset[step.state] for step in relative))
        self._starts, self._offsets, self._relative = starts, offsets, relative
        self._episodes = dataset.offsets
        self.shape, self.dtype = (len(starts) * len(offsets), *field.row_shape), field.dtype
        self.description = field.description

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        field, *states = self.below
        chunks, places = np.divmod(rows, len(self._offsets))
        starts = self._starts.at(chunks)
        episodes = self._episodes.searchsorted(starts, "right") - 1
        first, last = self._episodes[episodes], self._episodes[episodes + 1] - 1
        values = field.take((starts + self._offsets[places]).clip(first, last))
        for step, state in zip(self._relative, states, strict=True):
            values = step.subtract(values, state.take(starts))
        return values


def chunk_rows(
    dataset: Dataset,
    path: str,
    starts: Runs | IndexArray,
    offsets: Sequence[int] | IndexArray,
    relative: Relative | Sequence[Relative] | None = None,
) -> Field:
    """Return every row of every chunk of a field, chunk after chunk, as a lazy field.

    Args:
        starts: The row t at which each chunk starts.
        offsets: A chunk has the rows t + offsets. Past either end of an episode it repeats the row
            at that end, as openpi and LeRobot do.
        relative: Steps that subtract the state at t from all of a chunk's rows.
    """
    runs = starts if isinstance(starts, Runs) else Runs.of_rows(np.asarray(starts))
    steps = [relative] if isinstance(relative, Relative) else list(relative or ())
    return _Chunks(dataset, path, runs, np.asarray(offsets, np.int64), steps)
