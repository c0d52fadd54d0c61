"""Add fields that are computed within each episode."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.core import paths, views
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset, End
from offlinekit.core.errors import DataError, UsageError, counted
from offlinekit.core.expressions import Expression
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.parameters import Option
from offlinekit.core.transforms import affines
from offlinekit.core.types import BoolArray, FloatArray, IndexArray, PathLike
from offlinekit.stages.toolkit import step_rules
from offlinekit.stages.toolkit.attach import attached_path, with_attached
from offlinekit.stages.toolkit.fields import warn_if_stale, with_field
from offlinekit.stages.toolkit.returns_to_go import ReturnsToGo
from offlinekit.stages.toolkit.stage import stage
from offlinekit.statistics import per_episode
from offlinekit.statistics.jumps import state_of
from offlinekit.statistics.variables import Variables

_GRIPPER_CLOSED = "observations/robot_state/gripper_position > 0.5"


def _check(given: Mapping[str, Any]) -> None:
    if not given:
        raise UsageError("Name something to derive, such as --returns-to-go or --timesteps.")
    for name, values in given.get("attach", {}).items():
        attached_path(name)
        if isinstance(values, str) and not values:
            raise UsageError(f"--attach needs a file for {name}, as in --attach {name}=values.npy")
    if given.get("temperature", 1) <= 0:
        raise UsageError("--temperature must be above 0.")


@stage(check=_check)
def derive(
    dataset: Dataset,
    /,
    *,
    attach: Annotated[Mapping[str, PathLike | ArrayLike], Option("NAME=FILE.npy")] = {},
    time_limit: Annotated[int | None, Option("N", least=1)] = None,
    success_reward: bool = False,
    delay_rewards: bool = False,
    returns_to_go: bool = False,
    discount: Annotated[float, Option("G", least=0, most=1, needs=("returns_to_go",))] = 1.0,
    sample_weights: Literal["return", "advantage"] | None = None,
    temperature: Annotated[float, Option("T", needs=("sample_weights",))] = 0.1,
    next_actions: bool = False,
    timesteps: bool = False,
    segments: bool = False,
    closed: Annotated[
        str, Option("EXPR", check=Expression.parse, needs=("segments",))
    ] = _GRIPPER_CLOSED,
) -> Dataset:
    """Add or replace fields that are computed within each episode, in the order listed.

    Args:
        dataset: A dataset, a path or an id.
        attach: Your own values, as a file or from Python an array: a field with a row per step, or
            episodes/NAME with one per episode.
        time_limit: An episode that reaches this many steps ends in a timeout, not a terminal.
        success_reward: rewards: 1 on the last step of a success, else 0.
        delay_rewards: rewards: the whole return on the last step.
        returns_to_go: returns_to_go[t] = rewards[t] + G * returns_to_go[t+1].
        discount: The G of `returns_to_go`.
        sample_weights: sample_weights: a softmax, over steps, of this figure scaled to 0-1.
        temperature: The temperature of that softmax.
        next_actions: next_actions; an episode's last is repeated.
        timesteps: timesteps: the step's number in its source episode.
        segments: episodes/segments: start, first close of the gripper, next open, end.
        closed: When the gripper is closed.

    Examples:
        offlinekit derive hopper.hdf5 -o out.hdf5 --returns-to-go --discount 0.99 --timesteps
        offlinekit derive hopper.hdf5 -o out.hdf5 --attach rewards=learned.npy
    """
    refuse_if_absorbed(dataset, "derive fields")
    result = dataset
    for name, values in attach.items():
        result = with_attached(result, name, values)
    if time_limit is not None:
        result = _timed_out_at(result, time_limit)
    if success_reward:
        result = with_field(result, "rewards", _on_last_rows(result, _successes(result)))
    if delay_rewards:
        delayed = _on_last_rows(result, per_episode.returns(result))
        # A scale carries over to a sum of rewards, but an offset or a clip does not.
        if any(step.offset.any() or step.clip for step in affines(result.manifest, "rewards")):
            result = with_field(result, "rewards", delayed)
        result = replace(result, fields={**result.fields, "rewards": delayed})
    if returns_to_go:
        field = ReturnsToGo(*per_episode.real_rewards(result), discount)
        result = with_field(result, "returns_to_go", field)
    if sample_weights is not None:
        weights = softmax_over_rows(_scores(result, sample_weights), result.lengths, temperature)
        result = with_field(result, "sample_weights", views.per_step(weights, result.offsets))
    if next_actions:
        result = _with_next_actions(result)
    if timesteps:
        first_steps = views.per_step(result.columns["first_step"], result.offsets)
        numbers = views.Mapped(np.add, first_steps, per_episode.steps(result))
        result = with_field(result, "timesteps", numbers)
    if segments:
        is_closed = step_rules.read_flags(Variables(result).steps_where(closed, "--closed"))
        columns = {**result.columns, "segments": gripper_segments(is_closed, result)}
        missing = {name: flags for name, flags in result.missing.items() if name != "segments"}
        result = replace(result, columns=columns, missing=missing)
    warn_if_stale(dataset, result)
    return result


def _scores(dataset: Dataset, figure: str) -> FloatArray:
    """The return; or for `advantage`, the residual of its fit on the first observation."""
    returns = per_episode.returns(dataset)
    first = np.empty((dataset.episodes, 0))
    if figure == "advantage":
        state = state_of(dataset[path] for path in dataset.paths("observations"))
        if state is None:
            raise DataError(
                f"{dataset.name}: advantage weights need observations that are not images or "
                "text. Use --sample-weights return."
            )
        first = state.take(dataset.first_rows)
    if len(bad := np.flatnonzero(~np.isfinite(returns) | ~np.isfinite(first).all(axis=1))):
        raise DataError(
            f"{dataset.name}: episode {bad[0]} holds NaN or infinity, so it cannot be weighed. "
            "Find such values with `check`, and leave the episodes out with `select`."
        )
    if figure == "return":
        return returns
    inputs = np.column_stack([first, np.ones(len(first))])
    residuals: FloatArray = returns - inputs @ np.linalg.lstsq(inputs, returns)[0]
    # A perfect fit leaves only rounding error, which must not be blown up into weights.
    return residuals if np.ptp(residuals) > 1e-9 * np.abs(returns).max() else 0 * residuals


def softmax_over_rows(scores: FloatArray, lengths: IndexArray, temperature: float) -> FloatArray:
    """Return each episode's probability per row, as exp(score scaled to 0-1 / temperature)."""
    scaled = (scores - scores.max()) / (np.ptp(scores) or 1.0)
    weights: FloatArray = np.exp(scaled / temperature)
    return weights / float((weights * lengths).sum())


