"""`Windows(offsets=)` gives what `LeRobotDataset(delta_timestamps=)` does, padding included."""

from importlib.metadata import version

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import offlinekit
from offlinekit.training import Windows

pytestmark = pytest.mark.peers

FPS = 10
KEYS = {
    "observations/camera": "observation.images.camera",
    "observations/state": "observation.state",
    "actions": "action",
}


def test_values_and_pad_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    rng = np.random.default_rng(0)
    episodes = [
        {
            "observations/camera": rng.integers(256, size=(steps, 16, 16, 3), dtype=np.uint8),
            "observations/state": rng.normal(size=(steps, 3)).astype(np.float32),
            "actions": rng.normal(size=(steps, 2)).astype(np.float32),
        }
        for steps in (7, 2, 20)
    ]
    dataset, folder = offlinekit.from_episodes(episodes), tmp_path / "export"
    offlinekit.save(dataset, path := tmp_path / "ours.hdf5")
    to = "lerobot-v2" if version("lerobot").startswith("0.3.") else "lerobot"
    offlinekit.export(offlinekit.open(path, fps=FPS), folder, to=to, image_codec="png")

    offsets = {
        "observations/camera": [-1, 0],
        "observations/state": [-3, 0, 2],
        "actions": range(16),
    }
    seconds = {KEYS[name]: [step / FPS for step in steps] for name, steps in offsets.items()}
    theirs = LeRobotDataset("local/export", folder, delta_timestamps=seconds)
    ours = Windows(path, offsets=offsets)
    assert len(ours) == len(theirs) == 29
    for index in range(len(ours)):
        item, expected = ours[index], theirs[index]
        frames = (expected[KEYS["observations/camera"]].permute(0, 2, 3, 1) * 255).round()
        assert_array_equal(item["observations"]["camera"], frames)
        assert_array_equal(item["observations"]["state"], expected["observation.state"])
        assert_array_equal(item["actions"], expected["action"])
        for name, key in KEYS.items():
            assert_array_equal(item["pad_masks"][name], ~expected[f"{key}_is_pad"])
