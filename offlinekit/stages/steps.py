"""Rules that choose steps, such as those at which a robot is not idle.

Each gives a bool per step: whether it stays. Most take such flags too, `kept`, and narrow them
down. They work on runs of consecutive kept steps, of which there are far fewer than steps.
`offsets` is always the row at which each episode starts, and then the number of steps.
"""

from functools import partial, reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, log
from offlinekit.base.types import Array, BoolArray, IndexArray
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.timing import success_after_step
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.measure.variables import Variables

IdleRule: TypeAlias = Literal["movement", "motion", "openpi", "openvla"]

_THRESHOLDS = {"motion": 1e-3, "openpi": 1e-3, "openvla": 1e-4}
# Shorter pauses stay. The rest of these numbers are openpi's alone.
SHORTEST_PAUSE = 7
_SHORTEST_ACTIVE_RUN = 16
_TRIMMED_FROM_ACTIVE_RUNS = 10
_IDLE_FIELD = Setting("idle_field")


def active(
    dataset: Dataset, rule: str, watched: str | None, threshold: float | None, shortest_pause: int
) -> BoolArray:
    """Return the steps that are not idle. `watched` and `threshold` override the rule's own."""
    fields = _watched_fields(dataset, rule, watched)
    if rule == "movement":
        is_set = (views.Mapped(_is_any_set, field) for field, _ in fields)
        return reduce(np.logical_or, map(read_flags, is_set))
    dataset.require_episodes(Setting("drop_idle", rule))
    threshold = _THRESHOLDS[rule] if threshold is None else threshold
    if rule == "openvla":
        return ~_no_ops(dataset, [field for field, _ in fields], threshold)

    is_still_after = np.ones(dataset.steps, bool)
    for field, final in fields:
        is_still_after &= _is_still_after(dataset, field, final, threshold)
    if rule == "motion":
        pauses = _long_runs(is_still_after, dataset.offsets, shortest_pause)
        if len(pauses[0]) == 0:
            log.info("No step is idle. If some column never rests, name others with " + _IDLE_FIELD)
        return ~flags_of(*pauses, dataset.steps)
    # openpi compares a step with the one before it, so a first step is never idle.
    is_idle = np.roll(is_still_after, 1)
    is_idle[dataset.first_rows] = False
    moving = ~flags_of(*_long_runs(is_idle, dataset.offsets, shortest_pause), dataset.steps)
    starts, stops = _long_runs(moving, dataset.offsets, _SHORTEST_ACTIVE_RUN)
    return flags_of(starts, stops - _TRIMMED_FROM_ACTIVE_RUNS, dataset.steps)


def _watched_fields(
    dataset: Dataset, rule: str, watched: str | None
) -> list[tuple[Field, Final | None]]:
    """Return what a rule looks at, with its final values: some fields, or an expression."""
    from offlinekit.formats.droid import names

    usual = {
        "movement": names.MOVEMENT_ENABLED,
        "openpi": names.JOINT_VELOCITY_COMMAND,
        "motion": "observations",
        "openvla": "actions",
    }
    pattern = watched or usual[rule]
    matched = [path for path in dataset.fields if paths.matches(path, pattern)]
    if watched and not matched:
        variables = Variables(dataset)
        found = [(variables.per_step(watched, _IDLE_FIELD), variables.final(watched, _IDLE_FIELD))]
    else:
        found = [(dataset[path], dataset.finals.get(path)) for path in matched]
    found = [(field, final) for field, final in found if field.is_numeric and field.kind != "image"]
    if not found:
        other = "" if rule == "motion" else "use " + Setting("drop_idle", "motion") + ", "
        raise DataError(
            "{name}: the rule {rule} for idle steps needs {pattern}, and it has no such numbers. "
            "Name others with {field}, {other}or say what is idle with {where}.",
            name=dataset.name,
            rule=rule,
            pattern=pattern,
            field=_IDLE_FIELD,
            other=other,
            where=Setting("where_step"),
        )
    return found


def _is_any_set(rows: Array) -> Array:
    return np.asarray(rows.any(axis=tuple(range(1, rows.ndim))))


def _is_still_after(
    dataset: Dataset, field: Field, final: Final | None, threshold: float
) -> BoolArray:
    """Return whether no column changes by `threshold` from each step to the next."""
    last = dataset.steps - 1
    following = views.take(field, views.Runs(np.array([1, last]), np.array([last, 1])))
    is_known = np.zeros(dataset.episodes, bool)
    if final is not None:
        following, is_known = views.Patched(following, dataset.last_rows, final.values), final.known
    is_still = read_flags(views.Mapped(partial(_is_close, threshold), field, following))
    # A last step with no successor counts as the step before it does.
    last_rows = dataset.last_rows[~is_known]
    is_still[last_rows] = is_still[last_rows - 1] & (dataset.lengths[~is_known] > 1)
    return is_still


def _is_close(threshold: float, rows: Array, following: Array) -> Array:
    if rows.dtype.kind != "f":
        rows, following = rows.astype(np.float64), following.astype(np.float64)
    is_close = np.abs(following - rows) < threshold
    return np.asarray(is_close.all(axis=tuple(range(1, rows.ndim))))


def _long_runs(flags: BoolArray, offsets: IndexArray, least: int) -> tuple[IndexArray, IndexArray]:
    starts, stops = runs_of(flags, offsets)
    is_long = stops - starts >= least
    return starts[is_long], stops[is_long]


def _no_ops(dataset: Dataset, fields: list[Field], threshold: float) -> BoolArray:
    """OpenVLA's rule: the action is small, and its last column is as at the last step that stayed.

    Until a step has stayed, only the size counts. From then on, the steps that went had the gripper
    command of the last that stayed, so it is enough to compare with the step before.
    """
    actions, *others = fields
    if others or len(actions.row_shape) != 1 or actions.row_shape[0] < 2:
        raise DataError(
            f"{dataset.name}: OpenVLA's rule needs the action as one vector that ends in the "
            "gripper. Put one together, as in "
            + Setting("idle_field", "[actions/arm, actions/gripper]")
        )
    is_small = read_flags(views.Mapped(partial(_is_small, threshold), actions))
    gripper = views.Mapped(partial(np.take, indices=-1, axis=1), actions)[:]
    moves_before: Array = np.cumsum(~is_small) - ~is_small
    has_moved = moves_before > np.repeat(moves_before[dataset.first_rows], dataset.lengths)
    is_no_op: BoolArray = is_small & (~has_moved | (gripper == np.roll(gripper, 1)))
    return is_no_op


def _is_small(threshold: float, actions: Array) -> Array:
    return np.asarray(np.linalg.norm(actions[:, :-1], axis=1) < threshold)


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
