"""The rows of action chunks, for statistics over what a policy is trained to give."""

from collections.abc import Sequence

import numpy as np

from offlinekit.base.types import Array, IndexArray
from offlinekit.dataset.change import real_values
from offlinekit.dataset.dataset import Dataset
from offlinekit.edits.columns import Relative
from offlinekit.fields.field import Field
from offlinekit.fields.paths import REAL
from offlinekit.fields.views import Runs
from offlinekit.measure.columns import Figures, figure_shape, figures_of, repeated_figures

# A field of up to this size is read whole, to count its rows in place of repeating them.
_MOST_BYTES = 256 << 20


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
        field, *states = self.below
        size = len(self._offsets)
        first = start // size
        starts = self._starts.between(first, -(-stop // size))
        rows = (starts[:, None] + self._offsets).clip(
            *_ends_around(self._episodes, starts[:, None])
        )
        chunks = field.take(rows.ravel()).reshape(*rows.shape, *self.row_shape)
        for step, state in zip(self._relative, states, strict=True):
            chunks = step.subtract(chunks, state.take(starts)[:, None])
        return chunks.reshape(rows.size, *self.row_shape)[
            start - first * size : stop - first * size
        ]


def _ends_around(episodes: IndexArray, rows: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the first and last row of each row's episode. `episodes` has their offsets."""
    following = episodes.searchsorted(rows, "right")
    return episodes[following - 1], episodes[following] - 1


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


def chunk_figures(
    dataset: Dataset,
    path: str,
    starts: Runs | IndexArray,
    offsets: Sequence[int] | IndexArray,
    relative: Sequence[Relative] = (),
) -> Figures:
    """Return the figures of `chunk_rows`, without the padding of `mix --pad`."""
    variable = dataset.variable(path)
    field = variable.rows
    if relative or field.kind == "image" or len(field) * field.row_bytes > _MOST_BYTES:
        is_padded = variable.real is not None
        real = chunk_rows(dataset, REAL + path, starts, offsets) if is_padded else None
        return figures_of(chunk_rows(dataset, path, starts, offsets, relative), real=real)

    # The chunks only repeat the field's own rows, so it is enough to count how often.
    rows = starts.between(0, len(starts)) if isinstance(starts, Runs) else np.asarray(starts)
    ends, repeats = _ends_around(dataset.offsets, rows), np.zeros(len(field), np.int64)
    for offset in offsets:
        repeats += np.bincount((rows + offset).clip(*ends), minlength=len(field))
    columns = field[:].reshape(len(field), -1).T
    is_real = real_values(variable).read(0, len(field)).reshape(len(field), -1).T
    each = [
        repeated_figures(np.ascontiguousarray(values), repeats * real)
        for values, real in zip(columns, is_real, strict=True)
    ]
    shape = figure_shape(field)
    return {name: np.reshape([column[name] for column in each], shape) for name in each[0]}
