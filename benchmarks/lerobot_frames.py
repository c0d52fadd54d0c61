"""LeRobot's side of `frames.py`, run by a Python that has LeRobot.

python benchmarks/lerobot_frames.py write FOLDER FILE    # From a canonical file, with its defaults.
python benchmarks/lerobot_frames.py read FOLDER          # Items of 2 frames and 16 actions.
python benchmarks/lerobot_frames.py load FOLDER OURS...  # Frames through a DataLoader, each side's.

The last two print how many they got per CPU second.
"""

import sys
import time

import h5py
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

NAME = "local/frames"
PATHS = {
    "observation.images.camera": "observations/camera",
    "observation.state": "observations/state",
    "action": "actions",
}


def write(folder, source):
    with h5py.File(source) as file:
        arrays = {key: file[path][:] for key, path in PATHS.items()}
        ends = file["episodes/length"][:].cumsum()
    features = {
        key: {"dtype": "float32", "shape": values.shape[1:], "names": None}
        for key, values in arrays.items()
    }
    video = {"dtype": "video", "names": ["height", "width", "channels"]}
    features["observation.images.camera"] |= video
    dataset = LeRobotDataset.create(NAME, 30, features, root=folder)
    for row in range(ends[-1]):
        dataset.add_frame({key: values[row] for key, values in arrays.items()} | {"task": "pick"})
        if row + 1 in ends:
            dataset.save_episode()
    dataset.finalize()


def read(folder):
    offsets = {"observation.images.camera": [-1, 0], "action": range(16)}
    seconds = {key: [step / 30 for step in steps] for key, steps in offsets.items()}
    dataset = LeRobotDataset(
        NAME, root=folder, video_backend="torchcodec", delta_timestamps=seconds
    )
    torch.set_num_threads(1)  # As in a DataLoader's worker. More would spend CPU time on waiting.
    rows = np.random.default_rng(0).permutation(len(dataset)).tolist()
    dataset[0]
    start = time.process_time()
    for row in rows:
        dataset[row]
    print(len(rows) / (time.process_time() - start))


def load(folder, *ours):
    from offlinekit.training import Windows

    torch.set_num_threads(1)
    sides = [LeRobotDataset(NAME, root=folder, video_backend="torchcodec"), *map(Windows, ours)]
    rates = [[] for _ in sides]
    for _ in range(3):
        for dataset, its_rates in zip(sides, rates, strict=True):
            start = time.process_time()
            for _ in torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True):
                pass
            its_rates.append(len(dataset) / (time.process_time() - start))
    print(*map(np.median, rates))


if __name__ == "__main__":
    {"write": write, "read": read, "load": load}[sys.argv[1]](*sys.argv[2:])
