"""Rules that choose steps.

Each takes a bool per step, `kept`, and gives those that are left.
They work on runs of consecutive kept steps, of which there are far fewer than steps.
`offsets` is always the row at which each episode starts, and then the number of steps.
"""

from typing import NamedTuple

import numpy as np

from offlinekit.base import runner
from offlinekit.base.types import BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.timing import success_after_step
from offlinekit.fields import views
from offlinekit.fields.field import Field


def runs_of(kept: BoolArray, offsets: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the start and stop of each run of kept steps. No run crosses an episode's end."""
    # Whether row i is in the same run as row i - 1.
    joined = np.zeros(len(kept) + 1, bool)
    joined[1:-1] = kept[:-1] & kept[1:]
    joined[offsets] = False
    return np.flatnonzero(kept & ~joined[:-1]), np.flatnonzero(kept & ~joined[1:]) + 1


def flags_of(starts: IndexArray, stops: IndexArray, steps: int) -> BoolArray:
    """The inverse of `runs_of`. A run that stops at or before its start is passed over."""
    edges, is_run = np.zeros(steps + 1, np.int8), stops > starts
    edges[starts[is_run]] += 1
    edges[stops[is_run]] -= 1
    return edges[:-1].cumsum(dtype=np.int8).view(bool)


def read_flags(flags: Field) -> BoolArray:
    return np.concatenate(list(runner.anywhere(lambda span: flags.read(*span), flags.spans())))


def where(kept: BoolArray, test: Field, offsets: IndexArray) -> BoolArray:
    """Keep the steps that pass. Only those still kept are read."""
    starts, stops = runs_of(kept, offsets)
    result = np.zeros_like(kept)
    if len(starts):
        result[kept] = read_flags(views.take(test, views.Runs(starts, stops - starts)))
    return result


class _Runs(NamedTuple):
    starts: IndexArray
    stops: IndexArray
    episodes: IndexArray
    # How many steps of each run's episode are kept before it, and after it.
    before: IndexArray
    after: IndexArray


def _counted_runs(kept: BoolArray, offsets: IndexArray) -> _Runs:
    starts, stops = runs_of(kept, offsets)
    episodes = offsets.searchsorted(starts, "right") - 1
    kept_so_far = views.offsets_of(stops - starts)
    before = kept_so_far[:-1] - kept_so_far[episodes.searchsorted(episodes, "left")]
    after = kept_so_far[episodes.searchsorted(episodes, "right")] - kept_so_far[1:]
    return _Runs(starts, stops, episodes, before, after)


def first(kept: BoolArray, offsets: IndexArray, count: int) -> BoolArray:
    runs = _counted_runs(kept, offsets)
    room = min(count, len(kept)) - runs.before
    return flags_of(runs.starts, np.minimum(runs.stops, runs.starts + room), len(kept))


def last(kept: BoolArray, offsets: IndexArray, count: int) -> BoolArray:
    runs = _counted_runs(kept, offsets)
    room = min(count, len(kept)) - runs.after
    return flags_of(np.maximum(runs.starts, runs.stops - room), runs.stops, len(kept))


def strided(kept: BoolArray, offsets: IndexArray, stride: int, phases: IndexArray) -> BoolArray:
    """Keep every `stride`-th kept step of episode e, after skipping the first `phases[e]`."""
    runs = _counted_runs(kept, offsets)
    firsts = runs.starts + (phases[runs.episodes] - runs.before) % stride
    counts = (runs.stops - firsts + stride - 1) // stride
    places_in_run = np.arange(counts.sum()) - np.repeat(views.offsets_of(counts)[:-1], counts)
    result = np.zeros_like(kept)
    result[np.repeat(firsts, counts) + stride * places_in_run] = True
    return result


def sampled(kept: BoolArray, count: int, rng: "np.random.Generator") -> BoolArray:
    result = np.zeros_like(kept)
    result[rng.choice(np.flatnonzero(kept), count, replace=False)] = True
    return result


def until_success(kept: BoolArray, dataset: Dataset) -> BoolArray:
    """Keep each whole episode up to and including its first success, or else its first terminal."""
    signal, offsets = success_after_step(dataset), Wholes(dataset).offsets
    reached = where(kept, dataset["terminals"] if signal is None else signal, offsets)
    rows = np.flatnonzero(first(reached, offsets, 1))
    episode_stops = offsets[offsets.searchsorted(rows, "right")]
    return kept & ~flags_of(rows + 1, episode_stops, len(kept))
