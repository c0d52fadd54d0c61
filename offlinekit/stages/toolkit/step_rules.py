"""Rules that choose steps. Each takes a bool per step, and returns the steps that are left."""

from collections.abc import Iterable

import numpy as np

from offlinekit.core import views
from offlinekit.core.dataset import Dataset
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, IndexArray
from offlinekit.statistics.variables import success_after_step
from offlinekit.storage import runner

IDLE_RULES = ("movement", "openpi")
_MOVEMENT, _VELOCITY = "infos/controller_info/movement_enabled", "actions/joint_velocity"
# openpi's rule: the change that counts as none, the shortest idle run that goes, the shortest
# active run that stays, and the steps trimmed from the end of each of those.
_STILL, _IDLE_STEPS, _ACTIVE_STEPS, _TRIMMED_STEPS = 1e-3, 7, 16, 10


def runs_of(kept: BoolArray, offsets: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Return the start and stop of each run of kept steps. No run crosses an episode's end."""
    joined = np.zeros(len(kept) + 1, bool)
    joined[1:-1] = kept[:-1] & kept[1:]
    joined[offsets] = False
    return np.flatnonzero(kept & ~joined[:-1]), np.flatnonzero(kept & ~joined[1:]) + 1


def mask_of(starts: IndexArray, stops: IndexArray, steps: int) -> BoolArray:
    """The inverse of `runs_of`. Runs that are empty or less are passed over."""
    edges, real = np.zeros(steps + 1, np.int8), stops > starts
    edges[starts[real]] += 1
    edges[stops[real]] -= 1
    return edges[:-1].cumsum(dtype=np.int8).view(bool)


def read_flags(flags: Field) -> BoolArray:
    blocks: Iterable[Array] = runner.anywhere(lambda span: flags.read(*span), flags.spans())
    return np.concatenate(list(blocks))


def where(kept: BoolArray, test: Field, offsets: IndexArray) -> BoolArray:
    """Keep the steps that pass. Only those still kept are read."""
    starts, stops = runs_of(kept, offsets)
    result = np.zeros_like(kept)
    if len(starts):
        result[kept] = read_flags(views.take(test, views.Runs(starts, stops - starts)))
    return result


def _ranked_runs(kept: BoolArray, dataset: Dataset) -> tuple[Array, Array, Array, Array]:
    """Return each run's start and stop, and its episode's kept steps before and after it."""
    starts, stops = runs_of(kept, dataset.offsets)
    episodes, ranks = dataset.episode_of(starts), views.offsets_of(stops - starts)
    before = ranks[:-1] - ranks[episodes.searchsorted(episodes, "left")]
    return starts, stops, before, ranks[episodes.searchsorted(episodes, "right")] - ranks[1:]


def first(kept: BoolArray, dataset: Dataset, count: int) -> BoolArray:
    starts, stops, before, _ = _ranked_runs(kept, dataset)
    return mask_of(starts, np.minimum(stops, starts + min(count, len(kept)) - before), len(kept))


def last(kept: BoolArray, dataset: Dataset, count: int) -> BoolArray:
    starts, stops, _, after = _ranked_runs(kept, dataset)
    return mask_of(np.maximum(starts, stops - min(count, len(kept)) + after), stops, len(kept))


def strided(kept: BoolArray, dataset: Dataset, stride: int, offsets: IndexArray) -> BoolArray:
    """Keep every `stride`-th kept step of episode e, from the one of rank `offsets[e]`."""
    starts, stops, before, _ = _ranked_runs(kept, dataset)
    starts = starts + (offsets[dataset.episode_of(starts)] - before) % stride
    counts = np.maximum(0, -((starts - stops) // stride))
    ranks = views.offsets_of(counts)
    result = np.zeros_like(kept)
    result[np.repeat(starts - stride * ranks[:-1], counts) + stride * np.arange(ranks[-1])] = True
    return result


def until_success(kept: BoolArray, dataset: Dataset) -> BoolArray:
    """Keep each episode up to and including its first success; failing that, its first terminal."""
    signal = success_after_step(dataset)
    reached = where(kept, dataset["terminals"] if signal is None else signal, dataset.offsets)
    rows = np.flatnonzero(first(reached, dataset, 1))
    return kept & ~mask_of(rows + 1, dataset.offsets[dataset.episode_of(rows) + 1], len(kept))


def active(dataset: Dataset, rule: str) -> BoolArray:
    """Return the steps of a DROID dataset at which the robot is not idle."""
    path = _MOVEMENT if rule == "movement" else _VELOCITY
    if path not in dataset:
        raise DataError(
            f"{dataset.name}: --drop-idle {rule} needs {path}, which is missing. "
            "Drop idle steps before that field goes, or say what is idle with --where-step."
        )
    if rule == "movement":
        return read_flags(views.cast(views.reshape_rows(dataset[path], ()), bool))
    still_after = read_flags(views.Mapped(_is_still, dataset[path], dataset.successors(path)))
    idle = np.roll(still_after, 1)
    idle[dataset.first_rows] = False
    starts, stops = runs_of(idle, dataset.offsets)
    long = stops - starts >= _IDLE_STEPS
    starts, stops = runs_of(~mask_of(starts[long], stops[long], len(idle)), dataset.offsets)
    long = stops - starts >= _ACTIVE_STEPS
    return mask_of(starts[long], stops[long] - _TRIMMED_STEPS, len(idle))


def _is_still(commands: Array, following: Array) -> Array:
    still = np.abs(following - commands) < _STILL
    return np.asarray(still.all(axis=tuple(range(1, still.ndim))))
