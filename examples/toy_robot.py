"""Record a toy robot as a LeRobot dataset, to try the robot tutorial without a robot.

    python examples/toy_robot.py FOLDER [SEED]

A gripper rests, moves to a red block, closes, and rests again. Two cameras watch it.
"""

import sys
from pathlib import Path

import numpy as np

import offlinekit

MOTORS = ["x.pos", "y.pos", "gripper.pos"]
TASK = "pick up the red blok"  # The tutorial mends this.


def picture(gripper, block):
    """Draw the table from above, 96 by 96 pixels. Positions run from 0 to 1."""
    image = np.full((96, 96, 3), 210, np.uint8)
    for position, colour in ((block, (200, 40, 40)), (gripper, (40, 40, 40))):
        x, y = (8 + 72 * position[:2]).astype(int)
        image[y : y + 8, x : x + 8] = colour
    return image


def episode(rng):
    start, block = np.array([0.1, 0.1, 0]), np.append(rng.uniform(0.5, 0.9, 2), 1)
    rests = rng.integers(12, 20, 2)
    progress = np.r_[np.zeros(rests[0]), np.linspace(0, 1, 40), np.ones(rests[1])]
    targets = start + progress[:, None] * (block - start)
    # The robot is one step behind its targets, and its sensors are a little noisy.
    states = np.vstack([start, targets[:-1]]) + rng.normal(0, 1e-4, targets.shape)
    top = np.array([picture(state, block) for state in states])
    return {
        "observations/state": states.astype(np.float32),
        "observations/images/top": top,
        "observations/images/side": top[:, ::-1],
        "actions": targets.astype(np.float32),
        "language": TASK,
    }


def main(folder, seed="0"):
    rng = np.random.default_rng(int(seed))
    dataset = offlinekit.from_episodes([episode(rng) for _ in range(5)], fps=30)
    dataset = offlinekit.edit(dataset, names={"observations/state": MOTORS, "actions": MOTORS})
    offlinekit.export(dataset, folder, to="lerobot", image_codec="h264")
    # Without the record of an export, the folder is like any that LeRobot records.
    Path(folder, ".offlinekit.json").unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
