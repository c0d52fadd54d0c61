"""LeRobot's own way to write a dataset. Run with its Python, this prints the CPU seconds taken.

python benchmarks/lerobot_writer.py write ARRAYS.npz OUTPUT
python benchmarks/lerobot_writer.py select DATASET OUTPUT
"""

import os
import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA, KEYS = "observation.images.cam_high", ("observation.state", "action")


def created(output, frame):
    features = {key: {"dtype": "float32", "shape": frame[key].shape, "names": None} for key in KEYS}
    axes = ["height", "width", "channels"]
    features[CAMERA] = {"dtype": "video", "shape": frame[CAMERA].shape, "names": axes}
    return LeRobotDataset.create("local/bench", 30, features, output)


def arrays(path):
    stored = dict(np.load(path))
    rows = np.split(np.arange(stored["lengths"].sum()), stored["lengths"].cumsum()[:-1])
    return [[{key: stored[key][row] for key in (CAMERA, *KEYS)} for row in each] for each in rows]


def all_but_the_first(path):
    source = LeRobotDataset("local/bench", path)
    for episode in source.meta.episodes.to_list()[1:]:
        items = (
            source[n] for n in range(episode["dataset_from_index"], episode["dataset_to_index"])
        )
        yield (
            {key: item[key].numpy() for key in KEYS}
            | {CAMERA: (item[CAMERA].permute(1, 2, 0) * 255).round().byte().numpy()}
            for item in items
        )


if __name__ == "__main__":
    job, path, output = sys.argv[1:]
    episodes = arrays(path) if job == "write" else all_but_the_first(path)
    start, dataset = sum(os.times()[:4]), None
    for episode in episodes:
        for frame in episode:
            if dataset is None:
                dataset = created(output, frame)
            dataset.add_frame(frame | {"task": "Pick up the bottle."})
        dataset.save_episode()
    dataset.finalize()
    print(sum(os.times()[:4]) - start)
