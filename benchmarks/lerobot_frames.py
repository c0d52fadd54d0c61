"""LeRobot's side of `frames.py`, run by a Python that has LeRobot.

python benchmarks/lerobot_frames.py write FOLDER FILE    # From a canonical file, with its defaults.
python benchmarks/lerobot_frames.py read FOLDER          # Prints random frames per CPU second.
python benchmarks/lerobot_frames.py read FOLDER chunks   # The same, of 2 frames with 16 actions.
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


def read(folder, chunks=False):
    offsets = {"observation.images.camera": [-1, 0], "action": range(16)}
    seconds = {key: [step / 30 for step in steps] for key, steps in offsets.items()}
    options = {"delta_timestamps": seconds} if chunks else {}
    dataset = LeRobotDataset(NAME, root=folder, video_backend="torchcodec", **options)
    torch.set_num_threads(1)  # As in a DataLoader's worker. More would spend CPU time on waiting.
    rows = np.random.default_rng(0).permutation(len(dataset)).tolist()
    dataset[0]
    start = time.process_time()
    for row in rows:
        dataset[row]
    print(len(rows) / (time.process_time() - start))


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])
