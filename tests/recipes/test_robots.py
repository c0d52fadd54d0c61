"""The robot recipes: from a DROID folder to a trainer's files, and back to the robot's command."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import offlinekit
from offlinekit.training import Normalizer, Windows
from offlinekit.training.batches import map_arrays
from tests.support.droid import eye_of, write_tree

COMMANDS = {
    "droid": "cartesian_position",
    "openpi-droid": "joint_velocity",
    "openvla": "cartesian_velocity",
    "diffusion-policy": "cartesian_position",
    "act": "joint_position",
}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tree("tree", 2, steps=30, frames=30)


def recorded(folder, *names):
    """Return some of DROID's arrays, side by side, straight from its files."""
    parts = []
    for path in sorted(Path(folder).glob("**/trajectory.h5")):
        with h5py.File(path) as file:
            parts.append(np.column_stack([file[name][:] for name in names]))
    return np.concatenate(parts)


def state(folder, name):
    return recorded(folder, *(f"observation/robot_state/{n}" for n in (name, "gripper_position")))


def actions(folder, name):
    return recorded(folder, f"action/{name}", "action/gripper_position")


@pytest.mark.parametrize("recipe", COMMANDS)
def test_the_real_episode_goes_to_a_batch_and_back_to_its_commands(recipe, real, tmp_path):
    offlinekit.run(recipe, tmp_path, {"data": real / "droid"})
    Normalizer.from_file(tmp_path / "dataset.hdf5", raw=True).save(tmp_path / "normalizer.json")
    normalizer = Normalizer.load(tmp_path / "normalizer.json")
    batch = map_arrays(lambda values: values[:, 0], Windows(tmp_path / "dataset.hdf5")[:])
    (path,) = (real / "droid").glob("**/trajectory.h5")
    with h5py.File(path) as file:
        moving = file["observation/controller_info/movement_enabled"][:]
        rows = moving if recipe == "droid" else slice(None)
        readings = file["observation/robot_state"]
        live = {"robot_state": {name: readings[name][:][rows] for name in readings}}
        sent = {n: file["action"][n][:][rows] for n in (COMMANDS[recipe], "gripper_position")}
    np.testing.assert_equal(normalizer.observation(live), batch["observations"])
    command = normalizer.action(batch["actions"], live)
    assert command.keys() == sent.keys()
    for name, values in sent.items():
        assert_allclose(command[name], values, rtol=0, atol=1e-5)


def test_openpi_droid(tree):
    offlinekit.run("openpi-droid", "out", {"data": tree, "horizon": 4})
    features = json.loads(Path("out/lerobot/meta/info.json").read_text())["features"]
    cameras = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
    shapes = {"joint_position": [7], "gripper_position": [1], "actions": [8]}
    for key, shape in (shapes | {camera: [180, 320, 3] for camera in cameras}).items():
        assert features[key]["shape"] == shape
    exported = offlinekit.open("out/lerobot")
    assert exported.lengths.tolist() == [30, 30]
    assert_array_equal(exported["actions"][:], actions(tree, "joint_velocity"))

    # Chunks start in all but the last 10 steps of each episode, and read on past those.
    starts = np.r_[0:20, 30:50]
    chunks = actions(tree, "joint_velocity")[starts[:, None] + np.arange(4)].reshape(-1, 8)
    figures = json.loads(Path("out/norm_stats.json").read_text())["norm_stats"]
    assert_allclose(figures["actions"]["q99"], np.quantile(chunks, 0.99, axis=0))
    assert_allclose(figures["state"]["mean"], state(tree, "joint_positions")[starts].mean(axis=0))


