"""LeRobot's side of `frames.py`, run by a Python that has LeRobot.

write FOLDER FILE [LENGTH]  # From a canonical file, with its defaults, in episodes of that length.
read FOLDER                 # Items of 2 frames and 16 actions.
load FOLDER OURS...         # Frames through a DataLoader: LeRobot's, bare decoding, and ours.

The last two print how many they got per CPU second.
"""

import sys
import time
from functools import partial
from pathlib import Path

import av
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


def write(folder, source, length=None):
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
        if row + 1 in ends or (length and (row + 1) % int(length) == 0):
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


def decode_each_frame(folder):
    """Return a function that decodes the frames in a random order, from packets in memory."""
    (video,) = Path(folder).glob("videos/*/*/*.mp4")
    with av.open(str(video)) as container:
        stated = container.streams.video[0].codec_context
        decoder = av.CodecContext.create(stated.name, "r")
        decoder.extradata, decoder.thread_count = stated.extradata, 1
        packets = [packet for packet in container.demux(video=0) if packet.size]
    keys = np.maximum.accumulate([n * packet.is_keyframe for n, packet in enumerate(packets)])
    converter = av.video.reformatter.VideoReformatter()

    def decode():
        for number in np.random.default_rng(0).permutation(len(packets)):
            decoder.flush_buffers()
            for packet in packets[keys[number] : number + 1]:
                (frame,) = decoder.decode(packet)
            converter.reformat(frame, format="rgb24").to_ndarray()

    return decode


def load(folder, *ours):
    from offlinekit.training import Windows

    def one_epoch(dataset):
        for _ in torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True):
            pass

    torch.set_num_threads(1)
    theirs = LeRobotDataset(NAME, root=folder, video_backend="torchcodec")
    sides = [partial(one_epoch, theirs), decode_each_frame(folder)]
    sides += [partial(one_epoch, Windows(each)) for each in ours]
    rates = [[] for _ in sides]
    for _ in range(7):
        for side, its_rates in zip(sides, rates, strict=True):
            start = time.process_time()
            side()
            its_rates.append(len(theirs) / (time.process_time() - start))
    print(*map(np.median, rates))


if __name__ == "__main__":
    {"write": write, "read": read, "load": load}[sys.argv[1]](*sys.argv[2:])
