"""A small robot dataset to export to LeRobot, whose frames show their own numbers."""

import json

import numpy as np

import offlinekit
from tests.support.droid import picture

TASKS = ("open the drawer", "ferme le tiroir, s'il te plaît")
CAMERA = "observations/images/top"


def robot_dataset(lengths=(6, 4, 8), **others):
    """At row i, the state is (i, -i), the action is i / 8, and the camera shows i."""
    episodes, first = [], 0
    for number, length in enumerate(lengths):
        rows = first + np.arange(length)
        episode = {
            "observations/state": np.stack([rows, -rows], axis=1).astype(np.float32),
            CAMERA: np.array([picture(row, size=(96, 64)) for row in rows]),
            "actions": rows[:, None] / np.array([8, 16, 32]),
            "language": TASKS[number % 2],
        }
        episodes.append(episode | {path: make(rows) for path, make in others.items()})
        first += length
    return offlinekit.from_episodes(episodes, fps=10)


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_text())


def change_info(folder, **changes):
    (folder / "meta/info.json").write_text(json.dumps(info_of(folder) | changes))
