"""A small robot dataset with a field of every type that RLDS stores in its own way."""

from dataclasses import replace

import numpy as np

import offlinekit
from offlinekit.fields import views


def robot_episode(number, steps):
    rng = np.random.default_rng(number)
    return {
        "observations": {
            "state": rng.normal(size=(steps + 1, 3)).astype("f4"),
            "camera": rng.integers(0, 256, (steps + 1, 16, 24, 3), "u1"),
            "depth": rng.integers(0, 2**16, (steps + 1, 32, 32, 1), "u2"),
            "planes": rng.random((steps + 1, 2, 32, 32), "f4"),
        },
        "actions": rng.normal(size=(steps, 2)),
        "rewards": rng.normal(size=steps).astype("f4"),
        "terminals": (np.arange(steps) == steps - 1) & (number == 1),
        "infos": {
            "count": rng.integers(-(2**63), 2**63, (steps, 2, 2)),
            "key": rng.integers(2**63, 2**64, steps, "u8"),
            "half": rng.normal(size=steps).astype("f2"),
            "touching": rng.random((steps, 2)) < 0.5,
            "note": [f"größe {step}" for step in range(steps)],
        },
        "language": f"pick up block {number}",
        "success": number == 1,
        "seed": 2**63 + number,
    }


def robot_dataset():
    dataset = offlinekit.from_episodes(map(robot_episode, range(3), (4, 6, 5)), fps=15)
    named = views.described(dataset["observations/state"], names=("x", "y", "z"))
    return replace(
        dataset.with_rows({"observations/state": named}),
        columns={**dataset.columns, "attrs/goal": np.arange(6.0).reshape(3, 2) / 3},
    )
