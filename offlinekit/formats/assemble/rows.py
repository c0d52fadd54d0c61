"""The rows of a source's episodes, as lazy fields."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Self

import numpy as np

from offlinekit.base.messages import DataError
from offlinekit.base.types import Array, IndexArray
from offlinekit.fields import views
from offlinekit.fields.dtypes import promote, promoted
from offlinekit.fields.field import Field, Route, origins
from offlinekit.fields.meaning import agreed
from offlinekit.formats.assemble.episodes import Episode, Episodes
from offlinekit.formats.assemble.scan import Batch, Scan
from offlinekit.storage import cache
from offlinekit.storage.inputs import digest_of_array, reading


class EpisodeStore:
    """The sound episodes, of which the last few used stay open. It is the dataset's `Input`."""

    # Each episode has a stamp of its own instead.
    stamp = ""

    def __init__(self, episodes: Episodes, scan: Scan) -> None:
        self.episodes, self._files, self._scanned = episodes, list(scan.files), scan.count
        self.indices = np.concatenate([batch.indices for batch in scan.batches])
        self.lengths = np.concatenate([batch.lengths for batch in scan.batches])
        self.stamps = np.concatenate([batch.stamps for batch in scan.batches])
        self.offsets = views.offsets_of(self.lengths)
        self._open: cache.LruCache[Episode] = cache.LruCache(episodes.most_open)

    def place(self, episode: int) -> str:
        return self.episodes.place(int(self.indices[episode]))

    def array(self, episode: int, path: str) -> Field:
        index = int(self.indices[episode])
        return self._open.get(index, lambda: self.episodes.open(index)).array(path)

    @property
    def files(self) -> Iterator[Path]:
        yield from map(Path, self._files)
        # Those past `limit` are not read, but they are recordings all the same.
        for index in range(self._scanned, len(self.episodes.names)):
            yield from self.episodes.files(index)

    def close(self) -> None:
        self._open.clear()
        self.episodes.close()


def final_holders(path: str, batches: Sequence[Batch]) -> list[str | None]:
    """Return, for each episode, the array that has a field's final value; None if it has none."""
    holders = []
    for batch in batches:
        holders += [batch.specs[path].final_in] * len(batch)
    return holders


