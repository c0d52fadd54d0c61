"""Rules for the steps at which a robot is idle. Each gives a bool per step: whether it stays."""

from functools import partial, reduce
from typing import Literal, TypeAlias

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.dataset import Dataset, Final
from offlinekit.core.errors import DataError
from offlinekit.core.fields import Field
from offlinekit.core.types import Array, BoolArray, IndexArray
from offlinekit.stages.toolkit.step_rules import flags_of, read_flags, runs_of
from offlinekit.statistics.variables import Variables

IdleRule: TypeAlias = Literal["movement", "motion", "openpi", "openvla"]

_THRESHOLDS = {"motion": 1e-3, "openpi": 1e-3, "openvla": 1e-4}
# Shorter pauses stay. The rest of these numbers are openpi's alone.
SHORTEST_PAUSE = 7
_SHORTEST_ACTIVE_RUN = 16
_TRIMMED_FROM_ACTIVE_RUNS = 10


def active(
    dataset: Dataset, rule: str, watched: str | None, threshold: float | None, shortest_pause: int
) -> BoolArray:
    """Return the steps that are not idle. `watched` and `threshold` override the rule's own."""
    fields = _watched_fields(dataset, rule, watched)
    if rule == "movement":
        is_set = (views.Mapped(_is_any_set, field) for field, _ in fields)
        return reduce(np.logical_or, map(read_flags, is_set))
    threshold = _THRESHOLDS[rule] if threshold is None else threshold
    if rule == "openvla":
        return ~_no_ops(dataset, [field for field, _ in fields], threshold)

    is_still_after = np.ones(dataset.steps, bool)
    for field, final in fields:
        is_still_after &= _is_still_after(dataset, field, final, threshold)
    if rule == "motion":
        pauses = _long_runs(is_still_after, dataset.offsets, shortest_pause)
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
        found = [
            (variables.per_step(watched, "--idle-field"), variables.final(watched, "--idle-field"))
        ]
    else:
        found = [(dataset[path], dataset.finals.get(path)) for path in matched]
    found = [(field, final) for field, final in found if field.is_numeric and field.kind != "image"]
    if not found:
        other = "" if rule == "motion" else "use --drop-idle motion, "
        raise DataError(
            f"{dataset.name}: the rule {rule} for idle steps needs {pattern}, and it has no such "
            f"numbers. Name others with --idle-field, {other}or say what is idle with --where-step."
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
    return ~_is_any_set(~(np.abs(following - rows) < threshold))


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
            "gripper. Put one together, as in --idle-field '[actions/arm, actions/gripper]'"
        )
    is_small = read_flags(views.Mapped(partial(_is_small, threshold), actions))
    gripper = views.Mapped(partial(np.take, indices=-1, axis=1), actions)[:]
    moves_before: Array = np.cumsum(~is_small) - ~is_small
    has_moved = moves_before > np.repeat(moves_before[dataset.first_rows], dataset.lengths)
    is_no_op: BoolArray = is_small & (~has_moved | (gripper == np.roll(gripper, 1)))
    return is_no_op


def _is_small(threshold: float, actions: Array) -> Array:
    return np.asarray(np.linalg.norm(actions[:, :-1], axis=1) < threshold)
