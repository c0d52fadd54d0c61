"""Hindsight goals: observations of the dataset, drawn anew for each item of each batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isclose
from typing import Annotated, Any, TypeAlias

import numpy as np

from offlinekit.base.messages import UsageError, listing, suggestion
from offlinekit.base.options import Option, with_options_of
from offlinekit.base.types import IndexArray
from offlinekit.fields import paths
from offlinekit.fields.nesting import nest
from offlinekit.training.batches import Batch
from offlinekit.training.items import Items, Target

Chance: TypeAlias = Annotated[float, Option(least=0, most=1)]

# A goal under one of these names would replace an array of the batch.
_TAKEN_NAMES = (
    *("observations", "actions", "rewards", "next_observations", "initial_observations"),
    *("has_next", "discounts", "masks", "valid", "pad_mask", "pad_masks", "label_id"),
    *("episode", "step", "indices", "importance_weights", "experts", "part", "goal_steps"),
)


@with_options_of()
@dataclass(frozen=True, kw_only=True)
class Goal:
    """How to draw a goal for step t, as OGBench and HIQL do. Give it in a sampler's `goals`.

    The goal is the observation at t itself, at a future step, or at a random step of the data.
    With f the last step of t's episode, a future step is

        min(t + Geometric(1 - discount), f)     with `discount`
        min(t + steps, f)                       with `steps`
        uniform from t + 1 to f, rounded        otherwise

    A batch's `goal_steps` says how many steps after t each goal is, or -1 if it is not ahead in t's
    episode.

    Args:
        current: The chance that the goal is step t.
        future: The chance that it is a future step. Default: what the other two leave.
        random: The chance that it is the step of any item, all being equally likely.
        discount: Draw future steps geometrically, `1 / (1 - discount)` steps on at the mean.
        steps: Take the future step that is this many steps on.
        toward: The name of an earlier goal. A future step stops at that one, unless that one was
            drawn at random. With `steps`, this is HIQL's subgoal.
        stops_at_random: With `toward`: stop at a random goal too, if that lies ahead in the
            episode, as SHARSA does.
        field: What to give of the goal's step, in place of its observation: a field or group that
            the items have, such as `infos/oracle_reps`.
        rewards: The reward of a step that is not the goal and of the one that is, such as
            `(-1, 0)`. These replace the batch's `rewards`, and `masks` is 0 at the goal and 1
            elsewhere. Steps are compared by number, not by value. One goal may have this.
    """

    current: Chance = 0.0
    future: Annotated[float | None, Option(least=0, most=1)] = None
    random: Chance = 0.0
    discount: Annotated[float | None, Option(least=0, most=1)] = None
    steps: Annotated[int | None, Option(least=1)] = None
    toward: str | None = None
    stops_at_random: Annotated[bool, Option(needs=("toward",))] = False
    field: str | None = None
    rewards: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        others = self.current + self.random
        future = max(0.0, 1 - others) if self.future is None else self.future
        if not isclose(others + future, 1, abs_tol=1e-6):
            raise UsageError(f"current, future and random must sum to 1, not {others + future:g}.")
        if self.discount is not None and self.steps is not None:
            raise UsageError("A future step is drawn by discount or lies steps on. Give only one.")
        if self.discount == 1:
            raise UsageError("A goal's discount must be below 1. Leave it out for uniform goals.")
        rewards = np.asarray(self.rewards)
        if self.rewards is not None and (rewards.shape != (2,) or rewards.dtype.kind not in "iuf"):
            raise UsageError(f"rewards takes two numbers, such as (-1, 0), not {self.rewards!r}.")


class Hindsight:
    """Fetches items together with their named goals."""

    def __init__(self, data: Items, goals: Mapping[str, Goal]) -> None:
        _require_valid(goals, taken={*_TAKEN_NAMES, *data[:0]})
        self._data, self._goals = data, dict(goals)
        self._fields = {name: _fields_of(goal, data) for name, goal in goals.items()}
        if any(goal.current + goal.random < 1 for goal in goals.values()):
            data.require_episodes("A future goal")
        # Per episode: the last step that can be a goal. A self-loop cannot.
        stops = np.minimum(data.stops, data.dataset.offsets[1:] - data.loops)
        self._last_steps = np.maximum(stops - 1, data.dataset.first_rows)

    def fetch(self, rows: IndexArray, episodes: IndexArray, rng: np.random.Generator) -> Batch:
        last_steps = self._last_steps[episodes]
        observed, target = {}, None
        distances: dict[str, IndexArray] = {}
        # By goal: how far a goal that goes toward it may lie.
        limits: dict[str | None, IndexArray] = {None: last_steps}
        for name, goal in self._goals.items():
            goal_rows = np.minimum(_future(goal, rows, last_steps, rng), limits[goal.toward])
            if goal.toward is not None and goal.stops_at_random:
                ahead = distances[goal.toward]
                goal_rows = np.where(ahead >= 0, np.minimum(goal_rows, rows + ahead), goal_rows)
            limits[name], goal_episodes = goal_rows, episodes
            if goal.current or goal.random:
                choice = rng.random(len(rows))
                is_current, is_random = choice < goal.current, choice >= 1 - goal.random
                goal_rows = np.where(is_current, np.minimum(rows, last_steps), goal_rows)
                limits[name] = np.where(is_random, last_steps, goal_rows)
                goal_episodes = episodes.copy()
                goal_rows[is_random], goal_episodes[is_random] = self._random(is_random.sum(), rng)
            observed[name] = self._values(name, goal_rows, goal_episodes)
            is_ahead = (goal_episodes == episodes) & (goal_rows >= rows)
            distances[name] = np.where(is_ahead, goal_rows - rows, -1)
            if goal.rewards is not None:
                target = Target(goal_rows, *goal.rewards)
        return self._data.fetch(rows, episodes, target) | observed | {"goal_steps": distances}

    def _values(self, name: str, rows: IndexArray, episodes: IndexArray) -> Any:
        """Return what a goal holds: an array or, for a group, nested dicts."""
        reader, fields = self._data.reader, self._fields[name]
        if fields[0] in reader.observations:
            values = nest(reader.observe(rows, episodes, fields))
        else:
            values = nest({path: reader.take(path, rows) for path in fields})
        for key in (self._goals[name].field or "observations").split("/"):
            values = values[paths.unescape(key)]
        return values

    def _random(self, count: int, rng: np.random.Generator) -> tuple[IndexArray, IndexArray]:
        rows, episodes = self._data.index.locate(rng.integers(len(self._data), size=count))
        return np.minimum(rows, self._last_steps[episodes]), episodes


def _fields_of(goal: Goal, data: Items) -> list[str]:
    wanted = goal.field or "observations"
    fields = paths.under([*data.reader.observations, *data.reader.others], wanted)
    if not fields:
        raise UsageError(
            f"A goal is to be of {wanted}, which the items do not have. Name it among their "
            f"observations or other fields, as in fields={['rewards', wanted]}."
        )
    return fields


def _future(
    goal: Goal, rows: IndexArray, last_steps: IndexArray, rng: np.random.Generator
) -> IndexArray:
    """Return a step after each row. It may lie past the episode's last."""
    if goal.steps is not None:
        return rows + goal.steps
    if goal.discount is not None:
        return rows + rng.geometric(1 - goal.discount, len(rows))
    nearest = np.minimum(rows + 1, last_steps)
    ahead: IndexArray = np.rint(rng.random(len(rows)) * (last_steps - nearest)).astype(np.int64)
    return last_steps - ahead


def _require_valid(goals: Mapping[str, Goal], taken: set[str]) -> None:
    if not all(isinstance(goal, Goal) for goal in goals.values()):
        raise UsageError('goals takes a Goal for each name, as in goals={"goals": Goal(future=1)}.')
    earlier: list[str] = []
    for name, goal in goals.items():
        if name in taken:
            raise UsageError(f"A batch has its own {name!r}. Give the goal another name.")
        if goal.toward is not None and goal.toward not in earlier:
            raise UsageError(
                f"The goal {name!r} goes toward {goal.toward!r}, which is not among the goals "
                f"before it. {suggestion(goal.toward, earlier)}"
            )
        earlier.append(name)
    paying = [name for name, goal in goals.items() if goal.rewards is not None]
    if len(paying) > 1:
        raise UsageError(f"The goals {listing(paying)} each have rewards. Give them to only one.")
