import io
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import offlinekit
from tests.support.data import write_hdf5

JOINTS = [np.random.default_rng(rows).random((rows, 14)) for rows in (4, 6)]


@pytest.fixture
def folder(tmp_path):
    # Red, as OpenCV's encoder stores it when it is given RGB.
    Image.new("RGB", (64, 48), (0, 0, 220)).save(stored := io.BytesIO(), "JPEG")
    (tmp_path / "data").mkdir()
    (tmp_path / "instructions").mkdir()
    for number, joints in zip((2, 10), JOINTS, strict=True):
        arrays = {
            "observation/head_camera/rgb": np.array([stored.getvalue()] * len(joints)),
            "observation/head_camera/intrinsic_cv": np.ones((len(joints), 3, 3)),
            "joint_action/vector": joints,
            "joint_action/left_arm": joints[:, :6],
            "joint_action/left_gripper": joints[:, 6],
            "joint_action/right_arm": joints[:, 7:13],
            "joint_action/right_gripper": joints[:, 13],
            "pointcloud": np.zeros((len(joints), 0)),
        }
        write_hdf5(tmp_path / f"data/episode{number}.hdf5", arrays)
        wordings = {"seen": [f"lift pot {number}", "raise it"], "unseen": ["hoist it"]}
        (tmp_path / f"instructions/episode{number}.json").write_text(json.dumps(wordings))
    return tmp_path


@pytest.mark.parametrize("inner", ["", "data"])
def test_each_action_is_the_next_rows_joints(folder, inner):
    dataset = offlinekit.open(folder / inner)
    assert_array_equal(dataset["observations/qpos"][:], np.concatenate([j[:-1] for j in JOINTS]))
    assert_array_equal(dataset["actions"][:], np.concatenate([j[1:] for j in JOINTS]))
    assert dataset.has_final().all()
    assert dataset.paths("observations") == ["observations/qpos", "observations/head_camera/rgb"]
    assert dataset.columns["language"].tolist() == ["lift pot 2", "lift pot 10"]


def test_red_is_red(folder):
    frames = offlinekit.open(folder / "data/episode2.hdf5")["observations/head_camera/rgb"]
    np.testing.assert_allclose(frames[:].mean(axis=(0, 1, 2)), [220, 0, 0], atol=3)
