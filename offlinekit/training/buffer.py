"""A buffer for the steps that a policy takes while it is fine-tuned online."""

from typing import Annotated, Any

import numpy as np

from offlinekit.base.messages import DataError, UsageError, listing
from offlinekit.base.options import Option, with_options_of
from offlinekit.dataset import derived
from offlinekit.edits.edit import Arrays
from offlinekit.fields.field import ArrayField
from offlinekit.fields.nesting import flatten, nest
from offlinekit.fields.sums import ReturnsToGo
from offlinekit.training.batches import Batch
from offlinekit.training.samplers import UniformSampler
from offlinekit.training.stream import (
    BatchCount,
    Draw,
    Rank,
    Sampler,
    Seed,
    State,
    WorldSize,
    as_bytes,
    from_bytes,
    require_main_process,
)
from offlinekit.training.transitions import Transitions

_OF_EVERY_STEP = ("rewards", "terminals", "timeouts", "has_next", "discounts", "returns_to_go")


@with_options_of()
class ReplayBuffer(Sampler):
    """The latest steps of an environment, in the form and on the scale of some offline data.

    Give it as a part of a `MixedSampler`, or draw from it alone. If the offline batches have
    `returns_to_go`, so do these, and a step can be drawn once its episode has ended.

    Args:
        like: The offline data: `Transitions`, or a sampler of them.
        batch_size: The number of steps in a batch.
        capacity: How many steps it holds. After that, each new one replaces the oldest.
        raw: As for `Normalizer`: whether steps come as the robot has them, before any `edit`.
        source: The robot, where the offline data's sources differ.
        seed: The same seed gives the same batches.
        batches: How many batches one pass gives. Default: 1.
        rank: Which process of a distributed job this is, as for `UniformSampler`.
        world_size: How many processes the job has.
    """

    def __init__(
        self,
        like: Transitions | UniformSampler,
        batch_size: int = 256,
        *,
        capacity: Annotated[int, Option(least=1)] = 1_000_000,
        raw: bool | None = None,
        source: int | str | None = None,
        seed: Seed = 0,
        batches: BatchCount = None,
        rank: Rank = None,
        world_size: WorldSize = None,
    ) -> None:
        data = like.data if isinstance(like, UniformSampler) else like
        if not isinstance(data, Transitions) or not data.is_plain:
            raise UsageError(
                "A ReplayBuffer holds single steps, so it takes Transitions with no frame_stack, "
                "action_chunks or n_step above 1. For others, give MixedSampler a function."
            )
        if data.dataset.manifest.absorbing_style:
            raise DataError(
                f"{data.dataset.name} has absorbing states, which a ReplayBuffer does not add. Use "
                "the data from before `absorb`, or give MixedSampler a function."
            )
        super().__init__(0, batch_size, seed, batches or 1, rank, world_size)
        self.data, self._source, self._capacity = data, source, capacity
        self._normalizer = data.normalizer
        if raw is not None:
            self._normalizer = data.normalizer.raw if raw else data.normalizer.edited

        # Memory is taken only as these are filled.
        self._arrays: Arrays = {}
        for path, values in flatten(data[0], "a batch").items():
            root = path.partition("/")[0]
            if root in ("observations", "next_observations", "actions", *_OF_EVERY_STEP):
                self._arrays[path] = np.zeros((capacity, *values.shape), values.dtype)
        self._return_discount = None
        if "returns_to_go" in self._arrays:
            origin = data.dataset["returns_to_go"].description.origin
            if origin.rule != derived.TO_GO or "rewards" not in self._arrays:
                raise DataError(
                    f"{data.dataset.name}: returns_to_go are not known to be sums of the batch's "
                    "rewards. Make them with `derive`, and have both among the `fields`."
                )
            self._return_discount = origin.setting
        # How many steps have been added, and how many of those can be drawn or have been replaced.
        self._added = self._ready = 0

    @property
    def size(self) -> int:
        """How many steps can be drawn."""
        return self._ready - max(0, self._added - self._capacity)

    def add(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool = False,
    ) -> None:
        """Add one step, with every value as the environment gave or took it.

        Args:
            observation: What the action was chosen by.
            action: The command that was sent: what `normalizer.action` made of the policy's.
            reward: The step's reward.
            next_observation: What followed. At an episode's end, that is not the reset's.
            terminated: Whether that is a terminal state.
            truncated: Whether the episode was cut off there.
        """
        if self._added - self._ready == self._capacity:
            raise DataError(
                f"An episode is longer than the capacity, {self._capacity:,} steps. Raise that."
            )
        normalizer, source = self._normalizer, self._source
        step: Batch = {
            "observations": normalizer.observation(observation, source=source),
            "next_observations": normalizer.observation(next_observation, source=source),
            "terminals": terminated,
            "timeouts": truncated,
            "has_next": True,
            "discounts": 0.0 if terminated else self.data.discount or 0.0,
            "returns_to_go": 0.0,
        }
        if "actions" in self._arrays:
            step["actions"] = normalizer.policy_action(action, observation, source=source)
        if "rewards" in self._arrays:
            step["rewards"] = normalizer.reward(reward, source=source)
        values = flatten(step, "a step")
        batched = [p for p, rows in self._arrays.items() if np.shape(values[p]) != rows.shape[1:]]
        if batched:
            raise DataError(
                f"add takes one step, but was given several of {listing(batched)}. Add each "
                "environment's steps one by one."
            )
        for path, rows in self._arrays.items():
            rows[self._added % self._capacity] = values[path]
        self._added += 1
        if self._return_discount is None:
            self._ready = self._added
        elif terminated or truncated:
            self._finish_episode(self._return_discount)

    def _finish_episode(self, discount: float) -> None:
        rows = np.arange(self._ready, self._added) % self._capacity
        rewards = ArrayField(self._arrays["rewards"][rows])
        sums = ReturnsToGo(rewards, np.array([0, len(rows)]), discount)[:]
        for edit in self.data.dataset.manifest.affines("returns_to_go"):
            sums = edit.apply(sums)
        self._arrays["returns_to_go"][rows] = sums
        self._ready = self._added

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        """The draw holds the steps themselves, which a `DataLoader`'s workers never see."""
        require_main_process("the steps that a replay buffer gains")
        if self.size == 0:
            raise DataError(
                "The ReplayBuffer has no step to draw yet. Add some, and draw once its `size` is "
                "above 0."
            )
        rows = rng.integers(self._ready - self.size, self._ready, count) % self._capacity
        return {path: values.take(rows, axis=0) for path, values in self._arrays.items()}

    def fetch(self, draw: Draw) -> Batch:
        return nest(draw)

    def _identity(self) -> State:
        return super()._identity() | {"capacity": self._capacity, "fields": list(self._arrays)}

    def contents(self) -> State:
        arrays = {path: as_bytes(rows[: self._added]) for path, rows in self._arrays.items()}
        return {"added": self._added, "ready": self._ready, "arrays": arrays}

    def restore(self, contents: State) -> None:
        self._added, self._ready = contents["added"], contents["ready"]
        for path, rows in self._arrays.items():
            rows[: self._added] = from_bytes(contents["arrays"][path])
