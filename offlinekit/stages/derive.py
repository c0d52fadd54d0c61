"""Add fields that are computed within each episode."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError, Setting, UsageError, counted, listing, log, warn
from offlinekit.base.options import Option
from offlinekit.base.types import BoolArray, FloatArray, PathLike
from offlinekit.dataset import derived, timing
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import assign
from offlinekit.dataset.dataset import Dataset, End, Variable
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import source_steps, terminated, whole_returns
from offlinekit.dataset.take import take
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Origin
from offlinekit.fields.reduce import reduce_episodes
from offlinekit.measure.syntax import Expression
from offlinekit.measure.variables import Variables
from offlinekit.stages.attach import (
    attached_path,
    check_computed,
    field_path,
    is_next_observation,
    with_attached,
    with_column,
    with_computed,
)
from offlinekit.stages.stage import stage
from offlinekit.stages.steps import read_flags, runs_of

_DRAW = re.compile(r"\b(normal|uniform)\s*\(")


def _check(given: Mapping[str, Any]) -> None:
    if not given:
        raise UsageError(
            "Name something to derive, such as {sums} or {steps}.",
            sums=Setting("returns_to_go", True),
            steps=Setting("timesteps", True),
        )
    for name, values in given.get("attach", {}).items():
        if isinstance(values, str) and not values:
            is_file = os.path.isfile(name)
            example = Setting("attach", {"NAME": name} if is_file else {name: "values.npy"})
            raise UsageError(Setting("attach") + " takes a name and a file, as in " + example)
        attached_path(name)
    computed = given.get("compute", {})
    for name, text in computed.items():
        check_computed(name, text)
        Expression.parse(text, Setting("compute"))
    has_sums = "returns_to_go" in given or "to_go" in given
    is_discounted = any("discounted_return" in text for text in computed.values())
    if "discount" in given and not (has_sums or is_discounted):
        raise UsageError(
            "{discount} goes with {returns}, {to_go}, or discounted_return in {compute}.",
            discount=Setting("discount"),
            returns=Setting("returns_to_go"),
            to_go=Setting("to_go"),
            compute=Setting("compute"),
        )
    if "seed" in given and not any(_DRAW.search(text) for text in computed.values()):
        raise UsageError(
            Setting("seed") + " goes with normal() or uniform() in " + Setting("compute") + "."
        )
    if given.get("temperature", 1) <= 0:
        raise UsageError(Setting("temperature") + " must be above 0.")


def _field_paths(names: Sequence[str], option: str) -> tuple[str, ...]:
    return tuple(map(field_path, names))


@stage(check=_check)
def derive(
    dataset: Dataset,
    /,
    *,
    independent: bool = False,
    attach: Annotated[Mapping[str, PathLike | ArrayLike], Option("NAME=FILE")] = {},
    time_limit: Annotated[int | None, Option("N", least=1)] = None,
    success_reward: bool = False,
    compute: Annotated[Mapping[str, str], Option("NAME=EXPR")] = {},
    seed: Annotated[int, Option("N", least=0)] = 0,
    delay_rewards: bool = False,
    returns_to_go: bool = False,
    to_go: Annotated[Sequence[str], Option("FIELD", parse=_field_paths)] = (),
    discount: Annotated[float, Option("G", least=0, most=1)] = 1.0,
    sample_weights: Literal["return", "advantage"] | None = None,
    temperature: Annotated[float, Option("T", needs=("sample_weights",))] = derived.TEMPERATURE,
    next_actions: bool = False,
    timesteps: bool = False,
    segments: bool = False,
    segment_rule: Annotated[Literal["cycle", "robomimic"], Option(needs=("segments",))] = "cycle",
    closed: Annotated[
        str | None, Option("EXPR", check=Expression.parse, needs=("segments",))
    ] = None,
    after_cut: Annotated[
        bool, Option(needs=("returns_to_go", "to_go", "success_reward", "next_actions"))
    ] = False,
) -> Dataset:
    """Add or replace fields that are computed within each episode, in the order listed.

    Args:
        dataset: A dataset, a path or an id.
        independent: Make each step an independent transition, whose next observation can then be
            changed by itself.
        attach: Your own values, as a .npy file or from Python an array: a field with a row per
            step, or episodes/NAME with one per episode. Or the column NAME of a table of episodes,
            such as `info --episodes --csv` prints.
        time_limit: An episode that reaches this many steps ends in a timeout, not a terminal.
        success_reward: rewards: 1 on the last step of a success, else 0.
        compute: A field, terminals, timeouts or episodes/NAME, from an expression. Each sees the
            ones before it.
        seed: The seed of normal() and uniform() in `compute`.
        delay_rewards: rewards: the whole return on the last step.
        returns_to_go: returns_to_go[t] = rewards[t] + G * returns_to_go[t+1].
        to_go: The same sums of another field: infos/costs gives infos/costs_to_go.
        discount: The G of `returns_to_go` and `to_go`, and of discounted_return in `compute`.
        sample_weights: sample_weights: a softmax, over steps, of this figure scaled to 0-1.
        temperature: The temperature of that softmax.
        next_actions: next_actions; an episode's last is repeated.
        timesteps: timesteps: the step's number in its source episode.
        segments: episodes/segments: start, first close of the gripper, next open, end.
        segment_rule: With robomimic, as its R2D2Dataset has them: a gripper that starts closed
            counts, and the end is the last step.
        closed: When the gripper is closed. Default: DROID's reading is over 0.5 or, by robomimic's
            rule, its command is over 0.
        after_cut: Where `select` cut later steps away, derive from the steps that are left as if
            there had been no others.

    Examples:
        offlinekit derive hopper.hdf5 -o out.hdf5 --returns-to-go --discount 0.99 --timesteps
        offlinekit derive hopper.hdf5 -o out.hdf5 --compute 'rewards=reward - 100 * terminals'
        offlinekit derive safe.hdf5 -o out.hdf5 --to-go infos/costs
        offlinekit derive hopper.hdf5 -o out.hdf5 --attach rewards=learned.npy
    """
    refuse_if_absorbed(dataset, "derive fields")
    if independent:
        dataset = _as_independent(dataset)
    of_episodes = {
        "time_limit": time_limit,
        "success_reward": success_reward,
        "delay_rewards": delay_rewards,
        "next_actions": next_actions,
        "timesteps": timesteps,
        "segments": segments,
    }
    for option, value in of_episodes.items():
        if value:
            dataset.require_episodes(Setting(option))
    result = dataset
    # Next observations are checked against the observations, so they come after them.
    for name in sorted(attach, key=is_next_observation):
        result = with_attached(result, name, attach[name])
    if time_limit is not None:
        result = _timed_out_at(result, time_limit)
    if success_reward:
        result = _with_success_reward(result, after_cut)
    for name, text in compute.items():
        result = with_computed(
            result, name, text, discount, seed, sets_next=f"next_{name}" not in compute
        )
    if delay_rewards:
        result = _with_delayed_rewards(result)
    for path in dict.fromkeys(["rewards", *to_go] if returns_to_go else to_go):
        result = _with_sums_to_go(result, path, discount, after_cut)
    if sample_weights is not None:
        wholes = Wholes(result)
        wholes.note_cuts(wholes.lack_steps, "the return behind sample_weights")
        chances = derived.derived(result, Origin(sample_weights, "rewards", temperature))
        result = assign(result, "sample_weights", Variable(chances))
    if next_actions:
        result = _with_next_actions(result, after_cut)
    if timesteps:
        result = assign(result, "timesteps", Variable(source_steps(result)))
    if segments:
        result = _with_segments(result, segment_rule, closed)
    _warn_of_lost_finals(dataset, result)
    return result


def _as_independent(dataset: Dataset) -> Dataset:
    """Each step becomes an episode, with the row that followed it as its final value."""
    rows = np.arange(dataset.steps)
    result = take(dataset, rows, rows + 1)
    sources = tuple(replace(source, independent=True) for source in result.manifest.sources)
    return replace(result, manifest=replace(result.manifest, sources=sources))


def _timed_out_at(dataset: Dataset, limit: int) -> Dataset:
    """Make a timeout of each end at or past the limit, for sources with one flag for both."""
    rows = dataset.last_rows[dataset.columns["first_step"] + dataset.lengths >= limit]
    terminals = views.filled(dataset["terminals"], rows, False)
    timeouts = views.filled(dataset["timeouts"], rows, True)
    return assign(assign(dataset, "terminals", Variable(terminals)), "timeouts", Variable(timeouts))


def _refuse_cuts(dataset: Dataset, is_cut: BoolArray, fault: str) -> None:
    if is_cut.any():
        raise DataError(
            "{name}: steps were cut from {episodes}, so {fault}. Derive it before the `select` "
            "that cut them. To take the steps that are left for the whole, use {after_cut}.",
            name=dataset.name,
            episodes=counted(is_cut.sum(), "episode"),
            fault=fault,
            after_cut=Setting("after_cut", True),
        )


def _with_success_reward(dataset: Dataset, after_cut: bool) -> Dataset:
    success = Variables(dataset).per_episode("success", Setting("success_reward"))
    if success.missing.any():
        raise DataError(
            f"{dataset.name}: success is unknown for {counted(success.missing.sum(), 'episode')}, "
            "so they can be given no reward. Keep the others with "
            + Setting("where", "success >= 0", stage="select")
            + "."
        )
    wholes = Wholes(dataset)
    rewarded = success.truth()[wholes.last_pieces]
    in_doubt = rewarded & (dataset.columns["end"][wholes.last_pieces] == End.CUT)
    if in_doubt.any() and not after_cut:
        # Infos show success in the steps that are left. A column may speak of steps that are gone.
        signal = timing.success_after_step(dataset)
        if signal is not None:
            in_doubt &= ~reduce_episodes(signal, wholes.offsets, np.logical_or, bool)
        _refuse_cuts(dataset, in_doubt, "the step that earns the reward is gone")
    rewards = _rewards_at_ends(wholes, rewarded.astype(np.float64))
    return assign(dataset, "rewards", Variable(rewards))


def _with_delayed_rewards(dataset: Dataset) -> Dataset:
    wholes = Wholes(dataset)
    delayed = _rewards_at_ends(wholes, whole_returns(wholes))
    wholes.note_cuts(wholes.lack_steps, "the delayed reward")
    if not dataset.manifest.keeps_sums("rewards"):
        return assign(dataset, "rewards", Variable(delayed))
    return assign(dataset, "rewards", Variable(delayed), edits=())


def _rewards_at_ends(wholes: Wholes, values: FloatArray) -> Field:
    """Return rewards of 0, but for a value on the last step of each whole episode."""
    dataset = wholes.dataset
    is_double = "rewards" in dataset and dataset["rewards"].dtype == np.float64
    dtype = np.float64 if is_double else np.float32
    zeros = views.Constant((dataset.steps,), 0, dtype)
    return views.Patched(zeros, wholes.offsets[1:] - 1, ArrayField(values.astype(dtype)))


def _with_sums_to_go(dataset: Dataset, path: str, discount: float, after_cut: bool) -> Dataset:
    field = dataset.rewards if path == "rewards" else dataset[path]
    target = derived.to_go_path(path)
    if path != "rewards" and not paths.is_under(path, "infos"):
        raise UsageError(
            "{to_go} sums rewards or an info, and {path} is neither. Make an info of it with "
            "{compute}, and sum that.",
            to_go=Setting("to_go"),
            path=path,
            compute=Setting("compute", {"infos/x": path}),
        )
    if field.row_shape not in ((), (1,)) or not field.is_numeric:
        raise DataError(
            "{name}: {to_go} needs one number per step, but {path} is {field.dtype} {field.shape}. "
            "Pick one with {compute}, and sum that.",
            name=dataset.name,
            to_go=Setting("to_go"),
            path=path,
            field=field,
            compute=Setting("compute", {"infos/x": f"{path}[0]"}),
        )
    if not after_cut:
        _refuse_cuts(dataset, Wholes(dataset).lack_later_steps, f"{target} would miss their terms")
    sums = derived.derived(dataset, Origin(derived.TO_GO, path, discount))
    return assign(dataset, target, Variable(sums))


def _with_next_actions(dataset: Dataset, after_cut: bool) -> Dataset:
    """An episode's last action is repeated, unless the dataset has the one that followed it."""
    actions = paths.matching(dataset.fields, "actions", dataset.name)
    is_unknown = ~terminated(dataset) & ~dataset.has_final(actions)
    if not after_cut:
        is_lost = is_unknown & (dataset.columns["end"] == End.CUT)
        _refuse_cuts(dataset, is_lost, "the last of their next_actions is gone")
    if is_unknown.any():
        log.info(f"next_actions repeats the action at {counted(is_unknown.sum(), 'timeout')}.")
    result = dataset.with_fields(p for p in dataset.fields if paths.root_of(p) != "next_actions")
    for path in actions:
        following = views.described(dataset.successors(path), space=None)
        result = assign(result, f"next_{path}", Variable(following))
    return result


