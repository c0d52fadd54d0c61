"""RLDS against TensorFlow Datasets, on the footage of `frames.py` as JPEG.

offlinekit is timed as a whole process. The peers time themselves, after their imports.
"""

import os
import shutil
import subprocess
from pathlib import Path
from statistics import median

import numpy as np

import offlinekit
from benchmarks import data, frames, timing
from benchmarks.jobs import OFFLINEKIT, OUT, Row

TFDS = Path(".venv-tfds/bin/python")
PEERS = Path(__file__).with_name("rlds_peers.py")


@data.made_once
def shards(path, copies):
    """The two episodes, repeated and cut to 200 steps, about the length of DROID's."""
    episodes = offlinekit.select(frames.small("jpeg"), first=200)
    offlinekit.export(offlinekit.mix(*[episodes] * copies), path, to="rlds")


def peer(python, *arguments):
    """Return the seconds that a peer took, and the rest of the line that it printed."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(data.FOLDER / "hf"), "NO_GCE_CHECK": "true"}
    command = [python, *arguments]
    done = subprocess.run(command, check=True, capture_output=True, env=os.environ | offline)
    return list(map(float, done.stdout.splitlines()[-1].split()))


def row(job, ours, against, seconds, target):
    ratio = seconds / ours.seconds
    return Row(
        job, ours, against, f"{seconds:.3g} s", f"{ratio:.1f}x", f"{target}x", ratio >= target
    )


def rlds(options):
    folder, rounds = shards("rlds_50", 50), min(options.rounds, 3)
    runs = [peer(TFDS, PEERS, "iterate", folder / "1.0.0") for _ in range(rounds)]
    (ours,) = timing.in_turn([[OFFLINEKIT, "convert", folder, "-o", OUT]], rounds)
    with offlinekit.open(OUT) as dataset:
        found = dataset.steps, dataset["actions"][:].sum(dtype=np.float64)
        np.testing.assert_allclose(found, runs[0][1:])
    job = f"`convert`, RLDS, {found[0]:,} JPEG frames"
    yield row(job, ours, "TFDS only iterating", median(run[0] for run in runs), 2)


@data.made_once
def whole_episodes(path):
    offlinekit.export(frames.small("jpeg"), path, to="rlds")


def rlds_to_lerobot(options):
    """TFDS and LeRobot share no environment, so the peer is spared the reading and decoding."""
    command = [
        OFFLINEKIT,
        "export",
        whole_episodes("rlds_1"),
        "--to=lerobot",
        "--fps=30",
        "-o",
        OUT,
    ]
    (ours,) = timing.in_turn([command], min(options.rounds, 3))
    assert offlinekit.open(OUT).steps == offlinekit.open(frames.small("jpeg")).steps
    shutil.rmtree(written := data.FOLDER / "peer-lerobot", ignore_errors=True)
    (seconds,) = peer(frames.LEROBOT, PEERS, "lerobot", written, frames.small("pixels"))
    job = "`export --to lerobot`, RLDS, 614 JPEG frames"
    yield row(job, ours, "LeRobot's writer alone, given pixels", seconds, 3)


JOBS = [rlds, rlds_to_lerobot] if frames.JOBS else []
