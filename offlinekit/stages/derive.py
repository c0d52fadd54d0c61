"""`derive`: new fields and columns, computed within each episode."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from offlinekit.core import paths, views
from offlinekit.core.absorbing import refuse_if_absorbed
from offlinekit.core.dataset import Dataset, End
from offlinekit.core.errors import DataError, UsageError, counted, require_choice
from offlinekit.core.expressions import Expression
from offlinekit.core.feedback import log
from offlinekit.core.fields import ArrayField, Field
from offlinekit.core.options import Options
from offlinekit.core.transforms import affines
from offlinekit.core.types import BoolArray, FloatArray, IndexArray
from offlinekit.stages.toolkit import step_rules
from offlinekit.stages.toolkit.attach import attach, attached_path
from offlinekit.stages.toolkit.fields import warn_if_stale, with_field
from offlinekit.stages.toolkit.returns_to_go import ReturnsToGo
from offlinekit.statistics import per_episode
from offlinekit.statistics.jumps import state_of
from offlinekit.statistics.variables import Variables

_GRIPPER_CLOSED = "observations/robot_state/gripper_position > 0.5"


@dataclass(frozen=True, kw_only=True)
class Derive(Options):
    """Add or replace fields, in the order in which the options stand here."""

    attach: Mapping[str, str] = field(default_factory=dict)
    time_limit: int | None = None
    success_reward: bool = False
    delay_rewards: bool = False
    returns_to_go: bool = False
    discount: float = 1.0
    sample_weights: str | None = None
    temperature: float = 0.1
    next_actions: bool = False
    timesteps: bool = False
    segments: bool = False
    closed: str = _GRIPPER_CLOSED

    def check(self) -> None:
        for name, file in self.attach.items():
            attached_path(name)
            if not file:
                raise UsageError(f"--attach {name} needs a file, as in --attach {name}=values.npy")
        if not 0 <= self.discount <= 1:
            raise UsageError(f"--discount must lie between 0 and 1, not {self.discount}.")
        if self.sample_weights is not None:
            require_choice("--sample-weights", self.sample_weights, ("return", "advantage"))
        if self.temperature <= 0:
            raise UsageError("--temperature must be above 0.")
        self.require_at_least(1, "time_limit")
        Expression.parse(self.closed, "--closed")
        self.require_beside("discount", "returns_to_go")
        self.require_beside("temperature", "sample_weights")
        self.require_beside("closed", "segments")
        if not self.given():
            raise UsageError("Name something to derive, such as --returns-to-go or --timesteps.")

    def __call__(self, dataset: Dataset) -> Dataset:
        refuse_if_absorbed(dataset, "derive fields")
        result = dataset
        for name, file in self.attach.items():
            result = attach(result, name, file)
        if self.time_limit is not None:
            result = _timed_out_at(result, self.time_limit)
        if self.success_reward:
            result = with_field(result, "rewards", _on_last_rows(result, _successes(result)))
        if self.delay_rewards:
            delayed = _on_last_rows(result, per_episode.returns(result))
            # A scale carries over to a sum of rewards, but an offset or a clip does not.
            if any(step.offset.any() or step.clip for step in affines(result.manifest, "rewards")):
                result = with_field(result, "rewards", delayed)
            result = replace(result, fields={**result.fields, "rewards": delayed})
        if self.returns_to_go:
            field = ReturnsToGo(*per_episode.real_rewards(result), self.discount)
            result = with_field(result, "returns_to_go", field)
        if self.sample_weights is not None:
            weights = softmax_over_rows(self._scores(result), result.lengths, self.temperature)
            result = with_field(result, "sample_weights", views.per_step(weights, result.offsets))
        if self.next_actions:
            result = _with_next_actions(result)
        if self.timesteps:
            first_steps = views.per_step(result.columns["first_step"], result.offsets)
            timesteps = views.Mapped(np.add, first_steps, per_episode.steps(result))
            result = with_field(result, "timesteps", timesteps)
        if self.segments:
            closed = step_rules.read_flags(Variables(result).steps_where(self.closed, "--closed"))
            columns = {**result.columns, "segments": gripper_segments(closed, result)}
            missing = {name: flags for name, flags in result.missing.items() if name != "segments"}
            result = replace(result, columns=columns, missing=missing)
        warn_if_stale(dataset, result)
        files = {name: file.rpartition("/")[2] for name, file in self.attach.items()}
        return result.recording("derive", **{**self.given(), "attach": files})

    def _scores(self, dataset: Dataset) -> FloatArray:
        """The return; or for `advantage`, the residual of its fit on the first observation."""
        returns = per_episode.returns(dataset)
        first = np.empty((dataset.episodes, 0))
        if self.sample_weights == "advantage":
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
        if self.sample_weights == "return":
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
