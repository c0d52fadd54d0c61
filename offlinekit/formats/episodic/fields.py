"""Fields that read from a source's episodes, one after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offlinekit.core.dtypes import promote
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, IndexArray, Shape
from offlinekit.core.views import offsets_of, overlaps
from offlinekit.formats.episodic.protocol import Episode, EpisodeReader
from offlinekit.storage.cache import Recent
from offlinekit.storage.files import reading


class EpisodeStore:
    """The sound episodes of a source, of which the few last used stay open."""

    def __init__(
        self, reader: EpisodeReader[Any], keys: Sequence[Any], lengths: IndexArray
    ) -> None:
        self.reader, self.keys, self.lengths = reader, keys, lengths
        self.offsets = offsets_of(lengths)
        self._open: Recent[Episode] = Recent(reader.most_open)

    def read_into(self, out: Array, episode: int, path: str, start: int) -> None:
        key = self.keys[episode]
        where = self.reader.where(key)
        with reading(where):
            array = self._open.get(episode, lambda: self.reader.open(key)).array(path)
            values = array[start : start + len(out)]
        if values.shape != out.shape:
            raise DataError(f"{where}: {path} changed while it was being read. Run this again.")
        out[:] = promote(values, out.dtype, f"{where}: {path}")

    def close(self) -> None:
        self._open.clear()


class StepsField(Field):
    """The first T rows of one array of each episode."""

    holds_gil = True

    def __init__(
        self, store: EpisodeStore, path: str, row_shape: Shape, dtype: np.dtype[Any]
    ) -> None:
        self.store, self.path = store, path
        self.shape, self.dtype = (int(store.offsets[-1]), *row_shape), dtype

    def read(self, start: int, stop: int) -> Array:
        values, at = self.empty(stop - start), 0
        for episode, low, high in overlaps(self.store.offsets, start, stop):
            self.store.read_into(values[at : at + high - low], episode, self.path, low)
            at += high - low
        return values


class FinalsField(Field):
    """A row per episode: the last row of the array `arrays[i]`, or else of its steps."""

    def __init__(self, steps: StepsField, arrays: Sequence[str | None]) -> None:
        self.steps, self.arrays = steps, arrays
        self.shape, self.dtype = (len(arrays), *steps.row_shape), steps.dtype

    def read(self, start: int, stop: int) -> Array:
        return self.take(np.arange(start, stop))

    def take(self, rows: IndexArray) -> Array:
        values, store, path = self.empty(len(rows)), self.steps.store, self.steps.path
        for at, episode in enumerate(rows.tolist()):
            array = self.arrays[episode]
            row = int(store.lengths[episode]) - (array != path)
            store.read_into(values[at : at + 1], episode, array or path, row)
        return values