def test_openvla(tree):
    offlinekit.run("openvla", "out", {"data": tree, "name": "wipe"})
    exported, expected = offlinekit.open("out/wipe"), actions(tree, "cartesian_velocity")
    expected[:, -1] = 1 - expected[:, -1]
    assert_array_equal(exported["actions"][:], expected.astype(np.float32), strict=True)
    wrist = exported["observations/wrist_image"]
    assert (wrist.row_shape, wrist.encoding, eye_of(wrist[0])) == ((224, 224, 3), "jpeg", "wrist")
    assert eye_of(exported["observations/image"][0]) == "ext1"
    entry = json.loads(Path("out/dataset_statistics.json").read_text())["wipe"]
    assert entry["action"]["mask"] == [True] * 6 + [False]
    assert_allclose(entry["action"]["q01"], np.quantile(expected, 0.01, axis=0))


def test_diffusion_policy(tree):
    offlinekit.run("diffusion-policy", "out", {"data": tree, "image_size": "32x24"})
    exported, sent = offlinekit.open("out/replay_buffer.zarr"), actions(tree, "cartesian_position")
    rotations = Rotation.from_euler("xyz", sent[:, 3:6]).as_matrix()[:, :2].reshape(-1, 6)
    expected = np.column_stack([sent[:, :3], rotations, sent[:, 6]])
    assert_allclose(exported["actions"][:], expected, atol=1e-6)
    assert exported["observations/state"].row_shape == (10,)
    assert exported["observations/images_wrist"].row_shape == (24, 32, 3)
    figures = json.loads(Path("out/stats.json").read_text())["fields"]
    assert_allclose(figures["actions"]["min"], expected.min(axis=0), atol=1e-6)


def test_act(tree):
    offlinekit.run("act", "out", {"data": tree, "image_size": "32x24"})
    with h5py.File("out/episodes/episode_1.hdf5") as file:
        assert_array_equal(file["action"], actions(tree, "joint_position")[30:])
        assert_array_equal(file["observations/qpos"], state(tree, "joint_positions")[30:])
        assert file["observations/qvel"].shape == (30, 7)
        frames = file["observations/images/wrist"][:]
    raw = offlinekit.open(tree).episode(1)
    seen = Normalizer.from_file("out/dataset.hdf5", raw=True).observation(raw)
    assert_array_equal(seen["images"]["wrist"], frames)


@pytest.mark.parametrize("recipe", ["openvla", "diffusion-policy", "act"])
def test_another_robots_data_keeps_its_state_and_actions(recipe, real, tmp_path):
    data = offlinekit.open(real / "zarr/pusht.zarr", limit=1)
    sizes = {} if recipe == "openvla" else {"image_size": "32x32"}
    offlinekit.run(recipe, tmp_path, {"data": data} | sizes)
    ready = offlinekit.open(tmp_path / "dataset.hdf5")
    assert_array_equal(ready["actions"][:], data["actions"][:])
    vector = "observations/qpos" if recipe == "act" else "observations/state"
    assert_array_equal(ready[vector][:], data["observations/state"][:])


@pytest.mark.parametrize("recipe", ["droid", "openpi-droid"])
def test_a_converted_copy_serves_as_the_raw_folder_does(recipe, tree):
    offlinekit.convert(tree, "copy.hdf5")
    for name, data in (("raw", tree), ("converted", "copy.hdf5")):
        offlinekit.run(recipe, name, {"data": data, "image_size": "32x24"})
    raw, converted = (offlinekit.open(f"{name}/dataset.hdf5") for name in ("raw", "converted"))
    assert_array_equal(converted["actions"][:], raw["actions"][:])
    assert converted["observations/images/wrist"].shape == (raw.steps, 24, 32, 3)


def test_the_droid_recipe_keeps_an_episodes_pieces_in_one_split(tmp_path):
    write_tree(tmp_path / "tree", 10, idle=[3, 6])
    offlinekit.run("droid", tmp_path, {"data": tmp_path / "tree", "image_size": ""})
    ready = offlinekit.open(tmp_path / "dataset.hdf5")
    train, valid = (
        ready.columns["source_episode"][ready.episode_masks[name]] for name in ("train", "valid")
    )
    assert (len(train), len(valid)) == (27, 3) and not {*train} & {*valid}
