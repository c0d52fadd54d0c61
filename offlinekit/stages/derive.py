"""Add fields that are computed within each episode."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from offlinekit.base.messages import DataError, UsageError, counted, listing, log
from offlinekit.base.options import Option
from offlinekit.base.types import FloatArray, PathLike
from offlinekit.dataset import derived
from offlinekit.dataset import reduce as per_episode
from offlinekit.dataset.absorbing import refuse_if_absorbed
from offlinekit.dataset.change import assign
from offlinekit.dataset.dataset import Dataset, End, Variable
from offlinekit.dataset.pieces import Wholes
from offlinekit.fields import paths, views
from offlinekit.fields.field import ArrayField, Field
from offlinekit.fields.meaning import Origin
from offlinekit.measure.syntax import Expression
from offlinekit.measure.variables import Variables
from offlinekit.stages import attach as own_values
from offlinekit.stages import steps as step_rules
from offlinekit.stages.stage import stage


def _check(given: Mapping[str, Any]) -> None:
    if not given:
        raise UsageError("Name something to derive, such as --returns-to-go or --timesteps.")
    for name, values in given.get("attach", {}).items():
        own_values.attached_path(name)
        if isinstance(values, str) and not values:
            raise UsageError(f"--attach needs a file for {name}, as in --attach {name}=values.npy")
    computed = given.get("compute", {})
    for name, text in computed.items():
        own_values.check_computed(name, text)
        Expression.parse(text, "--compute")
    is_discounted = any("discounted_return" in text for text in computed.values())
    if "discount" in given and not (is_discounted or given.keys() & {"returns_to_go", "to_go"}):
        raise UsageError(
            "--discount goes with --returns-to-go, --to-go, or discounted_return in --compute."
        )
    if given.get("temperature", 1) <= 0:
        raise UsageError("--temperature must be above 0.")


def _field_paths(names: Sequence[str], option: str) -> tuple[str, ...]:
    return tuple(map(own_values.field_path, names))


@stage(check=_check)
def derive(
    dataset: Dataset,
    /,
    *,
    attach: Annotated[Mapping[str, PathLike | ArrayLike], Option("NAME=FILE.npy")] = {},
    time_limit: Annotated[int | None, Option("N", least=1)] = None,
    success_reward: bool = False,
    compute: Annotated[Mapping[str, str], Option("NAME=EXPR")] = {},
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
) -> Dataset:
    """Add or replace fields that are computed within each episode, in the order listed.

    Args:
        dataset: A dataset, a path or an id.
        attach: Your own values, as a file or from Python an array: a field with a row per step, or
            episodes/NAME with one per episode.
        time_limit: An episode that reaches this many steps ends in a timeout, not a terminal.
        success_reward: rewards: 1 on the last step of a success, else 0.
        compute: A field, terminals, timeouts or episodes/NAME, from an expression. Each sees the
            ones before it.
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

    Examples:
        offlinekit derive hopper.hdf5 -o out.hdf5 --returns-to-go --discount 0.99 --timesteps
        offlinekit derive hopper.hdf5 -o out.hdf5 --compute 'rewards=reward - 100 * terminals'
        offlinekit derive safe.hdf5 -o out.hdf5 --to-go infos/costs
        offlinekit derive hopper.hdf5 -o out.hdf5 --attach rewards=learned.npy
    """
    refuse_if_absorbed(dataset, "derive fields")
    result = dataset
    # Next observations are checked against the observations, so they come after them.
    for name in sorted(attach, key=own_values.is_next_observation):
        result = own_values.with_attached(result, name, attach[name])
    if time_limit is not None:
        result = _timed_out_at(result, time_limit)
    if success_reward:
        result = _with_success_reward(result)
    for name, text in compute.items():
        result = own_values.with_computed(result, name, text, discount)
    if delay_rewards:
        result = _with_delayed_rewards(result)
    for path in dict.fromkeys(["rewards", *to_go] if returns_to_go else to_go):
        result = _with_sums_to_go(result, path, discount)
    if sample_weights is not None:
        wholes = Wholes(result)
        wholes.warn_of(wholes.lack_steps, "the return behind sample_weights")
        chances = derived.derived(result, Origin(sample_weights, "rewards", temperature))
        result = assign(result, "sample_weights", Variable(chances))
    if next_actions:
        result = _with_next_actions(result)
    if timesteps:
        result = assign(result, "timesteps", Variable(per_episode.source_steps(result)))
    if segments:
        result = _with_segments(result, segment_rule, closed)
    _warn_of_lost_finals(dataset, result)
    return result


def _timed_out_at(dataset: Dataset, limit: int) -> Dataset:
    """Make a timeout of each end at or past the limit, for sources with one flag for both."""
    rows = dataset.last_rows[dataset.columns["first_step"] + dataset.lengths >= limit]
    flags = {
        "terminals": views.filled(dataset["terminals"], rows, False),
        "timeouts": views.filled(dataset["timeouts"], rows, True),
    }
    return dataset.with_rows(flags)


def _with_success_reward(dataset: Dataset) -> Dataset:
    success = Variables(dataset).per_episode("success", "--success-reward")
    if success.missing.any():
        raise DataError(
            f"{dataset.name}: success is unknown for {counted(success.missing.sum(), 'episode')}, "
            "so they can be given no reward. Keep the others with: select --where 'success >= 0'"
        )
    wholes = Wholes(dataset)
    rewarded = success.truth()[wholes.last_pieces]
    # Infos show success in the steps that are left. A column may speak of steps that are gone.
    is_cut = rewarded & (dataset.columns["end"][wholes.last_pieces] == End.CUT)
    if "success" in dataset.columns and is_cut.any():
        log.warning(
            f"{dataset.name}: in {counted(is_cut.sum(), 'episode')} the reward is on the last step "
            "that was kept, which is not the last there was. If it should not be, derive first."
        )
    return assign(
        dataset, "rewards", Variable(_rewards_at_ends(wholes, rewarded.astype(np.float64)))
    )


def _with_delayed_rewards(dataset: Dataset) -> Dataset:
    wholes = Wholes(dataset)
    delayed = _rewards_at_ends(wholes, per_episode.whole_returns(wholes))
    wholes.warn_of(wholes.lack_steps, "the delayed reward")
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


def _with_sums_to_go(dataset: Dataset, path: str, discount: float) -> Dataset:
    field = dataset.rewards if path == "rewards" else dataset[path]
    target = derived.to_go_path(path)
    if path != "rewards" and not paths.is_under(path, "infos"):
        raise UsageError(
            f"--to-go sums rewards or an info, and {path} is neither. Make an info of it first, "
            f"as in --compute infos/x={path} --to-go infos/x"
        )
    if field.row_shape not in ((), (1,)) or not field.is_numeric:
        raise DataError(
            f"{dataset.name}: --to-go needs one number per step, but {path} is {field.dtype} "
            f"{field.shape}. Pick one, as in --compute infos/x={path}[0] --to-go infos/x"
        )
    wholes = Wholes(dataset)
    wholes.warn_of(wholes.lack_later_steps, target)
    sums = derived.derived(dataset, Origin(derived.TO_GO, path, discount))
    return assign(dataset, target, Variable(sums))


def _with_next_actions(dataset: Dataset) -> Dataset:
    """An episode's last action is repeated, unless the dataset has the one that followed it."""
    actions = paths.matching(dataset.fields, "actions", dataset.name)
    is_unknown = ~per_episode.terminated(dataset) & ~dataset.has_final(actions)
    if cut := int((is_unknown & (dataset.columns["end"] == End.CUT)).sum()):
        log.warning(
            f"{dataset.name}: next_actions repeats the action on {counted(cut, 'last row')} whose "
            "next step was cut away. Derive it before the `select` that did so."
        )
    elif is_unknown.any():
        log.info(f"next_actions repeats the action at {counted(is_unknown.sum(), 'timeout')}.")
    result = dataset.with_fields(p for p in dataset.fields if paths.root_of(p) != "next_actions")
    for path in actions:
        result = assign(
            result, f"next_{path}", Variable(views.described(dataset.successors(path), space=None))
        )
    return result


def _with_segments(dataset: Dataset, rule: str, closed: str | None) -> Dataset:
    """Find (0, first close, next open, end) per episode; thirds where it never does both."""
    from offlinekit.formats.droid import names

    as_robomimic = rule == "robomimic"
    if closed is None:
        closed = f"{names.GRIPPER_COMMAND} > 0" if as_robomimic else names.GRIPPER_CLOSED
    is_closed = step_rules.read_flags(Variables(dataset).steps_where(closed, "--closed"))
    starts, stops = step_rules.runs_of(is_closed, dataset.offsets)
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
    return own_values.with_column(dataset, "segments", segments, "--segments")


def _warn_of_lost_finals(before: Dataset, after: Dataset) -> None:
    """One observation with no final values leaves every last step without a next observation."""
    lacking = [path for path in after.paths("observations") if path not in after.finals]
    if lacking and before.has_final().any():
        log.warning(
            f"{after.name}: the new {listing(lacking)} has no value after an episode's last step, "
            "so those steps no longer have a next observation. Give it with "
            f"--attach next_{lacking[0]}=FILE.npy, or compute it from observations alone."
        )
