"""Relabel rewards by optimal transport to a few demonstrations, as OTR does (Luo et al., 2023).

    python examples/otr.py hopper-medium-v2 relabelled.hdf5

The best episodes stand in for demonstrations. A step's new reward is high if little of the cost of
moving its episode onto a demonstration falls on that step.
"""

import sys
from typing import Any

import numpy as np

import offlinekit

DEMONSTRATIONS = 10
STEP_LIMIT = 1000
EPSILON, ITERATIONS = 0.01, 100
ALPHA = BETA = 5.0


def transport_rewards(states: np.ndarray, demonstration: np.ndarray) -> np.ndarray:
    """Return a reward for each of `states`, from Sinkhorn's plan under the cosine cost."""
    ours, theirs = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (states, demonstration))
    costs = 1 - ours.astype(np.float64) @ theirs.T
    kernel, rows = np.exp(-costs / EPSILON), np.ones(len(states))
    # Every step has the same mass, however long its episode is.
    mass = 1 / STEP_LIMIT
    for _ in range(ITERATIONS):
        columns = mass / (rows @ kernel)
        rows = mass / (kernel @ columns)
    moved = (rows[:, None] * kernel * columns * costs).sum(axis=1)
    return np.asarray(ALPHA * np.exp(-BETA * STEP_LIMIT / states.shape[1] * moved))


def relabelled(source: str) -> offlinekit.Dataset:
    dataset = offlinekit.open(source, qlearning=True, keep=["observations", "actions", "rewards"])
    best = offlinekit.select(dataset, top=DEMONSTRATIONS)
    demonstrations = [episode["observations"] for episode in best.iter_episodes()]

    def relabel(episode: dict[str, Any]) -> dict[str, np.ndarray]:
        candidates = [transport_rewards(episode["observations"], each) for each in demonstrations]
        return {"rewards": max(candidates, key=np.sum).astype(np.float32)}

    return offlinekit.normalize(offlinekit.apply(dataset, relabel), field="rewards=return-range")


if __name__ == "__main__":
    offlinekit.save(relabelled(sys.argv[1]), sys.argv[2])
