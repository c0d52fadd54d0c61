"""ROS 2 bags in MCAP, whose two JPEG cameras show the footage of `frames.py`, at 30 Hz."""

import sys
from pathlib import Path

import h5py
import numpy as np

import offlinekit
from benchmarks import data, frames, rlds, timing
from benchmarks.jobs import OFFLINEKIT, OUT, RESULT, Row, assert_agree, speed_row
from tests.support.bags import at, header, write_bag
from tests.support.rules import stored_files

PEERS = Path(__file__).with_name("bags_peers.py")
MAP = [
    "--map=observations/state=/joint_states.position",
    "--map=observations/images/front=/front/compressed",
    "--map=observations/images/wrist=/wrist/compressed",
    "--map=actions=/commands.data",
    "--clock=/front/compressed",
]


def messages(seconds, pictures):
    """Joints at 100 Hz, and commands at 50. Both start before the cameras."""
    rng, names = np.random.default_rng(0), [f"joint_{number}" for number in range(7)]
    for time in map(at, np.arange(100 * seconds) / 100):
        joints = header(time) | {"name": names, "position": rng.random(7)}
        yield "/joint_states", "sensor_msgs/msg/JointState", time, joints
    for time in map(at, np.arange(50 * seconds) / 50):
        yield "/commands", "std_msgs/msg/Float64MultiArray", time, {"data": rng.random(7)}
    for camera, delay, first in (("wrist", 0.001, 300), ("front", 0.002, 0)):
        for number in range(30 * seconds):
            time, picture = at(delay + number / 30), pictures[(first + number) % len(pictures)]
            frame = header(time) | {"format": "jpeg", "data": picture}
            yield f"/{camera}/compressed", "sensor_msgs/msg/CompressedImage", time, frame


@data.made_once
def recordings(path, pictures, count, seconds):
    with h5py.File(pictures) as file:
        files = stored_files(file[frames.CAMERA])
    for number in range(count):
        write_bag(path / f"demo_{number:02}", "mcap", list(messages(seconds, files)))


def bags_of(count, seconds):
    return recordings(f"bags-{count}x{seconds}", frames.small("jpeg"), count, seconds)


def bags(options):
    folder, rounds = bags_of(10, 30), min(options.rounds, 3)
    convert = [OFFLINEKIT, "convert", folder, *MAP, "-o", OUT]
    timing.run([sys.executable, PEERS, "arrays", folder, RESULT])
    theirs, ours = timing.in_turn([[sys.executable, PEERS, "arrays", folder, "-"], convert], rounds)
    assert_agree(offlinekit.open(OUT).episode(0), np.load(RESULT))
    job = "`convert`, 10 bags of 30 s with two cameras"
    yield speed_row(job, ours, "a `rosbags` script that only decodes and aligns", theirs, 3)

    short, long = (
        timing.run([OFFLINEKIT, "convert", bags_of(1, seconds), *MAP, "-o", OUT])
        for seconds in (60, 600)
    )
    ratio = long.megabytes / short.megabytes
    job, result = "`convert`, a bag of 10 minutes", f"{ratio:.2f}x memory"
    yield Row(job, long, "one of 1 minute", short, result, "1.2x", ratio <= 1.2)


def bags_to_lerobot(options):
    folder = bags_of(2, 10)
    command = [OFFLINEKIT, "export", folder, *MAP, "--to", "lerobot", "-o", OUT]
    (ours,) = timing.in_turn([command], min(options.rounds, 3))
    written = data.FOLDER / "peer-lerobot"
    timing.remove(written)
    (seconds,) = rlds.peer(frames.LEROBOT, PEERS, "lerobot", folder, written)
    actions = (offlinekit.open(each)["actions"][:] for each in (OUT, written))
    np.testing.assert_allclose(*actions, 1e-6)
    job = "`export --to lerobot`, 2 bags of 10 s"
    yield rlds.row(job, ours, "that script with LeRobot's writer", seconds, 3)


JOBS = [bags, bags_to_lerobot] if frames.JOBS else []
