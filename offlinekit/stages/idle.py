"""Rules for the steps at which a robot is idle. Each gives a bool per step: whether it stays."""

import math
from functools import partial, reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from offlinekit.base import runner
from offlinekit.base.messages import DataError, Setting, log
from offlinekit.base.types import Array, BoolArray, FloatArray, IndexArray
from offlinekit.dataset.change import assign, assign_column
from offlinekit.dataset.dataset import Dataset, Variable
from offlinekit.dataset.reduce import counts_in_figures
from offlinekit.dataset.timing import success_after_step
from offlinekit.edits.rotations import wrapped
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import column_count
from offlinekit.measure.variables import Variables
from offlinekit.stages.steps import first, flags_of, read_flags, runs_of

IdleRule: TypeAlias = Literal["movement", "motion", "openpi", "openvla"]

# Shorter pauses stay.
SHORTEST_PAUSE = 7
_IDLE_FIELD = Setting("idle_field")

# The papers' own numbers.
_OPENPI_THRESHOLD, _OPENVLA_THRESHOLD = 1e-3, 1e-4
_SHORTEST_ACTIVE_RUN, _TRIMMED_FROM_ACTIVE_RUNS = 16, 10

# A column's noise is learnt from this many episodes, and of each this many rows.
_SAMPLED_EPISODES, _SAMPLED_ROWS = 48, 1000
# Noise shows as jitter: moves that stop or turn back. A column that ranges over fewer than this
# many times its median jitter is nothing but noise.
_LEAST_RANGE = 18
# Noise stays within this many times the 90th percentile of the jitter.
_TIMES_WORST = 2
# But no more than this share of its range is put down to noise.
_MOST_OF_RANGE = 0.05
# A robot is also at rest if it creeps at under this share of its brisk speed.
_CREEP = 0.1
# A recording's first rows may show the controller taking hold. Up to this many are no motion.
_SETTLING_STEPS = 3


class Watch(NamedTuple):
    """What a user may say of how to tell idle steps. None leaves it to the rule."""

    field: str | None
    threshold: float | None
    shortest_pause: int


def active(dataset: Dataset, rule: str, watch: Watch) -> BoolArray:
    """Return the steps that are not idle."""
    watched = _watched(dataset, rule, watch.field)
    if rule == "movement":
        is_set = (views.Mapped(_is_any_set, each.rows) for each in watched)
        return reduce(np.logical_or, map(read_flags, is_set))
    dataset.require_episodes("Finding idle steps")
    if rule == "motion":
        return ~_pauses(dataset, watched, watch)
    if rule == "openvla":
        threshold = _OPENVLA_THRESHOLD if watch.threshold is None else watch.threshold
        return ~_no_ops(dataset, [each.rows for each in watched], threshold)

    threshold = _OPENPI_THRESHOLD if watch.threshold is None else watch.threshold
    # openpi compares a step with the one before it, so a first step is never idle.
    is_idle = np.roll(_is_still_after(dataset, watched, threshold), 1)
    is_idle[dataset.first_rows] = False
    moving = ~flags_of(*_long_runs(is_idle, dataset.offsets, watch.shortest_pause), dataset.steps)
    starts, stops = _long_runs(moving, dataset.offsets, _SHORTEST_ACTIVE_RUN)
    return flags_of(starts, stops - _TRIMMED_FROM_ACTIVE_RUNS, dataset.steps)


def trimmed(dataset: Dataset, watch: Watch) -> BoolArray:
    """Return the steps of each episode from its first motion to its last.

    A success or a first reward that comes only once the robot is at rest is waited for.
    """
    moving = active(dataset, "motion", watch)
    starts, stops = runs_of(moving, dataset.offsets)
    episodes = dataset.episode_of(starts)
    is_settling = stops <= dataset.first_rows[episodes] + _SETTLING_STEPS
    is_settling &= stops < dataset.offsets[episodes + 1]
    starts, stops, episodes = starts[~is_settling], stops[~is_settling], episodes[~is_settling]
    begins, ends = dataset.offsets[1:].copy(), dataset.first_rows.copy()
    np.minimum.at(begins, episodes, starts)
    np.maximum.at(ends, episodes, stops)
    for signal in (success_after_step(dataset), dataset.fields.get("rewards")):
        if signal is not None:
            is_set = read_flags(views.Mapped(_is_any_set, signal))
            rows = np.flatnonzero(first(is_set, dataset.offsets, 1))
            np.maximum.at(ends, dataset.episode_of(rows), rows + 1)
    ends[dataset.ends_in_loop] = dataset.offsets[1:][dataset.ends_in_loop]
    never_moves = np.count_nonzero(begins >= ends)
    if never_moves:
        log.info(f"Nothing moves in {never_moves:,} of the episodes, so none of their steps stay.")
    return flags_of(begins, ends, dataset.steps)


