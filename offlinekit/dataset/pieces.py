"""Which episodes are pieces of one.

When `select` cuts steps out of an episode, each run of kept steps becomes an episode of its own: a
piece. The pieces lie next to each other, and the columns `source`, `source_episode` and
`first_step` tell where each came from. Together they are a whole episode, or a "whole" for short.
An episode that was never cut is a whole of one piece.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from offlinekit.base.messages import counted, log
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset, End
from offlinekit.dataset.manifest import Source


class Wholes:
    """A dataset's episodes, grouped into the wholes that they are pieces of."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        columns = dataset.columns
        same_origin = (np.diff(columns["source"]) == 0) & (np.diff(columns["source_episode"]) == 0)
        # The steps between one piece and the next. Below 0, the next is a copy and not a piece.
        gaps = np.diff(columns["first_step"]) - dataset.lengths[:-1]
        continues = np.append(False, same_origin & (gaps >= 0))
        self._follows_gap = continues & np.append(False, gaps > 0)
        # The number of each episode's whole, and the first and last episode of each whole.
        self.of_episode: IndexArray = np.cumsum(~continues) - 1
        self.first_pieces: IndexArray = np.flatnonzero(~continues)
        self.last_pieces: IndexArray = np.append(self.first_pieces[1:], dataset.episodes) - 1

    def __len__(self) -> int:
        return len(self.first_pieces)

    @property
    def offsets(self) -> IndexArray:
        """The row at which each whole starts, and then the number of steps."""
        return np.append(self.dataset.first_rows[self.first_pieces], self.dataset.steps)

    def totals(self, values: Array) -> Array:
        """Add up a number per episode, such as its length, over the pieces of each whole."""
        return np.add.reduceat(values, self.first_pieces)

    def pieces_of(self, wholes: IndexArray) -> IndexArray:
        """Return the episodes of these wholes, which may repeat, in their order."""
        counts = (self.last_pieces - self.first_pieces + 1)[wholes]
        shifts = self.first_pieces[wholes] - (counts.cumsum() - counts)
        episodes: IndexArray = np.arange(counts.sum()) + np.repeat(shifts, counts)
        return episodes

    @cached_property
    def lack_later_steps(self) -> BoolArray:
        """Per whole: whether steps were cut from between its pieces, or from its end.

        A cut at a terminal loses nothing that a return should count.
        """
        is_cut = self.dataset.columns["end"][self.last_pieces] == End.CUT
        last_rows = self.dataset.last_rows[self.last_pieces[is_cut]]
        is_cut[is_cut] = ~self.dataset["terminals"].take(last_rows)
        lack: BoolArray = is_cut | np.logical_or.reduceat(self._follows_gap, self.first_pieces)
        return lack

    @property
    def lack_steps(self) -> BoolArray:
        """Per whole: whether any of its steps were cut away."""
        starts_late: BoolArray = self.dataset.columns["first_step"][self.first_pieces] > 0
        return starts_late | self.lack_later_steps

    def note_pieces(self) -> None:
        """Say so if figures per episode, as `info` gives them, are those of pieces."""
        if len(self) < self.dataset.episodes:
            log.info(
                f"{self.dataset.name}: its {self.dataset.episodes:,} episodes are pieces of "
                f"{len(self):,}. Returns and lengths here are those of each piece."
            )

    def note_cuts(self, lacking: BoolArray, figure: str) -> None:
        """Say that, for these wholes, `figure` is of the steps that the dataset still has."""
        if lacking.any():
            log.info(
                f"{self.dataset.name}: steps were cut from {counted(lacking.sum(), 'episode')}. "
                f"There, {figure} covers the steps that are left, in all their pieces."
            )


def origins(dataset: Dataset) -> IndexArray:
    """Return a number per episode that is the same for all pieces and copies of a source episode.

    That holds too where one file came into a mixture twice, and so is two of its sources.
    """
    firsts = first_readings(dataset.manifest.sources)
    sources = np.array(firsts)[dataset.columns["source"]]
    numbers: IndexArray = dataset.columns["source_episode"] * len(firsts) + sources
    return numbers


def first_readings(sources: Sequence[Source]) -> list[int]:
    """Return, for each source, the number of the first that was read from the same input."""
    firsts: list[int] = []
    first_with: dict[object, int] = {}
    for number, source in enumerate(sources):
        back = source.details.get("repeats")
        is_noted = isinstance(back, int) and 0 < back <= number
        first = firsts[number - source.details["repeats"]] if is_noted else number
        key = source.name, source.digest or source.stamp or source.token
        firsts.append(first_with.setdefault(key, first))
    return firsts


def with_repeats_noted(sources: Sequence[Source]) -> tuple[Source, ...]:
    """Note in each source that repeats an earlier one how many places before it that one is.

    Their digests will not tell, if they gave other episodes or were changed in other ways.
    """
    noted = list(sources)
    for number, first in enumerate(first_readings(sources)):
        source = sources[number]
        if first != number and not source.digest:
            noted[number] = replace(source, details={**source.details, "repeats": number - first})
    return tuple(noted)