def gripper_segments(closed: BoolArray, dataset: Dataset) -> IndexArray:
    """Return (0, first close, next open, length) per episode; thirds where it never does both."""
    segments = dataset.lengths[:, None] * np.arange(4) // 3
    starts, stops = step_rules.runs_of(closed, dataset.offsets)
    owners = dataset.episode_of(starts)
    cycles = (starts > dataset.offsets[owners]) & (stops < dataset.offsets[owners + 1])
    cycled, first = np.unique(owners[cycles], return_index=True)
    rows = np.stack([starts[cycles][first], stops[cycles][first]], axis=1)
    segments[cycled, 1:3] = rows - dataset.first_rows[cycled, None]
    return segments


def _timed_out_at(dataset: Dataset, limit: int) -> Dataset:
    """Make a timeout of each end at or past the limit, for sources with one flag for both."""
    rows = dataset.last_rows[dataset.columns["first_step"] + dataset.lengths >= limit]
    flags = {flag: views.filled(dataset[flag], rows, flag == "timeouts") for flag in paths.FLAGS}
    return replace(dataset, fields={**dataset.fields, **flags})


def _successes(dataset: Dataset) -> FloatArray:
    success = Variables(dataset).per_episode("success", "--success-reward")
    if success.missing.any():
        raise DataError(
            f"{dataset.name}: success is unknown for {counted(success.missing.sum(), 'episode')}, "
            "so they can be given no reward. Keep the others with: select --where 'success >= 0'"
        )
    # Every piece of a successful episode says so, but only the last can hold the success.
    source, episode, step = (
        np.diff(dataset.columns[n]) for n in ("source", "source_episode", "first_step")
    )
    rewarded = success.truth()
    if "success" in dataset.columns:
        rewarded = rewarded & ~np.append((source == 0) & (episode == 0) & (step > 0), False)
        if cut := int((rewarded & (dataset.columns["end"] == End.CUT)).sum()):
            log.warning(
                f"{dataset.name}: in {counted(cut, 'episode')} the reward is on the last step that "
                "was kept, which is not the last there was. If it should not be, derive first."
            )
    return rewarded.astype(np.float64)


def _on_last_rows(dataset: Dataset, values: FloatArray) -> Field:
    is_double = "rewards" in dataset and dataset["rewards"].dtype == np.float64
    dtype = np.float64 if is_double else np.float32
    zeros = views.Constant((dataset.steps,), 0, dtype)
    return views.Patched(zeros, dataset.last_rows, ArrayField(values.astype(dtype)))


def _with_next_actions(dataset: Dataset) -> Dataset:
    """An episode's last action has no successor, and is repeated."""
    actions = paths.matching(dataset.fields, "actions", dataset.name)
    if count := int((~per_episode.terminated(dataset) & ~dataset.has_final(actions)).sum()):
        log.warning(
            f"{dataset.name}: next_actions repeats the action on {counted(count, 'last row')} with "
            "no terminal, where the next is unknown. If steps were cut away, derive it before that."
        )
    result = dataset.with_fields(p for p in dataset.fields if paths.root_of(p) != "next_actions")
    for path in actions:
        result = with_field(result, f"next_{path}", dataset.successors(path))
    return result