def with_ends_of(whole: Dataset, result: Dataset, stops: IndexArray, kept: BoolArray) -> Dataset:
    """Let episodes that lost only their still end, end as they did: in a terminal, say.

    Args:
        result: The episodes that were taken from `whole`, up to the rows `stops`.
        kept: What `trimmed` gave.
    """
    episodes = whole.episode_of(stops - 1)
    is_cut = np.flatnonzero(stops < whole.offsets[episodes + 1])
    own = is_cut[~kept[stops[is_cut]]]
    if len(own) == 0:
        return result
    for flag in paths.FLAGS:
        flags = views.take(whole[flag], whole.last_rows[episodes[own]])
        rows = views.Patched(result[flag], result.last_rows[own], flags)
        result = assign(result, flag, Variable(rows))
    ends = result.columns["end"].copy()
    ends[own] = whole.columns["end"][episodes[own]]
    return assign_column(result, "end", ends)


def _watched(dataset: Dataset, rule: str, given: str | None) -> list[Variable]:
    """Return what a rule looks at: some fields, or an expression."""
    from offlinekit.formats.droid import names

    usual = {
        "movement": names.MOVEMENT_ENABLED,
        "openpi": names.JOINT_VELOCITY_COMMAND,
        "motion": "observations",
        "openvla": "actions",
    }
    pattern = given or usual[rule]
    found = [dataset.variable(path) for path in dataset.fields if paths.matches(path, pattern)]
    if given and not found:
        variables = Variables(dataset)
        found = [
            Variable(variables.per_step(given, _IDLE_FIELD), variables.final(given, _IDLE_FIELD))
        ]
    found = [each for each in found if each.rows.is_numeric and each.rows.kind != "image"]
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


def _long_runs(flags: BoolArray, offsets: IndexArray, least: int) -> tuple[IndexArray, IndexArray]:
    starts, stops = runs_of(flags, offsets)
    is_long = stops - starts >= least
    return starts[is_long], stops[is_long]


def _moves(dataset: Dataset, variable: Variable) -> Field:
    """Return how each value changes over each step: by 0, where the step has no successor."""
    own = dataset.with_variables({"infos/watched": variable})
    count = column_count(variable.rows.row_shape)
    is_angle = np.array([variable.meaning.is_angle(column) for column in range(count)])
    return views.Mapped(
        partial(_differences, is_angle), variable.rows, own.successors("infos/watched")
    )


def _differences(is_angle: BoolArray, rows: Array, following: Array) -> Array:
    if rows.dtype.kind != "f":
        rows, following = rows.astype(np.float64), following.astype(np.float64)
    with np.errstate(invalid="ignore"):
        moves = following - rows
        if is_angle.any():
            moves = np.where(is_angle, wrapped(moves), moves)
    return moves.reshape(len(moves), math.prod(moves.shape[1:]))


def _is_still_after(dataset: Dataset, watched: list[Variable], threshold: float) -> BoolArray:
    """Return whether no column changes by `threshold` from each step to the next."""
    result = np.ones(dataset.steps, bool)
    for variable in watched:
        is_still = read_flags(
            views.Mapped(partial(_are_under, threshold), _moves(dataset, variable))
        )
        # A last step with no successor counts as the step before it does.
        is_unknown = ~variable.final.known if variable.final else np.ones(dataset.episodes, bool)
        rows = dataset.last_rows[is_unknown]
        is_still[rows] = is_still[rows - 1] & (dataset.lengths[is_unknown] > 1)
        result &= is_still
    return result


def _are_under(threshold: float, moves: Array) -> Array:
    return np.asarray((np.abs(moves) < threshold).all(axis=1))


