"""Exports to LeRobot against its own writer, on real footage at 224 px, in CPU seconds.

Imports are left out on both sides. The encoder's settings are LeRobot's defaults on both.
"""

import os
import shutil
import statistics
import subprocess
from pathlib import Path

import numpy as np

import offlinekit
from benchmarks import data

PYTHON = Path(os.environ.get("LEROBOT_PYTHON", ".venv-lerobot/bin/python"))
CAMERA, PIECE = "observations/images/cam_high", 160


def can_run():
    return PYTHON.exists() and "OFFLINEKIT_REAL_DATA" in os.environ


@data.made_once
def footage(path):
    """The two filmed episodes of the G1 recording, as five of up to 160 steps."""
    source = Path(os.environ["OFFLINEKIT_REAL_DATA"], "lerobot/v21-g1")
    source = offlinekit.edit(
        offlinekit.open(source, on_error="skip"), resize={CAMERA: "224x224:crop"}
    )
    episodes = (
        {
            path: episode[path][first : first + PIECE]
            for path in (CAMERA, "observations/state", "actions")
        }
        | {"language": "Pick up the bottle."}
        for episode in source.iter_episodes()
        for first in range(0, len(episode["actions"]), PIECE)
    )
    offlinekit.save(offlinekit.from_episodes(episodes, fps=30), path, compression="none")


def theirs(job, source, output):
    shutil.rmtree(output, ignore_errors=True)
    command = [PYTHON, Path(__file__).with_name("lerobot_writer.py"), job, source, output]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(data.FOLDER / "hub")}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    return float(done.stdout.split()[-1])


def ours(make, output, rounds):
    """Return the median CPU seconds, with those of forks. The first round does the imports."""
    costs = []
    for _ in range(rounds + 1):
        shutil.rmtree(output, ignore_errors=True)
        start = sum(os.times()[:4])
        offlinekit.export(make(), output, to="lerobot")
        costs.append(sum(os.times()[:4]) - start)
    return statistics.median(costs[1:])


def measure(rounds):
    """Yield each job, our CPU seconds, the other way, its seconds, and the target."""
    rounds, pixels = min(rounds, 3), footage("g1-224-pieces.hdf5")
    dataset, folder = offlinekit.open(pixels), data.FOLDER / "lerobot"
    made, out, arrays = folder / "theirs", folder / "ours", folder / "arrays.npz"
    folder.mkdir(exist_ok=True)
    keys = {"observation.images.cam_high": CAMERA, "observation.state": "observations/state"}
    stored = {key: dataset[path][:] for key, path in (keys | {"action": "actions"}).items()}
    np.savez(arrays, lengths=dataset.lengths, **stored)

    writing = theirs("write", arrays, made)
    seconds = ours(lambda: pixels, out, rounds)
    their_frames = offlinekit.open(made)[CAMERA][:]
    our_error, their_error = (
        np.abs(frames[::8].astype(np.int16) - dataset[CAMERA][::8]).mean()
        for frames in (offlinekit.open(out)[CAMERA][:], their_frames)
    )
    assert our_error < 1.1 * their_error, (our_error, their_error)
    yield f"`export --to lerobot`, {dataset.steps} frames", seconds, "its writer", writing, 3

    seconds = ours(lambda: offlinekit.select(made, episodes="1:"), out, rounds)
    assert np.array_equal(offlinekit.open(out)[CAMERA][:], their_frames[PIECE:])
    through_api = theirs("select", made, folder / "selected")
    yield "LeRobot, `select`, LeRobot", seconds, "reading and writing by its API", through_api, 20

    offlinekit.export(offlinekit.open(pixels), folder / "rlds", to="rlds", image_codec="jpeg")
    seconds = ours(lambda: folder / "rlds", out, rounds)
    yield "RLDS to LeRobot", seconds, "its writer alone, with no time for TFDS", writing, 3
