"""The usual script for ROS bags: read with `rosbags`, decode the frames, and align the streams.

python benchmarks/bags_peers.py arrays FOLDER RESULT    # Saves its arrays, unless RESULT is -.
python benchmarks/bags_peers.py lerobot FOLDER OUTPUT   # Prints its seconds, after the imports.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import simplejpeg
from rosbags.highlevel import AnyReader

CAMERAS = ("front", "wrist")


def episode(bag):
    """A step for each frame of the first camera: the latest observations, and the next command."""
    times, values = defaultdict(list), defaultdict(list)
    with AnyReader([bag]) as reader:
        for connection, logged, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            topic = connection.topic.split("/")[1]
            times[topic].append(logged)
            if topic in CAMERAS:
                values[topic].append(simplejpeg.decode_jpeg(message.data.tobytes()))
            else:
                values[topic].append(message.position if topic == "joint_states" else message.data)
    steps = times[CAMERAS[0]]

    def at(topic, rows):
        return np.stack([values[topic][row] for row in rows])

    def latest(topic):
        return at(topic, np.searchsorted(times[topic], steps, "right") - 1)

    following = np.searchsorted(times["commands"], steps).clip(max=len(times["commands"]) - 1)
    arrays = {"observations/state": latest("joint_states"), "actions": at("commands", following)}
    return arrays | {f"observations/images/{camera}": latest(camera) for camera in CAMERAS}


def arrays(folder, result):
    episodes = [episode(bag) for bag in sorted(Path(folder).iterdir())]
    if result != "-":
        np.savez(result, **episodes[0])


def lerobot(folder, output):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    start, dataset = time.perf_counter(), None
    for bag in sorted(Path(folder).iterdir()):
        steps = {}
        for path, values in episode(bag).items():
            key = path.replace("observations", "observation").replace("actions", "action")
            steps[key.replace("/", ".")] = values if values.ndim == 4 else np.float32(values)
        if dataset is None:
            dataset = LeRobotDataset.create("local/bags", 30, features_of(steps), output)
        for row in range(len(steps["action"])):
            dataset.add_frame(
                {key: values[row] for key, values in steps.items()} | {"task": "pick"}
            )
        dataset.save_episode()
    dataset.finalize()
    print(time.perf_counter() - start)


def features_of(steps):
    features = {}
    for key, values in steps.items():
        features[key] = {"dtype": "float32", "shape": values.shape[1:], "names": None}
        if values.ndim == 4:
            features[key] |= {"dtype": "video", "names": ["height", "width", "channels"]}
    return features


if __name__ == "__main__":
    {"arrays": arrays, "lerobot": lerobot}[sys.argv[1]](*sys.argv[2:])