def _pauses(dataset: Dataset, watched: list[Variable], watch: Watch) -> BoolArray:
    """Return the steps that lie in a pause."""
    width = watch.shortest_pause
    if watch.threshold is not None:
        is_still = _is_still_after(dataset, watched, watch.threshold)
        return flags_of(*_long_runs(is_still, dataset.offsets, width), dataset.steps)

    # A window is `width` steps of one episode. These are the rows at which a still one starts.
    is_still = flags_of(dataset.first_rows, dataset.offsets[1:] - width + 1, dataset.steps)
    shows_motion = False
    for variable in watched:
        moves = _moves(dataset, variable)
        limits = _limits(dataset, variable.rows, moves, width)
        shows_motion |= bool(np.isfinite(limits).any())
        blocks = runner.anywhere(partial(_still_windows, moves, limits, width), moves.spans())
        is_still &= np.concatenate(list(blocks))
    if not shows_motion or not is_still.any():
        log.info("No step is idle. If some column never rests, name others with " + _IDLE_FIELD)
        return np.zeros(dataset.steps, bool)
    starts, stops = runs_of(is_still, dataset.offsets)
    stops += width - 1
    # Pauses that overlap are cut short, to lie end to end.
    stops[:-1] = np.minimum(stops[:-1], starts[1:])
    return flags_of(starts, stops, dataset.steps)


def _still_windows(
    moves: Field, limits: FloatArray, width: int, span: tuple[int, int]
) -> BoolArray:
    start, stop = span
    extents = _extents(moves.read(start, min(stop + width - 1, len(moves))), width)
    is_still = np.zeros(stop - start, bool)
    is_still[: len(extents)] = (extents <= limits).all(axis=1)
    return is_still


def _extents(moves: Array, width: int) -> Array:
    """Return how far each column ranges over the `width` steps from each row that has as many."""
    count = max(0, len(moves) - width + 1)
    position, low, high = np.zeros((3, count, moves.shape[1]), np.result_type(moves, np.float32))
    with np.errstate(invalid="ignore"):
        for ahead in range(width if count else 0):
            position += moves[ahead : ahead + count]
            np.minimum(low, position, out=low)
            np.maximum(high, position, out=high)
        return np.asarray(high - low)


def _limits(dataset: Dataset, field: Field, moves: Field, width: int) -> FloatArray:
    """Return how far each column may range in a pause, by the recording's own noise.

    That is infinity for a column of nothing but noise, such as a latency.
    """
    episodes = np.flatnonzero(counts_in_figures(dataset) & (dataset.lengths > max(width, 2)))
    if len(episodes) == 0:
        return np.zeros(moves.row_shape)
    values, steps = [], []
    for episode in episodes[:: len(episodes) // _SAMPLED_EPISODES + 1].tolist():
        start = int(dataset.first_rows[episode])
        stop = min(int(dataset.last_rows[episode]), start + max(_SAMPLED_ROWS, 2 * width))
        values.append(_finite(field.read(start, stop + 1)))
        steps.append(_finite(moves.read(start, stop)))
    low, high = np.quantile(np.concatenate(values), [0.01, 0.99], axis=0)
    ranges = high - low
    roughness, worst = np.quantile(np.concatenate(list(map(_jitter, steps))), [0.5, 0.9], axis=0)
    is_noise = ranges < _LEAST_RANGE * roughness
    # A sensor that is read seldom, or is coarse, shows its noise only now and then.
    noise = np.minimum(_TIMES_WORST * worst, _MOST_OF_RANGE * ranges)
    moving = ~is_noise & (ranges > 0)
    creep = 0.0
    if moving.any():
        # In shares of each column's range, so that a joint that is hardly used has no veto.
        extents = np.concatenate([_extents(each, width) for each in steps])[:, moving]
        brisk = np.quantile(extents, 0.9, axis=0) / ranges[moving]
        creep = _CREEP * float(np.quantile(brisk, 0.75, method="lower"))
    return np.where(is_noise, np.inf, noise + creep * ranges)


def _jitter(moves: FloatArray) -> FloatArray:
    """Return how much each move differs from the last, unless both go the same way."""
    return np.abs(np.diff(moves, axis=0)) * (moves[1:] * moves[:-1] <= 0)


def _finite(rows: Array) -> FloatArray:
    flat = rows.reshape(len(rows), -1).astype(np.float64)
    return np.nan_to_num(flat, posinf=0.0, neginf=0.0)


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