def _with_segments(dataset: Dataset, rule: str, closed: str | None) -> Dataset:
    """Find (0, first close, next open, end) per episode; thirds where it never does both."""
    from offlinekit.formats.droid import names

    as_robomimic = rule == "robomimic"
    if closed is None:
        closed = f"{names.GRIPPER_COMMAND} > 0" if as_robomimic else names.GRIPPER_CLOSED
    is_closed = read_flags(Variables(dataset).steps_where(closed, Setting("closed")))
    starts, stops = runs_of(is_closed, dataset.offsets)
    episodes = dataset.episode_of(starts)
    opens_again = stops < dataset.offsets[episodes + 1]
    was_open = starts > dataset.offsets[episodes]
    grasps = np.flatnonzero(opens_again & (was_open | as_robomimic))
    grasping, firsts = np.unique(episodes[grasps], return_index=True)

    segments = dataset.lengths[:, None] * np.arange(4) // 3
    segments[grasping, 1] = starts[grasps[firsts]] - dataset.first_rows[grasping]
    segments[grasping, 2] = stops[grasps[firsts]] - dataset.first_rows[grasping]
    if as_robomimic:
        segments[:, 3] -= 1
    return with_column(dataset, "segments", segments, dataset.name)


def _warn_of_lost_finals(before: Dataset, after: Dataset) -> None:
    """One observation with no final values leaves every last step without a next observation."""
    lacking = [path for path in after.paths("observations") if path not in after.finals]
    if lacking and before.has_final().any():
        warn(
            "final-values-lost",
            f"{after.name}: the new {listing(lacking)} has no value after an episode's last step, "
            "so those steps no longer have a next observation. Give it with "
            + Setting("attach", {f"next_{lacking[0]}": "FILE.npy"})
            + ", or compute it from observations alone.",
        )
