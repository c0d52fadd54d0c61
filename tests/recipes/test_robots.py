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
from tests.support.droid import episode_folder, eye_of, write_episode, write_tree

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

    # openpi starts a chunk at every step, and repeats an episode's last action.
    rows = np.minimum(np.arange(30)[:, None] + np.arange(4), 29)
    chunks = actions(tree, "joint_velocity")[np.r_[rows, 30 + rows]].reshape(-1, 8)
    figures = json.loads(Path("out/norm_stats.json").read_text())["norm_stats"]
    assert_allclose(figures["actions"]["q99"], np.quantile(chunks, 0.99, axis=0))
    assert_allclose(figures["state"]["mean"], state(tree, "joint_positions").mean(axis=0))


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
    assert exported["observations/images/wrist"].row_shape == (24, 32, 3)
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
    sizes = {"image_size": "32x32"} if recipe == "act" else {}
    offlinekit.run(recipe, tmp_path, {"data": data} | sizes)
    ready = offlinekit.open(tmp_path / "dataset.hdf5")
    assert_array_equal(ready["actions"][:], data["actions"][:])
    vector = "observations/qpos" if recipe == "act" else "observations/state"
    assert_array_equal(ready[vector][:], data["observations/state"][:])
    if recipe == "diffusion-policy":
        assert_array_equal(ready["observations/img"][:5], data["observations/img"][:5], strict=True)


def as_published(tree):
    """Write a raw tree in the layout of DROID's RLDS, without the record of an export."""
    raw, episodes = offlinekit.open(tree), []
    cameras = {
        "ext1": "exterior_image_1_left",
        "ext2": "exterior_image_2_left",
        "wrist": "wrist_image_left",
    }
    readings = {
        "cartesian_position": "cartesian_position",
        "gripper_position": "gripper_position",
        "joint_positions": "joint_position",
    }
    for name, steps in zip(raw.columns["name"], raw.iter_episodes(), strict=True):
        columns = {path: values.reshape(len(values), -1) for path, values in steps.items()}
        episode = {
            f"observations/{new}": steps[f"observations/images/{old}"]
            for old, new in cameras.items()
        }
        for old, new in readings.items():
            episode[f"observations/{new}"] = columns[f"observations/robot_state/{old}"]
        for path in raw.paths("actions"):
            episode[path.replace("actions", "infos/action_dict")] = columns[path]
        episode["actions"] = np.hstack(
            [columns["actions/cartesian_position"], columns["actions/gripper_position"]]
        )
        episodes.append(episode | {"file_path": f"gs://droid/{name}/trajectory.h5"})
    offlinekit.export(offlinekit.from_episodes(episodes), "droid_100", to="rlds")
    Path("droid_100/.offlinekit.json").unlink()
    return "droid_100"


@pytest.mark.parametrize("recipe", COMMANDS)
def test_droid_as_published_gives_what_raw_droid_does_and_neither_a_failure(
    recipe, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_tree("tree", 2, steps=18, frames=18)
    write_episode(episode_folder("tree", 5, "failure"), 3, success=False, frames=3)
    sizes = {} if recipe == "openvla" else {"image_size": "32x24"}
    for name, data in (("raw", "tree"), ("published", as_published("tree"))):
        offlinekit.run(recipe, name, {"data": data} | sizes)
    raw, published = (offlinekit.open(f"{name}/dataset.hdf5") for name in ("raw", "published"))
    assert raw.lengths.tolist() == published.lengths.tolist() == [18, 18]
    for path in ("actions", "observations/state", "observations/qpos"):
        if path in raw:
            assert_array_equal(published[path][:], raw[path][:])


@pytest.mark.parametrize("recipe", ["openvla", "diffusion-policy", "act"])
def test_mobile_alohas_base_action_is_kept(recipe, tmp_path):
    rng = np.random.default_rng(0)
    steps = {name: rng.random((5, 4), "f4") for name in ("observations/qpos", "actions")}
    steps["observations/images/cam_high"] = np.zeros((5, 24, 32, 3), "u1")
    steps["infos/base_action"] = rng.random((5, 2), "f4")
    offlinekit.run(recipe, tmp_path, {"data": offlinekit.from_episodes([steps])})
    if recipe == "act":
        with h5py.File(tmp_path / "episodes/episode_0.hdf5") as file:
            sent = np.hstack([file["action"], file["base_action"]])
    else:
        sent = offlinekit.open(tmp_path / "dataset.hdf5")["actions"][:]
    assert_array_equal(sent, np.hstack([steps["actions"], steps["infos/base_action"]]))


def test_the_state_of_a_simulators_objects_is_not_the_policys(tmp_path):
    rng = np.random.default_rng(0)
    widths = {"object": 10, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
    seen = {name: rng.random((5, width), "f4") for name, width in widths.items()}
    data = offlinekit.from_episodes([{"observations": seen, "actions": rng.random((5, 7))}])
    offlinekit.run("diffusion-policy", tmp_path, {"data": data})
    ready = offlinekit.open(tmp_path / "dataset.hdf5")
    assert_array_equal(ready["observations/state"][:], np.hstack(list(seen.values())[1:]))


@pytest.mark.parametrize("recipe", ["openvla", "diffusion-policy", "act"])
def test_a_layout_that_is_not_known_is_refused_until_its_fields_are_named(recipe, tmp_path):
    parts = {"arm": np.ones((5, 3)), "hand": np.zeros((5, 1))}
    seen = parts | {"goal": np.ones((5, 2)), "top": np.zeros((5, 24, 32, 3), "u1")}
    given = {"data": offlinekit.from_episodes([{"observations": seen, "actions": parts}])}
    for name, root in (("state", "observations"), ("actions", "actions")):
        with pytest.raises(offlinekit.DataError, match=f"{root}/arm, .*{root}/hand"):
            offlinekit.run(recipe, tmp_path, given)
        given[name] = f"{root}/hand,{root}/arm"
    offlinekit.run(recipe, tmp_path, given)
    assert offlinekit.open(tmp_path / "dataset.hdf5")["actions"][0].tolist() == [0, 1, 1, 1]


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


def test_robomimics_own_file_is_split_and_not_normalized(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [{"obs": rng.normal(size=(4, 3)), "actions": rng.random((4, 2))} for _ in range(10)]
    offlinekit.run("robomimic", tmp_path, {"data": offlinekit.from_episodes(episodes)})
    with h5py.File(tmp_path / "robomimic.hdf5") as file:
        assert (len(file["mask/train"]), len(file["mask/valid"])) == (9, 1)
        assert_array_equal(file["data/demo_3/actions"], episodes[3]["actions"])
    assert_array_equal(
        offlinekit.open(tmp_path / "dataset.hdf5")["observations"][:4], episodes[0]["obs"]
    )
