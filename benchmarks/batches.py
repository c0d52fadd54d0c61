"""Time goal-conditioned and n-step batches against the way that their papers' code samples them.

    python -m benchmarks.batches

The other side is plain NumPy on arrays in memory. It gathers the arrays that OGBench's `GCDataset`
and Q-chunking's `sample_sequence` do, by the same operations, without their JAX tree calls. Each
figure is the CPU time of one batch of 1,024, the median over rounds in which the sides take turns.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import h5py
import numpy as np

from offlinekit.training import Goal, UniformSampler

# The size of OGBench's antmaze-large-navigate.
EPISODES, STEPS, OBSERVATION_WIDTH, ACTION_WIDTH = 1000, 1000, 29, 8
BATCH_SIZE, DISCOUNT, HORIZON = 1024, 0.99, 5
BATCHES = 200


def generate():
    rng, rows = np.random.default_rng(0), EPISODES * STEPS
    states = rng.standard_normal((EPISODES, STEPS + 1, OBSERVATION_WIDTH), np.float32)
    return {
        "observations": states[:, :-1].reshape(rows, -1),
        "next_observations": states[:, 1:].reshape(rows, -1),
        "actions": rng.standard_normal((rows, ACTION_WIDTH), np.float32),
        "rewards": rng.standard_normal(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % STEPS == STEPS - 1,
    }


class InMemory:
    def __init__(self, arrays):
        self.arrays = arrays | {
            "masks": 1 - arrays["terminals"].astype(np.float32),
            "ends": arrays["timeouts"].astype(np.float32),
        }
        self.rows, self.last_rows = len(arrays["rewards"]), np.flatnonzero(arrays["timeouts"])
        self.valid_rows = np.arange(self.rows)
        self.rng = np.random.default_rng(0)

    def random_rows(self):
        return self.valid_rows[self.rng.integers(self.rows, size=BATCH_SIZE)]

    def goal_rows(self, rows, current, future, geometric):
        rng, anywhere = self.rng, self.random_rows()
        last = self.last_rows[np.searchsorted(self.last_rows, rows)]
        if geometric:
            later = np.minimum(rows + rng.geometric(1 - DISCOUNT, BATCH_SIZE), last)
        else:
            u = rng.random(BATCH_SIZE)
            later = np.round(u * np.minimum(rows + 1, last) + (1 - u) * last).astype(int)
        other = np.where(rng.random(BATCH_SIZE) < future / (1 - current), later, anywhere)
        return np.where(rng.random(BATCH_SIZE) < current, rows, other)

    def goal_batch(self):
        rows, states = self.random_rows(), self.arrays["observations"]
        value, actor = self.goal_rows(rows, 0.2, 0.5, True), self.goal_rows(rows, 0, 1, False)
        success = (rows == value).astype(float)
        return {name: self.arrays[name][rows] for name in ("observations", "actions", "ends")} | {
            "next_observations": states[np.minimum(rows + 1, self.rows - 1)],
            "value_goals": states[value],
            "actor_goals": states[actor],
            "rewards": success - 1,
            "masks": 1 - success,
        }

    def chunk_batch(self):
        """Only what Q-chunking's losses use. Its own function gathers five times the states."""
        starts = self.rng.integers(self.rows - HORIZON + 1, size=BATCH_SIZE)
        rows = starts[:, None] + np.arange(HORIZON)
        batch = {name: self.arrays[name][rows] for name in ("actions", "rewards", "masks", "ends")}
        rewards, masks, ends = (batch[name].astype(float) for name in ("rewards", "masks", "ends"))
        valid = np.ones_like(rewards)
        for step in range(1, HORIZON):
            rewards[:, step] = rewards[:, step - 1] + DISCOUNT**step * rewards[:, step]
            masks[:, step] = np.minimum(masks[:, step - 1], masks[:, step])
            ends[:, step] = np.maximum(ends[:, step - 1], ends[:, step])
            valid[:, step] = 1 - ends[:, step - 1]
        return batch | {
            "observations": self.arrays["observations"][starts],
            "next_observations": self.arrays["next_observations"][rows[:, -1]],
            "rewards": rewards,
            "masks": masks,
            "ends": ends,
            "valid": valid,
        }


def seconds_a_batch(sample):
    start = time.process_time()
    for _ in range(BATCHES):
        sample()
    return (time.process_time() - start) / BATCHES


def measure(rounds=9):
    """Return our seconds a batch and theirs, for `goals` and for `chunks`."""
    arrays = generate()
    goals = {
        "value_goals": Goal(current=0.2, random=0.3, discount=DISCOUNT, rewards=(-1, 0)),
        "actor_goals": Goal(future=1),
    }
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder) / "walks.hdf5", "w") as file:
            file.update(arrays)
        with_goals = UniformSampler(path, BATCH_SIZE, goals=goals)
        with_chunks = UniformSampler(path, BATCH_SIZE, n_step=HORIZON, action_chunks=True)
    theirs, figures = InMemory(arrays), {}
    for name, sides in (
        ("goals", (with_goals.sample, theirs.goal_batch)),
        ("chunks", (with_chunks.sample, theirs.chunk_batch)),
    ):
        times = [[seconds_a_batch(sample) for sample in sides] for _ in range(rounds)]
        figures[name] = tuple(median(side) for side in zip(*times, strict=True))
    return figures


if __name__ == "__main__":
    for name, (ours, theirs) in measure().items():
        print(f"{name}: {1e6 * ours:.0f} us against {1e6 * theirs:.0f} us, {theirs / ours:.2f}x")
