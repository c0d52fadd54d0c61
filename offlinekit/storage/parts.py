"""Writes an output of many files on all cores, or on the workers of a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np

from offlinekit.core.dataset import Dataset
from offlinekit.core.subsets import take_episodes
from offlinekit.storage import runner

Result = TypeVar("Result")


@dataclass(frozen=True)
class Part:
    """Consecutive whole episodes of a dataset, and where they come in it.

    Attributes:
        dataset: Those episodes alone.
        number: This part's number, from 0.
        count: How many parts there are.
        first_episode: The number of its first episode in the whole.
        first_row: The number of its first step in the whole.
    """

    dataset: Dataset
    number: int
    count: int
    first_episode: int
    first_row: int


def first_episodes(dataset: Dataset, steps: int) -> list[int]:
    """Return where parts start: at the first episode at or after each multiple of `steps`."""
    starts: list[int] = np.flatnonzero(np.diff(dataset.first_rows // steps, prepend=-1)).tolist()
    return starts


def write_parts(dataset: Dataset, write: Callable[[Part], Result], steps: int) -> list[Result]:
    """Call `write` on each part of about `steps` steps, and return its results in order.

    The parts do not depend on the number of workers. `write` and its results must be picklable. It
    must name its files by absolute paths, and may be called again for a part whose worker died.
    """
    spans = list(pairwise([*first_episodes(dataset, max(1, steps)), dataset.episodes]))
    tasks = [(number, *span) for number, span in enumerate(spans)]
    work = partial(_write_part, dataset, write, len(tasks))
    return list(runner.anywhere(work, tasks, "Writing", holds_gil=True))


def _write_part(
    dataset: Dataset, write: Callable[[Part], Result], count: int, task: tuple[int, int, int]
) -> Result:
    number, start, stop = task
    episodes = take_episodes(dataset, np.arange(start, stop))
    return write(Part(episodes, number, count, start, int(dataset.offsets[start])))