class EpisodeRows(Field):
    """Consecutive rows of one array in each episode, end to end: its steps, or its final value.

    Args:
        holders: For each episode, the path of the array that has the rows.
        firsts: For each episode, the first of those rows.
        offsets: Where each episode's rows start in this field, and then their number.
        kept: The rows of each batch, where the scan kept them.
    """

    def __init__(
        self,
        store: EpisodeStore,
        path: str,
        batches: Sequence[Batch],
        holders: Sequence[str] | Array,
        firsts: IndexArray,
        offsets: IndexArray,
        kept: Sequence[Field | None],
    ) -> None:
        self._store, self._path = store, path
        self._holders, self._firsts, self._offsets = holders, firsts, offsets
        specs = [batch.specs[path] for batch in batches]
        dtypes = {spec.dtype for spec in specs}
        encodings = {spec.encoding for spec in specs}
        self.shape = (int(offsets[-1]), *specs[0].row_shape)
        self.dtype = np.result_type(*dtypes)
        self.description = agreed((spec.description for spec in specs), self.row_shape)
        self.encoding = encodings.pop() if len(encodings) == len(dtypes) == 1 else None
        # Frames of one type can be copied as they are stored. Nothing else gains by that.
        self._passes_frames = len(dtypes) == 1 and specs[0].is_image

        parts = [part for part in kept if part is not None]
        if len(parts) == len(kept):
            where = f"{store.episodes.where}: {path}"
            self.below = (views.concatenate([promoted(part, self.dtype, where) for part in parts]),)

    @classmethod
    def of_steps(cls, store: EpisodeStore, path: str, batches: Sequence[Batch]) -> Self:
        """The first T rows of each episode."""
        count = len(store.lengths)
        holders = np.broadcast_to(np.array(path, object), count)
        kept = [batch.rows.get(path) for batch in batches]
        return cls(store, path, batches, holders, np.broadcast_to(0, count), store.offsets, kept)

    @classmethod
    def of_last_rows(cls, store: EpisodeStore, path: str, batches: Sequence[Batch]) -> Self:
        """The last T rows of each episode, of which some have T+1."""
        holders = np.broadcast_to(np.array(path, object), len(store.lengths))
        firsts = np.array([holder == path for holder in final_holders(path, batches)], np.int64)
        return cls(store, path, batches, holders, firsts, store.offsets, [None])

    @classmethod
    def of_finals(cls, store: EpisodeStore, path: str, batches: Sequence[Batch]) -> Self:
        """A row per episode: the value after its last step, or else that step's as a stand-in."""
        stated = final_holders(path, batches)
        holders = [holder or path for holder in stated]
        has_t_rows = np.array([holder != path for holder in stated])
        offsets = np.arange(len(stated) + 1)
        kept = [batch.finals.get(path) for batch in batches]
        return cls(store, path, batches, holders, store.lengths - has_t_rows, offsets, kept)

    @property
    def holds_gil(self) -> bool:
        return not self.below

    def read(self, start: int, stop: int) -> Array:
        if self.below:
            return self.below[0].read(start, stop)
        values, at = self.empty(stop - start), 0
        for episode, low, high in views.overlaps(self._offsets, start, stop):
            values[at : at + high - low] = self._read_in(episode, low, high)
            at += high - low
        return values

    def take(self, rows: IndexArray) -> Array:
        if self.below:
            return self.below[0].take(rows)
        values = self.empty(len(rows))
        if self._passes_frames:
            # Episodes that share a video are decoded in one go, and in order.
            order = np.argsort(rows, kind="stable")
            for origin, routes in groupby(origins(self, rows[order]), attrgetter("field")):
                targets, _, frames = zip(*routes, strict=True)
                with reading(self._store.episodes.where):
                    values[order[np.concatenate(targets)]] = origin.take(np.concatenate(frames))
            return values
        for episode, places, inner in views.split_rows(self._offsets, rows):
            with reading(self._store.place(episode)):
                array, first = self._array(episode)
                values[places] = self._promoted(array.take(first + inner), episode)
        return values

    def _read_in(self, episode: int, low: int, high: int) -> Array:
        with reading(self._store.place(episode)):
            array, first = self._array(episode)
            return self._promoted(array.read(first + low, first + high), episode)

    def _array(self, episode: int) -> tuple[Field, int]:
        """Return the array that has an episode's rows, and the first of them."""
        array = self._store.array(episode, self._holders[episode])
        first = int(self._firsts[episode])
        rows = self._offsets[episode + 1] - self._offsets[episode]
        if array.row_shape != self.row_shape or len(array) < first + rows:
            raise DataError(
                f"{self._store.place(episode)}: {self._path} changed while it was being read. "
                "Run this again."
            )
        return array, first

    def _promoted(self, values: Array, episode: int) -> Array:
        if values.dtype == self.dtype:
            return values
        return promote(values, self.dtype, f"{self._store.place(episode)}: {self._path}")

    def route(self, rows: IndexArray) -> Iterator[Route] | None:
        return self._routes(rows) if self._passes_frames and not self.below else None

    def _routes(self, rows: IndexArray) -> Iterator[Route]:
        for episode, places, inner in views.split_rows(self._offsets, rows):
            with reading(self._store.place(episode)):
                array, first = self._array(episode)
                if array.dtype != self.dtype:  # Its next observations are of a wider type.
                    array = views.cast(array, self.dtype)
            yield Route(places, array, first + inner)

    def stamp(self, start: int, stop: int) -> str:
        spans = np.array(views.overlaps(self._offsets, start, stop), np.int64).reshape(-1, 3)
        episodes = spans[:, 0]
        bounds = spans[:, 1:] + self._firsts[episodes, None]
        digests = map(digest_of_array, (self._store.stamps[episodes], bounds))
        holders = dict.fromkeys(self._holders[episode] for episode in episodes)
        return " ".join([*holders, self.dtype.name, *digests])
